"""The BFGS update of a Cholesky factor. B = L·Lᵀ stays positive definite despite rounding."""

from lbfgs_jax.backend import xp
from lbfgs_jax.backend.control_flow import scan
from lbfgs_jax.backend.pytree import pytree_dataclass, static_field
from lbfgs_jax.backend.vector import contract
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.hessian.broyden import compute_self_scaling_factor
from lbfgs_jax.core.hessian.dense import DenseApproximation, create_diagonal_matrix
from lbfgs_jax.core.hessian.secant_pair import SecantPair


@pytree_dataclass
class CholeskyBFGS(DenseApproximation[Array]):
    """Stores L. A rank-one update and a rank-one downdate, each in O(n²), give the factor of

        B₊ = B/τ + yyᵀ/sᵀy − BssᵀB/(τ·sᵀBs)

    Attributes:
        self_scaling: Whether τ is chosen for each pair. Otherwise τ = 1.
    """

    self_scaling: bool = static_field()

    def update_matrix(
        self, matrix: Array, s: Array, y: Array, pair: SecantPair, should_rescale: Array
    ) -> Array:
        s, y = s / xp.sqrt(pair.sy), y / xp.sqrt(pair.sy)
        lts, p = contract(s, matrix), xp.solve_triangular(matrix, y, lower=True)
        b, h = xp.sum(lts**2), xp.sum(p**2)
        tau = compute_self_scaling_factor(b) if self.self_scaling else 1
        tau = xp.where(should_rescale, 1 / h, tau)
        factor, p = matrix / xp.sqrt(tau), p * xp.sqrt(tau)

        prefix_sums = 1 + xp.cumsum(p**2)
        updated = _modify_factor(factor, p, xp.append(xp.ones(1, p.dtype), prefix_sums))

        # The downdate needs 1 − qᵀq. That is a ratio of known determinants, free of cancellation.
        q = xp.solve_triangular(updated, contract(factor, lts) / xp.sqrt(b), lower=True)
        suffix_sums = xp.append(xp.reverse_cumsum(q**2), xp.zeros(1, q.dtype))
        return _modify_factor(updated, q, -(suffix_sums + tau / b / prefix_sums[-1]))

    def convert_hessian(self, hessian: Array) -> Array:
        return xp.cholesky(hessian)

    def convert_inverse_diagonal(self, diagonal: Array) -> Array:
        return create_diagonal_matrix(xp.rsqrt(diagonal))

    def multiply_inverse(self, matrix: Array, v: Array) -> Array:
        return xp.cho_solve((matrix, True), v)

    def compute_hessian(self, matrix: Array) -> Array:
        return contract(matrix, matrix.T)

    def compute_inverse_diagonal(self, matrix: Array) -> Array:
        return 1 / xp.sum(matrix**2, axis=1)


def _modify_factor(factor: Array, p: Array, t: Array) -> Array:
    """Return L·M, where M is the Cholesky factor of I ± ppᵀ and tⱼ = ±1 + p₁² + … + pⱼ².

    Mⱼⱼ = √(tⱼ/tⱼ₋₁), and below the diagonal Mᵢⱼ = pᵢpⱼ·Mⱼⱼ/tⱼ (Gill, Golub, Murray and
    Saunders 1974). So column j of the product needs only a running sum of the later columns.
    """
    diagonal = xp.sqrt(t[1:] / t[:-1])

    def compute_column(suffix_sum: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        column, p_j, t_j, m_jj = inputs
        return suffix_sum + p_j * column, m_jj * (column + p_j / t_j * suffix_sum)

    inputs = factor.T, p, t[1:], diagonal
    _, columns = scan(compute_column, xp.zeros_like(p), inputs, reverse=True)
    return columns.T
