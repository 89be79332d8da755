"""One probe of the objective near x: its direction, its length, and the curvature that it shows.

A probe p must be long enough for y = g(x + p) − g(x) to exceed the noise, and short enough for
y ≈ A·p, where A is the true Hessian. Its length is therefore adjusted until pᵀy meets a target.
"""

from typing import NamedTuple

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import select
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.feasible_set.protocol import FeasibleSet
from lbfgs_jax.core.hessian import history_buffer
from lbfgs_jax.core.hessian.history_buffer import HistoryBuffer
from lbfgs_jax.core.line_search.state import Point

# The range of pᵀy, relative to its target, in which a probe's length is suitable.
_MIN_CURVATURE, _MAX_CURVATURE = 1 / 16, 100
# A probe moves some variable by at least this many machine epsilons.
_MIN_STEP_IN_EPS = 16


class ProbeSetup(NamedTuple):
    """What stays constant while one point is probed.

    Attributes:
        point: The point.
        feasible_set: The region that probes must not leave.
        gradient: The projected gradient.
        free_mask: The variables that may move.
        diagonal: An estimate of the diagonal of A⁻¹, which only scales the variables.
        max_step: The largest magnitude of each component of a probe, unless f keeps decreasing.
        tolerance: The largest decrease that is negligible.
        resolution: The smallest difference of two values that is significant.
        noise: The part of `resolution` that rounding and observed noise account for.
        max_noise: The largest error in the value that can be attributed to noise.
        is_retry: Whether a stall or an inconclusive verification has preceded this one.
        eps: The machine epsilon.
    """

    point: Point
    feasible_set: FeasibleSet
    gradient: Vector
    free_mask: Vector
    diagonal: Vector
    max_step: Vector
    tolerance: Array
    resolution: Array
    noise: Array
    max_noise: Array
    is_retry: Array
    eps: float

    def mask(self, v: Vector) -> Vector:
        """Zero the components of `v` that are not free."""
        return vector.map_blocks(lambda is_free, v: xp.where(is_free, v, 0), self.free_mask, v)

    def compute_length_limits(self, step: Vector) -> tuple[Array, Array]:
        """Return the smallest factor on `step` that survives rounding, and the largest allowed."""
        x = vector.promote_dtype(self.point.x)
        relative_step = vector.map_blocks(lambda p, x: xp.where(p == 0, 0, p / x), step, x)
        return (
            _MIN_STEP_IN_EPS * self.eps / vector.compute_inf_norm(relative_step),
            1 / vector.compute_inf_norm(vector.divide(step, self.max_step)),
        )

    def orient_probe(self, step: Vector, is_uphill: Array, should_reflect: Array) -> Vector:
        """Point `step` downhill or uphill, or the other way if bounds clip that one less.

        If `should_reflect`, a component that a bound blocks is reversed instead of dropped.
        """
        should_reverse = (vector.dot(step, self.gradient) > 0) ^ is_uphill
        step = select(should_reverse, vector.negate(step), step)
        if not self.feasible_set.is_constrained:
            return step
        clip = lambda p: self.feasible_set.clip_step(self.point.x, p)
        forward, backward = clip(step), clip(vector.negate(step))
        compute_length = lambda p: vector.dot(p, vector.divide(p, self.diagonal))
        is_backward = compute_length(backward) > compute_length(forward)
        step, opposite = select(is_backward, (backward, forward), (forward, backward))
        return vector.map_blocks(
            lambda p, q: xp.where(should_reflect & (p == 0), q, p), step, opposite
        )

    def scale_to_feasible(self, step: Vector) -> tuple[Vector, Array]:
        """Return a feasible multiple of `step`, and the largest feasible step size along it.

        Clipping would turn a Newton step away from the direction of low curvature that it follows.
        """
        if not self.feasible_set.is_constrained:
            return step, xp.full_like(self.tolerance, xp.inf)
        ray = vector.map_blocks(lambda p: xp.where(p == 0, p, p * xp.inf), step)
        limits = self.feasible_set.clip_step(self.point.x, ray)
        step = vector.map_blocks(lambda p, limit: xp.where(limit == 0, 0, p), step, limits)
        fractions = vector.map_blocks(lambda p, limit: xp.where(p == 0, 0, p / limit), step, limits)
        max_step_size = 1 / vector.compute_inf_norm(fractions)
        return vector.scale(xp.minimum(max_step_size, 1), step), xp.maximum(max_step_size, 1)


