"""The tests for the end of a constrained solve. They apply to a feasible point."""

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import select
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.sqp import progress
from lbfgs_jax.core.sqp.algorithm import SQPAlgorithm
from lbfgs_jax.core.sqp.state import Phase, SQPState
from lbfgs_jax.core.status import Status, select_status

_MAX_FIRST_ORDER_CHANGE = 0.01
_MAX_TRUSTED_GROWTH = 1e3


def compute_kkt_residual(algorithm: SQPAlgorithm, state: SQPState) -> Vector:
    """Return the projected gradient of the Lagrangian, with only the active constraints."""
    constraints, multipliers = state.current.constraints, state.multipliers[0]
    slack = xp.abs(constraints.values - xp.where(multipliers > 0, algorithm.lower, algorithm.upper))
    is_active = slack <= state.accuracy.max_stalled_violation
    product = constraints.multiply_transposed(
        xp.where(is_active & ~state.is_restoring, multipliers, 0)
    )
    gradient = vector.subtract(state.point.gradient, product)
    return algorithm.base.feasible_set.project_gradient(state.point.x, gradient)


def check_step(
    algorithm: SQPAlgorithm, state: SQPState, step: Vector, decrease: Array
) -> tuple[Array, Array]:
    """Return the status by the caller's tolerances, and whether the point is to be verified."""
    is_candidate = (decrease <= state.accuracy.max_decrease) | state.accuracy.is_negligible(step)
    # After a second stall, a restart comes before the next verification.
    is_candidate |= state.progress.is_stalled & (state.progress.stall_count != 2)
    tolerances, point, cases = algorithm.tolerances, state.point, []
    if tolerances is None:
        return state.status, is_candidate
    if tolerances.gtol is not None:
        norm = vector.compute_inf_norm(compute_kkt_residual(algorithm, state))
        cases.append((norm <= tolerances.gtol, Status.GTOL))
    # Before its first update, H does not predict the distance to the solution.
    is_informative, is_stationary = state.hessian.count > 0, state.accuracy.is_negligible(step)
    if tolerances.ftol is not None:
        change = xp.maximum(decrease, state.progress.last_change)
        is_met = change <= tolerances.ftol * xp.maximum(xp.abs(point.value), 1)
        cases.append(((is_informative & is_met) | is_stationary, Status.FTOL))
    if (xtol := tolerances.xtol) is not None:
        is_short = lambda d, x: xp.abs(d) <= xtol * xp.maximum(xp.abs(x), 1)
        is_met = vector.all_true(is_short, step, point.x)
        cases.append(((is_informative & is_met) | is_stationary, Status.XTOL))
    status = select_status((state.is_restoring, Status.RUNNING), *cases)
    return status, is_candidate & state.is_restoring


def conclude_verification(algorithm: SQPAlgorithm, state: SQPState) -> SQPState:
    """End the solve if the measurements show no lower point, and otherwise search for it.

    Each failed attempt to obtain the measured decrease makes a larger one acceptable as noise.
    """
    measured, stall_count = state.verification, state.progress.stall_count
    noise = xp.where(stall_count > 1, state.accuracy.max_noise, state.accuracy.resolution)
    max_decrease = xp.maximum(10 * state.accuracy.max_decrease, xp.where(stall_count > 0, noise, 0))
    step = algorithm.base.hessian.apply_inverse(state.hessian, measured.hessian_step)
    is_minimum = (measured.decrease <= max_decrease) | state.accuracy.is_negligible(
        vector.scale(0.1, step)
    )
    state = progress.record_stall(state.enter_phase(Phase.PROJECT_STEP), ~is_minimum)
    return report_minimum(algorithm, state, is_minimum)


def report_minimum(algorithm: SQPAlgorithm, state: SQPState, is_minimum: Array) -> SQPState:
    """End the solve if `is_minimum`. During restoration, the minimum is that of the violation."""
    # No direction that a singular H has lost was measured. The gradient still shows it, but so does
    # that of an ill-conditioned minimum, so only a solve whose x has grown is restarted repeatedly.
    residual = vector.map_blocks(xp.abs, compute_kkt_residual(algorithm, state))
    scale = state.progress.value_range + state.accuracy.resolution / algorithm.base.eps
    # A step toward feasibility can climb onto a plateau at 0, where H and the scales are outdated.
    value = state.point.value
    is_plateau = (value > state.progress.initial_value) & (
        xp.abs(value) < state.accuracy.resolution
    )
    scale = xp.where(is_plateau, xp.abs(value), scale)
    is_first_attempt = (state.hessian.count > 0) & (state.progress.stall_count < 2)
    should_restart = vector.dot(residual, state.progress.x_scale) > _MAX_FIRST_ORDER_CHANGE * scale
    should_restart &= is_first_attempt | (
        progress.compute_growth(algorithm, state) > _MAX_TRUSTED_GROWTH
    )
    should_restart &= is_minimum & ~state.is_restoring
    state = select(should_restart, progress.record_stall(state, should_restart), state)
    state, is_minimum = (
        state.enter_phase(Phase.RESTART, should_restart),
        is_minimum & ~should_restart,
    )
    should_reset = is_minimum & ~state.is_restoring & progress.has_outdated_scales(state)
    state = state.enter_phase(Phase.RESET_SCALES, should_reset)
    is_minimum &= ~should_reset
    status = select_status(
        (~is_minimum, state.status),
        (~state.is_restoring, Status.CONVERGED),
        (~state.progress.is_infeasible, Status.RUNNING),
        (state.progress.was_feasible, Status.STALLED),
        # The squared violation has overflowed, so its minimum was not measured.
        (~xp.isfinite(state.accuracy.value_scale), Status.NON_FINITE),
        (xp.bool(True), Status.INFEASIBLE),
    )
    gap = xp.maximum(state.verification.decrease, state.accuracy.resolution)
    is_measured = is_minimum & ~state.is_restoring
    state = state.replace(status=status, optimality_gap=xp.where(is_measured, gap, xp.nan))
    return state.enter_phase(Phase.REMOVE_WEIGHTS, is_minimum)
