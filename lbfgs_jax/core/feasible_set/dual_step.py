"""A bounded step from products with H alone, for a history that is too long to factorize.

With the variables of a working set W fixed at z, the model's minimizer is d = H·(−g + μ), where
the multipliers μ are zero outside W and solve (H·μ)_W = z + (H·g)_W. That is the Schur-complement
method (Nocedal and Wright 2006, section 16.2). Conjugate gradients solve for μ, and a variable
that leaves the box joins W.
"""

from collections.abc import Callable
from typing import NamedTuple

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import select, while_loop
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array

_MAX_PRODUCT_COUNT = 16
# Limits on eᵀD⁻¹e / |gᵀd| for a step that is clipped by e: to stop early, and to use it at all.
_TARGET_LOSS, _MAX_LOSS = 0.5, 2


class _DualState(NamedTuple):
    """An iterate of the conjugate gradient method.

    Attributes:
        step: d, before clipping.
        hessian_step: B·d = −g + μ.
        min_step: The lower bounds on d. In W, they equal the upper bounds.
        max_step: The upper bounds on d.
        conjugate: The last search direction in μ.
        rho: The last squared norm of the residual, in the norm of D⁻¹.
        product_count: The number of products with H so far.
    """

    step: Vector
    hessian_step: Vector
    min_step: Vector
    max_step: Vector
    conjugate: Vector
    rho: Array
    product_count: Array

    @property
    def clipped_step(self) -> Vector:
        return vector.map_blocks(xp.clip, self.step, self.min_step, self.max_step)


def compute_dual_step(
    apply_inverse: Callable[[Vector], Vector],
    diagonal: Vector,
    negative_gradient: Vector,
    min_step: Vector,
    max_step: Vector,
) -> tuple[Vector, Vector, Array]:
    """Find a step d within the bounds that approximately minimizes gᵀd + ½dᵀBd.

    Args:
        apply_inverse: The product with H.
        diagonal: D, an estimate of the diagonal of H.
        negative_gradient: −g, with zeros for the active variables.
        min_step: The lower bounds on d, which are at most 0, and 0 for the active variables.
        max_step: The upper bounds on d, which are at least 0, and 0 for the active variables.

    Returns:
        d, an estimate of B·d, and whether d is a descent step that is accurate enough to use.
    """

    def compute_squared_norm(v: Vector) -> Array:
        return vector.dot(v, vector.divide(v, diagonal))

    def compute_loss_and_descent(state: _DualState) -> tuple[Array, Array]:
        clipped = state.clipped_step
        loss = compute_squared_norm(vector.subtract(clipped, state.step))
        return loss, vector.dot(negative_gradient, clipped)

    def should_continue(state: _DualState) -> Array:
        loss, descent = compute_loss_and_descent(state)
        return (loss > _TARGET_LOSS * xp.abs(descent)) & (state.product_count < _MAX_PRODUCT_COUNT)

    def advance_multipliers(state: _DualState) -> _DualState:
        clipped = state.clipped_step
        excess = vector.subtract(clipped, state.step)
        residual = vector.map_blocks(
            lambda e, low, high: xp.where(low == high, e, 0), excess, state.min_step, state.max_step
        )
        # Extending W restarts the method, so that waits until most of the loss is outside W.
        should_extend = 2 * compute_squared_norm(residual) < compute_squared_norm(excess)
        residual = select(should_extend, excess, residual)

        def fix_violators(bounds: Vector) -> Vector:
            fix_block = lambda r, z, bound: xp.where(r == 0, bound, z)
            return vector.map_blocks(fix_block, residual, clipped, bounds)

        rho = compute_squared_norm(residual)
        beta = xp.where(should_extend, 0, rho / state.rho)
        conjugate = vector.add_scaled(vector.divide(residual, diagonal), beta, state.conjugate)
        product = apply_inverse(conjugate)
        alpha = rho / vector.dot(conjugate, product)
        return _DualState(
            step=vector.add_scaled(state.step, alpha, product),
            hessian_step=vector.add_scaled(state.hessian_step, alpha, conjugate),
            min_step=fix_violators(state.min_step),
            max_step=fix_violators(state.max_step),
            conjugate=conjugate,
            rho=rho,
            product_count=state.product_count + 1,
        )

    step, zeros = apply_inverse(negative_gradient), vector.full_like(diagonal, 0)
    infinity = xp.full((), xp.inf, vector.get_working_dtype(diagonal))
    state = _DualState(step, negative_gradient, min_step, max_step, zeros, infinity, xp.int32(0))
    state = while_loop(should_continue, advance_multipliers, state)

    loss, descent = compute_loss_and_descent(state)
    return state.clipped_step, state.hessian_step, loss < _MAX_LOSS * descent
