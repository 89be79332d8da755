"""The points at which finite differences sample the objective. All are within the bounds."""

import dataclasses
from collections.abc import Callable, Iterable

import numpy as np

# In units in the last place of xᵢ.
_MIN_STEP_ULPS = 16


def compute_min_steps(x: np.ndarray) -> np.ndarray:
    """Return the shortest steps that are well above the floating-point resolution of `x`."""
    return _MIN_STEP_ULPS * np.spacing(np.abs(x))


@dataclasses.dataclass(frozen=True)
class Stencil:
    """Samples an objective along the coordinate axes.

    Attributes:
        fun: The objective.
        lower: The lower bounds.
        upper: The upper bounds.
        compute_values: Evaluates `fun` at several points, possibly in parallel.
    """

    fun: Callable[[np.ndarray], float]
    lower: np.ndarray
    upper: np.ndarray
    compute_values: Callable[[Iterable[np.ndarray]], list[float]]

    def choose_offsets(self, x: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and the second offset of each variable, exact in floating point.

        They are h and −h if the bounds allow. Otherwise they are h and 2h toward the farther
        bound, shortened to fit. Both are 0 for a variable whose bounds are equal.
        """
        above, below = self.upper - x, x - self.lower
        steps = np.maximum(steps, compute_min_steps(x))
        is_central = np.minimum(above, below) >= steps
        inward = np.where(above >= below, 1, -1) * np.minimum(steps, np.maximum(above, below) / 2)
        first, second = (
            np.clip(x + np.where(is_central, central, one_sided), self.lower, self.upper) - x
            for central, one_sided in ((steps, inward), (-steps, 2 * inward))
        )
        return np.where(first == 0, second, first), second

    def compute_slopes(self, x: np.ndarray, value: float, offsets: np.ndarray) -> np.ndarray:
        """Return each (f(x + hᵢeᵢ) − `value`) / hᵢ for hᵢ in `offsets`, or 0 where hᵢ = 0."""
        slopes, indices = np.zeros_like(x), np.flatnonzero(offsets)
        coordinates = np.clip(x + offsets, self.lower, self.upper)

        def build_point(index: np.intp) -> np.ndarray:
            point = x.copy()
            point[index] = coordinates[index]
            return point

        values = np.array(self.compute_values(map(build_point, indices)))
        slopes[indices] = (values - value) / offsets[indices]
        return slopes

    def block_offsets(self, x: np.ndarray, offsets: np.ndarray) -> Stencil:
        """Return a stencil with a bound at xᵢ on the side of each nonzero entry of `offsets`."""
        lower, upper = np.where(offsets < 0, x, self.lower), np.where(offsets > 0, x, self.upper)
        return dataclasses.replace(self, lower=lower, upper=upper)
