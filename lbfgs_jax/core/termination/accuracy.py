"""The accuracy that the default test aims at, and whether a step or a gap meets it."""

from typing import NamedTuple

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.termination.protocol import TerminationContext

MIN_VALUE_TOLERANCE = 1e-9


def get_x_tolerance(eps: float) -> float:
    """Return τ, the relative accuracy aimed at in x: 1e-6 in float64, and 1.4e-5 in float32."""
    return max(1e-6, eps**0.7)


def get_value_tolerance(eps: float) -> float:
    """Return the relative accuracy in f that suffices once x has stopped converging."""
    return max(MIN_VALUE_TOLERANCE, 4 * eps)


def compute_value_scale(context: TerminationContext) -> Array:
    """Return min(|f|, f₀ − f). An added constant inflates the first, a distant start the second."""
    return xp.minimum(xp.abs(context.line.best.value), context.stall.total_decrease)


def compute_max_gap(context: TerminationContext) -> Array:
    """Return the largest f − f* that is success once x has stopped converging."""
    relative_gap = get_value_tolerance(context.eps) * compute_value_scale(context)
    return xp.maximum(relative_gap, 4 * context.stall.noise)


def is_stagnant(context: TerminationContext) -> Array:
    """Whether x has stopped converging, or the gradient is within its own error."""
    stall, point = context.stall, context.line.best
    # Long solves converge slowly, so the wait between tests grows with the iteration count.
    count, period = stall.stalled_iteration_count, 4 + context.iteration_count // 8
    has_no_progress = context.is_search & (count > 0) & (count % period == 0)
    has_no_progress &= context.line.compute_decrease(context.eps) <= compute_max_gap(context)
    # A large constant in f hides the progress of a solve that is still converging.
    has_no_progress &= (stall.noise > 0) | (xp.abs(point.value) <= 100 * stall.total_decrease)
    if point.gradient_error is None:
        return stall.is_stalled | has_no_progress
    gradient = context.feasible_set.project_gradient(point.x, point.gradient)
    is_within_error = vector.all_true(lambda g, e: xp.abs(g) <= e, gradient, point.gradient_error)
    return stall.is_stalled | has_no_progress | is_within_error


def compute_magnitudes(context: TerminationContext, initial_abs_x: Vector) -> Vector:
    """Return max(|x|, τ·|x0|). Where the solution is 0, the initial point supplies a magnitude."""
    tau, x = get_x_tolerance(context.eps), vector.promote_dtype(context.line.best.x)
    return vector.map_blocks(lambda x, x0: xp.maximum(xp.abs(x), tau * x0), x, initial_abs_x)


class StepComparison(NamedTuple):
    """How a step compares with τ·x.

    Attributes:
        is_short_in_norm: Whether it is smaller in norm.
        is_short: Whether each component is smaller.
        is_short_or_rounded: Whether each is smaller, or within the rounding error of the others.
    """

    is_short_in_norm: Array
    is_short: Array
    is_short_or_rounded: Array


def compare_step(
    context: TerminationContext, step: Vector, diagonal: Vector, initial_abs_x: Vector
) -> StepComparison:
    """Compare `step` with x, in the units that `diagonal`, the diagonal of H, gives them."""
    tau, scale = get_x_tolerance(context.eps), vector.map_blocks(xp.sqrt, diagonal)
    step = vector.map_blocks(lambda step, scale: xp.abs(step) / scale, step, scale)
    x = vector.divide(compute_magnitudes(context, initial_abs_x), scale)
    norm = vector.compute_norm(x)
    mean = norm / vector.count_elements(x) ** 0.5
    excess = vector.compute_inf_norm(
        vector.map_blocks(lambda p, x: xp.where(p <= tau * x, 0, p), step, x)
    )
    return StepComparison(
        is_short_in_norm=vector.compute_norm(step) <= tau * norm,
        is_short=excess <= tau**2 * mean,
        is_short_or_rounded=excess <= max(tau**2, 4 * context.eps) * mean,
    )


def is_negligible(
    context: TerminationContext, decrease: Array, is_short_in_norm: Array, is_short: Array
) -> Array:
    """Whether a step that predicts `decrease` is within the accuracy aimed at.

    The decrease must be small beside f. In a fit whose residuals vanish it never is, so there
    every component of the step must be short instead.
    """
    tau, stall = get_x_tolerance(context.eps), context.stall
    is_small = decrease <= xp.maximum(tau**2 * compute_value_scale(context), stall.noise)
    return xp.where(
        is_small, is_short_in_norm, is_short & (decrease <= tau**2 * stall.total_decrease)
    )
