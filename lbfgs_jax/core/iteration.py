"""The quasi-Newton iteration, as a state machine that never calls the objective.

An executor repeats three calls:

1. `compute_trial_point` returns the point to evaluate.
2. `record_evaluation` advances the line search with the value and gradient there.
3. Once the line search has ended, `finish_iteration` updates the Hessian approximation, tests for
   termination and starts the next line search.
"""

import dataclasses
import functools

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import apply_if, apply_rarely, select
from lbfgs_jax.backend.pytree import PyTree
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.algorithm import Algorithm
from lbfgs_jax.core.feasible_set.protocol import SearchDirection
from lbfgs_jax.core.hessian.protocol import HessianState
from lbfgs_jax.core.hessian.secant_pair import SecantPair
from lbfgs_jax.core.line_search.state import LineSearchState, Point
from lbfgs_jax.core.state import Counts, IterationState
from lbfgs_jax.core.status import Status, is_running, select_status
from lbfgs_jax.core.termination.protocol import TerminationContext
from lbfgs_jax.core.termination.stall import StallState, has_diverged
from lbfgs_jax.core.trace import TraceBuffer


def init_state[H: HessianState, S, T](
    algorithm: Algorithm[H, S, T],
    x: Vector,
    aux: PyTree,
    trace_length: int,
    warm_start: IterationState[H, S, object] | None = None,
    has_gradient_error: bool = False,
) -> IterationState[H, S, T]:
    """Return a state whose first trial point is `x`, with the curvature of `warm_start`."""
    x, dtype = algorithm.feasible_set.project(x), vector.get_working_dtype(x)
    zero, zeros = xp.zeros((), dtype), vector.full_like(x, 0)
    if warm_start is None:
        hessian_state, total_decrease = algorithm.init_hessian(x), zero
    else:
        hessian_state, total_decrease = warm_start.hessian, warm_start.stall.total_decrease
    # No step is taken along this direction. It makes the first slope NaN if x is not finite.
    search_direction = SearchDirection(
        algorithm.feasible_set.mask_frozen(vector.subtract(x, x)),
        zeros if algorithm.stores_hessian_direction else None,
    )
    origin = Point(x, zero + xp.inf, zeros, aux, zeros if has_gradient_error else None)
    return IterationState(
        line=LineSearchState.from_direction(
            origin, search_direction, zero + xp.nan, zero, total_decrease, algorithm.eps
        ),
        hessian=hessian_state,
        step_strategy=algorithm.step_strategy.init_state(x, algorithm.x_scale),
        termination=algorithm.termination.init_state(x, algorithm.x_scale),
        stall=StallState.create(total_decrease),
        counts=Counts(xp.int32(0), xp.int32(0)),
        counts_at_refresh=Counts(xp.int32(0), xp.int32(0)),
        status=select_status((~algorithm.is_valid, Status.INVALID_INPUT)),
        trace=TraceBuffer.create_empty(trace_length, dtype) if trace_length else None,
    )


def resume_state[H: HessianState, S, T](
    algorithm: Algorithm[H, S, T], state: IterationState[H, S, T]
) -> IterationState[H, S, T]:
    """Clear the status of a solve that spent a smaller budget than that of `algorithm`."""
    is_budget_exhausted = (state.status == Status.MAXITER.value) | (
        state.status == Status.MAXFUN.value
    )
    counts, start = state.counts, state.counts_at_refresh
    has_budget = (counts.nit - start.nit < algorithm.budget.nit) & (
        counts.nfev - start.nfev < algorithm.budget.nfev
    )
    status = xp.where(is_budget_exhausted & has_budget, Status.RUNNING.value, state.status)
    return dataclasses.replace(state, status=status)


def compute_trial_point(algorithm: Algorithm, line: LineSearchState) -> Vector:
    """Return the point to evaluate next."""
    return line.compute_trial_point(algorithm.feasible_set)


def record_evaluation[H: HessianState, S, T](
    algorithm: Algorithm[H, S, T], state: IterationState[H, S, T], trial: Point
) -> IterationState[H, S, T]:
    """Advance the line search with `trial`. This changes only `line` and `counts`."""
    evaluation_count = state.counts.nfev - state.counts_at_refresh.nfev
    line = state.line.record_trial(
        algorithm.line_search,
        algorithm.feasible_set,
        trial,
        algorithm.eps,
        is_first=evaluation_count == 0,
        is_last=evaluation_count + 1 >= algorithm.budget.nfev,
    )
    line = select(algorithm.termination.is_probing(state.termination), state.line.abort(), line)
    counts = Counts(state.counts.nit, state.counts.nfev + 1)
    return dataclasses.replace(state, line=line, counts=counts)


def advance_state[H: HessianState, S, T](
    algorithm: Algorithm[H, S, T], state: IterationState[H, S, T], trial: Point
) -> IterationState[H, S, T]:
    """Record `trial`, and finish the iteration if that ends its line search."""
    return finish_iteration_if_due(algorithm, record_evaluation(algorithm, state, trial), trial)


