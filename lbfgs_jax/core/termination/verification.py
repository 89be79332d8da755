"""Measure the Newton decrement at a point, without trusting the Hessian approximation.

This is the preconditioned conjugate gradient method on the true Hessian A, with each product
y ≈ A·p taken from a probe of the objective. For conjugate probes,

    Newton step = −Σ (gᵀp / pᵀy)·p        f − f* ≈ ½·Σ (gᵀp)² / pᵀy

The right-hand side is the gradient plus a pseudo-random vector, and the approximation only
preconditions it. The residual cannot vanish until every direction of low or negative curvature in
that vector has been probed, however wrong the approximation is.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import apply_if, select
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.hessian import history_buffer
from lbfgs_jax.core.hessian.history_buffer import HistoryBuffer
from lbfgs_jax.core.line_search.state import Point
from lbfgs_jax.core.random_vector import generate_random_vector
from lbfgs_jax.core.termination.probe import Measurement, ProbeSetup, measure_probe

# All n probes are stored while they have at most this many elements. Beyond that only the latest
# are, which suffice for conjugate gradients in exact arithmetic.
_MAX_STORED_ELEMENTS = 2**11
# A direction escapes notice with about this probability.
_RESIDUAL_TOLERANCE = 3e-3
# The probes along one direction: enough to correct its length by 16 orders of magnitude.
_MAX_ATTEMPTS = 8
# After this many flat directions in a row, the rest of the residual is taken to be flat too.
_MAX_FLAT_COUNT = 3


@pytree_dataclass
class VerificationState:
    """The conjugate gradient iteration.

    Attributes:
        steps: A ring of the latest conjugate probes p, scaled so that pᵀy = 1.
        gradient_changes: Their y.
        residual: The part of the right-hand side that the probes have not explained.
        newton_step: The step to the minimum over the span of the probes.
        hessian_diagonal: Σ y², a lower bound on the diagonal of A.
        target_curvature: The pᵀy to aim for.
        decrease: The decrease that `newton_step` predicts, or that a lower probe has shown.
        decrease_error: The part of `decrease` that the gradient's own error can explain.
        noise: The largest error in the value that a probe has revealed.
        direction_count: The finished directions.
        attempt_count: The probes along the current direction that had an unsuitable length.
        growth_range: The multiples of the next probe that have proved too short and too long.
        is_uphill: Whether a probe left the objective's domain, so the next goes uphill.
        has_flat_direction: Whether a direction has stayed far below `target_curvature`.
        flat_count: The successive directions without any measurable curvature.
        is_last_direction: Whether the current direction is the one from `hessian_diagonal`.
    """

    steps: HistoryBuffer
    gradient_changes: HistoryBuffer
    residual: Vector
    newton_step: Vector
    hessian_diagonal: Vector
    target_curvature: Array
    decrease: Array
    decrease_error: Array
    noise: Array
    direction_count: Array
    attempt_count: Array
    growth_range: tuple[Array, Array]
    is_uphill: Array
    has_flat_direction: Array
    flat_count: Array
    is_last_direction: Array

    @staticmethod
    def create_empty(x: Vector) -> VerificationState:
        n, dtype = vector.count_elements(x), vector.get_working_dtype(x)
        rows = history_buffer.create_zeros(min(n, max(_MAX_STORED_ELEMENTS // n, 1)), x, dtype)
        zeros, zero, count, false = (
            vector.full_like(x, 0),
            xp.zeros((), dtype),
            xp.int32(0),
            xp.bool(False),
        )
        return VerificationState(
            steps=rows,
            gradient_changes=rows,
            residual=zeros,
            newton_step=zeros,
            hessian_diagonal=zeros,
            target_curvature=zero,
            decrease=zero,
            decrease_error=zero,
            noise=zero,
            direction_count=count,
            attempt_count=count,
            growth_range=(zero, zero + xp.inf),
            is_uphill=false,
            has_flat_direction=false,
            flat_count=count,
            is_last_direction=false,
        )

    @property
    def capacity(self) -> int:
        """The number of probes that can be stored."""
        return len(self.steps[0])

    @property
    def is_complete(self) -> bool:
        """Whether all n probes can be stored."""
        return self.capacity == vector.count_elements(self.residual)


class VerificationStep(NamedTuple):
    """The outcome of one probe.

    Attributes:
        state: The next state.
        step: The next probe or, once finished, the direction to search along.
        is_finished: Whether `state.decrease` is final, or a lower point has been found.
        is_escape: Whether `step` reaches a lower point that positive curvature does not explain.
    """

    state: VerificationState
    step: Vector
    is_finished: Array
    is_escape: Array


def start_verification(
    setup: ProbeSetup, target_curvature: Array, seed: Array
) -> VerificationState:
    """Return a state whose right-hand side has equal parts of a random vector and gradient."""
    scale = vector.map_blocks(xp.sqrt, setup.diagonal)
    random_vector = setup.mask(generate_random_vector(scale, seed))
    gradient = vector.normalize(vector.multiply(setup.gradient, scale))
    weight = xp.sqrt(
        vector.dot(random_vector, random_vector) / xp.maximum(vector.dot(gradient, gradient), 1)
    )
    weight = xp.where(
        vector.dot(random_vector, gradient) < 0, -weight, weight
    )  # so that they never cancel
    residual = vector.divide(vector.add_scaled(random_vector, weight, gradient), scale)
    return dataclasses.replace(
        VerificationState.create_empty(scale), residual=residual, target_curvature=target_curvature
    )


def record_probe(
    state: VerificationState, setup: ProbeSetup, trial: Point, requested_step: Vector
) -> VerificationStep:
    """Finish the current direction with `trial`, or request it again at another length."""
    probe = measure_probe(
        setup,
        trial,
        requested_step,
        state.steps,
        state.gradient_changes,
        state.hessian_diagonal,
        state.target_curvature,
        state.noise,
        state.growth_range,
    )
    state = dataclasses.replace(
        state,
        noise=xp.maximum(state.noise, probe.noise),
        attempt_count=state.attempt_count + 1,
        growth_range=probe.growth_range,
        is_uphill=state.is_uphill ^ ~probe.is_finite,
    )
    should_retry = probe.should_retry & (state.attempt_count < _MAX_ATTEMPTS)
    is_escape = probe.has_lower_value & (probe.is_concave | ~(probe.meets_target | should_retry))
    state = apply_if(~should_retry, lambda state: _finish_direction(state, setup, probe), state)
    gap = xp.where(is_escape, setup.point.value - trial.value, 0)
    state = dataclasses.replace(state, decrease=xp.maximum(state.decrease, gap))
    escape_step = _mask_unused(
        requested_step, setup, vector.subtract(trial.gradient, setup.point.gradient)
    )
    # Between two plateaus, no variable shows an effect.
    escape_step = select(vector.compute_inf_norm(escape_step) > 0, escape_step, requested_step)
    step = select(is_escape, escape_step, probe.next_step)
    return VerificationStep(
        state, step, is_escape | (~should_retry & state.is_last_direction), is_escape
    )


def choose_step(
    current: VerificationStep,
    setup: ProbeSetup,
    precondition: Callable[[Vector], Vector],
    iteration_count: Array,
) -> VerificationStep:
    """Start the next direction if the last one is finished, or else finish the verification.

    If all n directions can be stored, two more make up for those that noise has spoiled. Many more
    would count the same decrease twice. Otherwise the limit is a fraction of `iteration_count`.
    """
    size = vector.count_elements(setup.gradient)
    max_direction_count = size + 2 if current.state.is_complete else 10 + iteration_count // 8

    def start_direction(current: VerificationStep) -> VerificationStep:
        state = current.state
        is_resolved = _is_resolved(state, setup) | (state.flat_count >= _MAX_FLAT_COUNT)
        if state.is_complete:
            # Noise can cancel the residual by chance, so a retry spans all free variables.
            free_count = vector.sum_elements(setup.mask(vector.full_like(setup.gradient, 1)))
            is_spanned = (state.direction_count.astype(free_count.dtype) >= free_count) | (
                state.flat_count > 0
            )
            is_resolved &= is_spanned | ~setup.is_retry
        is_last = is_resolved | (state.direction_count >= max_direction_count)
        conjugate_step, diagonal_step = (
            _compute_conjugate_step(state, setup, precondition),
            _compute_diagonal_step(state, setup),
        )
        step, curvature = select(is_last, diagonal_step, conjugate_step)
        length = xp.sqrt(state.target_curvature) / xp.sqrt(curvature)
        return current._replace(
            state=dataclasses.replace(state, is_last_direction=is_last),
            step=vector.scale(xp.clip(length, *setup.compute_length_limits(step)), step),
            is_finished=is_last & ((is_resolved & ~state.has_flat_direction) | ~(curvature > 0)),
        )

    current = apply_if(
        ~current.is_finished & (current.state.attempt_count == 0), start_direction, current
    )
    newton_step = _mask_unused(current.state.newton_step, setup, current.state.hessian_diagonal)
    # A gain within the tolerance is no reason to move x by more than its magnitude.
    max_length = xp.minimum(setup.compute_length_limits(newton_step)[1] / 2, 1)
    is_small_gain = current.state.decrease <= setup.tolerance
    newton_step = vector.scale(xp.where(is_small_gain, max_length, 1), newton_step)
    final_step = select(current.is_escape, current.step, newton_step)
    # A saddle in a corner of the bounds may show only if all variables leave their bounds at once.
    is_first = current.state.direction_count == 0
    probe = setup.orient_probe(current.step, current.state.is_uphill, should_reflect=is_first)
    return current._replace(step=select(current.is_finished, final_step, probe))


def _mask_unused(step: Vector, setup: ProbeSetup, gradient_change: Vector) -> Vector:
    """Zero `step` for each variable that has no effect on f, which only the random vector moved."""
    return vector.map_blocks(
        lambda p, g, y: xp.where((g == 0) & (y == 0), 0, p), step, setup.gradient, gradient_change
    )


def is_inconclusive(state: VerificationState, setup: ProbeSetup) -> Array:
    """Whether a direction was flat, or n directions left a residual. Noise can cause either."""
    return state.has_flat_direction | (state.is_complete & ~_is_resolved(state, setup))


def _is_resolved(state: VerificationState, setup: ProbeSetup) -> Array:
    """Whether the probes have covered every direction that the right-hand side contains."""
    squared_norm = vector.dot(state.residual, vector.multiply(setup.diagonal, state.residual))
    return squared_norm <= _RESIDUAL_TOLERANCE**2


def _compute_conjugate_step(
    state: VerificationState, setup: ProbeSetup, precondition: Callable[[Vector], Vector]
) -> tuple[Vector, Array]:
    """Return the next conjugate direction, and the curvature that H predicts for it."""
    step = setup.mask(precondition(state.residual))
    curvature = vector.dot(state.residual, step)
    # Rounding can make H indefinite, and a flat direction makes it nearly rank one.
    is_usable = (curvature > 0) & xp.isfinite(curvature) & ~state.has_flat_direction
    step = select(is_usable, step, vector.multiply(setup.diagonal, state.residual))
    curvature = vector.dot(state.residual, step)
    overlaps = history_buffer.matvec(state.gradient_changes, step, curvature)
    return vector.subtract(
        step, history_buffer.rmatvec(overlaps, state.steps, curvature)
    ), curvature


def _compute_diagonal_step(state: VerificationState, setup: ProbeSetup) -> tuple[Vector, Array]:
    """Return the step −gᵢ / Aᵢᵢ by the measured diagonal, and its predicted curvature.

    It is dominated by the variables whose scale H underestimates, which a limited number of
    conjugate directions cannot all reach.
    """

    def compute_block(g: Array, diagonal: Array, max_step: Array) -> Array:
        return xp.where(g == 0, 0, -g / xp.maximum(diagonal, xp.abs(g) / max_step))

    step = vector.map_blocks(compute_block, setup.gradient, state.hessian_diagonal, setup.max_step)
    return step, -vector.dot(step, setup.gradient)


def _finish_direction(
    state: VerificationState, setup: ProbeSetup, probe: Measurement
) -> VerificationState:
    """Take one step of conjugate gradients."""
    p, slope, has_positive_curvature = probe.p, probe.slope, probe.has_positive_curvature
    # A direction without curvature gets that of the diagonal, so that later probes avoid it.
    flat_y = vector.divide(p, setup.diagonal)
    overlaps = history_buffer.matvec(state.steps, flat_y, probe.target)
    flat_y = vector.subtract(
        flat_y, history_buffer.rmatvec(overlaps, state.gradient_changes, probe.target)
    )
    flat_y = vector.scale(probe.target / vector.dot(p, flat_y), flat_y)
    scale = xp.rsqrt(xp.where(has_positive_curvature, probe.curvature, probe.target))
    p_row, y_row = (
        vector.map_blocks(lambda block: xp.where(xp.isfinite(block), scale * block, 0), v)
        for v in (p, select(has_positive_curvature, probe.y, flat_y))
    )
    # The step along it stays within the probe, and a negligible slope does not move x at all.
    length = -slope / xp.where(
        has_positive_curvature, probe.curvature, xp.fmax(xp.abs(probe.curvature), xp.abs(slope))
    )
    length = xp.where(has_positive_curvature | (xp.abs(slope) > 4 * setup.resolution), length, 0)
    # A direction that could not be measured rules out success.
    decrease = xp.where(probe.is_finite, -length * slope / 2, xp.inf)
    index = xp.rem(state.direction_count, np.int32(state.capacity))
    return dataclasses.replace(
        state,
        steps=history_buffer.write_row(state.steps, index, p_row),
        gradient_changes=history_buffer.write_row(state.gradient_changes, index, y_row),
        residual=vector.add_scaled(state.residual, -vector.dot(p_row, state.residual), y_row),
        newton_step=vector.add_scaled(state.newton_step, length, p),
        hessian_diagonal=vector.map_blocks(
            lambda d, y: xp.where(has_positive_curvature, d + y * y, d),
            state.hessian_diagonal,
            y_row,
        ),
        target_curvature=probe.target,
        decrease=state.decrease + decrease,
        decrease_error=state.decrease_error + xp.square(scale * probe.slope_error) / 2,
        direction_count=state.direction_count + 1,
        attempt_count=xp.int32(0),
        growth_range=(xp.zeros_like(scale), xp.full_like(scale, xp.inf)),
        is_uphill=xp.bool(False),
        has_flat_direction=state.has_flat_direction | ~probe.meets_target,
        flat_count=xp.where(has_positive_curvature, 0, state.flat_count + 1),
    )
