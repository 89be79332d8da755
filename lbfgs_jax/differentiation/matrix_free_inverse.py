"""The inverse Hessian of a large problem, applied by conjugate gradients.

The solves use the scaled matrix A = S·∇²f·S. The error of the Hessian is measured on A⁻¹z for a
random z, which is dominated by the eigenvectors of the smallest eigenvalues.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lbfgs_jax.backend import vector
from lbfgs_jax.backend.control_flow import select
from lbfgs_jax.backend.pytree import PyTree, pytree_dataclass, stop_gradient
from lbfgs_jax.backend.vector import Vector, concatenate_blocks, split_into_blocks
from lbfgs_jax.core.hessian.protocol import HessianApproximation, HessianState
from lbfgs_jax.differentiation.accurate_product import multiply_accurately
from lbfgs_jax.differentiation.conjugate_gradients import (
    LinearMap,
    compute_correction,
    run_conjugate_gradients,
    solve_with_refinement,
)
from lbfgs_jax.differentiation.error_estimate import ErrorEstimate
from lbfgs_jax.differentiation.inverse_hessian import MAX_RESOLVED_CONDITION, Refinement
from lbfgs_jax.differentiation.reduced_problem import ReducedProblem
from lbfgs_jax.problem.resolved_options import ResolvedOptions

_SOLVE_BATCH_SIZE = 64
_QUADRATURE_NODE_COUNT = 32
# The relative residual of a solve, unless the condition number requires a smaller one.
_MIN_RTOL = 1e-7
# The relative error, in the norm of A, that the residual of a solve may cause.
_MAX_TRUNCATION_ERROR = 1e-3
# Each eigenvector has a component of about 1 in z. This is the residual of A⁻¹z.
_PROBE_RESIDUAL = 2e-3
# The relative residual of a Newton step.
_NEWTON_RTOL = 3e-2


@pytree_dataclass
class MatrixFreeInverse:
    """An `InverseHessian` that stores no matrix.

    Attributes:
        problem: The reduced problem.
        options: The options of the solve, which define its method.
        hessian_state: The quasi-Newton approximation of the solve, which is the preconditioner.
        min_curvature: An estimate of the smallest eigenvalue of A.
        max_curvature: An estimate of the largest eigenvalue of A.
    """

    problem: ReducedProblem
    options: ResolvedOptions
    hessian_state: HessianState
    min_curvature: Array
    max_curvature: Array

    @jax.jit
    def solve(self, v: Vector) -> Vector:
        return self._apply_scales(self._solve_scaled(self._apply_scales(v), shift=None))

    def apply_root(self, z: Vector) -> Vector:
        """A^(−½) = (2/π)·∫ t·(A + t²)⁻¹ d(ln t), by the trapezoid rule.

        Outside the spectrum the terms decay geometrically, so the weights of the first and last
        node include those tails (Hale, Higham and Trefethen 2008).
        """
        z = self.problem.active_set.mask_fixed(z)
        log_limits = jnp.log(self.min_curvature) / 2 - 4, jnp.log(self.max_curvature) / 2 + 4
        log_nodes = jnp.linspace(*log_limits, _QUADRATURE_NODE_COUNT)
        spacing = log_nodes[1] - log_nodes[0]
        weights = 2 / jnp.pi * spacing * jnp.exp(log_nodes)
        weights = weights.at[:: _QUADRATURE_NODE_COUNT - 1].divide(-jnp.expm1(-spacing))

        def add_term(total: Vector, node: tuple[Array, Array]) -> tuple[Vector, None]:
            shift, weight = node
            return vector.add_scaled(total, weight, self._solve_scaled(z, shift)), None

        total, _ = lax.scan(add_term, vector.full_like(z, 0), (jnp.exp(2 * log_nodes), weights))
        return self._apply_scales(total)

    def compute_diagonal(self) -> Vector:
        layout = self.options.layout
        indices = jnp.arange(layout.size)
        compute_entry = lambda i: self._solve_flat((indices == i).astype(layout.dtype))[i]
        return split_into_blocks(self.map_solves(compute_entry, indices), self.problem.x)

    def solve_rows(self, rows: Array) -> Array:
        return self.map_solves(self._solve_flat, rows)

    def map_solves(self, function: Callable[[Array], PyTree], inputs: Array) -> PyTree:
        # A gradient without a derivative may also have no batching rule.
        batch_size = None if self.problem.uses_differences else min(_SOLVE_BATCH_SIZE, len(inputs))
        return lax.map(function, inputs, batch_size=batch_size)

    def _solve_flat(self, flat: Array) -> Array:
        return concatenate_blocks(self.solve(split_into_blocks(flat, self.problem.x)))

    def _solve_scaled(self, right: Vector, shift: Array | None) -> Vector:
        """Return (A + shift·I)⁻¹·right, with derivatives by implicit differentiation."""

        def build_product(inverse: MatrixFreeInverse) -> LinearMap:
            _, multiply = inverse._linearize(inverse.problem.x)
            return multiply if shift is None else lambda v: vector.add_scaled(multiply(v), shift, v)

        def solve(_: LinearMap, right: Vector) -> Vector:
            constant = stop_gradient(self)
            rtol = jnp.fmin(
                max(_MIN_RTOL, self.problem.eps**0.6),
                _MAX_TRUNCATION_ERROR * jnp.sqrt(self.min_curvature / self.max_curvature),
            )
            precondition = constant._precondition if shift is None else lambda v: v
            is_resolved = _is_resolved(self.problem, constant.min_curvature, constant.max_curvature)
            multiply = _reduce_rounding(self.problem, build_product(constant), is_resolved)
            should_batch = self.problem.should_batch_products
            return solve_with_refinement(multiply, precondition, right, rtol, should_batch)

        return lax.custom_linear_solve(
            lambda v: build_product(self)(v), right, solve, symmetric=True
        )

    def _linearize(self, x: Vector) -> tuple[Vector, LinearMap]:
        """Return the scaled gradient at `x`, and v ↦ A·v."""
        direction = self._apply_scales(self._draw_probe()) if self.problem.uses_differences else x
        gradient, multiply = self.problem.linearize(x, direction)
        scale = self._apply_scales
        return scale(gradient), lambda v: scale(multiply(scale(v)))

    def _precondition(self, v: Vector) -> Vector:
        """Approximate A⁻¹v by the quasi-Newton inverse Hessian."""
        hessian: HessianApproximation = self.options.build_algorithm().hessian
        if not hessian.is_definite:
            return v
        scales = self.problem.scales
        product = hessian.apply_inverse(self.hessian_state, vector.divide(v, scales))
        return self.problem.active_set.mask_fixed(vector.divide(product, scales))

    def _apply_scales(self, v: Vector) -> Vector:
        return self.problem.active_set.mask_fixed(vector.multiply(self.problem.scales, v))

    def _draw_probe(self) -> Vector:
        layout = self.options.layout
        flat = jax.random.normal(jax.random.key(0), (layout.size,), layout.dtype)
        return self.problem.active_set.mask_fixed(split_into_blocks(flat, self.problem.x))


def _is_resolved(problem: ReducedProblem, min_curvature: Array, max_curvature: Array) -> Array:
    """Whether the condition number is far below 1/ε."""
    return problem.eps * max_curvature < MAX_RESOLVED_CONDITION * min_curvature


def _reduce_rounding(problem: ReducedProblem, multiply: LinearMap, is_resolved: Array) -> LinearMap:
    """Return `multiply`, batched unless `is_resolved`, since it must then be more accurate."""
    if not problem.should_batch_products:
        return multiply
    multiply_batched = lambda v: multiply_accurately(multiply, v, jnp.int32(0), True)
    return lambda v: lax.cond(is_resolved, multiply, multiply_batched, v)


class _PassState(NamedTuple):
    """The carry of the refinement. `decrement` is measured by the first pass."""

    x: Vector
    probe_solution: Vector
    accuracy: ErrorEstimate
    decrement: Array


def refine_matrix_free_inverse(
    problem: ReducedProblem, options: ResolvedOptions, hessian_state: HessianState
) -> Refinement:
    """Compute a `MatrixFreeInverse`, with two inexact solves in each pass."""
    zero = jnp.zeros_like(problem.value)
    inverse = stop_gradient(MatrixFreeInverse(problem, options, hessian_state, zero, zero))
    probe, x0 = inverse._draw_probe(), inverse.problem.x
    probe_product = inverse._linearize(x0)[1](probe)
    max_curvature = vector.dot(probe_product, probe_product) / vector.dot(probe, probe_product)
    compute_min_curvature = lambda u: vector.dot(u, probe) / vector.dot(u, u)

    has_free = vector.compute_inf_norm(probe) > 0

    def run_pass(state: _PassState) -> _PassState:
        pass_index, solution = state.accuracy.pass_count, state.probe_solution
        noise = vector.map_blocks(
            jnp.sin, vector.scale(math.pi * pass_index.astype(zero.dtype), probe)
        )
        x = inverse.problem.perturb(state.x, noise)
        gradient, multiply = inverse._linearize(x)
        is_first = pass_index == 0
        is_resolved = _is_resolved(problem, compute_min_curvature(solution), max_curvature)
        multiply = _reduce_rounding(problem, multiply, is_first | is_resolved)
        precondition = inverse._precondition
        correction, deviation = compute_correction(
            multiply,
            precondition,
            probe,
            solution,
            pass_index,
            zero + _PROBE_RESIDUAL,
            problem.should_batch_products,
        )
        if problem.should_batch_products:
            # Rounding may have defeated the first pass, so the second tries accurate products.
            has_failed = is_first & jnp.isnan(deviation)
            correction, deviation = select(
                has_failed, (solution, zero + 1), (correction, deviation)
            )
        accuracy = state.accuracy.record_pass(deviation, is_resolved | ~has_free)

        norm = vector.compute_norm(gradient)
        gradient = vector.scale(1 / jnp.where(norm > 0, norm, 1), gradient)
        # The smallest eigenvalues hardly show in the residual, so the step starts along A⁻¹z.
        solution = vector.add_scaled(solution, accuracy.weight, correction)
        coefficient = vector.dot(gradient, solution) / vector.dot(probe, solution)
        residual = vector.add_scaled(gradient, -coefficient, probe)
        max_residual = jnp.where(accuracy.should_continue, zero + _NEWTON_RTOL, jnp.inf)
        step = run_conjugate_gradients(multiply, precondition, residual, max_residual)
        step = vector.add_scaled(step, coefficient, solution)
        step = vector.map_blocks(lambda step: jnp.where(jnp.isfinite(step), step, 0), step)
        target = inverse.problem.clip(vector.add_scaled(x, -norm, inverse._apply_scales(step)))
        decrement = norm**2 * vector.dot(gradient, step)
        return _PassState(
            x=vector.add_scaled(state.x, accuracy.weight, vector.subtract(target, state.x)),
            probe_solution=solution,
            accuracy=accuracy,
            decrement=jnp.where(is_first, decrement, state.decrement),
        )

    accuracy = ErrorEstimate.create_initial(zero.dtype)
    initial = _PassState(x0, vector.full_like(x0, 0), accuracy, zero)
    state = lax.while_loop(lambda state: state.accuracy.should_continue, run_pass, initial)
    x = select(state.accuracy.is_accurate, state.x, x0)
    x = vector.map_blocks(jnp.add, x, vector.subtract(problem.x, x0))
    curvatures = compute_min_curvature(state.probe_solution), max_curvature
    inverse = MatrixFreeInverse(
        dataclasses.replace(problem, x=x, scales=inverse.problem.scales),
        options,
        hessian_state,
        # They are NaN if no variable is free.
        *(jnp.where(curvature > 0, curvature, 1) for curvature in curvatures),
    )
    return Refinement(inverse, x, state.accuracy, state.decrement)
