"""The `trace` option: the convergence history in `Result.trace`, and its plot."""

from typing import Any

import jax
import numpy as np
from jax import Array
lazy from matplotlib import pyplot, ticker  # Optional: the "plot" extra.

from lbfgs_jax.backend.pytree import is_traced, pytree_dataclass
from lbfgs_jax.core.trace import TraceBuffer


@pytree_dataclass
class Trace:
    """The convergence history: one entry for the initial point, and one per iteration.

    Under `jit` and in a batch the arrays have a static length. The entries after the last
    iteration are then padding: NaN, with an `nfev` of 0.

    Attributes:
        fun: The value of the objective.
        grad_norm: The infinity norm of the projected gradient, which `gtol` bounds.
        step: The Euclidean norm of the step.
        nfev: The cumulative number of evaluations.
    """

    fun: Array
    grad_norm: Array
    step: Array
    nfev: Array

    def trimmed(self) -> Trace:
        """Remove the padding. In a batch, the longest solve determines the length.

        Returns:
            A trace of NumPy arrays.
        """
        is_recorded = np.reshape(self.nfev, (-1, self.nfev.shape[-1])).any(axis=0)
        return jax.tree.map(lambda column: np.asarray(column)[..., is_recorded], self)

    def plot(self, figure: Any = None, **style: Any) -> Any:
        """Plot each quantity against the iteration. This requires matplotlib.

        Args:
            figure: The figure of an earlier call, to compare solves in one plot.
            **style: Keyword arguments of `Axes.plot`. A `label` adds a legend.

        Returns:
            The matplotlib figure.
        """
        if figure is None:
            figure, _ = pyplot.subplots(2, 2, figsize=(8, 5), sharex=True, layout="constrained")
        trace = self.trimmed()
        columns: dict[str, Any] = {
            "value": trace.fun,
            "gradient infinity norm": trace.grad_norm,
            "step norm": np.where(trace.step > 0, trace.step, np.nan),
            "evaluation count": np.where(trace.nfev > 0, trace.nfev, np.nan),
        }
        for axes, (title, column) in zip(figure.axes, columns.items(), strict=True):
            axes.plot(np.reshape(column, (-1, column.shape[-1])).T, **style)
            y_values = np.concatenate([line.get_ydata() for line in axes.lines])
            is_linear = np.any(y_values < 0) or not np.any(y_values > 0) or axes is figure.axes[-1]
            axes.set(title=title, yscale="linear" if is_linear else "log")
            axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
        figure.supxlabel("iteration", size="medium")
        if "label" in style:
            figure.axes[-1].legend()
        return figure


def build_trace(buffer: TraceBuffer, sign: int) -> Trace:
    """Convert `buffer` to a `Trace` with values multiplied by `sign`, trimmed unless traced."""
    value = buffer.value if sign > 0 else -buffer.value
    trace = Trace(value, buffer.gradient_inf_norm, buffer.step_norm, buffer.nfev)
    return trace if is_traced(trace) else trace.trimmed()
