"""The linear algebra of the quadratic subproblem, for a dense or a limited-memory H.

A stacks the Jacobian J and, if there are bounds, the identity. A `Rows` has one entry for each row
of A: its first block belongs to the general constraints, and the others have the shapes of x.
"""

import abc
import dataclasses
from typing import Any

import numpy as np

from lbfgs_jax.backend import linear_solve, vector, xp
from lbfgs_jax.backend.vector import Vector, concatenate_blocks, contract, split_into_blocks
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.hessian import history_buffer
from lbfgs_jax.core.sqp.linearization import Linearization

type Rows = Vector
# The small arrays that remain of a system after the variables on their bounds are eliminated. It is
# empty for a system that eliminates nothing.
type Reduction = tuple[Array, ...]


class KKTSystem(abc.ABC):
    """Products with A and H, and solves with A_W·H·A_Wᵀ + δ·I for a working set W of rows.

    Args:
        hessian: The Hessian approximation.
        hessian_state: Its state.
        constraints: The linearized constraints.
        has_bounds: Whether A includes the identity.
        elasticity: δ for each general constraint. The bounds have none.
    """

    def __init__(
        self,
        hessian: Any,
        hessian_state: Any,
        constraints: Linearization,
        has_bounds: bool,
        elasticity: Array,
    ) -> None:
        self.constraints, self.has_bounds, self.elasticity = constraints, has_bounds, elasticity
        self.hessian = hessian
        self.inverse_diagonal: Vector = hessian.estimate_inverse_diagonal(hessian_state)
        # With dependent rows the matrix is singular. Iterative refinement undoes this shift.
        self._regularization = float(xp.finfo(elasticity.dtype).eps) ** 0.8
        self._prepare(hessian, hessian_state)

    @abc.abstractmethod
    def _prepare(self, hessian: Any, hessian_state: Any) -> None:
        """Compute what does not depend on the working set."""

    @abc.abstractmethod
    def apply_inverse(self, v: Vector) -> Vector:
        """Return H·v."""

    @abc.abstractmethod
    def solve(self, reduction: Reduction, is_working: Rows, residual: Rows) -> Rows:
        """Return the change of the multipliers that removes `residual` from the working rows."""

    @staticmethod
    def create_reduction(hessian: Any, constraint_count: int, dtype: np.dtype) -> Reduction:
        """Return zeros with the shapes of the result of `eliminate_bounds`."""
        return ()

    def eliminate_bounds(self, is_working: Rows) -> Reduction:
        """Return what `solve` can reuse while the same bounds are in the working set."""
        return ()

    def multiply(self, step: Vector) -> Rows:
        """Return A·step."""
        return self.constraints.multiply(step), *(step if self.has_bounds else ())

    def multiply_transposed(self, multipliers: Rows) -> Vector:
        """Return Aᵀ·multipliers."""
        product = self.constraints.multiply_transposed(multipliers[0])
        return vector.map_blocks(xp.add, product, multipliers[1:]) if self.has_bounds else product

    def _solve_masked(self, matrix: Array, shift: Array, is_working: Array, right: Array) -> Array:
        """Solve with the working rows and columns of `matrix` + diag(`shift`)."""
        diagonal = xp.diag(matrix) + shift
        scale = xp.where(is_working & (diagonal > 0), xp.rsqrt(diagonal), 0)
        scaled = xp.where(xp.eye(len(scale), dtype=bool), 1, matrix * scale[:, None] * scale[None])
        return scale * linear_solve.solve(scaled, scale * right)


class DenseKKTSystem(KKTSystem):
    """Forms A·H·Aᵀ once, and factorizes its working part for each solve."""

    def _prepare(self, hessian: Any, hessian_state: Any) -> None:
        inverse = self._inverse = hessian.compute_inverse(hessian_state)
        jacobian = self.constraints.flatten_jacobian()
        product = contract(jacobian, inverse)
        self._matrix = contract(product, jacobian.T)
        # The rounding error of the matrix is relative to this, not to its own diagonal.
        magnitude = xp.diag(self._matrix) + contract(xp.square(jacobian), xp.diag(inverse))
        self._shift = self._regularization * magnitude + self.elasticity
        if self.has_bounds:
            self._matrix = xp.concatenate(
                [
                    xp.concatenate([self._matrix, product], 1),
                    xp.concatenate([product.T, inverse], 1),
                ]
            )
            self._shift = xp.concatenate([self._shift, self._regularization * xp.diag(inverse)])

    def apply_inverse(self, v: Vector) -> Vector:
        return split_into_blocks(contract(self._inverse, concatenate_blocks(v)), v)

    def solve(self, reduction: Reduction, is_working: Rows, residual: Rows) -> Rows:
        flat_inputs = concatenate_blocks(is_working), concatenate_blocks(residual)
        change = self._solve_masked(self._matrix, self._shift, *flat_inputs)
        return split_into_blocks(change, residual)


