"""The test in force when the caller passes no tolerance. docs/stopping.md explains it.

The Hessian approximation only proposes a candidate. `verification.py` then measures f − f* from
probes of the objective. The solve has converged if that is negligible, and otherwise continues
along the measured Newton step or direction of negative curvature.
"""

import dataclasses
import enum
import functools

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import apply_if, apply_rarely, select
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.feasible_set.protocol import SearchDirection
from lbfgs_jax.core.status import Status, select_status
from lbfgs_jax.core.termination import accuracy, no_minimum, verification
from lbfgs_jax.core.termination.probe import ProbeSetup
from lbfgs_jax.core.termination.protocol import TerminationContext, TerminationResult
from lbfgs_jax.core.termination.stall import MAX_STALL_COUNT, StallState, has_diverged
from lbfgs_jax.core.termination.verification import VerificationState, VerificationStep

# A probe changes the value by about this many times the tolerance.
_PROBE_CHANGE = 30


class Phase(enum.IntEnum):
    """The purpose of the next evaluation. The last three are probes."""

    SEARCH = 0
    SEARCH_THEN_RESTART = 1
    SEARCH_THEN_STOP = 2
    VERIFY = 3
    PROBE_NEAR_TAIL = 4
    PROBE_FAR_TAIL = 5


@pytree_dataclass
class ConvergenceState:
    """The state of the default test.

    Attributes:
        phase: A `Phase`.
        candidate_count: The successive iterations whose step was negligible.
        verification: The verification in progress, or the last one.
        verification_count: The verifications that have started.
        previous_gap: The gap of the preceding verification if it was acceptable, else infinity.
        is_stagnant: Whether the current verification started because x had stopped converging.
        is_stalled: Whether it started at a stall.
        was_acceptable: Whether the last verification met the tolerances for noise and rounding.
        needs_confirmation: Whether it met them, but was inconclusive.
        is_convex: Whether each gradient component followed its variable in the first probe.
        has_probed_tail: Whether the test for a loss without a minimum has run.
        optimality_gap: The last measured f − f*, or NaN if the solve has continued since.
        initial_abs_x: max(|x0|, `x_scale`), which gives a scale to a variable that converges to 0.
    """

    phase: Array
    candidate_count: Array
    verification: VerificationState
    verification_count: Array
    previous_gap: Array
    is_stagnant: Array
    is_stalled: Array
    was_acceptable: Array
    needs_confirmation: Array
    is_convex: Vector
    has_probed_tail: Array
    optimality_gap: Array
    initial_abs_x: Vector


type _Result = TerminationResult[ConvergenceState]


