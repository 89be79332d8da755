"""Solve a quadratic subproblem at the current point, and decide what follows from its step."""

from typing import NamedTuple

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import apply_if, select
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.sqp import progress, termination, verification
from lbfgs_jax.core.sqp.accuracy import update_accuracy
from lbfgs_jax.core.sqp.algorithm import SQPAlgorithm
from lbfgs_jax.core.sqp.kkt_system import Rows
from lbfgs_jax.core.sqp.linearization import compute_violation
from lbfgs_jax.core.sqp.quadratic_program import (
    QuadraticProgram,
    bound_row_errors,
    compute_step_norm,
    estimate_row_norms,
    solve_quadratic_program,
)
from lbfgs_jax.core.sqp.state import ArcSearch, ConstrainedPoint, Phase, SQPState

# A penalty must exceed its multiplier for the merit function to have the same minimum.
_PENALTY_FACTOR = 1.1
# A step is consistent if it leaves at most this fraction of the change that it makes in each row.
_MAX_RESIDUAL_FRACTION = 1e-3


class Solution(NamedTuple):
    """The result of a subproblem.

    Attributes:
        step: d.
        hessian_step: B·d.
        multipliers: λ.
        is_consistent: Whether d is finite and satisfies the linearized constraints.
    """

    step: Vector
    hessian_step: Vector
    multipliers: Rows
    is_consistent: Array


def run_subproblem(algorithm: SQPAlgorithm, trial: ConstrainedPoint, state: SQPState) -> SQPState:
    """Solve the subproblem of `state.phase`. `trial` is the last evaluation."""
    is_new_step = state.is_in_phase(Phase.COMPUTE_STEP)
    solution = _solve_subproblem(algorithm, state, trial)
    search = apply_if(
        state.is_in_phase(Phase.CORRECT_STEP),
        lambda _: _correct_search(state.search, solution),
        _start_search(state, solution),
    )
    state = state.replace(search=search).enter_phase(Phase.SEARCH)
    assess_step = lambda state: update_accuracy(algorithm, _assess_step(algorithm, state, solution))
    return apply_if(is_new_step, assess_step, state)


def _solve_subproblem(
    algorithm: SQPAlgorithm, state: SQPState, trial: ConstrainedPoint
) -> Solution:
    system, constraints, search = (
        algorithm.build_system(state),
        state.current.constraints,
        state.search,
    )
    is_correction = state.is_in_phase(Phase.CORRECT_STEP)
    # The correction replaces c(x) by c(x + d) − J·d.
    correct_values = lambda _: trial.constraints.values - constraints.multiply(search.direction)
    values = apply_if(is_correction, correct_values, constraints.values)
    lower, upper = algorithm.compute_step_limits(state.point.x, values)

    # With q = Aᵀλ − B·d, the step is d unless a constraint blocks it.
    is_projection = state.is_in_phase(Phase.PROJECT_STEP) | (is_correction & search.is_verifying)
    compute_projection_term = lambda _: vector.subtract(
        system.multiply_transposed(state.multipliers),
        verification.get_hessian_step(state.verification),
    )
    gradient = algorithm.mask_objective(state, state.point.gradient)
    linear_term = apply_if(is_projection, compute_projection_term, gradient)
    bound_tolerance = (
        vector.scale(algorithm.base.eps, state.progress.x_scale) if algorithm.has_bounds else ()
    )
    program = QuadraticProgram(system, lower, upper, (state.accuracy.rounding, *bound_tolerance))
    step, multipliers = solve_quadratic_program(program, linear_term, state.multipliers)
    step = algorithm.base.feasible_set.mask_frozen(step)

    residual = compute_violation(constraints.multiply(step), lower[0], upper[0])
    change = constraints.compute_abs().multiply(vector.map_blocks(xp.abs, step))
    violation = xp.abs(compute_violation(values, algorithm.lower, algorithm.upper))
    rounding = bound_row_errors(
        system, estimate_row_norms(system), step, compute_step_norm(system, step)
    )[0]
    max_residual = (
        state.accuracy.max_stalled_violation
        + 8 * rounding
        + xp.where(
            violation > state.accuracy.max_stalled_violation,
            xp.minimum(_MAX_RESIDUAL_FRACTION * change, violation / 2),
            _MAX_RESIDUAL_FRACTION * change,
        )
    )
    hessian_step = vector.subtract(system.multiply_transposed(multipliers), linear_term)
    is_consistent = state.is_restoring | xp.all(xp.abs(residual) <= max_residual)
    is_consistent &= xp.isfinite(vector.dot(step, hessian_step))
    return Solution(step, hessian_step, multipliers, is_consistent)


