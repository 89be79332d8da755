"""The check of a candidate solution that does not trust the Hessian approximation.

Differences of gradients give products with the true Hessian W of the Lagrangian. Conjugate
gradients on the tangent space of the active constraints, preconditioned by the approximation, turn
them into conjugate directions p. Along each, the merit function can still fall by (gᵀp)² / 2pᵀWp.
The right side mixes the gradient with a pseudo-random vector, so a saddle point shows as pᵀWp < 0.
"""

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import apply_if, apply_rarely, fori_loop, select
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.random_vector import generate_random_vector
from lbfgs_jax.core.sqp.accuracy import Accuracy
from lbfgs_jax.core.sqp.algorithm import SQPAlgorithm
from lbfgs_jax.core.sqp.kkt_system import KKTSystem, Reduction, Rows
from lbfgs_jax.core.sqp.state import ConstrainedPoint, SQPState, Verification

_MAX_PROBE_COUNT = 20
# The value of rᵀPr, which starts near 1, at which the directions cover the right side.
_MIN_RESIDUAL_NORM = 1e-5
# A probe moves x by the fraction ε to this power, which balances rounding and truncation errors.
_PROBE_EXPONENT = 0.4
_ESCAPE_BACKTRACKING_FACTOR, _MAX_ESCAPE_COUNT = 0.1, 12


def create_verification(x: Vector, reduction: Reduction) -> Verification:
    """Return a verification that has measured nothing."""
    zeros, zero = vector.full_like(x, 0), xp.zeros((), vector.get_working_dtype(x))
    return Verification(
        residual=zeros,
        direction=zeros,
        hessian_direction=zeros,
        hessian_step=zeros,
        base_gradient=zeros,
        reduction=reduction,
        residual_norm=zero,
        step_size=zero,
        decrease=zero,
        escape_step_size=zero,
        escape_decrease=zero,
        probe_count=xp.int32(0),
        escape_count=xp.int32(0),
        needs_base=xp.bool(False),
    )


def get_hessian_step(verification: Verification) -> Vector:
    """Return B times the step to try: the escape from a saddle point, or else Newton's step."""
    escape = vector.scale(verification.escape_step_size, verification.hessian_direction)
    return select(verification.escape_count > 0, escape, verification.hessian_step)


def compute_probe_step(algorithm: SQPAlgorithm, state: SQPState) -> Vector:
    """Return the step to the end of the probe or, if that needs evaluating, to its start."""
    verification, feasible_set = state.verification, algorithm.base.feasible_set
    step = vector.scale(verification.step_size, verification.direction)
    clipped = feasible_set.clip_step(state.point.x, step)
    return select(verification.needs_base, vector.subtract(clipped, step), clipped)


