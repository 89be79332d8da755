"""The base class of the Hessian approximations that store an n × n matrix."""

import abc
import dataclasses
from typing import ClassVar

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import apply_if, while_loop
from lbfgs_jax.backend.linear_solve import invert, solve
from lbfgs_jax.backend.memory import raise_if_out_of_memory
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.vector import Vector, concatenate_blocks, contract, split_into_blocks
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.hessian.initial_diagonal import compute_initial_diagonal
from lbfgs_jax.core.hessian.protocol import HessianApproximation, HessianState
from lbfgs_jax.core.hessian.secant_pair import SecantPair


@pytree_dataclass
class DenseState[M]:
    """The state of a `DenseApproximation`.

    Attributes:
        matrix: B or H, in the representation of the update formula.
        initial_diagonal: The diagonal of H at the last restart.
        count: The number of pairs applied since the last restart.
    """

    matrix: M
    initial_diagonal: Vector
    count: Array


@pytree_dataclass
class DenseQuadraticModel:
    """The `QuadraticModel` of an explicit matrix.

    Attributes:
        hessian: B.
        metric: The reciprocal of the absolute diagonal of B.
    """

    hessian: Array
    metric: Vector

    def matvec(self, v: Vector) -> Vector:
        return split_into_blocks(contract(self.hessian, concatenate_blocks(v)), v)

    def compute_inner_products(self, a: Vector, b: Vector) -> tuple[Array, Array, Array]:
        product = self.matvec(a)
        return vector.dot(a, product), vector.dot(b, product), vector.dot(b, self.matvec(b))

    def minimize_subspace(self, gradient: Vector, free: Vector, fixed_step: Vector) -> Vector:
        is_free = concatenate_blocks(free)
        fixed = xp.where(is_free, 0, concatenate_blocks(fixed_step))
        identity = xp.eye(is_free.size, dtype=self.hessian.dtype)
        reduced_hessian = xp.where(is_free[:, None] & is_free[None], self.hessian, identity)
        model_gradient = concatenate_blocks(gradient) + contract(self.hessian, fixed)
        step = -solve(reduced_hessian, xp.where(is_free, model_gradient, 0))
        return split_into_blocks(xp.where(is_free, step, fixed), gradient)

    def compute_diagonal(self, inverse: bool) -> Vector:
        matrix = xp.inv(self.hessian) if inverse else self.hessian
        return split_into_blocks(xp.diag(matrix), self.metric)

    def compute_logdet(self) -> Array:
        return xp.slogdet(self.hessian)[1]


