"""The linear system J·dθ + ∇²f·dx = 0 of an implicit derivative, with J = ∂r/∂θ."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from lbfgs_jax.backend import vector
from lbfgs_jax.backend.control_flow import select
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.differentiation.accurate_product import multiply_accurately
from lbfgs_jax.differentiation.error_estimate import ErrorEstimate
from lbfgs_jax.differentiation.inverse_hessian import Refinement
from lbfgs_jax.differentiation.reduced_problem import ReducedProblem, can_trace

type TangentPair = tuple[list[Array], Vector]
type TangentMap = Callable[[TangentPair], TangentPair]


def solve_tangent(
    compute_residual: Callable[[list[Array], Vector], Vector],
    refinement: Refinement,
    input_tangents: list[Array],
    problem: ReducedProblem,
) -> Vector:
    """Return dx, as a linear function of `input_tangents` that reverse mode can transpose.

    In float32 both modes need iterative refinement. Forward mode amplifies the rounding error of
    the sum J·dθ by √κ, whereas the residual J·dθ + ∇²f·dx has its cancellation before the sum.
    In reverse mode Jᵀu and ∇²f·u share their rounding errors for the adjoint u, so the residual of
    the second corrects the first. For each mode to have its own refinement, the system is posed
    in the pair (dθ, dx), with the matrix [[I, 0], [J, ∇²f]].

    Args:
        compute_residual: The linear map (dθ, dx) ↦ J·dθ + ∇²f·dx.
        refinement: The inverse Hessian and its accuracy.
        input_tangents: dθ.
        problem: The reduced problem.
    """

    inverse = refinement.inverse
    zeros = vector.full_like(problem.x, 0)
    multiply = lambda pair: (pair[0], compute_residual(*pair))

    def compute_product(pair: TangentPair, pass_index: Array) -> Vector:
        return multiply_accurately(lambda pair: compute_residual(*pair), pair, pass_index, True)

    # With a `custom_vjp` JAX cannot evaluate the system in forward mode.
    if not (
        problem.should_batch_products
        and can_trace(compute_product, (input_tangents, zeros), jnp.int32(0))
    ):
        return vector.negate(inverse.solve(compute_residual(input_tangents, zeros)))

    def solve(multiply: TangentMap, right: TangentPair) -> TangentPair:
        inputs, target = right

        def run_pass(carry: tuple[Vector, ErrorEstimate]) -> tuple[Vector, ErrorEstimate]:
            x_tangent, accuracy = carry
            product = multiply_accurately(
                lambda pair: multiply(pair)[1], (inputs, x_tangent), accuracy.pass_count, True
            )
            correction = inverse.solve(vector.subtract(target, product))
            compute_norm = lambda v: vector.compute_inf_norm(vector.divide(v, problem.scales))
            norm = compute_norm(correction)
            deviation = jnp.where(norm == 0, 0, norm / compute_norm(x_tangent))
            accuracy = accuracy.record_pass(deviation, is_resolved=True)
            return vector.add_scaled(x_tangent, accuracy.weight, correction), accuracy

        initial = vector.full_like(target, 0), ErrorEstimate.create_initial(target[0].dtype)
        # The relative error is no reason to refuse, since it is arbitrary for a zero derivative.
        return inputs, lax.while_loop(lambda carry: carry[1].should_continue, run_pass, initial)[0]

    def solve_transposed(multiply_transposed: TangentMap, right: TangentPair) -> TangentPair:
        zero_inputs, adjoint = list(map(jnp.zeros_like, right[0])), inverse.solve(right[1])
        product = multiply_accurately(
            multiply_transposed, (zero_inputs, adjoint), jnp.int32(0), True
        )
        inputs, residual = jax.tree.map(jnp.subtract, right, product)
        # A well-conditioned problem needs no correction, and a solve for zero is free.
        correction = inverse.solve(select(refinement.accuracy.has_converged, zeros, residual))
        inputs = jax.tree.map(
            jnp.subtract, inputs, multiply_transposed((zero_inputs, correction))[0]
        )
        return inputs, vector.map_blocks(jnp.add, adjoint, correction)

    return lax.custom_linear_solve(multiply, (input_tangents, zeros), solve, solve_transposed)[1]
