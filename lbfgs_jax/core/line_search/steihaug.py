"""Steihaug's truncated conjugate gradients (1983) for the trust-region subproblem."""

from typing import NamedTuple

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import while_loop
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.hessian.protocol import QuadraticModel

_MAX_ITERATIONS = 200


class _SteihaugState(NamedTuple):
    step: Vector
    residual: Vector
    direction: Vector
    squared_residual: Array  # in the norm of the preconditioner
    iteration_count: Array
    is_interior: Array


def solve_steihaug(
    model: QuadraticModel, gradient: Vector, x_scale: Vector, radius: Array
) -> Vector:
    """Approximately minimize gᵀd + ½dᵀBd subject to ‖d / x_scale‖ ≤ radius.

    The iteration stops at the boundary or at negative curvature. The diagonal of `model`
    preconditions it, so that a variable with a small scale does not appear converged. To avoid
    overflow it runs on a scaled problem in which the radius and the gradient's norm are 1.
    """
    eps, step_scale = xp.finfo(radius.dtype).eps, vector.scale(radius, x_scale)
    max_iterations = min(3 * vector.count_elements(x_scale), _MAX_ITERATIONS)
    gradient = vector.multiply(gradient, x_scale)
    gradient_inf_norm = vector.compute_inf_norm(gradient)
    weights = vector.divide(vector.divide(model.metric, x_scale), x_scale)
    weights = vector.normalize(vector.map_blocks(lambda w: xp.where(xp.isfinite(w), w, 0), weights))
    weights = vector.map_blocks(lambda w: xp.where(w > 0, w, 1), weights)

    def apply_hessian(v: Vector) -> Vector:
        product = model.matvec(vector.multiply(v, step_scale))
        return vector.scale(1 / gradient_inf_norm, vector.multiply(product, x_scale))

    def run_iteration(state: _SteihaugState) -> _SteihaugState:
        d, p = state.step, vector.normalize(state.direction)
        bp = apply_hessian(p)
        curvature, dp, pp = vector.dot(p, bp), vector.dot(d, p), vector.dot(p, p)
        slack = xp.maximum(1 - vector.dot(d, d), 0)
        root = xp.sqrt(dp**2 + pp * slack)
        to_boundary = xp.where(dp > 0, slack / (dp + root), (root - dp) / pp)
        to_minimum = vector.dot(state.residual, p) / curvature
        is_interior = (curvature > 0) & (to_minimum < to_boundary)
        alpha = xp.where(is_interior, to_minimum, to_boundary)
        residual = vector.map_blocks(lambda r, bp: r - alpha * bp, state.residual, bp)
        z = vector.multiply(weights, residual)
        squared_residual = vector.dot(residual, z)
        return _SteihaugState(
            step=vector.add_scaled(d, alpha, p),
            residual=residual,
            direction=vector.add_scaled(
                z, squared_residual / state.squared_residual, state.direction
            ),
            squared_residual=squared_residual,
            iteration_count=state.iteration_count + 1,
            is_interior=is_interior,
        )

    def is_unfinished(state: _SteihaugState) -> Array:
        is_inaccurate = state.squared_residual > eps**1.5 * initial.squared_residual
        return state.is_interior & is_inaccurate & (state.iteration_count < max_iterations)

    residual = vector.negate(vector.normalize(gradient))
    direction = vector.multiply(weights, residual)
    initial = _SteihaugState(
        vector.full_like(residual, 0),
        residual,
        direction,
        vector.dot(residual, direction),
        xp.int32(0),
        xp.bool(True),
    )
    return vector.multiply(while_loop(is_unfinished, run_iteration, initial).step, step_scale)
