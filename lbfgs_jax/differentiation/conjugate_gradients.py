"""Linear solves with a positive definite matrix that is known only through noisy products."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lbfgs_jax.backend import vector
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.differentiation.accurate_product import multiply_accurately
from lbfgs_jax.differentiation.error_estimate import ErrorEstimate

type LinearMap = Callable[[Vector], Vector]

_MAX_ITERATIONS = 10_000


class _IterationState(NamedTuple):
    solution: Vector
    residual: Vector
    direction: Vector
    residual_product: Array  # rᵀMr of the previous residual
    iteration_count: Array


def run_conjugate_gradients(
    multiply: LinearMap, precondition: LinearMap, right: Vector, max_residual: Array
) -> Vector:
    """Return A⁻¹·right by preconditioned conjugate gradients (Nocedal and Wright 2006, 5.3).

    The result is NaN if the iteration meets curvature that is not positive, or if the norm of the
    residual does not fall to `max_residual`.
    """
    max_iterations = min(20 + 10 * vector.count_elements(right), _MAX_ITERATIONS)
    compute_norm = lambda state: jnp.sqrt(vector.dot(state.residual, state.residual))

    def run_iteration(state: _IterationState) -> _IterationState:
        preconditioned = precondition(state.residual)
        residual_product = vector.dot(state.residual, preconditioned)
        beta = residual_product / state.residual_product
        direction = vector.add_scaled(preconditioned, beta, state.direction)
        product = multiply(direction)
        curvature = vector.dot(direction, product)
        alpha = jnp.where(curvature > 0, residual_product / curvature, jnp.nan)
        return _IterationState(
            solution=vector.add_scaled(state.solution, alpha, direction),
            residual=vector.add_scaled(state.residual, -alpha, product),
            direction=direction,
            residual_product=residual_product,
            iteration_count=state.iteration_count + 1,
        )

    zeros = vector.full_like(right, 0)
    state = lax.while_loop(
        lambda s: (compute_norm(s) > max_residual) & (s.iteration_count < max_iterations),
        run_iteration,
        _IterationState(zeros, right, zeros, jnp.ones((), zeros[0].dtype), jnp.int32(0)),
    )
    return vector.scale(jnp.where(compute_norm(state) <= max_residual, 1, jnp.nan), state.solution)


def compute_correction(
    multiply: LinearMap,
    precondition: LinearMap,
    right: Vector,
    solution: Vector,
    pass_index: Array,
    max_residual: Array,
    should_batch: bool,
) -> tuple[Vector, Array]:
    """Run one pass of iterative refinement for A·solution = right.

    Returns:
        The correction of `solution`, and its size relative to `solution` in the norm √(vᵀAv).
    """
    product = multiply_accurately(multiply, solution, pass_index, should_batch)
    residual = vector.subtract(right, product)
    correction = run_conjugate_gradients(multiply, precondition, residual, max_residual)
    squared_norm = jnp.abs(vector.dot(correction, residual))
    deviation = jnp.sqrt(squared_norm / jnp.abs(vector.dot(solution, right)))
    return correction, jnp.where(squared_norm == 0, 0, deviation)


def solve_with_refinement(
    multiply: LinearMap, precondition: LinearMap, right: Vector, rtol: Array, should_batch: bool
) -> Vector:
    """Return A⁻¹·right, or NaN if its measured error is too large.

    The residual that conjugate gradients update drifts from the true one, so each pass computes
    the true one. If that is within `rtol` of `right`, the pass costs one product.
    """
    norm = vector.compute_norm(right)
    right = vector.scale(1 / jnp.where(norm > 0, norm, 1), right)

    def run_pass(carry: tuple[Vector, ErrorEstimate]) -> tuple[Vector, ErrorEstimate]:
        solution, accuracy = carry
        correction, deviation = compute_correction(
            multiply, precondition, right, solution, accuracy.pass_count, rtol, should_batch
        )
        accuracy = accuracy.record_pass(deviation, is_resolved=True)
        return vector.add_scaled(solution, accuracy.weight, correction), accuracy

    initial = vector.full_like(right, 0), ErrorEstimate.create_initial(norm.dtype)
    solution, accuracy = lax.while_loop(lambda carry: carry[1].should_continue, run_pass, initial)
    return vector.scale(jnp.where(accuracy.is_accurate, norm, jnp.nan), solution)