def _start_search(state: SQPState, solution: Solution) -> ArcSearch:
    """The slope is that of a verification's step. `_assess_step` replaces it for other steps."""
    measured = state.verification
    slope = -xp.where(measured.escape_count > 0, measured.escape_decrease, 2 * measured.decrease)
    step = select(solution.is_consistent, solution.step, vector.full_like(solution.step, 0))
    return ArcSearch(
        direction=step,
        corrected_direction=step,
        hessian_direction=solution.hessian_step,
        hessian_corrected_direction=solution.hessian_step,
        step_size=xp.ones_like(slope),
        slope=slope,
        trial_count=xp.int32(0),
        is_verifying=state.is_in_phase(Phase.PROJECT_STEP),
    )


def _correct_search(search: ArcSearch, solution: Solution) -> ArcSearch:
    """Try the full step again with its correction, unless that is longer than the step."""
    correction = vector.subtract(solution.step, search.direction)
    is_short = vector.compute_norm(correction) <= vector.compute_norm(search.direction)
    corrected = search.replace(
        corrected_direction=solution.step,
        hessian_corrected_direction=solution.hessian_step,
        step_size=xp.ones_like(search.step_size),
    )
    return select(solution.is_consistent & is_short, corrected, search)


def _assess_step(algorithm: SQPAlgorithm, state: SQPState, solution: Solution) -> SQPState:
    """Adopt the multipliers of a quasi-Newton step, and test for termination."""
    step, constraints = solution.step, state.current.constraints
    multipliers = select(solution.is_consistent, solution.multipliers, state.multipliers)
    # Powell's (1978) weights follow the multipliers up at once, and down slowly.
    required = _PENALTY_FACTOR * xp.abs(multipliers[0])
    penalties = xp.maximum(required, (required + state.penalties) / 2)

    violation, change = algorithm.compute_violation(state.current), constraints.multiply(step)
    objective_slope = vector.dot(state.point.gradient, step)
    slope = xp.where(
        state.is_restoring,
        xp.sum(state.weights * violation * change),
        objective_slope - xp.sum(penalties * xp.abs(violation)),
    )
    # −gᵀd = dᵀBd − λᵀA·d, but without the rounding errors of the active constraints.
    slack = xp.maximum(xp.abs(change) - state.accuracy.max_stalled_violation, 0)
    complementarity = xp.where(state.is_restoring, 0, xp.sum(xp.abs(multipliers[0]) * slack))
    if algorithm.has_bounds:
        complementarity += xp.abs(vector.dot(multipliers[1:], step))
    decrease = xp.abs(vector.dot(step, solution.hessian_step)) + complementarity
    decrease = xp.where(state.is_restoring, xp.abs(slope), decrease)

    state = state.replace(
        multipliers=multipliers,
        penalties=penalties,
        search=state.search.replace(slope=xp.minimum(slope, -decrease / 2)),
    )
    is_feasible = progress.is_feasible(algorithm, state)
    is_testable = solution.is_consistent & (is_feasible | state.is_restoring)
    status, is_candidate = termination.check_step(algorithm, state, step, decrease)
    # The verification takes the constraints with a multiplier to be active.
    should_verify = is_testable & is_candidate & (complementarity <= state.accuracy.max_noise)
    state = state.replace(
        status=xp.where(is_testable, status, state.status),
        penalties=select(should_verify, required, penalties),
    ).enter_phase(Phase.PREPARE_PROBE, should_verify)
    reset_verification = lambda old: verification.create_verification(step, old.reduction)
    state = state.replace(
        verification=apply_if(should_verify, reset_verification, state.verification)
    )
    needs_recovery = (
        ~state.done & ~should_verify & (state.progress.is_stalled | ~solution.is_consistent)
    )
    start_recovery = lambda state: progress.schedule_recovery(
        algorithm, state, solution.is_consistent
    )
    return apply_if(needs_recovery, start_recovery, state)
