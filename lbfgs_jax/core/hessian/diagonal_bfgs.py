"""Dense BFGS with a learned diagonal H₀, which is equivalent to L-BFGS with unlimited memory."""

from typing import ClassVar

from lbfgs_jax.backend import xp
from lbfgs_jax.backend.linear_solve import invert
from lbfgs_jax.backend.pytree import pytree_dataclass, static_field
from lbfgs_jax.backend.vector import Vector, concatenate_blocks, contract, split_into_blocks
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.hessian.broyden import compute_self_scaling_factor
from lbfgs_jax.core.hessian.dense import (
    DenseApproximation,
    DenseState,
    create_diagonal_matrix,
    symmetrize,
)
from lbfgs_jax.core.hessian.initial_diagonal import update_diagonal
from lbfgs_jax.core.hessian.secant_pair import SecantPair

# D has its own rescaling. Correcting a large error twice would inflate H along directions that no
# pair has measured, and x would drift along a null direction.
_MAX_INITIAL_TERM_SCALING = 4


@pytree_dataclass
class DiagonalBFGSMatrices:
    """The representation H = AᵀDA + C.

    Attributes:
        initial_transform: A, the product of the projections V of all pairs.
        diagonal: The diagonal of D = H₀.
        secant_term: C, the part of H that depends on the pairs alone.
    """

    initial_transform: Array
    diagonal: Array
    secant_term: Array

    def compute_inverse(self) -> Array:
        a = self.initial_transform
        return contract(a.T, self.diagonal[:, None] * a) + self.secant_term


@pytree_dataclass
class DiagonalBFGS(DenseApproximation[DiagonalBFGSMatrices]):
    """For a pair with sᵀy = 1, BFGS is H₊ = VᵀHV + ssᵀ with V = I − ysᵀ. That is affine in H, so

        A₊ = AV,   C₊ = VᵀCV + ssᵀ

    keep H₀ separate (Nocedal and Wright 2006, 7.19). A new D therefore applies retroactively to
    all pairs, in O(n²) whatever their number.

    Attributes:
        self_scaling: Whether to multiply H by τ = max(1, ½·sᵀBs / sᵀy) before each update. D
            corrects small errors of scale better, so τ handles only those above a factor of 2.
    """

    matrix_count: ClassVar[int] = 8
    self_scaling: bool = static_field()

    def update_matrix(
        self,
        matrix: DiagonalBFGSMatrices,
        s: Array,
        y: Array,
        pair: SecantPair,
        should_rescale: Array,
    ) -> DiagonalBFGSMatrices:
        sqrt_sy = xp.sqrt(pair.sy)
        s, y, masked_y = s / sqrt_sy, y / sqrt_sy, concatenate_blocks(pair.masked_y) / sqrt_sy
        gamma = 1 / xp.sum(masked_y * matrix.diagonal * masked_y)
        (diagonal,) = update_diagonal((matrix.diagonal,), (s,), (masked_y,), gamma)
        tau = compute_self_scaling_factor(pair.sbs / pair.sy / 2)
        tau = xp.where(should_rescale | (not self.self_scaling), 1, tau)
        ay, cy = contract(matrix.initial_transform, y), tau * contract(matrix.secant_term, y)
        w = (1 + xp.sum(y * cy)) / 2 * s - cy
        projected = matrix.initial_transform - ay[:, None] * s[None]
        return DiagonalBFGSMatrices(
            initial_transform=xp.sqrt(xp.minimum(tau, _MAX_INITIAL_TERM_SCALING)) * projected,
            diagonal=xp.where((diagonal > 0) & xp.isfinite(diagonal), diagonal, matrix.diagonal),
            secant_term=tau * matrix.secant_term + (s[:, None] * w[None] + w[:, None] * s[None]),
        )

    def convert_hessian(self, hessian: Array) -> DiagonalBFGSMatrices:
        return self.convert_inverse(invert(hessian))

    def convert_inverse(self, inverse: Array) -> DiagonalBFGSMatrices:
        # With A = 0, the learned diagonal cannot override the caller's matrix.
        return DiagonalBFGSMatrices(xp.zeros_like(inverse), xp.diag(inverse), inverse)

    def convert_inverse_diagonal(self, diagonal: Array) -> DiagonalBFGSMatrices:
        identity = create_diagonal_matrix(xp.ones_like(diagonal))
        return DiagonalBFGSMatrices(identity, diagonal, xp.zeros_like(identity))

    def multiply_inverse(self, matrix: DiagonalBFGSMatrices, v: Array) -> Array:
        dav = matrix.diagonal * contract(matrix.initial_transform, v)
        return contract(dav, matrix.initial_transform) + contract(matrix.secant_term, v)

    def shift_inverse(self, matrix: DiagonalBFGSMatrices, shift: Array) -> DiagonalBFGSMatrices:
        increment = create_diagonal_matrix(shift * xp.abs(self.compute_inverse_diagonal(matrix)))
        secant_term = matrix.secant_term + increment
        return DiagonalBFGSMatrices(matrix.initial_transform, matrix.diagonal, secant_term)

    def compute_hessian(self, matrix: DiagonalBFGSMatrices) -> Array:
        return invert(matrix.compute_inverse())

    def compute_inverse(self, state: DenseState[DiagonalBFGSMatrices]) -> Array:
        return symmetrize(state.matrix.compute_inverse())

    def compute_inverse_diagonal(self, matrix: DiagonalBFGSMatrices) -> Array:
        initial_term = contract(matrix.diagonal, xp.square(matrix.initial_transform))
        return initial_term + xp.diag(matrix.secant_term)

    def compute_exact_inverse_diagonal(self, state: DenseState[DiagonalBFGSMatrices]) -> Vector:
        # The default inverts twice, which takes O(n³) and fails if H is nearly singular.
        diagonal = self.compute_inverse_diagonal(state.matrix)
        return split_into_blocks(diagonal, state.initial_diagonal)