@dataclasses.dataclass(frozen=True)
class DenseApproximation[M](abc.ABC):
    """A `HessianApproximation` whose subclasses supply a representation `M` and its update.

    The abstract methods take vectors as flat arrays.

    Attributes:
        matrix_count: The peak number of n × n arrays in an iteration, for the memory check.
        hess0: The caller's initial Hessian B₀, if any.
        hess_inv0: The caller's initial inverse Hessian H₀, if any.
    """

    is_definite: ClassVar[bool] = True
    has_cheap_model: ClassVar[bool] = True
    # With correlated variables, the diagonal of H is a poor estimate of the cost of clipping.
    clipping_tolerance: ClassVar[float] = 0.0
    matrix_count: ClassVar[int] = 4
    hess0: Array | None
    hess_inv0: Array | None

    @abc.abstractmethod
    def update_matrix(
        self, matrix: M, s: Array, y: Array, pair: SecantPair, should_rescale: Array
    ) -> M:
        """Apply the update formula.

        Args:
            matrix: The representation before the update.
            s: `pair.s` as a flat array.
            y: `pair.y` as a flat array.
            pair: The secant pair, which `accepts_pair` has accepted.
            should_rescale: Whether to multiply H by sᵀy / yᵀHy first. True for the first pair,
                unless the caller gave an initial Hessian.

        Returns:
            The representation after the update.
        """

    @abc.abstractmethod
    def convert_hessian(self, hessian: Array) -> M:
        """Return the representation of B = `hessian`."""

    def convert_inverse(self, inverse: Array) -> M:
        """Return the representation of H = `inverse`."""
        return self.convert_hessian(invert(inverse))

    @abc.abstractmethod
    def convert_inverse_diagonal(self, diagonal: Array) -> M:
        """Return the representation of H = diag(`diagonal`)."""

    @abc.abstractmethod
    def multiply_inverse(self, matrix: M, v: Array) -> Array:
        """Return H·v."""

    @abc.abstractmethod
    def compute_hessian(self, matrix: M) -> Array:
        """Return B."""

    @abc.abstractmethod
    def compute_inverse_diagonal(self, matrix: M) -> Array:
        """Return the diagonal of H or, if that takes more than O(n²), an estimate of it."""

    def shift_inverse(self, matrix: M, shift: Array) -> M:
        """Return the representation of H + shift·|diag H|, if `compute_hessian` inverts H."""
        return matrix

    def accepts_pair(self, pair: SecantPair) -> Array:
        """Whether to apply the update for `pair`."""
        return pair.is_usable

    def init_state(self, diagonal: Vector) -> DenseState[M]:
        self._raise_if_out_of_memory(diagonal)
        return self._create_state(diagonal)

    def convert_state[G: HessianState](
        self, source: HessianApproximation[G], source_state: G, probe: Vector
    ) -> DenseState[M]:
        self._raise_if_out_of_memory(probe)
        matrix = self.convert_inverse(source.compute_inverse(source_state))
        diagonal = source.estimate_inverse_diagonal(source_state)
        return DenseState(matrix, diagonal, source_state.count)

    def update(self, state: DenseState[M], pair: SecantPair) -> DenseState[M]:
        def apply_pair(state: DenseState[M]) -> DenseState[M]:
            should_rescale = (state.count == 0) & (self.hess0 is None and self.hess_inv0 is None)
            s, y = concatenate_blocks(pair.s), concatenate_blocks(pair.y)
            matrix = self.update_matrix(state.matrix, s, y, pair, should_rescale)
            return DenseState(matrix, state.initial_diagonal, state.count + 1)

        return apply_if(self.accepts_pair(pair), apply_pair, state)

    def restart(
        self, state: DenseState[M], diagonal_scale: Vector, x: Vector, gradient: Vector
    ) -> DenseState[M]:
        return self._create_state(compute_initial_diagonal(diagonal_scale, x, gradient))

    def estimate_inverse_diagonal(self, state: DenseState[M]) -> Vector:
        diagonal = self.compute_inverse_diagonal(state.matrix)
        is_valid = (diagonal > 0) & xp.isfinite(diagonal)
        diagonal = xp.where(is_valid, diagonal, concatenate_blocks(state.initial_diagonal))
        return split_into_blocks(diagonal, state.initial_diagonal)

    def compute_exact_inverse_diagonal(self, state: DenseState[M]) -> Vector:
        return self.build_quadratic_model(state).compute_diagonal(inverse=True)

    def compute_inverse(self, state: DenseState[M]) -> Array:
        return symmetrize(invert(self.compute_hessian(state.matrix)))

    def compute_descent(self, state: DenseState[M], gradient: Vector) -> Vector:
        return vector.negate(self.apply_inverse(state, gradient))

    def apply_inverse(
        self, state: DenseState[M], v: Vector, active_mask: Vector | None = None
    ) -> Vector:
        return split_into_blocks(self.multiply_inverse(state.matrix, concatenate_blocks(v)), v)

    def restore_definiteness(self, state: DenseState[M]) -> DenseState[M]:
        def is_insufficient(shift: Array) -> Array:
            hessian = self.compute_hessian(self.shift_inverse(state.matrix, shift))
            return ~xp.all(xp.isfinite(hessian)) & (shift < vector.count_elements(diagonal))

        diagonal = state.initial_diagonal
        dtype = vector.get_working_dtype(diagonal)
        increase = lambda shift: xp.maximum(4 * shift, xp.finfo(dtype).eps)
        shift = while_loop(is_insufficient, increase, xp.zeros((), dtype))
        # The margin keeps the next inversion from failing through other rounding errors.
        return dataclasses.replace(state, matrix=self.shift_inverse(state.matrix, 2 * shift))

    def build_quadratic_model(self, state: DenseState[M]) -> DenseQuadraticModel:
        hessian = self.compute_hessian(state.matrix)
        metric = split_into_blocks(1 / xp.abs(xp.diag(hessian)), state.initial_diagonal)
        return DenseQuadraticModel(hessian, metric)

    def build_step_model(self, state: DenseState[M]) -> DenseQuadraticModel:
        return self.build_quadratic_model(state)

    def _raise_if_out_of_memory(self, like: Vector) -> None:
        n, dtype = vector.count_elements(like), vector.get_working_dtype(like)
        raise_if_out_of_memory(
            f"A dense Hessian approximation of {n:,} variables",
            self.matrix_count * n * n * dtype.itemsize,
            'Use method="lbfgs".',
        )

    def _create_state(self, diagonal: Vector) -> DenseState[M]:
        """Start from the caller's initial Hessian if there is one, and else from `diagonal`."""
        if self.hess0 is not None:
            matrix = self.convert_hessian(self.hess0)
        elif self.hess_inv0 is not None:
            matrix = self.convert_inverse(self.hess_inv0)
        else:
            matrix = self.convert_inverse_diagonal(concatenate_blocks(diagonal))
        return DenseState(matrix, diagonal, xp.int32(0))


def outer(v: Array) -> Array:
    """Return the outer product vvᵀ."""
    return v[:, None] * v[None]


def symmetrize(matrix: Array) -> Array:
    """Remove the asymmetry of rounding, which self-scaling would amplify."""
    return (matrix + matrix.T) / 2


def create_diagonal_matrix(diagonal: Array) -> Array:
    """Return diag(`diagonal`)."""
    return xp.where(xp.eye(len(diagonal), dtype=bool), diagonal[None], 0)
