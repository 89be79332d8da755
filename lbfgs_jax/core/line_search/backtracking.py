"""The backtracking line search, which tests only the Armijo condition."""

import dataclasses
from typing import ClassVar

from lbfgs_jax.backend import xp
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.line_search.bracket import BracketState, LineSearch
from lbfgs_jax.core.line_search.interpolation import LineSample, interpolate_minimum


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backtracking(LineSearch):
    """Reduce the step size from t = 1 until φ(t) ≤ φ(0) + c1·t·φ′(0).

    Each reduction interpolates φ, and at least halves t. The search does not ensure sᵀy > 0, so
    the method damps or skips the pairs of low curvature.

    Args:
        c1: The sufficient decrease parameter, between 0 and 0.5.
        max_steps: The number of evaluations after which a search fails.

    Raises:
        ValueError: If a parameter is out of range.
    """

    guarantees_curvature: ClassVar[bool] = False
    # The curvature parameter for the `curvature_error` that optax reports after a failed search.
    c2: ClassVar[float] = 1.0

    def is_long_enough(self, bracket: BracketState, trial: LineSample, eps: float) -> Array:
        # With a wrong gradient, backtracking continues until the change in value is unresolved,
        # and its trapezoid estimate then passes the Armijo test. Reject such a step: a longer one
        # increased the value despite a negative slope, and the slope has barely changed.
        is_inconsistent = (bracket.high.change > 0) & (bracket.high.slope < 0)
        is_estimated = trial.change == trial.step * (bracket.initial_slope + trial.slope) / 2
        return ~(is_inconsistent & is_estimated & (trial.slope < 0.9 * bracket.initial_slope))

    def compute_next_step(self, bracket: BracketState, previous_low: LineSample) -> Array:
        fraction = interpolate_minimum(bracket.low, bracket.high)
        fraction = xp.where(fraction > 0, xp.clip(fraction, 1e-3, 0.5), 0.1)
        # `low` moves only on the rejection above. A step of 0 then makes the search fail.
        return xp.where(bracket.low.step > 0, 0, fraction * bracket.high.step)