@pytree_dataclass
class DefaultTermination:
    """A `Termination` that is invariant to the units of f and x, and to a constant added to f."""

    def init_state(self, x: Vector, x_scale: Vector | None) -> ConvergenceState:
        abs_x = vector.map_blocks(xp.abs, vector.promote_dtype(x))
        return ConvergenceState(
            phase=xp.int32(Phase.SEARCH),
            candidate_count=xp.int32(0),
            verification=VerificationState.create_empty(x),
            verification_count=xp.int32(0),
            previous_gap=xp.full((), xp.inf, vector.get_working_dtype(x)),
            is_stagnant=xp.bool(False),
            is_stalled=xp.bool(False),
            was_acceptable=xp.bool(False),
            needs_confirmation=xp.bool(False),
            is_convex=vector.map_blocks(lambda block: xp.zeros_like(block, bool), abs_x),
            has_probed_tail=xp.bool(False),
            optimality_gap=xp.full((), xp.nan, vector.get_working_dtype(x)),
            initial_abs_x=abs_x
            if x_scale is None
            else vector.map_blocks(xp.maximum, abs_x, x_scale),
        )

    def is_probing(self, state: ConvergenceState) -> Array:
        return state.phase >= Phase.VERIFY.value

    def get_value_error(self, state: ConvergenceState) -> Array:
        # The best point tends to have a negative error, which would reject the final Newton step.
        is_final = state.phase == Phase.SEARCH_THEN_STOP.value
        return xp.where(is_final, 4 * xp.maximum(state.verification.noise, state.optimality_gap), 0)

    def should_restart(self, state: ConvergenceState, stall: StallState) -> Array:
        return state.phase == Phase.SEARCH_THEN_RESTART.value

    def get_optimality_gap(self, state: ConvergenceState) -> Array:
        return state.optimality_gap

    def test(
        self,
        state: ConvergenceState,
        context: TerminationContext,
        search_direction: SearchDirection,
        slope: Array,
    ) -> _Result:
        is_probing, line = self.is_probing(state), context.line
        # A final step that gains far more than the measured gap refutes the measurement.
        has_converged = state.phase == Phase.SEARCH_THEN_STOP.value
        gain = line.origin.value - line.best.value
        has_converged &= gain <= 10 * state.optimality_gap
        if context.feasible_set.is_constrained:
            has_converged &= ~apply_rarely(
                has_converged, lambda _: _has_released_variable(context), xp.bool(False)
            )
        # Most iterations need only these tests of scalars.
        has_small_slope = (
            -slope <= accuracy.get_value_tolerance(context.eps) * context.stall.total_decrease
        )
        # After real progress, the last verification does not apply to the current point.
        last_gap = xp.maximum(state.verification.decrease, accuracy.compute_max_gap(context))
        is_current = line.compute_decrease(context.eps) <= 10 * last_gap
        is_stagnant = accuracy.is_stagnant(context)
        state = dataclasses.replace(
            state,
            phase=xp.where(is_probing, state.phase, Phase.SEARCH.value),
            was_acceptable=state.was_acceptable & is_current,
            needs_confirmation=state.needs_confirmation & is_current,
            candidate_count=xp.where(has_small_slope, state.candidate_count, 0),
            optimality_gap=xp.where(has_converged, xp.maximum(state.optimality_gap, -gain), xp.nan),
        )
        should_test = ~has_converged & (is_probing | has_small_slope | is_stagnant)
        max_step_size = xp.asarray(search_direction.max_step_size, slope.dtype)
        status = select_status((has_converged, Status.CONVERGED))
        result = TerminationResult(
            state, status, search_direction._replace(max_step_size=max_step_size), slope
        )
        return apply_if(
            should_test, functools.partial(_test_candidate, context, is_stagnant), result
        )


def _has_released_variable(context: TerminationContext) -> Array:
    """Whether the last step freed a variable, which the verification before it did not probe."""
    line, compute_mask = context.line, context.feasible_set.compute_free_mask
    was_free, is_free = (compute_mask(p.x, p.gradient) for p in (line.origin, line.best))
    return ~vector.all_true(lambda was_free, is_free: was_free | ~is_free, was_free, is_free)