class CompactKKTSystem(KKTSystem):
    """Eliminates the variables on their bounds, in O((m + k)²·n) time and O((m + k)·n) memory.

    In the notation of `compact.py`, let F be the other variables, K = N − Z_F·Z_Fᵀ, C = J_F·Z_Fᵀ,
    and r and b the residuals of the general constraints and of the bounds. Then

        (J_F·J_Fᵀ + C·K⁻¹·Cᵀ + δ·I)·Δλ = r − J·b − C·K⁻¹·Z·b
        Δν = b − JᵀΔλ − Zᵀ·K⁻¹·(Z·b + CᵀΔλ)
    """

    def _prepare(self, hessian: Any, hessian_state: Any) -> None:
        # H and its compact form agree closely enough only if both use the working dtype.
        promote = lambda buffer: tuple(rows.astype(self.elasticity.dtype) for rows in buffer)
        state = dataclasses.replace(
            hessian_state, s=promote(hessian_state.s), y=promote(hessian_state.y)
        )
        self._hessian_state = state
        self._model = hessian.build_quadratic_model(state)
        squares = vector.map_blocks(xp.square, self.constraints.jacobian)
        self._squared_norms = history_buffer.matvec(
            squares, self._model.metric, self._model.cast_scale
        )

    def apply_inverse(self, v: Vector) -> Vector:
        return self.hessian.apply_inverse(self._hessian_state, v)

    @staticmethod
    def create_reduction(hessian: Any, constraint_count: int, dtype: np.dtype) -> Reduction:
        k, width = constraint_count, 2 * hessian.memory
        return tuple(xp.zeros(shape, dtype) for shape in [(k, k), (k,), (k, width), (width, width)])

    def eliminate_bounds(self, is_working: Rows) -> Reduction:
        """Return J_F·J_Fᵀ + C·K⁻¹·Cᵀ, the magnitude of its diagonal, C·K⁻¹ and K."""
        k, model = len(is_working[0]), self._model
        is_free = vector.full_like(model.sqrt_metric, 1)
        if self.has_bounds:
            is_free = vector.map_blocks(lambda one, fixed: one * ~fixed, is_free, is_working[1:])
        rows = vector.map_blocks(
            lambda rows, z, scale, is_free: xp.concatenate(
                [rows * (scale * is_free)[None], z * is_free[None]]
            ),
            *(self.constraints.jacobian, model.z, model.sqrt_metric, is_free),
        )
        gram_matrix = history_buffer.compute_gram_matrix(rows, rows)
        coupling, middle = gram_matrix[:k, k:], model.middle - gram_matrix[k:, k:]
        solved = xp.solve(middle, coupling.T)
        low_rank = contract(coupling, solved)
        matrix = gram_matrix[:k, :k] + (low_rank + low_rank.T) / 2
        # The last term is all that remains of a row whose variables are all fixed.
        magnitude = xp.abs(xp.diag(matrix)) + xp.diag(gram_matrix)[:k] + self._squared_norms / 256
        return matrix, magnitude, solved.T, middle

    def solve(self, reduction: Reduction, is_working: Rows, residual: Rows) -> Rows:
        matrix, magnitude, coupling, middle = reduction
        shift = self._regularization * magnitude + self.elasticity
        if not self.has_bounds:
            return (self._solve_masked(matrix, shift, is_working[0], residual[0]),)
        z, scales, one = self._model.z, self._model.sqrt_metric, self._model.cast_scale
        fixed_step = vector.divide(residual[1:], scales)
        projected = history_buffer.matvec(z, fixed_step, one)
        right = residual[0] - self.constraints.multiply(residual[1:])
        change = self._solve_masked(
            matrix, shift, is_working[0], right - contract(coupling, projected)
        )
        weights = xp.solve(middle, projected) + contract(change, coupling)
        bound_change = vector.map_blocks(
            lambda is_fixed, b, low_rank, product, scale: xp.where(
                is_fixed, (b - low_rank) / scale - product, 0
            ),
            is_working[1:],
            fixed_step,
            history_buffer.rmatvec(weights, z, one),
            self.constraints.multiply_transposed(change),
            scales,
        )
        return change, *bound_change