def finish_iteration_if_due[H: HessianState, S, T](
    algorithm: Algorithm[H, S, T], state: IterationState[H, S, T], trial: Point
) -> IterationState[H, S, T]:
    """Finish the iteration if `trial`, which has been recorded, ended its line search."""
    finish = functools.partial(finish_iteration, algorithm, trial=trial)
    return apply_if(~state.line.bracket.is_running, finish, state)


def finish_iteration[H: HessianState, S, T](
    algorithm: Algorithm[H, S, T], state: IterationState[H, S, T], trial: Point
) -> IterationState[H, S, T]:
    """Process a line search that has ended with `trial`, and start the next one."""
    line, point, eps = state.line, state.line.best, algorithm.eps
    counts = Counts(state.counts.nit + line.has_moved.astype(xp.int32), state.counts.nfev)
    iteration_count = counts.nit - state.counts_at_refresh.nit
    evaluation_count = counts.nfev - state.counts_at_refresh.nfev
    is_first = evaluation_count == 1
    is_search = ~is_first & ~algorithm.termination.is_probing(state.termination)

    hessian_state = algorithm.update_hessian(
        state.hessian,
        _build_secant_pair(algorithm, line, is_search),
        line.compute_hessian_step(),
        should_damp=is_search & ~line.satisfies_curvature_condition(algorithm.line_search),
    )
    stall = state.stall.update(line, is_search, iteration_count, eps)

    should_restart = algorithm.termination.should_restart(state.termination, stall)
    restart = lambda old: algorithm.restart_hessian(old, point.x, point.gradient, stall.stall_count)
    hessian_state = apply_rarely(
        should_restart | (is_first & (hessian_state.count == 0)), restart, hessian_state
    )

    strategy, x_scale = algorithm.step_strategy, algorithm.x_scale
    strategy_state = select(
        is_first | should_restart,
        strategy.init_state(point.x, x_scale),
        strategy.update_state(state.step_strategy, line, is_search, x_scale, eps),
    )
    search_direction = algorithm.compute_direction(
        strategy_state, hessian_state, point.x, point.gradient
    )
    slope = algorithm.feasible_set.compute_slope(
        point.x, search_direction.direction, point.gradient
    )
    budget_status = select_status(
        (evaluation_count >= algorithm.budget.nfev, Status.MAXFUN),
        (iteration_count >= algorithm.budget.nit, Status.MAXITER),
    )
    context = TerminationContext(
        line=line,
        trial=trial,
        is_search=is_search,
        is_budget_exhausted=~is_running(budget_status),
        stall=stall,
        iteration_count=iteration_count,
        feasible_set=algorithm.feasible_set,
        apply_inverse_hessian=functools.partial(algorithm.hessian.apply_inverse, hessian_state),
        estimate_inverse_diagonal=lambda: algorithm.hessian.estimate_inverse_diagonal(
            hessian_state
        ),
        eps=eps,
    )
    result = algorithm.termination.test(state.termination, context, search_direction, slope)

    is_divergent = apply_rarely(
        stall.is_stalled,
        lambda _: has_diverged(algorithm.feasible_set.mask_frozen(point.x)),
        xp.bool(False),
    )
    status = select_status(
        (line.is_unbounded | is_divergent, Status.UNBOUNDED),
        (is_first & xp.isnan(line.bracket.high.slope), Status.NON_FINITE),
        (~is_running(result.status), result.status),
        (xp.bool(True), budget_status),
    )
    trace = state.trace
    if trace is not None:
        gradient = algorithm.feasible_set.project_gradient(point.x, point.gradient)
        trace = trace.record_line(iteration_count, line, gradient, counts.nfev)
    # The noise shrinks only with the value.
    noise = xp.where(stall.best_value == point.value, line.decayed_noise, stall.noise)
    noise = xp.maximum(noise, algorithm.termination.get_value_error(result.state))
    return IterationState(
        line=LineSearchState.from_direction(
            point,
            result.search_direction,
            result.slope,
            noise,
            stall.total_decrease,
            eps,
        ),
        hessian=hessian_state,
        step_strategy=strategy_state,
        termination=result.state,
        stall=stall,
        counts=counts,
        counts_at_refresh=state.counts_at_refresh,
        status=status,
        trace=trace,
    )


def _build_secant_pair(algorithm: Algorithm, line: LineSearchState, is_search: Array) -> SecantPair:
    """Return the pair for the step to `line.best`.

    s is the step before rounding. A variable whose step is below floating-point resolution then
    appears to have no curvature, so the update lengthens that step until it has an effect. It also
    lets sᵀy be computed from the two slopes.
    """
    t = line.step_size
    sy = t * (line.slope - line.bracket.initial_slope)
    return SecantPair(
        s=vector.scale(t, line.direction),
        y=vector.subtract(line.best.gradient, line.origin.gradient),
        sy=sy,
        sbs=xp.where(is_search, t * line.compute_predicted_curvature() * t, sy),
        gradient=line.best.gradient,
        is_constrained=algorithm.feasible_set.is_constrained,
    )