def prepare_probe(algorithm: SQPAlgorithm, state: SQPState) -> tuple[Verification, Array]:
    """Return the verification with its next direction, and whether that needs to be measured."""
    verification, feasible_set, eps = (
        state.verification,
        algorithm.base.feasible_set,
        algorithm.base.eps,
    )
    system, x = algorithm.build_system(state), state.point.x
    limits = algorithm.compute_step_limits(x, state.current.constraints.values)
    is_working = vector.map_blocks(
        lambda multiplier, lower, upper: (multiplier != 0) | (lower == upper),
        *(state.multipliers, *limits),
    )
    gradient = algorithm.compute_gradient(
        state, state.current, algorithm.compute_violation(state.current)
    )

    # The branch builds its own system, so that later probes skip the work that only it needs.
    is_first = verification.probe_count == 0
    if reduction := verification.reduction:
        eliminate_bounds = lambda _: algorithm.build_system(state).eliminate_bounds(is_working)
        reduction = apply_rarely(is_first, eliminate_bounds, reduction)

    def add_right_side(index: Array, residual: Vector) -> Vector:
        random = generate_random_vector(residual, state.counts.nfev)
        random = vector.multiply(random, vector.map_blocks(xp.rsqrt, system.inverse_diagonal))
        term = select(index == 0, feasible_set.mask_frozen(random), _add_bounds(state, gradient))
        term = vector.normalize(term)
        direction, _, norm = _precondition(system, reduction, is_working, term)
        is_tangent = norm > eps * vector.dot(term, system.apply_inverse(term))
        # The sign keeps the two terms from cancelling.
        weight = xp.copysign(xp.rsqrt(norm), vector.dot(direction, residual))
        return vector.add_scaled(residual, xp.where(is_tangent, weight, 0), term)

    residual = apply_if(
        is_first, lambda r: fori_loop(0, 2, add_right_side, r), verification.residual
    )
    direction, hessian_direction, norm = _precondition(system, reduction, is_working, residual)
    beta = xp.where(is_first, 0, norm / verification.residual_norm)
    direction = feasible_set.mask_frozen(vector.add_scaled(direction, beta, verification.direction))

    compute_square = lambda v: vector.dot(v, vector.divide(v, system.inverse_diagonal))
    moving_scale = vector.map_blocks(
        lambda s, p: xp.where(p == 0, 0, s), state.progress.x_scale, direction
    )
    x_norm = xp.sqrt(compute_square(moving_scale) + state.accuracy.value_scale)
    step_size = eps**_PROBE_EXPONENT * xp.where(x_norm > 0, x_norm, 1)
    step_size *= xp.rsqrt(compute_square(direction))
    if algorithm.has_bounds:
        widths = vector.subtract(limits[1][1:], limits[0][1:])
        fractions = vector.map_blocks(lambda p, w: xp.where(w > 0, p / w, 0), direction, widths)
        step_size = xp.minimum(step_size, 1 / vector.compute_inf_norm(fractions))
    step = vector.scale(step_size, direction)
    verification = verification.replace(
        residual=residual,
        direction=direction,
        hessian_direction=vector.add_scaled(
            hessian_direction, beta, verification.hessian_direction
        ),
        base_gradient=gradient,
        reduction=reduction,
        residual_norm=norm,
        step_size=step_size,
        needs_base=~vector.all_true(xp.equal, step, feasible_set.clip_step(x, step)),
    )
    max_probe_count = min(vector.count_elements(x), _MAX_PROBE_COUNT)
    return verification, (norm > min(_MIN_RESIDUAL_NORM, eps**0.5)) & (
        verification.probe_count < max_probe_count
    )


def record_probe(algorithm: SQPAlgorithm, state: SQPState, trial: ConstrainedPoint) -> Verification:
    """Measure the slope and curvature along the direction, and take a conjugate gradient step."""
    verification, eps = state.verification, algorithm.base.eps
    direction, h = verification.direction, verification.step_size
    violation, probed_violation = map(algorithm.compute_violation, (state.current, trial))
    gradient = algorithm.compute_gradient(state, state.current, violation)
    probed_gradient = algorithm.compute_gradient(state, trial, probed_violation)
    product = vector.scale(1 / h, vector.subtract(probed_gradient, verification.base_gradient))
    slope, slope_error = vector.dot(gradient, direction), _bound_slope_error(algorithm, state)
    descent = xp.maximum(xp.abs(slope) - slope_error, 0)
    curvature = vector.dot(direction, product)
    # Outside the domain of the functions there is nothing to measure.
    curvature = xp.where(xp.isfinite(curvature), curvature, 0)

    # A step may change x by half of its magnitude.
    max_size, curvature_error = h / eps**_PROBE_EXPONENT / 2, slope_error / h
    is_convex = curvature > curvature_error
    size = xp.where(is_convex, xp.minimum(descent / curvature, max_size), max_size)
    decrease = xp.where(is_convex, size * (descent - size * curvature / 2), descent * h)
    escape_decrease = max_size * (descent - max_size * (curvature + curvature_error) / 2)
    is_escape = ~is_convex & (escape_decrease > state.accuracy.min_escape_decrease)
    # The violation of x·y·z = 1 is flat to second order at the origin.
    is_escape |= state.is_restoring & (
        xp.abs(curvature) * max_size**2 < state.accuracy.value_scale / 50
    )
    objective_slope = vector.dot(state.point.gradient, direction)
    sign = xp.where(xp.where(descent > 0, slope, objective_slope) > 0, -1, 1)

    # On a plateau the derivatives vanish, but the value at the probe may be lower.
    merit_decrease = algorithm.compute_merit(state, state.point.value, violation)
    merit_decrease -= algorithm.compute_merit(state, trial.point.value, probed_violation)
    merit_error = state.accuracy.max_noise + slope_error * h
    is_lower = merit_decrease > 10 * (xp.maximum(decrease, escape_decrease) + merit_error)
    next_residual = vector.add_scaled(
        verification.residual, -verification.residual_norm / curvature, product
    )
    measured = verification.replace(
        # A zero residual ends the verification, which cannot continue past a flat direction.
        residual=select(
            xp.abs(curvature) > curvature_error, next_residual, vector.full_like(product, 0)
        ),
        hessian_step=vector.add_scaled(
            verification.hessian_step,
            xp.where(descent > 0, sign * size, 0),
            verification.hessian_direction,
        ),
        decrease=verification.decrease + decrease,
        escape_step_size=xp.where(is_lower, h, sign * max_size),
        escape_decrease=xp.where(is_lower, merit_decrease, xp.maximum(escape_decrease, 0)),
        probe_count=verification.probe_count + 1,
        escape_count=_MAX_ESCAPE_COUNT * (is_escape | is_lower).astype(xp.int32),
    )
    with_base = verification.replace(base_gradient=probed_gradient, needs_base=xp.bool(False))
    return select(verification.needs_base, with_base, measured)


