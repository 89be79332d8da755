"""The symmetric rank-one (SR1) update of B, which may be indefinite."""

from typing import ClassVar

from lbfgs_jax.backend import xp
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.vector import contract
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.hessian.dense import DenseApproximation, create_diagonal_matrix, outer
from lbfgs_jax.core.hessian.secant_pair import SecantPair


@pytree_dataclass
class SymmetricRankOne(DenseApproximation[Array]):
    """Stores B. The update is B₊ = B + rrᵀ/sᵀr with r = y − Bs.

    It is skipped if |sᵀr| ≤ √ε·Σ|sᵢrᵢ|, a scale-invariant form of Nocedal and Wright's rule 6.26.
    """

    is_definite: ClassVar[bool] = False

    def accepts_pair(self, pair: SecantPair) -> Array:
        return xp.isfinite(pair.sy) & (pair.sy != 0)

    def update_matrix(
        self, matrix: Array, s: Array, y: Array, pair: SecantPair, should_rescale: Array
    ) -> Array:
        factor = xp.sum(y / xp.diag(matrix) * y) / xp.abs(pair.sy)
        matrix = xp.where(should_rescale, factor, 1) * matrix
        r = y - contract(matrix, s)
        sr = xp.sum(s * r)
        is_stable = xp.abs(sr) > xp.finfo(sr.dtype).eps ** 0.5 * xp.sum(xp.abs(s * r))
        r = xp.where(is_stable, r / xp.sqrt(xp.abs(sr)), 0)
        return matrix + xp.sign(sr) * outer(r)

    def convert_hessian(self, hessian: Array) -> Array:
        return hessian

    def convert_inverse_diagonal(self, diagonal: Array) -> Array:
        return create_diagonal_matrix(1 / diagonal)

    def multiply_inverse(self, matrix: Array, v: Array) -> Array:
        return xp.solve(matrix, v)

    def compute_hessian(self, matrix: Array) -> Array:
        return matrix

    def compute_inverse_diagonal(self, matrix: Array) -> Array:
        return 1 / xp.abs(xp.diag(matrix))