class Measurement(NamedTuple):
    """A probe, made conjugate to the earlier ones.

    Attributes:
        p: The step.
        y: The change in the gradient.
        curvature: pᵀy.
        slope: gᵀp.
        slope_error: The error in `slope` that an approximate gradient causes.
        target: The pᵀy to aim for, raised if rounding or `slope_error` requires that.
        noise: The error in the value that this probe has revealed, or 0.
        has_positive_curvature: Whether `curvature` is positive beyond the error of the gradient.
        meets_target: Whether it also comes near `target`.
        has_lower_value: Whether the probe is a clearly lower point.
        is_concave: Whether the probe as it was evaluated has negative curvature.
        is_finite: Whether the probe is inside the objective's domain.
        should_retry: Whether `next_step` would measure this direction better.
        next_step: The same direction at a better length.
        growth_range: The multiples of `next_step` that have proved too short and too long.
    """

    p: Vector
    y: Vector
    curvature: Array
    slope: Array
    slope_error: Array
    target: Array
    noise: Array
    has_positive_curvature: Array
    meets_target: Array
    has_lower_value: Array
    is_concave: Array
    is_finite: Array
    should_retry: Array
    next_step: Vector
    growth_range: tuple[Array, Array]


def measure_probe(
    setup: ProbeSetup,
    trial: Point,
    requested_step: Vector,
    steps: HistoryBuffer,
    gradient_changes: HistoryBuffer,
    hessian_diagonal: Vector,
    target: Array,
    observed_noise: Array,
    growth_range: tuple[Array, Array],
) -> Measurement:
    """Measure `trial`, given the earlier conjugate `steps` and their `gradient_changes`."""
    point, one = setup.point, xp.ones_like(target)
    step, value_change = vector.subtract(trial.x, point.x), trial.value - point.value
    gradient_change = setup.mask(vector.subtract(trial.gradient, point.gradient))
    total_curvature = vector.dot(step, gradient_change)
    trapezoid = vector.dot(step, setup.gradient) + total_curvature / 2
    is_finite = xp.isfinite(total_curvature + value_change + vector.sum_elements(requested_step))
    # Nonlinearity makes the trapezoid rule err by less than the curvature. A larger error is noise,
    # and so is a change that the value does not show at all.
    mismatch = xp.abs(value_change - trapezoid)
    is_noise = is_finite & ((mismatch > xp.abs(total_curvature)) | (value_change == 0))

    # Remove the measured components along earlier steps, which would hide a low curvature.
    overlaps = history_buffer.matvec(steps, gradient_change, one)
    p = vector.subtract(step, history_buffer.rmatvec(overlaps, steps, one))
    y = vector.subtract(gradient_change, history_buffer.rmatvec(overlaps, gradient_changes, one))
    # For a quadratic f that only lowers the curvature. Otherwise the overlaps mean nothing.
    is_consistent = vector.dot(p, y) <= xp.maximum(2 * total_curvature, target)
    max_error = 2 * xp.maximum(setup.resolution, 2 * observed_noise)
    is_consistent &= is_noise | (mismatch <= xp.maximum(xp.abs(total_curvature) / 5, max_error))
    p, y = select(is_finite & is_consistent, (p, y), (step, gradient_change))
    y = vector.map_blocks(lambda y, measured: xp.where(measured == 0, 0, y), y, gradient_change)
    curvature, slope, slope_error = vector.dot(p, y), vector.dot(p, setup.gradient), 0 * one
    if point.gradient_error is not None:
        slope_error = vector.compute_norm(vector.multiply(point.gradient_error, p))
    target = xp.maximum(target, 16 / _MIN_CURVATURE * slope_error)

    # A component that rounding or a bound has cancelled must keep growing.
    next_step = vector.map_blocks(
        lambda p, actual, requested: xp.where(actual == 0, p + requested, p),
        p,
        step,
        requested_step,
    )
    min_growth, max_growth = setup.compute_length_limits(next_step)
    # Each gᵢ sums terms of size √(f·Aᵢᵢ), whose rounding leaves a slope along a null direction.
    diagonal_curvature = vector.dot(p, vector.multiply(hessian_diagonal, p))
    slope_rounding = 4 * setup.eps * xp.sqrt(xp.abs(point.value)) * xp.sqrt(diagonal_curvature)
    meets_target = is_finite & (curvature >= xp.maximum(_MIN_CURVATURE * target, slope_rounding))
    # Far out on a flat tail, the slopes predict a decrease that the value does not show.
    is_overpredicted = -trapezoid > xp.maximum(2 * xp.abs(value_change), setup.resolution)
    is_on_tail = (max_growth < 0.01) & is_overpredicted
    # A slope below `slope_rounding` is still real if a decrease in the value confirms it.
    is_confirmed = -value_change > 10 * (mismatch + setup.eps * xp.abs(point.value))
    is_real = meets_target | is_confirmed | (xp.abs(slope) > slope_rounding)
    slope = xp.where(is_real & ~is_on_tail, slope, 0)
    target = xp.where(
        meets_target & (min_growth > 0.5), xp.maximum(target, total_curvature), target
    )
    # Negative curvature must lower the value itself, which may have a coarser resolution.
    signed_target = xp.where(curvature < 0, xp.maximum(target, 16 * setup.resolution), target)
    is_quadratic = meets_target & (mismatch <= 1e-3 * curvature)
    gradient_noise = slope_rounding + slope_error
    # The gradient often resolves a curvature that the value cannot.
    is_weakly_convex = is_consistent & (mismatch <= 1e-3 * curvature + setup.noise)
    is_weakly_convex &= is_finite & (curvature > 16 * gradient_noise)
    is_too_long = (
        xp.maximum(total_curvature, -curvature) > _MAX_CURVATURE * signed_target
    ) & ~is_quadratic

    growth = xp.minimum(xp.sqrt(signed_target / xp.abs(curvature)), min(setup.eps**-0.3, 1e4))
    growth = xp.where(meets_target | is_too_long, growth, xp.maximum(growth, 4))
    # Where curvature grows with the step, the length would oscillate. So bisect on a log scale.
    shorter, longer = growth_range
    growth = xp.clip(growth, xp.sqrt(shorter), xp.sqrt(longer))
    slope_change = xp.where(total_curvature < _MIN_CURVATURE * target, total_curvature, curvature)
    is_linear = xp.abs(slope) > 10 * xp.abs(slope_change)
    # At a saddle near x = 0, nothing but the curvature tells how far away a lower point is.
    is_saddle = -xp.maximum(curvature, total_curvature) > 16 * (xp.abs(slope) + gradient_noise)
    growth = xp.clip(growth, min_growth, xp.where(is_linear | is_saddle, xp.inf, max_growth))
    growth = xp.where(is_finite, growth, 1 / 8)
    shorter = xp.where(growth > 1, 1, xp.where(is_finite, shorter, 0))
    longer = xp.where(is_too_long, 1, longer)
    # The slopes must confirm a decrease, except over a long probe, which may cross to a plateau.
    is_long = (max_growth <= 2) & (value_change < -setup.max_noise)
    confirmed_change = xp.where(is_long, value_change, xp.maximum(value_change, trapezoid))
    return Measurement(
        p=p,
        y=y,
        curvature=curvature,
        slope=slope,
        slope_error=slope_error,
        target=target,
        # Over a long probe, f can rise and fall unseen.
        noise=xp.where(is_noise & (max_growth > 30), mismatch, 0),
        has_positive_curvature=meets_target | is_weakly_convex,
        meets_target=meets_target,
        has_lower_value=is_finite & (confirmed_change < -setup.resolution - slope_error),
        is_concave=total_curvature < 0,
        is_finite=is_finite,
        should_retry=~is_finite | is_too_long | (~meets_target & (growth > 2)),
        next_step=vector.scale(growth, next_step),
        growth_range=(shorter / growth, longer / growth),
    )
