"""The Broyden family of updates to H: DFP, BFGS and their self-scaled variants."""

from lbfgs_jax.backend import xp
from lbfgs_jax.backend.linear_solve import invert
from lbfgs_jax.backend.pytree import pytree_dataclass, static_field
from lbfgs_jax.backend.vector import Vector, contract, split_into_blocks
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.hessian.dense import (
    DenseApproximation,
    DenseState,
    create_diagonal_matrix,
    outer,
)
from lbfgs_jax.core.hessian.secant_pair import SecantPair


@pytree_dataclass
class InverseBroyden(DenseApproximation[Array]):
    """Stores H. With the pair scaled so that sᵀy = 1, h = yᵀHy and v = s − Hy/h, the update is

        H₊ = τ·(H − Hy·yᵀH/h + φ·h·vvᵀ) + ssᵀ

    Attributes:
        phi: φ, which is 1 for BFGS and 0 for DFP. If `None`, it is chosen for each pair.
        self_scaling: Whether τ is chosen for each pair. Otherwise τ = 1.
    """

    phi: float | None = static_field()
    self_scaling: bool = static_field()

    def update_matrix(
        self, matrix: Array, s: Array, y: Array, pair: SecantPair, should_rescale: Array
    ) -> Array:
        s, y = s / xp.sqrt(pair.sy), y / xp.sqrt(pair.sy)
        hy = contract(matrix, y)
        h, b = xp.sum(y * hy), pair.sbs / pair.sy
        if self.phi is None:
            phi, tau = _compute_broyden_parameters(b, h, len(s))
            phi = xp.where(should_rescale, 1, phi)
        else:
            phi, tau = xp.full_like(h, self.phi), compute_self_scaling_factor(b)
        tau = xp.where(should_rescale, 1 / h, tau if self.self_scaling else 1)

        # Each term is exactly symmetric, because self-scaling would amplify any asymmetry.
        u = hy / xp.sqrt(h)
        v = xp.sqrt(h) * s - u
        updated = tau * (matrix - outer(u) + phi * outer(v)) + outer(s)
        # If rounding has made H indefinite, the update is undefined. Restart from the diagonal.
        return xp.where(h > 0, updated, create_diagonal_matrix(xp.abs(xp.diag(matrix))))

    def convert_hessian(self, hessian: Array) -> Array:
        return invert(hessian)

    def convert_inverse(self, inverse: Array) -> Array:
        return inverse

    def convert_inverse_diagonal(self, diagonal: Array) -> Array:
        return create_diagonal_matrix(diagonal)

    def multiply_inverse(self, matrix: Array, v: Array) -> Array:
        return contract(matrix, v)

    def shift_inverse(self, matrix: Array, shift: Array) -> Array:
        return matrix + create_diagonal_matrix(shift * xp.abs(xp.diag(matrix)))

    def compute_hessian(self, matrix: Array) -> Array:
        return invert(matrix)

    def compute_inverse_diagonal(self, matrix: Array) -> Array:
        return xp.diag(matrix)

    def compute_inverse(self, state: DenseState[Array]) -> Array:
        return state.matrix

    def compute_exact_inverse_diagonal(self, state: DenseState[Array]) -> Vector:
        # The default inverts twice, which takes O(n³) and fails if H is nearly singular.
        diagonal = self.compute_inverse_diagonal(state.matrix)
        return split_into_blocks(diagonal, state.initial_diagonal)


def compute_self_scaling_factor(b: Array) -> Array:
    """Return τ = max(b, 1) for b = sᵀBs / sᵀy.

    This is Oren and Luenberger's factor, restricted to enlarging H as in Al-Baali (1998). BFGS
    corrects an H that is too large within a few updates, but one that is too small only slowly.
    """
    return xp.fmax(b, 1)


def _compute_broyden_parameters(b: Array, h: Array, n: int) -> tuple[Array, Array]:
    """Return φ and τ of Al-Baali's self-scaled update, for b = sᵀBs/sᵀy and h = yᵀHy/sᵀy.

    θ is the family's parameter in the update of B. It is that of SR1, clipped so that H₊ stays
    well conditioned. It multiplies the determinant by σ, for which τ compensates.
    """
    a = xp.fmax(b * h - 1, xp.finfo(h.dtype).eps)
    # h·(1 − √(a/(1+a))), rearranged to avoid cancellation.
    min_sigma = xp.minimum(1, h / (1 + a) / (1 + xp.sqrt(a / (1 + a))))
    theta = xp.clip((1 - b) / b, (min_sigma - 1) / a, 1 / min_sigma)
    sigma = xp.maximum(1 + a * theta, min_sigma)
    rho = 1 / compute_self_scaling_factor(b)
    determinant_factor = sigma ** (1 / (1 - max(n, 2)))
    inverse_tau = xp.where(
        theta > 0,
        rho * xp.minimum(determinant_factor, 1 / theta),
        xp.minimum(rho * determinant_factor, sigma),
    )
    return (1 - theta) / sigma, 1 / inverse_tau