def prepare_next_escape(verification: Verification, accuracy: Accuracy) -> Verification:
    """After a failed escape, reverse its step or, if both signs have failed, shorten it."""
    is_first_sign = verification.escape_count % 2 == 0
    factor = xp.where(is_first_sign, 1, _ESCAPE_BACKTRACKING_FACTOR)
    decrease = factor * factor * verification.escape_decrease
    should_continue = is_first_sign | (decrease > accuracy.min_escape_decrease)
    return verification.replace(
        escape_step_size=-factor * verification.escape_step_size,
        escape_decrease=decrease,
        escape_count=xp.where(should_continue, verification.escape_count - 1, xp.int32(0)),
    )


def _add_bounds(state: SQPState, gradient: Vector) -> Vector:
    """Include the multipliers of the bounds in the Lagrangian's `gradient`."""
    return vector.subtract(gradient, state.multipliers[1:]) if state.multipliers[1:] else gradient


def _bound_slope_error(algorithm: SQPAlgorithm, state: SQPState) -> Array:
    """Return the rounding error of the slope along the direction."""
    weights = xp.abs(state.compute_row_weights(algorithm.compute_violation(state.current)))
    terms = vector.map_blocks(
        lambda g, product, p: (xp.abs(g) + product) * xp.abs(p),
        algorithm.mask_objective(state, state.point.gradient),
        state.current.constraints.compute_abs().multiply_transposed(weights),
        state.verification.direction,
    )
    return 4 * algorithm.base.eps * vector.sum_elements(terms)


def _precondition(
    system: KKTSystem, reduction: Reduction, is_working: Rows, residual: Vector
) -> tuple[Vector, Vector, Array]:
    """Return p = P·r, B·p and rᵀPr. The later passes are iterative refinement."""

    def refine(_: Array, carry: tuple[Vector, Vector, Array]) -> tuple[Vector, Vector, Array]:
        direction, hessian_direction, multipliers = carry
        values = system.multiply(direction)
        values = values[0] + system.elasticity * multipliers, *values[1:]
        change = system.solve(
            reduction, is_working, vector.multiply(vector.negate(values), is_working)
        )
        product = system.multiply_transposed(change)
        return (
            vector.map_blocks(xp.add, direction, system.apply_inverse(product)),
            vector.map_blocks(xp.add, hessian_direction, product),
            multipliers + change[0],
        )

    initial = system.apply_inverse(residual), residual, xp.zeros_like(system.constraints.values)
    direction, hessian_direction, multipliers = fori_loop(0, 2, refine, initial)
    if system.has_bounds:
        direction = vector.map_blocks(
            lambda p, fixed: xp.where(fixed, 0, p), direction, is_working[1:]
        )
    norm = vector.dot(direction, hessian_direction) + xp.sum(
        system.elasticity * xp.square(multipliers)
    )
    return direction, hessian_direction, norm
