"""The `progress` option: a tqdm progress bar."""

from typing import Any

# Lazy, because this import warns in a notebook without widgets.
lazy from tqdm.auto import tqdm


class ProgressBar:
    """A bar that opens on the first update and closes on the last, so that it can be reused.

    Args:
        unit: The label of what is counted.
        total: The final count, or `None` if it is unknown.
    """

    def __init__(self, unit: str = "it", total: int | None = None) -> None:
        self._unit, self._total = unit, total
        self._tqdm: Any = None

    def show(self, count: Any, value: Any, gradient_inf_norm: Any, is_last: Any) -> None:
        """Update the bar. Each argument is a Python scalar or a scalar array.

        Args:
            count: The number of completed units.
            value: The value of the objective.
            gradient_inf_norm: The infinity norm of the projected gradient.
            is_last: Whether to close the bar after this update.
        """
        if self._tqdm is None:
            self._tqdm = tqdm(total=self._total, unit=self._unit)
        postfix = f"value={float(value):.8g}, gradient={float(gradient_inf_norm):.1e}"
        self._tqdm.set_postfix_str(postfix, refresh=False)
        self._tqdm.update(int(count) - self._tqdm.n)
        if is_last:
            self.close()

    def close(self) -> None:
        """Close the bar if it is open."""
        if self._tqdm is not None:
            self._tqdm.close()
        self._tqdm = None
