"""The SQP iteration, as a state machine that never calls the objective or the constraints.

An executor evaluates both at `compute_trial_point`, and passes the result to `advance_state`.
"""

import dataclasses
import functools

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import apply_if, select, while_loop
from lbfgs_jax.backend.pytree import PyTree
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.hessian import history_buffer
from lbfgs_jax.core.hessian.protocol import HessianState
from lbfgs_jax.core.hessian.secant_pair import SecantPair, damp_pair
from lbfgs_jax.core.line_search.state import Point
from lbfgs_jax.core.sqp import progress, search, termination, verification
from lbfgs_jax.core.sqp.accuracy import update_accuracy
from lbfgs_jax.core.sqp.algorithm import SQPAlgorithm
from lbfgs_jax.core.sqp.linearization import Linearization
from lbfgs_jax.core.sqp.state import ArcSearch, ConstrainedPoint, Phase, SQPState
from lbfgs_jax.core.sqp.subproblem import run_subproblem
from lbfgs_jax.core.state import Counts
from lbfgs_jax.core.status import Status, select_status
from lbfgs_jax.core.trace import TraceBuffer

# A shorter step from an infeasible point shows that the linearized constraints are nearly
# inconsistent.
_MIN_INFEASIBLE_STEP_SIZE = 1e-2


def init_state(
    algorithm: SQPAlgorithm,
    x: Vector,
    aux: PyTree,
    trace_length: int,
    hessian_state: HessianState | None = None,
) -> SQPState:
    """Return a state whose first trial point is `x`, with the curvature of `hessian_state`."""
    base, count = algorithm.base, len(algorithm.lower)
    x, dtype = base.feasible_set.project(x), vector.get_working_dtype(x)
    zero, zeros, zero_rows = xp.zeros((), dtype), vector.full_like(x, 0), xp.zeros(count, dtype)
    constraints = Linearization(zero_rows, history_buffer.create_zeros(count, x, dtype))
    lower, upper = algorithm.lower, algorithm.upper
    is_valid = base.is_valid & xp.all((lower <= upper) & (lower < xp.inf) & (upper > -xp.inf))
    state = SQPState(
        current=ConstrainedPoint(Point(x, zero + xp.inf, zeros, aux), constraints),
        multipliers=(zero_rows, *(zeros if algorithm.has_bounds else ())),
        penalties=zero_rows,
        weights=zero_rows + 1,
        hessian=base.init_hessian(x) if hessian_state is None else hessian_state,
        search=ArcSearch(
            direction=zeros,
            corrected_direction=zeros,
            hessian_direction=zeros,
            hessian_corrected_direction=zeros,
            step_size=zero,
            slope=zero,
            trial_count=xp.int32(0),
            is_verifying=xp.bool(False),
        ),
        verification=verification.create_verification(x, algorithm.create_reduction(dtype)),
        progress=progress.create_progress(x, count),
        accuracy=None,  # type: ignore[arg-type]
        phase=xp.int32(Phase.START),
        is_restoring=xp.bool(False),
        optimality_gap=zero + xp.nan,
        counts=Counts(xp.int32(0), xp.int32(0)),
        counts_at_refresh=Counts(xp.int32(0), xp.int32(0)),
        status=select_status((~is_valid, Status.INVALID_INPUT)),
        trace=TraceBuffer.create_empty(trace_length, dtype) if trace_length else None,
    )
    return update_accuracy(algorithm, state)


def compute_trial_point(algorithm: SQPAlgorithm, state: SQPState) -> Vector:
    """Return the point to evaluate next, which is within the bounds."""
    step = apply_if(
        state.is_in_phase(Phase.PROBE),
        lambda _: verification.compute_probe_step(algorithm, state),
        search.compute_step(state.search),
    )
    one = xp.ones_like(state.search.step_size)
    return algorithm.base.feasible_set.compute_trial_point(state.point.x, step, one)


