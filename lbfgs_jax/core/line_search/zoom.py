"""The zoom line search for the strong Wolfe conditions, and its exact variant."""

import dataclasses
import math
from typing import ClassVar

from lbfgs_jax.backend import validation, xp
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.line_search.bracket import BracketState, LineSearch
from lbfgs_jax.core.line_search.interpolation import LineSample, interpolate_minimum


@dataclasses.dataclass(frozen=True, kw_only=True)
class _BracketingSearch(LineSearch):
    """Extrapolate until a minimizer of φ is bracketed, and then zoom in by interpolation.

    Attributes:
        min_growth: The smallest factor by which extrapolation increases the step size.
        margin: The smallest distance of a trial from an end of the bracket, relative to its width.
    """

    guarantees_curvature: ClassVar[bool] = True
    min_growth: ClassVar[float]
    margin: ClassVar[float]

    def compute_next_step(self, bracket: BracketState, previous_low: LineSample) -> Array:
        extrapolated = self._extrapolate_step(bracket.low, previous_low)
        interpolated = self._interpolate_step(bracket)
        return xp.where(xp.isinf(bracket.high.step), extrapolated, interpolated)

    def _extrapolate_step(self, low: LineSample, previous_low: LineSample) -> Array:
        """The bracketing phase: move to the root of the secant of φ′, if φ′ is increasing."""
        slope_increase = low.slope - previous_low.slope
        root = low.step - low.slope / slope_increase * (low.step - previous_low.step)
        root = xp.clip(root, self.min_growth * low.step, 100 * low.step)
        # If the slope is exactly constant, the step may be many orders of magnitude too short.
        growth = xp.where(slope_increase == 0, xp.clip(low.step / 1e3, 10, 1e4), 10)
        return xp.where(slope_increase > 0, root, growth * low.step)

    def _interpolate_step(self, bracket: BracketState) -> Array:
        """The zoom phase: move to the minimizer of an interpolant inside the bracket."""
        low, high = bracket.low, bracket.high
        # The first trial can be too long by any factor, so the margin is smaller next to t = 0.
        is_low_at_origin = low.step == 0
        min_fraction = xp.where(is_low_at_origin, min(1e-4, self.margin), self.margin)
        fraction = interpolate_minimum(low, high)
        width = high.step - low.step
        interpolated = low.step + xp.clip(fraction, min_fraction, 1 - self.margin) * width

        # Bisect on a log scale if there is no minimizer, or the last trial did not halve the width.
        backtracked = high.step * xp.clip(high.step, 1e-4, 0.2)
        bisected = xp.where(is_low_at_origin, backtracked, low.step * xp.sqrt(high.step / low.step))
        should_interpolate = (fraction > 0) & (width < 0.5 * bracket.width)
        return xp.where(should_interpolate, interpolated, bisected)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Zoom(_BracketingSearch):
    """Find a step size t that satisfies the strong Wolfe conditions, trying t = 1 first.

        φ(t) ≤ φ(0) + c1·t·φ′(0)   and   |φ′(t)| ≤ c2·|φ′(0)|

    The search brackets such a step and then zooms in (Nocedal and Wright, algorithms 3.5 and 3.6).

    Args:
        c1: The sufficient decrease parameter, between 0 and 0.5.
        c2: The curvature parameter, between `c1` and 1.
        max_steps: The number of evaluations after which a search fails.

    Raises:
        ValueError: If a parameter is out of range.
    """

    min_growth: ClassVar[float] = 1.5
    margin: ClassVar[float] = 0.05
    c2: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "c2", validation.validate_interval("c2", self.c2, self.c1, 1))

    def is_long_enough(self, bracket: BracketState, trial: LineSample, eps: float) -> Array:
        return xp.abs(trial.slope) <= -self.c2 * bracket.initial_slope


@dataclasses.dataclass(frozen=True, kw_only=True)
class Exact(_BracketingSearch):
    """Find a minimizer of φ: |φ′(t)| ≤ √ε·|φ′(0)|, or t is known to a factor of 1 + √ε.

    On a quadratic the interpolation is exact, so this usually takes two evaluations.

    Args:
        c1: The sufficient decrease parameter, between 0 and 0.5.
        max_steps: The number of evaluations after which a search fails.

    Raises:
        ValueError: If a parameter is out of range.
    """

    min_growth: ClassVar[float] = 1 + 1e-4
    margin: ClassVar[float] = 1e-6
    # The curvature parameter for the `curvature_error` that optax reports after a failed search.
    c2: ClassVar[float] = 1.0
    c1: float = 1e-12

    def is_long_enough(self, bracket: BracketState, trial: LineSample, eps: float) -> Array:
        tolerance = math.sqrt(eps)
        is_narrow = bracket.high.step - bracket.low.step <= tolerance * trial.step
        has_converged = (is_narrow | (bracket.repeat_count > 0)) & (bracket.high.slope > 0)
        c2 = xp.where(has_converged, 0.9, tolerance)
        return xp.abs(trial.slope) <= -c2 * bracket.initial_slope
