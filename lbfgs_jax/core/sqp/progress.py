"""Detect stalls, and recover from them by a restart or by a restoration of feasibility.

A restoration minimizes the infeasibility ½·Σ wᵢ·violationᵢ² with the same iteration. Its subproblem
is elastic, so it has a solution even if the linearized constraints are inconsistent. The weights
first remove the units of the constraints. If the minimum is not feasible, they become 1, so that
the point of least violation does not depend on where the restoration began.
"""

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import select
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.line_search.state import is_near_negative_overflow
from lbfgs_jax.core.sqp.accuracy import update_accuracy
from lbfgs_jax.core.sqp.algorithm import SQPAlgorithm
from lbfgs_jax.core.sqp.linearization import Linearization
from lbfgs_jax.core.sqp.state import Phase, Progress, SQPState
from lbfgs_jax.core.status import Status
from lbfgs_jax.core.termination import stall

_MAX_STALL_COUNT = 6
# Beyond this growth of x, rounding destroys H and exceeds the limits of the constraints.
_MAX_GROWTH = 1e20
_MAX_RESTORATION_COUNT = 20
# Each restoration ends with at most this fraction of its own and of every earlier infeasibility.
_RESTORATION_FACTOR = 0.01
# Limits on the squared norm of a column of the Jacobian, relative to the largest.
_MAX_SHRINKAGE = 1e4
_MIN_COLUMN_NORM, _MIN_INITIAL_COLUMN_NORM = 1e-20, 1e-4


def create_progress(x: Vector, constraint_count: int) -> Progress:
    """Return the record of a solve that has not been evaluated yet."""
    zero = xp.zeros((), vector.get_working_dtype(x))
    return Progress(
        initial_value=zero,
        initial_norm=vector.compute_inf_norm(vector.promote_dtype(x)),
        value_range=zero,
        max_abs_x=vector.full_like(x, 0),
        x_scale=vector.full_like(x, 0),
        constraint_scale=xp.zeros(constraint_count, zero.dtype),
        max_column_norms=vector.full_like(x, 0),
        best_value=zero + xp.inf,
        best_violation=xp.zeros(constraint_count, zero.dtype),
        constraint_error=xp.zeros(constraint_count, zero.dtype),
        constraint_noise=xp.zeros(constraint_count, zero.dtype),
        last_change=zero + xp.inf,
        min_decrease=zero + xp.inf,
        stalled_iteration_count=xp.int32(0),
        stall_count=xp.int32(0),
        is_stalled=xp.bool(False),
        cause=xp.int32(Status.STALLED),
        restoration_count=xp.int32(0),
        restoration_target=zero + xp.inf,
        was_feasible=xp.bool(False),
        is_infeasible=xp.bool(False),
        has_reset_scales=xp.bool(False),
    )


def is_feasible(algorithm: SQPAlgorithm, state: SQPState) -> Array:
    """Whether each violation is within the rounding error of its constraint."""
    has_stalled = state.progress.stall_count > 0
    limit = select(has_stalled, state.accuracy.max_stalled_violation, state.accuracy.max_violation)
    return xp.all(xp.abs(algorithm.compute_violation(state.current)) <= limit)


def compute_growth(algorithm: SQPAlgorithm, state: SQPState) -> Array:
    """Return the factor by which the norm of x has grown."""
    norm = vector.compute_inf_norm(algorithm.base.feasible_set.mask_frozen(state.point.x))
    return norm / xp.maximum(state.progress.initial_norm, 1)


def has_diverged(algorithm: SQPAlgorithm, state: SQPState) -> Array:
    """Whether x or −f has grown so much that the problem appears to be unbounded."""
    x, value = algorithm.base.feasible_set.mask_frozen(state.point.x), state.point.value
    is_near_overflow = stall.has_diverged(x) | is_near_negative_overflow(value)
    return (compute_growth(algorithm, state) > _MAX_GROWTH) | is_near_overflow


def record_iterate(algorithm: SQPAlgorithm, state: SQPState) -> SQPState:
    """Update the records for a new `state.current`."""
    progress, point, is_first = state.progress, state.point, state.is_in_phase(Phase.START)
    violation = algorithm.compute_violation(state.current)
    best_merit = algorithm.compute_merit(state, progress.best_value, progress.best_violation)
    merit = algorithm.compute_merit(state, point.value, violation)
    has_decreased = is_first | (merit < best_merit - 4 * state.accuracy.resolution)
    is_flatter = -state.search.slope < progress.min_decrease / 4
    count = xp.where(has_decreased | is_flatter, 0, progress.stalled_iteration_count + 1)
    is_stalled = count > 4 + (state.counts.nit - state.counts_at_refresh.nit) // 8
    initial_value = xp.where(is_first, point.value, progress.initial_value)
    progress = _record_scales(algorithm, state).replace(
        initial_value=initial_value,
        value_range=xp.maximum(progress.value_range, xp.abs(point.value - initial_value)),
        max_column_norms=vector.map_blocks(
            xp.fmax, progress.max_column_norms, _compute_column_norms(algorithm, state)
        ),
        best_value=xp.where(has_decreased, point.value, progress.best_value),
        best_violation=select(has_decreased, violation, progress.best_violation),
        constraint_error=xp.where(has_decreased, 0, progress.constraint_error),
        min_decrease=xp.where(
            has_decreased, xp.inf, xp.where(is_flatter, -state.search.slope, progress.min_decrease)
        ),
        stalled_iteration_count=count,
        stall_count=xp.where(has_decreased, 0, progress.stall_count),
        cause=xp.where(has_decreased, Status.STALLED.value, progress.cause),
    )
    return record_stall(state.replace(progress=progress), is_stalled)


