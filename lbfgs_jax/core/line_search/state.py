"""One line search in progress: its points and direction, around the scalars of `bracket.py`."""

import dataclasses
import math

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import select
from lbfgs_jax.backend.pytree import PyTree, pytree_dataclass
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.feasible_set.protocol import (
    FeasibleSet,
    SearchDirection,
    compute_hessian_direction,
)
from lbfgs_jax.core.line_search.bracket import BracketState, LineSearch, SearchOutcome

# The noise of a fit shrinks with its residuals, so the estimate decays in each iteration.
_NOISE_DECAY = 0.7
# The largest relative error inside an objective that counts as noise, not as a wrong gradient.
_MAX_MODEL_ERROR = 3e-3


@pytree_dataclass
class Point:
    """One evaluation of the objective.

    Attributes:
        x: The variables, in their own dtypes.
        value: The value that is minimized, with any L1 penalty, in the working dtype.
        gradient: The gradient of its smooth part, in the working dtype.
        aux: Arrays that the algorithm carries along without reading them.
        gradient_error: Bounds on the errors of an approximate gradient, or `None` if it is exact.
    """

    x: Vector
    value: Array
    gradient: Vector
    aux: PyTree = None
    gradient_error: Vector | None = None


@pytree_dataclass
class LineSearchState:
    """A search along x + t·d.

    Attributes:
        origin: The point at t = 0, without its `aux`.
        direction: d.
        hessian_direction: B·d, or `None` if d = −H·g.
        bracket: The scalars that choose the next t.
        best: The lowest finite point evaluated, to within rounding. The search ends there.
        step_size: t at `best`.
        slope: The directional derivative at `best`.
        is_unbounded: Whether the last value was near the most negative one of its dtype.
    """

    origin: Point
    direction: Vector
    hessian_direction: Vector | None
    bracket: BracketState
    best: Point
    step_size: Array
    slope: Array
    is_unbounded: Array

    @staticmethod
    def from_direction(
        origin: Point,
        search_direction: SearchDirection,
        slope: Array,
        noise: Array,
        total_decrease: Array,
        eps: float,
    ) -> LineSearchState:
        """Start at `origin`, where the solve has so far lowered the value by `total_decrease`."""
        magnitude = xp.abs(origin.value)
        max_noise = math.sqrt(eps) * xp.maximum(magnitude, total_decrease)
        # In a least-squares fit, a relative error δ in the model changes f by δ·√(f·(f₀ − f)).
        sensitivity = xp.sqrt(xp.minimum(magnitude, total_decrease)) * xp.sqrt(total_decrease)
        max_persistent_noise = _MAX_MODEL_ERROR * sensitivity
        return LineSearchState(
            origin=dataclasses.replace(origin, aux=None),
            direction=search_direction.direction,
            hessian_direction=search_direction.hessian_direction,
            bracket=BracketState.from_slope(
                slope, noise, max_noise, max_persistent_noise, search_direction.max_step_size
            ),
            best=origin,
            step_size=xp.zeros_like(slope),
            slope=slope,
            is_unbounded=xp.bool(False),
        )

    @property
    def has_moved(self) -> Array:
        return self.step_size > 0

    @property
    def decayed_noise(self) -> Array:
        """The noise estimate for the next search."""
        return _NOISE_DECAY * self.bracket.noise

    def compute_trial_point(self, feasible_set: FeasibleSet) -> Vector:
        """Return the point to evaluate next."""
        return feasible_set.compute_trial_point(
            self.origin.x, self.direction, self.bracket.trial_step
        )

    def record_trial(
        self,
        line_search: LineSearch,
        feasible_set: FeasibleSet,
        trial: Point,
        eps: float,
        *,
        is_first: Array | bool = False,
        is_last: Array | bool = False,
    ) -> LineSearchState:
        """Advance the search with the evaluation of `compute_trial_point`.

        `is_first` marks the initial point, which is always kept and ends the search. `is_last`
        says that the evaluation budget is spent.
        """
        # A NaN or infinite gradient component reaches the slope, even where the direction is 0.
        slope = feasible_set.compute_slope(self.origin.x, self.direction, trial.gradient)
        bracket = line_search.record_trial(self.bracket, self.origin.value, trial.value, slope, eps)

        resolution = bracket.compute_resolution(self.best.value, eps)
        increase = trial.value - self.best.value
        is_lower = (increase < 0) | (bracket.is_accepted & (increase <= resolution))
        is_best = is_lower & xp.isfinite(trial.value) & xp.isfinite(slope)
        is_unbounded = is_near_negative_overflow(trial.value)

        is_aborted = is_first | (bracket.is_running & (is_last | is_unbounded))
        outcome = xp.where(is_aborted, SearchOutcome.FAILED.value, bracket.outcome)
        return dataclasses.replace(
            self,
            bracket=dataclasses.replace(bracket, outcome=outcome),
            best=select(is_best | is_first, trial, self.best),
            step_size=xp.where(
                is_best & xp.logical_not(is_first), self.bracket.trial_step, self.step_size
            ),
            slope=xp.where(is_best, slope, self.slope),
            is_unbounded=is_unbounded & xp.logical_not(is_first),
        )

    def abort(self) -> LineSearchState:
        """End the search without moving."""
        bracket = dataclasses.replace(self.bracket, outcome=xp.int32(SearchOutcome.FAILED))
        return dataclasses.replace(self, bracket=bracket)

    def compute_predicted_curvature(self) -> Array:
        """Return dᵀBd."""
        if self.hessian_direction is None:
            return -self.bracket.initial_slope
        return vector.dot(self.direction, self.hessian_direction)

    def compute_hessian_step(self) -> Vector:
        """Return B·s for the step s to `best`."""
        return vector.scale(
            self.step_size, compute_hessian_direction(self.hessian_direction, self.origin.gradient)
        )

    def satisfies_curvature_condition(self, line_search: LineSearch) -> Array:
        """Whether the search has ensured sᵀy > 0. It cannot if a constraint blocked the step."""
        return line_search.guarantees_curvature & (self.step_size < self.bracket.max_step_size)

    def compute_decrease(self, eps: float) -> Array:
        """Return the decrease in value, estimated from the slope if it is below the resolution."""
        bracket, measured = self.bracket, self.origin.value - self.best.value
        predicted = xp.where(
            bracket.is_accepted, -bracket.trial_step * bracket.initial_slope / 2, 0
        )
        is_resolved = measured > bracket.compute_resolution(self.origin.value, eps)
        return xp.where(self.has_moved, xp.where(is_resolved, measured, predicted), 0)


def is_near_negative_overflow(value: Array) -> Array:
    """Whether `value` is so low that the objective counts as unbounded below."""
    return value < -(float(xp.finfo(value.dtype).max) ** 0.9)