def advance_state(algorithm: SQPAlgorithm, state: SQPState, trial: ConstrainedPoint) -> SQPState:
    """Record `trial`, and do all the work that comes before the next evaluation."""
    previous, is_probe = state, state.is_in_phase(Phase.PROBE)
    state = state.replace(counts=Counts(state.counts.nit, state.counts.nfev + 1))
    state = apply_if(is_probe, functools.partial(_record_probe, algorithm, trial), state)
    state = apply_if(~is_probe, functools.partial(_record_trial, algorithm, trial), state)

    def run_phase(state: SQPState) -> SQPState:
        reset_scales = functools.partial(progress.reset_scales, algorithm)
        state = apply_if(state.is_in_phase(Phase.RESET_SCALES), reset_scales, state)
        is_restart = state.is_in_phase(Phase.RESTART, Phase.SWITCH_MODE, Phase.REMOVE_WEIGHTS)
        state = apply_if(is_restart, functools.partial(progress.restart_hessian, algorithm), state)
        is_subproblem = state.is_in_phase(
            Phase.COMPUTE_STEP, Phase.CORRECT_STEP, Phase.PROJECT_STEP
        )
        state = apply_if(is_subproblem, functools.partial(run_subproblem, algorithm, trial), state)
        should_prepare = state.is_in_phase(Phase.PREPARE_PROBE)
        return apply_if(should_prepare, functools.partial(_prepare_probe, algorithm), state)

    state = while_loop(
        lambda state: ~state.done & ~state.is_in_phase(Phase.SEARCH, Phase.PROBE), run_phase, state
    )

    budget, iteration_count = algorithm.base.budget, state.counts.nit - state.counts_at_refresh.nit
    status = select_status(
        (state.done, state.status),
        (state.counts.nfev - state.counts_at_refresh.nfev >= budget.nfev, Status.MAXFUN),
        ((iteration_count >= budget.nit) & ~state.is_in_phase(Phase.PROBE), Status.MAXITER),
    )
    trace = state.trace
    if trace is not None:
        trace = trace.record_step(
            iteration_count,
            previous.point.x,
            state.point,
            state.counts.nit > previous.counts.nit,
            termination.compute_kkt_residual(algorithm, state),
            state.counts.nfev,
        )
    return state.replace(status=status, trace=trace)


def _record_probe(algorithm: SQPAlgorithm, trial: ConstrainedPoint, state: SQPState) -> SQPState:
    measured = verification.record_probe(algorithm, state, trial)
    is_measured = ~state.verification.needs_base
    state = state.replace(verification=measured).enter_phase(Phase.PREPARE_PROBE, is_measured)
    return state.enter_phase(Phase.PROJECT_STEP, measured.escape_count > 0)


def _prepare_probe(algorithm: SQPAlgorithm, state: SQPState) -> SQPState:
    measured, needs_probe = verification.prepare_probe(algorithm, state)
    state = state.replace(verification=measured).enter_phase(Phase.PROBE)
    conclude = functools.partial(termination.conclude_verification, algorithm)
    return apply_if(~needs_probe, conclude, state)


def _record_trial(algorithm: SQPAlgorithm, trial: ConstrainedPoint, state: SQPState) -> SQPState:
    """Accept the initial point or a trial of the search, or else continue or end the search."""
    is_first = state.is_in_phase(Phase.START)
    outcome = search.assess_trial(algorithm, state, trial)
    state = progress.record_constraint_error(state, outcome.constraint_error)
    is_accepted = is_first | outcome.is_accepted
    reject = functools.partial(_reject_trial, algorithm, outcome)
    state = apply_if(is_accepted, functools.partial(_accept_trial, algorithm, trial), state)
    state = apply_if(~is_accepted, reject, state)
    is_finite = outcome.is_finite & vector.all_true(xp.isfinite, trial.point.x)
    return state.replace(
        status=xp.where(is_first & ~is_finite, Status.NON_FINITE.value, state.status)
    )