def has_outdated_scales(state: SQPState) -> Array:
    """Whether f depends on a variable that is far below its largest recorded magnitude."""
    point, progress = state.point, state.progress
    effects = vector.map_blocks(
        lambda x, g, max_x: xp.where(_MAX_SHRINKAGE * xp.abs(x) < max_x, xp.abs(g * x), 0),
        *(vector.promote_dtype(point.x), point.gradient, progress.max_abs_x),
    )
    return ~progress.has_reset_scales & (vector.sum_elements(effects) > xp.abs(point.value) / 100)


def reset_scales(algorithm: SQPAlgorithm, state: SQPState) -> SQPState:
    """Restart with the records of a solve that begins at the current point."""
    progress = create_progress(state.point.x, len(state.penalties)).replace(
        initial_norm=state.progress.initial_norm, has_reset_scales=xp.bool(True)
    )
    state = state.replace(progress=progress, penalties=xp.zeros_like(state.penalties))
    return record_iterate(algorithm, state.enter_phase(Phase.START)).enter_phase(Phase.RESTART)


def record_constraint_error(state: SQPState, error: Array) -> SQPState:
    """Record the `error` of a trial. One that is too large for noise comes from curvature."""
    error = xp.where(error <= 4 * state.accuracy.max_constraint_noise, error, 0)
    error = xp.maximum(state.progress.constraint_error, error)
    return state.replace(progress=state.progress.replace(constraint_error=error))


def record_stall(state: SQPState, is_stalled: Array) -> SQPState:
    """Count a stall if `is_stalled`, and end the solve after too many."""
    progress = state.progress
    progress = progress.replace(
        stalled_iteration_count=xp.where(is_stalled, 0, progress.stalled_iteration_count),
        stall_count=progress.stall_count + is_stalled.astype(xp.int32),
        is_stalled=is_stalled,
    )
    is_exhausted = ~state.done & (progress.stall_count >= _MAX_STALL_COUNT)
    cause = xp.where(
        progress.is_infeasible & ~progress.was_feasible, Status.INFEASIBLE.value, progress.cause
    )
    return state.replace(progress=progress, status=xp.where(is_exhausted, cause, state.status))


def schedule_recovery(algorithm: SQPAlgorithm, state: SQPState, is_consistent: Array) -> SQPState:
    """Restart the Hessian approximation or, if that has not helped, start a restoration."""
    has_restarted = state.hessian.count == 0
    is_persistent = (state.hessian.count <= 1) | (state.progress.stall_count > 1)
    should_restore = ~is_feasible(algorithm, state) & ~state.is_restoring & is_persistent
    # A small violation that consistent steps cannot remove is noise, if a trial measured as much.
    violation = xp.abs(algorithm.compute_violation(state.current))
    limit = xp.minimum(4 * state.progress.constraint_error, state.accuracy.max_constraint_noise)
    is_noise = should_restore & is_consistent
    is_noise &= xp.all(violation <= xp.maximum(limit, state.accuracy.max_stalled_violation))
    noise = xp.maximum(state.progress.constraint_noise, xp.where(is_noise, 4 * violation, 0))
    state = state.replace(progress=state.progress.replace(constraint_noise=noise))
    should_restore &= ~is_noise
    state = record_stall(state, ~is_consistent & has_restarted & ~should_restore)
    return state.enter_phase(Phase.RESTART).enter_phase(Phase.SWITCH_MODE, should_restore)


