"""The line search on the merit function, with a second-order correction.

See Nocedal and Wright (2006), sections 15.5, 15.6 and 18.3.
"""

from typing import NamedTuple

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.sqp.algorithm import SQPAlgorithm
from lbfgs_jax.core.sqp.linearization import compute_violation
from lbfgs_jax.core.sqp.state import ArcSearch, ConstrainedPoint, SQPState

_MIN_BACKTRACKING_FACTOR, _MAX_BACKTRACKING_FACTOR = 0.05, 0.5
# A search fails if this many trials fail where the predicted change is within the noise.
_MAX_NOISY_TRIAL_COUNT = 3
# A constraint counts as linear along a step if its slope changes by less than this fraction.
_MAX_SLOPE_CHANGE = 0.05


class TrialOutcome(NamedTuple):
    """The result of one evaluation of a search. If no flag is set, the search backtracks.

    Attributes:
        is_finite: Whether all values and derivatives are finite.
        is_accepted: Whether the trial point is the next iterate.
        has_failed: Whether the search ends without a step.
        needs_correction: Whether the curvature of the constraints may have caused the rejection.
        next_step_size: The step size to backtrack to.
        constraint_error: The part of each constraint's change that its slopes do not explain.
    """

    is_finite: Array
    is_accepted: Array
    has_failed: Array
    needs_correction: Array
    next_step_size: Array
    constraint_error: Array


def compute_step(search: ArcSearch) -> Vector:
    """Return the step to the trial point. As a convex combination, it stays within the bounds."""
    return _interpolate_arc(search.step_size, search.direction, search.corrected_direction)


def compute_hessian_step(search: ArcSearch) -> Vector:
    """Return B times `compute_step(search)`."""
    return _interpolate_arc(
        search.step_size, search.hessian_direction, search.hessian_corrected_direction
    )


def assess_trial(algorithm: SQPAlgorithm, state: SQPState, trial: ConstrainedPoint) -> TrialOutcome:
    """Test `trial` for sufficient decrease of the merit function."""
    search, line_search, t = state.search, algorithm.base.line_search, state.search.step_size
    violation, new_violation = map(algorithm.compute_violation, (state.current, trial))
    change = algorithm.compute_merit(state, trial.point.value, new_violation)
    change -= algorithm.compute_merit(state, state.point.value, violation)

    step = compute_step(search)
    slope, row_slopes = _compute_slopes(algorithm, state, state.current, violation, step)
    new_slope, new_row_slopes = _compute_slopes(algorithm, state, trial, new_violation, step)
    # Without an inflection point, the change of a smooth function lies between its two slopes.
    row_changes = trial.constraints.values - state.current.constraints.values
    constraint_error = compute_violation(
        row_changes, xp.minimum(row_slopes, new_row_slopes), xp.maximum(row_slopes, new_row_slopes)
    )
    # Where the slopes differ, the step may be long enough to cross an inflection point.
    is_linear = xp.abs(new_row_slopes - row_slopes) < _MAX_SLOPE_CHANGE * xp.abs(row_slopes)
    constraint_error = xp.where(is_linear, constraint_error, 0)
    # A non-finite derivative reaches the slope, even where the step or the multiplier is 0.
    is_finite = xp.isfinite(trial.point.value + xp.sum(trial.constraints.values) + new_slope)
    is_finite &= vector.all_true(xp.isfinite, trial.point.gradient)

    # A step along negative curvature must gain more than noise. It is projected again, instead of
    # backtracking, because each length needs a correction of its own.
    is_escape = search.is_verifying & (state.verification.escape_count > 0)
    predicted = t * search.slope
    min_decrease = xp.where(is_escape, state.accuracy.min_escape_decrease, 0)
    is_sufficient = change < line_search.c1 * predicted - min_decrease
    # Where values cannot resolve the change, the trapezoid rule on the slopes does.
    is_infeasible = xp.abs(violation) > state.accuracy.max_violation
    has_less_violation = xp.any(is_infeasible) & xp.all(
        xp.abs(new_violation) <= xp.maximum(xp.abs(violation) / 2, state.accuracy.max_violation)
    )
    has_approximate_decrease = ~is_escape & (
        xp.maximum(-search.slope, change) <= state.accuracy.max_noise
    )
    has_approximate_decrease &= (slope + new_slope < 0) | has_less_violation
    has_moved = ~vector.all_true(xp.equal, trial.point.x, state.point.x)
    is_accepted = is_finite & has_moved & (is_sufficient | has_approximate_decrease)

    penalty = xp.sum(state.penalties * xp.abs(new_violation))
    needs_correction = is_finite & (search.trial_count == 0) & ~state.is_restoring
    is_violated = xp.any(xp.abs(new_violation) > state.accuracy.max_violation)
    needs_correction &= search.is_verifying | (is_violated & (penalty > change / 2))
    # The minimizer of the parabola with the predicted slope at 0 and the measured change at t.
    factor = xp.where(is_finite, predicted / (2 * (predicted - change)), 0.2)
    factor = xp.fmin(xp.fmax(factor, _MIN_BACKTRACKING_FACTOR), _MAX_BACKTRACKING_FACTOR)
    trial_count = search.trial_count + 1
    has_failed = ~has_moved | (trial_count >= line_search.max_steps)
    is_noise = xp.maximum(-predicted, change) <= state.accuracy.max_noise
    has_failed |= is_noise & (trial_count >= _MAX_NOISY_TRIAL_COUNT)
    has_failed |= is_escape & ~needs_correction
    return TrialOutcome(
        is_finite=is_finite,
        is_accepted=is_accepted,
        has_failed=has_failed & ~is_accepted,
        needs_correction=needs_correction & ~is_accepted & ~has_failed,
        next_step_size=t * factor,
        constraint_error=xp.abs(constraint_error),
    )


def _compute_slopes(
    algorithm: SQPAlgorithm,
    state: SQPState,
    point: ConstrainedPoint,
    violation: Array,
    step: Vector,
) -> tuple[Array, Array]:
    """Return the products of `step` with `algorithm.compute_gradient` and with J, at `point`."""
    row_slopes = point.constraints.multiply(step)
    slope = vector.dot(step, algorithm.mask_objective(state, point.point.gradient))
    return slope + xp.sum(state.compute_row_weights(violation) * row_slopes), row_slopes


def _interpolate_arc(t: Array, direction: Vector, corrected_direction: Vector) -> Vector:
    return vector.add_scaled(vector.scale(t * (1 - t), direction), t * t, corrected_direction)