def _reject_trial(
    algorithm: SQPAlgorithm, outcome: search.TrialOutcome, state: SQPState
) -> SQPState:
    arc, measured, has_failed = state.search, state.verification, outcome.has_failed
    is_failed_escape = has_failed & arc.is_verifying & (measured.escape_count > 0)
    measured = select(
        is_failed_escape, verification.prepare_next_escape(measured, state.accuracy), measured
    )
    should_retry = is_failed_escape & (measured.escape_count > 0)
    is_final = has_failed & ~is_failed_escape
    cause = select_status(
        (~is_final, state.progress.cause),
        (~outcome.is_finite, Status.NON_FINITE),
        (-arc.slope > state.accuracy.max_noise, Status.LINE_SEARCH_FAILED),
        (xp.bool(True), state.progress.cause),
    )
    state = state.replace(
        search=arc.replace(step_size=outcome.next_step_size, trial_count=arc.trial_count + 1),
        verification=measured,
        progress=state.progress.replace(cause=cause),
    )
    state = state.enter_phase(Phase.CORRECT_STEP, outcome.needs_correction)
    # Constraints without a multiplier can block an escape. Other directions may still descend.
    state = state.enter_phase(Phase.PREPARE_PROBE, is_failed_escape)
    state = state.enter_phase(Phase.PROJECT_STEP, should_retry)
    state = state.enter_phase(Phase.COMPUTE_STEP, is_final)
    # The verification saw a decrease that is within the noise, and no step achieves it.
    is_minimum = is_final & arc.is_verifying & (measured.decrease <= state.accuracy.max_noise)
    return progress.record_stall(termination.report_minimum(algorithm, state, is_minimum), is_final)


def _accept_trial(algorithm: SQPAlgorithm, trial: ConstrainedPoint, state: SQPState) -> SQPState:
    is_first, violation = state.is_in_phase(Phase.START), algorithm.compute_violation(trial)
    counts = Counts(state.counts.nit + (~is_first).astype(xp.int32), state.counts.nfev)
    hessian_state = _update_hessian(algorithm, state, trial, violation)
    record = state.progress.replace(last_change=xp.abs(trial.point.value - state.point.value))
    state = state.replace(current=trial, hessian=hessian_state, counts=counts, progress=record)
    state = update_accuracy(algorithm, progress.record_iterate(algorithm, state))

    is_feasible = xp.all(xp.abs(violation) <= state.accuracy.max_stalled_violation)
    is_restored = is_feasible | ~state.progress.is_infeasible & (
        state.compute_infeasibility(violation) <= state.progress.restoration_target
    )
    is_divergent = progress.has_diverged(algorithm, state)
    is_short = (state.search.step_size < _MIN_INFEASIBLE_STEP_SIZE) & (hessian_state.count > 1)
    is_short &= xp.any(xp.abs(violation) > state.accuracy.max_constraint_noise)
    should_switch = ~is_first & xp.where(
        state.is_restoring, is_restored, ~is_feasible & (is_short | is_divergent)
    )
    state = state.replace(
        progress=state.progress.replace(was_feasible=state.progress.was_feasible | is_feasible),
        status=xp.where(
            ~is_first & is_divergent & is_feasible, Status.UNBOUNDED.value, state.status
        ),
    ).enter_phase(Phase.COMPUTE_STEP)
    state = state.enter_phase(Phase.RESTART, is_first & (hessian_state.count == 0))
    return state.enter_phase(Phase.SWITCH_MODE, should_switch)


def _update_hessian(
    algorithm: SQPAlgorithm, state: SQPState, trial: ConstrainedPoint, violation: Array
) -> HessianState:
    """Update with the change in the Lagrangian's gradient, for constant multipliers."""
    old, new = (algorithm.compute_gradient(state, p, violation) for p in (state.current, trial))
    s, y = search.compute_step(state.search), vector.subtract(new, old)
    hessian_step = search.compute_hessian_step(state.search)
    # The pair of the initial point has s = 0, so every approximation skips it.
    pair = SecantPair(
        s,
        y,
        vector.dot(s, y),
        vector.dot(s, hessian_step),
        new,
        is_constrained=algorithm.has_bounds,
    )
    # The Lagrangian has negative curvature even at a solution, so damping is not optional.
    pair = damp_pair(pair, hessian_step, xp.bool(True))
    # As for a damped pair, y is not the difference of this gradient and that of the last pair.
    pair = dataclasses.replace(pair, is_damped=xp.bool(True))
    return algorithm.base.hessian.update(state.hessian, pair)