def restart_hessian(algorithm: SQPAlgorithm, state: SQPState) -> SQPState:
    """Discard the curvature and the multipliers, and change the mode as `state.phase` says."""
    should_switch, is_infeasible = map(state.is_in_phase, (Phase.SWITCH_MODE, Phase.REMOVE_WEIGHTS))
    progress, violation = state.progress, algorithm.compute_violation(state.current)
    is_entering = should_switch & ~state.is_restoring
    is_first = is_entering & (progress.restoration_count == 0)
    weights = select(is_first, _compute_weights(state, violation), state.weights)
    state = state.replace(weights=xp.where(is_infeasible, 1, weights))
    target = xp.minimum(state.compute_infeasibility(violation), progress.restoration_target)
    switched = progress.replace(
        best_value=state.point.value,
        best_violation=violation,
        min_decrease=xp.full_like(target, xp.inf),
        stalled_iteration_count=xp.int32(0),
        stall_count=xp.int32(0),
        restoration_count=progress.restoration_count + is_entering.astype(xp.int32),
        restoration_target=xp.where(is_entering, _RESTORATION_FACTOR * target, target),
        is_infeasible=is_infeasible,
    )
    progress = select(should_switch | is_infeasible, switched, progress)
    progress = progress.replace(is_stalled=xp.bool(False))
    is_exhausted = progress.restoration_count > _MAX_RESTORATION_COUNT
    state = state.replace(
        multipliers=vector.full_like(state.multipliers, 0),
        penalties=xp.where(should_switch, 0, state.penalties),
        progress=progress,
        is_restoring=state.is_restoring ^ should_switch,
        status=xp.where(is_exhausted, Status.STALLED.value, state.status),
    )
    # Successive failures try other scales of the variables: the Jacobian's, the learned, the given.
    base, attempt = algorithm.base, progress.stall_count % 3
    given_scale = base.compute_initial_scale(state.point.x)
    scale = select(attempt == 1, base.hessian.estimate_inverse_diagonal(state.hessian), given_scale)
    scale = select(attempt == 0, _compute_column_scale(state, given_scale), scale)
    gradient = algorithm.compute_gradient(state, state.current, violation)
    gradient = base.feasible_set.project_gradient(state.point.x, gradient)
    hessian = base.hessian.restart(state.hessian, scale, state.point.x, gradient)
    state = update_accuracy(algorithm, state.replace(hessian=hessian))
    return state.enter_phase(Phase.COMPUTE_STEP)


def _record_scales(algorithm: SQPAlgorithm, state: SQPState) -> Progress:
    """Record the scales of x and of the constraints, which only a new iterate changes."""
    abs_x, eps = vector.map_blocks(xp.abs, vector.promote_dtype(state.point.x)), algorithm.base.eps
    max_abs_x = vector.map_blocks(xp.maximum, state.progress.max_abs_x, abs_x)
    # The norm of x limits the floor, so that a distant start does not loosen the tolerances.
    norm = vector.compute_inf_norm(abs_x)
    x_scale = vector.map_blocks(
        lambda x, max_x: xp.maximum(x, xp.clip(norm, eps**0.5 * max_x, max_x) / 100),
        *(abs_x, max_abs_x),
    )
    constraints = state.current.constraints.compute_abs()
    return state.progress.replace(
        max_abs_x=max_abs_x,
        x_scale=x_scale,
        constraint_scale=constraints.values + constraints.multiply(x_scale),
    )


def _compute_column_norms(algorithm: SQPAlgorithm, state: SQPState) -> Vector:
    """Return the squared norms of the columns of J and g, relative to the largest.

    They are zero for a variable that no constraint depends on.
    """
    scale, constraints = (
        algorithm.base.compute_initial_scale(state.point.x),
        state.current.constraints,
    )
    squares = Linearization(constraints.values, vector.map_blocks(xp.square, constraints.jacobian))
    row_norms = squares.multiply(scale)
    columns = squares.multiply_transposed(xp.where(row_norms > 0, 1 / row_norms, 0))
    gradient = vector.map_blocks(xp.square, vector.normalize(state.point.gradient))
    return vector.map_blocks(
        lambda column, g: xp.where(column > 0, xp.maximum(column, g), 0),
        *(vector.normalize(vector.multiply(v, scale)) for v in (columns, gradient)),
    )


def _compute_column_scale(state: SQPState, given_scale: Vector) -> Vector:
    """Return the diagonal of H that equilibrates the largest columns so far (Moré 1978)."""
    # At the start, only a large ratio is evidence of other units.
    is_start = (state.counts.nit == state.counts_at_refresh.nit) & (
        state.progress.restoration_count == 0
    )
    reference = xp.where(is_start, _MIN_INITIAL_COLUMN_NORM, 1)
    return vector.map_blocks(
        lambda norm, scale: xp.where(
            norm > 0, scale / xp.clip(norm / reference, _MIN_COLUMN_NORM, 1), scale
        ),
        *(state.progress.max_column_norms, given_scale),
    )


def _compute_weights(state: SQPState, violation: Array) -> Array:
    """Return the weights for which a violation counts as the distance to its constraint."""
    norms = state.current.constraints.compute_abs().multiply(vector.full_like(state.point.x, 1))
    # Where a gradient vanishes, the distance is taken to be the magnitude of x.
    distance = xp.maximum(vector.compute_inf_norm(vector.promote_dtype(state.point.x)), 1)
    weights = 1 / xp.square(norms + xp.abs(violation) / distance)
    return xp.where(xp.isfinite(weights) & (weights > 0), weights, 1)
