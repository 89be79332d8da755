"""The logic that all line searches share: the bracket, and sufficient decrease near rounding.

Throughout, φ(t) = f(x + t·d) is the objective along the search direction d.
"""

import abc
import dataclasses
import enum
from typing import ClassVar

from lbfgs_jax.backend import validation, xp
from lbfgs_jax.backend.control_flow import apply_if, select
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.feasible_set.protocol import FeasibleSet, SearchDirection
from lbfgs_jax.core.hessian.protocol import HessianApproximation
from lbfgs_jax.core.line_search.interpolation import LineSample

# Values whose relative difference is below this many machine epsilons are indistinguishable.
_RESOLUTION_IN_EPS = 8
_MAX_REPEAT_COUNT = 3


class SearchOutcome(enum.IntEnum):
    """The status of one line search."""

    RUNNING = 0
    ACCEPTED = 1
    FAILED = 2


@pytree_dataclass
class BracketState:
    """The scalars of one line search.

    Attributes:
        trial_step: The step size to evaluate next or, once accepted, the step size taken.
        initial_slope: φ′(0).
        low: The longest step that is known to be too short.
        high: The shortest step that is known to be too long. Its step size is infinite at first.
        width: The width of the bracket before the last trial.
        noise: The error observed in the objective's values, beyond the rounding of the result.
        max_noise: The largest single increase in value that can be attributed to noise.
        max_persistent_noise: The same for increases in successive trials.
        max_step_size: The largest step size that stays feasible.
        trial_count: The evaluations so far.
        repeat_count: The trials that rounded to an end of the bracket.
        outcome: A `SearchOutcome`.
    """

    trial_step: Array
    initial_slope: Array
    low: LineSample
    high: LineSample
    width: Array
    noise: Array
    max_noise: Array
    max_persistent_noise: Array
    max_step_size: Array
    trial_count: Array
    repeat_count: Array
    outcome: Array

    @staticmethod
    def from_slope(
        slope: Array,
        noise: Array,
        max_noise: Array,
        max_persistent_noise: Array,
        max_step_size: Array | float = xp.inf,
    ) -> BracketState:
        """Start a search whose first trial step is 1, or 0 if `slope` is not finite."""
        zero, infinity = xp.zeros_like(slope), xp.full_like(slope, xp.inf)
        return BracketState(
            trial_step=xp.where(xp.isfinite(slope), xp.ones_like(slope), zero),
            initial_slope=slope,
            low=LineSample(zero, zero, slope),
            high=LineSample(infinity, zero, zero),
            width=infinity,
            noise=noise,
            max_noise=max_noise,
            max_persistent_noise=max_persistent_noise,
            max_step_size=xp.asarray(max_step_size, slope.dtype),
            trial_count=xp.int32(0),
            repeat_count=xp.int32(0),
            outcome=xp.int32(SearchOutcome.RUNNING),
        )

    @property
    def is_running(self) -> Array:
        return self.outcome == SearchOutcome.RUNNING.value

    @property
    def is_accepted(self) -> Array:
        return self.outcome == SearchOutcome.ACCEPTED.value

    @property
    def noise_limit(self) -> Array:
        """The largest error in the value that any evidence can attribute to noise."""
        return xp.maximum(self.max_noise, self.max_persistent_noise)

    def compute_resolution(self, value: Array, eps: float) -> Array:
        """Return the smallest difference from `value` that exceeds rounding and noise."""
        return xp.maximum(self.noise, _RESOLUTION_IN_EPS * eps * xp.abs(value))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LineSearch(abc.ABC):
    """A rule for accepting a step size, and for choosing the next trial.

    As a `StepStrategy` it has no state, and searches along the feasible set's direction.

    Args:
        c1: The sufficient decrease parameter, between 0 and 0.5.
        max_steps: The number of evaluations after which a search fails.
    """

    restricts_step: ClassVar[bool] = False
    guarantees_curvature: ClassVar[bool]
    c1: float = 1e-4
    max_steps: int = 40

    def __post_init__(self) -> None:
        object.__setattr__(self, "c1", validation.validate_interval("c1", self.c1, 0, 0.5))
        max_steps = validation.validate_integer("max_steps", self.max_steps, 1)
        object.__setattr__(self, "max_steps", max_steps)

    @abc.abstractmethod
    def is_long_enough(self, bracket: BracketState, trial: LineSample, eps: float) -> Array:
        """Whether to accept a `trial` that has sufficient decrease."""

    @abc.abstractmethod
    def compute_next_step(self, bracket: BracketState, previous_low: LineSample) -> Array:
        """Return the next trial step, after a rejected trial has been added to `bracket`."""

    def get_line_search(self) -> LineSearch:
        return self

    def init_state(self, x: Vector, x_scale: Vector | None) -> None:
        return None

    def update_state(
        self, state: None, line: object, is_search: Array, x_scale: Vector | None, eps: float
    ) -> None:
        return None

    def compute_direction[H](
        self,
        state: None,
        feasible_set: FeasibleSet,
        hessian: HessianApproximation[H],
        hessian_state: H,
        x: Vector,
        gradient: Vector,
        x_scale: Vector | None,
    ) -> SearchDirection:
        return feasible_set.compute_direction(hessian, hessian_state, x, gradient)

    def record_trial(
        self, bracket: BracketState, initial_value: Array, value: Array, slope: Array, eps: float
    ) -> BracketState:
        """Accept or reject `bracket.trial_step`, where φ is `value` and φ′ is `slope`.

        Where φ(t) − φ(0) is below floating-point resolution, the trapezoid rule on the slopes
        replaces it. The Armijo test on that estimate is the approximate Wolfe test
        φ′(t) ≤ (2c₁ − 1)·φ′(0) of Hager and Zhang (2005).
        """
        step, initial_slope = bracket.trial_step, bracket.initial_slope
        is_finite = xp.isfinite(value) & xp.isfinite(slope)
        change = value - initial_value

        # An increase that the slopes cannot explain is noise, as from cancellation.
        resolution = bracket.compute_resolution(initial_value, eps)
        explained_change = 4 * step * xp.maximum(xp.abs(slope), xp.abs(initial_slope))
        is_noise = (change > xp.maximum(explained_change, resolution)) & (
            change < bracket.max_noise
        )
        # So is a repeated increase on a descending slope, as from an adaptive solver inside it.
        is_persistent = bracket.high.is_contradictory & (change > resolution) & (slope < 0)
        is_noise |= is_persistent & (
            xp.maximum(change, -initial_slope) < bracket.max_persistent_noise
        )
        noise = xp.where(is_noise, 2 * change, bracket.noise)
        bracket = dataclasses.replace(bracket, noise=noise, trial_count=bracket.trial_count + 1)

        resolution = bracket.compute_resolution(initial_value, eps)
        is_resolved = xp.abs(change) > resolution
        change = xp.where(is_resolved, change, step * (initial_slope + slope) / 2)
        trial = LineSample(
            step, xp.where(is_finite, change, xp.nan), xp.where(is_finite, slope, xp.nan)
        )
        max_change = xp.minimum(self.c1 * step * initial_slope, bracket.low.change + resolution)
        has_decreased = (initial_slope < 0) & (trial.change <= max_change)
        # A step that overshoots onto a plateau has no slope, like a minimizer. But the minimizer of
        # a quadratic gains half of t·φ′(0), and such a step gains only a sliver of it.
        is_flat = xp.maximum(xp.abs(slope), bracket.high.slope) <= -1e-6 * initial_slope
        is_small_gain = trial.change > 0.02 * step * initial_slope
        has_decreased &= ~(is_flat & is_small_gain & (bracket.low.step == 0))

        def reject_trial(bracket: BracketState) -> BracketState:
            is_too_short = has_decreased & (slope < 0)
            return self._reject_trial(bracket, trial, is_too_short, is_noise, is_resolved)

        is_blocked = (step >= bracket.max_step_size) & (slope < 0)
        is_accepted = has_decreased & (self.is_long_enough(bracket, trial, eps) | is_blocked)
        bracket = dataclasses.replace(bracket, outcome=xp.int32(SearchOutcome.ACCEPTED))
        return apply_if(~is_accepted, reject_trial, bracket)

    def _reject_trial(
        self,
        bracket: BracketState,
        trial: LineSample,
        is_too_short: Array,
        is_noise: Array,
        is_resolved: Array,
    ) -> BracketState:
        """Narrow `bracket` with a rejected `trial`, and choose the next step or fail."""
        low, high = bracket.low, bracket.high
        # When noise is first detected, it may also have caused the rejection of `high`.
        high = dataclasses.replace(high, step=xp.where(is_noise, xp.inf, high.step))
        replaced = select(is_too_short, low, high)
        is_repeat = (trial.slope == replaced.slope) & (
            (trial.change == replaced.change) | ~is_resolved
        )
        bracket = dataclasses.replace(
            bracket,
            low=select(is_too_short, trial, low),
            high=select(is_too_short, high, trial),
            repeat_count=bracket.repeat_count
            + (is_repeat & xp.isfinite(high.step)).astype(xp.int32),
        )
        step = xp.minimum(self.compute_next_step(bracket, low), bracket.max_step_size)
        can_continue = (
            (bracket.low.step < step)
            & (step < bracket.high.step)
            & (bracket.trial_count < self.max_steps)
            & (bracket.repeat_count < _MAX_REPEAT_COUNT)
        )
        outcome = xp.where(
            can_continue, xp.int32(SearchOutcome.RUNNING), xp.int32(SearchOutcome.FAILED)
        )
        return dataclasses.replace(
            bracket, trial_step=step, width=high.step - low.step, outcome=outcome
        )