def _test_candidate(context: TerminationContext, is_stagnant: Array, result: _Result) -> _Result:
    """Decide whether x is a candidate, and then start or continue any probes."""
    state, direction = result.state, result.search_direction.direction
    has_probe = state.phase == Phase.VERIFY.value

    # A long solve has many steps of this size left, and one short step in it is often chance.
    remaining_steps = 1 + context.iteration_count.astype(result.slope.dtype) / 10
    step = vector.scale(remaining_steps, direction)
    decrease = -remaining_steps * result.slope / 2
    diagonal = context.estimate_inverse_diagonal()
    size = accuracy.compare_step(context, step, diagonal, state.initial_abs_x)
    is_negligible = accuracy.is_negligible(
        context, decrease, size.is_short_in_norm, size.is_short_or_rounded
    )
    count = xp.where(is_negligible & ~has_probe, state.candidate_count + 1, 0)
    is_candidate = (count > context.iteration_count // 25) | (result.slope == 0)

    is_verifying = has_probe | is_candidate | is_stagnant
    is_decaying = ~state.has_probed_tail & no_minimum.is_decaying(context, direction)

    def advance_probing(result: _Result) -> _Result:
        setup = _build_probe_setup(context, result.state, diagonal)

        def start_verification(state: ConvergenceState) -> ConvergenceState:
            step_decrease = xp.where(is_candidate, decrease, 0)
            target = _compute_target_curvature(context, setup, state, step_decrease)
            seed = state.verification_count
            return dataclasses.replace(
                state,
                phase=xp.int32(Phase.VERIFY),
                verification=verification.start_verification(setup, target, seed),
                verification_count=state.verification_count + 1,
                previous_gap=xp.where(state.was_acceptable, state.verification.decrease, xp.inf),
                is_stagnant=is_stagnant,
                is_stalled=context.stall.is_stalled,
            )

        state = apply_if(is_verifying & ~has_probe, start_verification, result.state)
        result = _test_tail(context, is_decaying, result._replace(state=state))
        return apply_if(is_verifying, functools.partial(_verify, context, setup, has_probe), result)

    result = result._replace(state=dataclasses.replace(state, candidate_count=count))
    has_tail_probe = state.phase > Phase.VERIFY.value
    return apply_rarely(is_verifying | is_decaying | has_tail_probe, advance_probing, result)


def _compute_target_curvature(
    context: TerminationContext, setup: ProbeSetup, state: ConvergenceState, decrease: Array
) -> Array:
    """Return the pᵀy for the probes of a verification, at a step that predicts `decrease`."""
    stall = context.stall
    # Without any progress, only the rounding of f gives a scale.
    has_progress = stall.total_decrease > setup.resolution
    change = xp.where(has_progress, setup.tolerance, setup.resolution)
    # An exact gradient resolves shorter probes than the value does, and a curved valley needs them.
    has_exact_gradient = (
        has_progress & ~stall.is_stalled & (stall.noise == 0) & ~state.needs_confirmation
    )
    short_change = accuracy.MIN_VALUE_TOLERANCE * accuracy.compute_value_scale(context)
    change = xp.where(has_exact_gradient, xp.maximum(short_change, change / 500), change)
    # To cross an inflection point, the probes must reach well beyond the step.
    change = xp.maximum(change, 10 * decrease)
    target = _PROBE_CHANGE * xp.where(change > 0, change, context.eps)
    # Noise in the gradient can hide a direction from short probes. So they are ten times longer for
    # each stall and for a confirmation, and reach well beyond a gap that a stall has left open.
    retry_count = (stall.stall_count + state.needs_confirmation).astype(target.dtype)
    open_gap = xp.where(stall.stall_count > 0, state.verification.decrease, 0)
    longer_target = xp.fmax(100**retry_count * target, 10 * _PROBE_CHANGE * open_gap)
    max_target = xp.minimum(stall.total_decrease / _PROBE_CHANGE, xp.abs(setup.point.value))
    return xp.clip(max_target, target, longer_target)


def _build_probe_setup(
    context: TerminationContext, state: ConvergenceState, diagonal: Vector
) -> ProbeSetup:
    point, feasible_set, eps = context.line.best, context.feasible_set, context.eps
    abs_x = vector.map_blocks(xp.abs, vector.promote_dtype(point.x))
    gradient = feasible_set.project_gradient(point.x, point.gradient)
    # Rounding x changes the value too, which dominates once the residuals of a fit vanish.
    x_rounding = 2 * eps * vector.dot(vector.map_blocks(xp.abs, gradient), abs_x)
    tolerance = xp.maximum(accuracy.compute_max_gap(context), x_rounding)
    # An L1 penalty and the smooth part can cancel in f, but their rounding errors do not.
    free_mask = feasible_set.compute_free_mask(point.x, point.gradient)
    penalty_slope = vector.map_blocks(
        lambda is_free, g, smooth: xp.where(is_free, xp.abs(g - smooth), 0),
        free_mask,
        gradient,
        point.gradient,
    )
    magnitude = xp.maximum(xp.abs(point.value), vector.dot(penalty_slope, abs_x))
    if feasible_set.is_constrained:
        free_mask = select(
            state.needs_confirmation, _fix_blocked(context, state, gradient, free_mask), free_mask
        )
    return ProbeSetup(
        point=point,
        feasible_set=feasible_set,
        gradient=gradient,
        free_mask=free_mask,
        diagonal=diagonal,
        max_step=vector.map_blocks(
            lambda x, x0: xp.maximum(xp.maximum(x, x0), 1), abs_x, state.initial_abs_x
        ),
        tolerance=tolerance,
        resolution=xp.maximum(tolerance, 4 * eps * magnitude),
        noise=4 * xp.maximum(context.stall.noise, eps * magnitude),
        max_noise=context.line.bracket.noise_limit,
        is_retry=(context.stall.stall_count > 0) | state.needs_confirmation,
        eps=eps,
    )


def _fix_blocked(
    context: TerminationContext, state: ConvergenceState, gradient: Vector, free_mask: Vector
) -> Vector:
    """Fix each variable on a bound that has a zero gradient and is `state.is_convex`.

    Negative curvature that their bounds block would otherwise hide a saddle in the other variables.
    """
    x, clip_step = context.line.best.x, context.feasible_set.clip_step
    min_step, max_step = (clip_step(x, vector.full_like(gradient, sign)) for sign in (-1, 1))

    def fix_block(is_free: Array, is_convex: Array, g: Array, low: Array, high: Array) -> Array:
        return is_free & ~(is_convex & (g == 0) & ((low == 0) | (high == 0)))

    return vector.map_blocks(fix_block, free_mask, state.is_convex, gradient, min_step, max_step)


def _test_tail(context: TerminationContext, is_decaying: Array, result: _Result) -> _Result:
    """Request or read the probes for a loss without a minimum. A solve makes them only once."""
    state, direction = result.state, result.search_direction.direction
    has_near_probe = state.phase == Phase.PROBE_NEAR_TAIL.value
    has_far_probe = state.phase == Phase.PROBE_FAR_TAIL.value
    should_start = (state.phase == Phase.SEARCH.value) & is_decaying
    tail_probe, is_feasible = no_minimum.compute_tail_probe(context, is_far=has_near_probe)
    should_probe = is_feasible & (
        should_start | (has_near_probe & no_minimum.is_still_decaying(context))
    )
    phase = xp.where(has_near_probe | has_far_probe, Phase.SEARCH.value, state.phase)
    next_probe = xp.where(
        has_near_probe, Phase.PROBE_FAR_TAIL.value, xp.int32(Phase.PROBE_NEAR_TAIL)
    )
    phase = xp.where(should_probe, next_probe, phase)
    direction = select(should_probe, tail_probe, direction)
    return result._replace(
        state=dataclasses.replace(
            state, phase=phase, has_probed_tail=state.has_probed_tail | should_probe
        ),
        status=select_status((has_far_probe & no_minimum.has_vanished(context), Status.NO_MINIMUM)),
        search_direction=result.search_direction._replace(direction=direction),
    )


def _verify(
    context: TerminationContext, setup: ProbeSetup, has_probe: Array, result: _Result
) -> _Result:
    """Record the last probe, and then request another or decide."""

    def record_probe(old: VerificationStep) -> VerificationStep:
        return verification.record_probe(old.state, setup, context.trial, old.step)

    false, point = xp.bool(False), setup.point
    current = VerificationStep(result.state.verification, context.line.direction, false, false)
    current = apply_if(has_probe, record_probe, current)
    current = verification.choose_step(
        current, setup, context.apply_inverse_hessian, context.iteration_count
    )
    state = dataclasses.replace(result.state, verification=current.state)
    if setup.feasible_set.is_constrained:
        is_first = has_probe & (result.state.verification.direction_count == 0)
        is_convex = vector.map_blocks(
            lambda p, new, old: p * (new - old) >= 0,
            *(context.line.direction, context.trial.gradient, point.gradient),
        )
        is_convex = select(is_first & ~state.needs_confirmation, is_convex, state.is_convex)
        state = dataclasses.replace(state, is_convex=is_convex)
    state, status = apply_if(
        current.is_finished,
        lambda _: _evaluate_verification(context, setup, state, current),
        (state, result.status),
    )

    direction, max_step_size = setup.scale_to_feasible(current.step)
    slope = setup.feasible_set.compute_slope(point.x, direction, point.gradient)
    # At a saddle the slope is zero, so the search is given that of the secant.
    slope = xp.where(current.is_escape, xp.minimum(slope, context.trial.value - point.value), slope)
    has_hessian_direction = result.search_direction.hessian_direction is not None
    hessian_direction = vector.negate(setup.gradient) if has_hessian_direction else None
    return TerminationResult(
        state, status, SearchDirection(direction, hessian_direction, max_step_size), slope
    )


def _evaluate_verification(
    context: TerminationContext, setup: ProbeSetup, state: ConvergenceState, final: VerificationStep
) -> tuple[ConvergenceState, Array]:
    """Return the state and status after a finished verification."""
    measured, stall = final.state, context.stall
    gap = xp.where(final.is_escape, xp.nan, measured.decrease)
    excess_gap = gap - 4 * measured.decrease_error
    size = accuracy.compare_step(context, final.step, setup.diagonal, state.initial_abs_x)

    # The gap may exceed the candidate's limit tenfold, since that included a safety factor.
    # Along a flat direction x is not determined, so only the gap counts.
    is_flat = measured.has_flat_direction
    is_accurate = accuracy.is_negligible(context, gap / 10, size.is_short_in_norm, size.is_short)
    is_accurate |= (state.is_stagnant | is_flat) & (excess_gap <= setup.tolerance / 100)

    # Noise beyond the limit suggests a wrong gradient, unless the Newton step confirms x.
    noise = xp.minimum(measured.noise, xp.where(size.is_short_in_norm, xp.inf, setup.max_noise))
    # The rounding of f does not count at first, since a constant added to f inflates it.
    has_noise = (stall.stall_count > 1) | (noise > setup.resolution)
    max_gap = xp.where(has_noise, xp.maximum(setup.resolution, noise), setup.tolerance)
    is_acceptable = accuracy.is_negligible(
        context, gap / 10, size.is_short_in_norm, size.is_short_or_rounded
    )
    is_acceptable |= state.is_stagnant & (excess_gap <= max_gap)
    # A gap that noise or rounding could explain counts once an attempt to close it has failed.
    has_converged = is_accurate | (is_acceptable & (state.is_stalled | state.was_acceptable))
    # Noise or a bound can hide a direction, so a verification with longer probes must agree.
    is_inconclusive = verification.is_inconclusive(measured, setup)
    # That is unnecessary if the probes have measured neither curvature nor noise.
    is_noisy = (stall.noise > 0) | (measured.noise > setup.noise)
    has_curvature = vector.compute_inf_norm(measured.hessian_diagonal) > 0
    needs_confirmation = is_inconclusive & (has_curvature | is_noisy)
    has_converged &= ~needs_confirmation | state.needs_confirmation | (stall.stall_count > 1)
    # A consistent gradient leads below the noise of the value, for as long as the gap shrinks.
    is_last_attempt = state.is_stalled & (stall.stall_count >= MAX_STALL_COUNT)
    is_improving = ~is_inconclusive & (excess_gap > 0) & (4 * gap < state.previous_gap)
    has_converged &= size.is_short_in_norm | ~is_improving | is_last_attempt

    # Rounding each xᵢ by ε raises f by up to ½·Aᵢᵢ·(ε·xᵢ)². An overflow in Aᵢᵢ voids the result.
    spacing = vector.scale(setup.eps, vector.promote_dtype(setup.point.x))
    rounding_gap = vector.dot(spacing, vector.multiply(measured.hessian_diagonal, spacing)) / 2
    has_converged &= xp.isfinite(rounding_gap)

    # The Newton step gains several digits for one evaluation, unless x already has them.
    tau, x = accuracy.get_x_tolerance(setup.eps), vector.promote_dtype(setup.point.x)
    magnitudes = accuracy.compute_magnitudes(context, state.initial_abs_x)
    is_step_negligible = vector.all_true(
        lambda p, x: xp.abs(p) <= tau / 10 * x, final.step, magnitudes
    )
    takes_step = (excess_gap > 0) & ~is_flat & ~is_step_negligible & ~context.is_budget_exhausted
    has_failed = is_last_attempt & ~has_converged & ~final.is_escape

    should_restart = final.is_escape | state.is_stalled
    phase = xp.where(should_restart, Phase.SEARCH_THEN_RESTART.value, xp.int32(Phase.SEARCH))
    noise = xp.maximum(xp.maximum(stall.noise, noise), setup.eps * xp.abs(setup.point.value))
    state = dataclasses.replace(
        state,
        phase=xp.where(has_converged, Phase.SEARCH_THEN_STOP.value, phase),
        was_acceptable=is_acceptable | is_accurate,
        needs_confirmation=needs_confirmation & (is_acceptable | is_accurate),
        optimality_gap=xp.maximum(gap, xp.maximum(noise, rounding_gap)),
    )
    grown_x = vector.map_blocks(
        lambda x, x0: xp.where(xp.abs(x) > 2 * x0, x, 0), x, state.initial_abs_x
    )
    return state, select_status(
        (has_converged & has_diverged(grown_x), Status.UNBOUNDED),
        (has_converged & ~takes_step, Status.CONVERGED),
        (has_failed, stall.cause),
    )
