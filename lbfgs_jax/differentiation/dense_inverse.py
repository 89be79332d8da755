"""The inverse Hessian as a triangular root W, with WᵀW = ∇²f⁻¹.

If the objective's sums have a relative error δ, products with the unit vectors give the smallest
eigenvalue with an error of δ·κ, for the condition number κ. In float32 δ reaches 1e-4. Products
with the rows of an approximate W have errors of only δ·√κ, because the cancellation then precedes
the sums. So each pass measures M = W·∇²f·Wᵀ = LLᵀ and sets W ← L⁻¹W, until M = I. This is the
repeated, shifted Cholesky QR algorithm (Fukaya et al. 2020) in the inner product of ∇²f.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import select, while_loop
from lbfgs_jax.backend.pytree import PyTree, is_traced, pytree_dataclass, stop_gradient
from lbfgs_jax.backend.vector import Vector, concatenate_blocks, contract, split_into_blocks
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.differentiation.error_estimate import ErrorEstimate
from lbfgs_jax.differentiation.inverse_hessian import MAX_RESOLVED_CONDITION, Refinement
from lbfgs_jax.differentiation.reduced_problem import ReducedProblem
from lbfgs_jax.differentiation.varying_inputs import VaryingInputs

# Its multiples are equidistributed modulo 2π, so their sines serve as pseudo-random numbers.
_GOLDEN_ANGLE = 2.399963229728653
_SHIFT_RATIO = 16


@pytree_dataclass
class DenseInverse:
    """An `InverseHessian` that is stored as a matrix.

    Attributes:
        root: The lower triangular W. The rows and columns of fixed variables are zero.
        free: The mask of the free variables.
    """

    root: Array
    free: Vector

    def solve(self, v: Vector) -> Vector:
        flat = xp.where(concatenate_blocks(self.free), concatenate_blocks(v), 0)
        return split_into_blocks(contract(contract(self.root, flat), self.root), v)

    def apply_root(self, z: Vector) -> Vector:
        return split_into_blocks(contract(concatenate_blocks(z), self.root), z)

    def compute_diagonal(self) -> Vector:
        return split_into_blocks(xp.sum(xp.square(self.root), axis=0), self.free)

    def solve_rows(self, rows: Array) -> Array:
        return contract(contract(rows, self.root.T), self.root)

    def map_solves(self, function: Callable[[Array], PyTree], inputs: Array) -> PyTree:
        return jax.vmap(function)(inputs)


class _PassState(NamedTuple):
    """The carry of the refinement. The last three fields are measured by the first pass."""

    x: Vector
    root: Array
    accuracy: ErrorEstimate
    hessian_diagonal: Array
    gradient: Array
    decrement: Array


def refine_dense_inverse(problem: ReducedProblem) -> Refinement:
    """Compute a `DenseInverse`, with n Hessian-vector products in each of at least two passes."""
    constant_problem = stop_gradient(problem)
    scales = concatenate_blocks(problem.active_set.mask_fixed(constant_problem.scales))
    zeros, accuracy = xp.zeros_like(scales), ErrorEstimate.create_initial(scales.dtype)
    initial = _PassState(constant_problem.x, xp.diag(scales), accuracy, zeros, zeros, zeros[0])
    state = while_loop(
        lambda state: state.accuracy.should_continue,
        lambda state: _run_pass(constant_problem, state),
        initial,
    )
    is_accurate = state.accuracy.is_accurate
    x, root = select(is_accurate, (state.x, state.root), (initial.x, initial.root))
    if is_traced(problem):
        x = vector.map_blocks(xp.add, x, vector.subtract(problem.x, initial.x))
        root = _attach_root_derivative(dataclasses.replace(problem, x=x), root)
    decrement = xp.where(
        is_accurate, _compute_decrement(state.root, state.gradient), state.decrement
    )
    return Refinement(DenseInverse(root, problem.active_set.free), x, state.accuracy, decrement)


def _run_pass(problem: ReducedProblem, state: _PassState) -> _PassState:
    size, dtype, pass_index = len(state.root), state.root.dtype, state.accuracy.pass_count
    identity = xp.eye(size, dtype=dtype)
    # Other points and other lengths of the rows make the rounding errors of passes independent.
    noise = xp.sin(xp.arange(1, size + 1, dtype=dtype) * pass_index.astype(dtype) * _GOLDEN_ANGLE)
    x, lengths = problem.perturb(state.x, split_into_blocks(noise, state.x)), 1 + noise[:, None] / 4
    gradient_blocks, products = problem.multiply_rows(x, lengths * state.root)
    gradient, products = concatenate_blocks(gradient_blocks), products / lengths
    # Later rows have more cancellation before the sums, so the lower triangle is more accurate.
    gram = contract(products, state.root.T)
    gram = xp.where(xp.tri(size, dtype=bool), gram, gram.T)
    gram = xp.where(concatenate_blocks(problem.active_set.free)[None], gram, identity)

    is_first = pass_index == 0
    diagonal = xp.diag(products) / concatenate_blocks(problem.scales)
    diagonal = xp.where(is_first, xp.abs(diagonal), state.hessian_diagonal)
    # The largest variance inflation factor is within a factor of n² of the condition number.
    condition = xp.max(diagonal * xp.sum(xp.square(state.root), axis=0))
    is_resolved = (problem.eps * condition < MAX_RESOLVED_CONDITION) & (
        not problem.uses_differences
    )
    accuracy = state.accuracy.record_pass(_bound_spectral_norm(gram - identity), is_resolved)

    weight = accuracy.weight
    factor, is_definite = _factorize_with_shift(weight * gram + (1 - weight) * identity)
    root = xp.solve_triangular(factor, state.root, lower=True)
    newton_step = xp.where(is_definite, -contract(contract(root, gradient), root), 0)
    target = problem.clip(vector.map_blocks(xp.add, x, split_into_blocks(newton_step, x)))
    return _PassState(
        x=vector.add_scaled(state.x, weight, vector.subtract(target, state.x)),
        root=root,
        accuracy=accuracy,
        hessian_diagonal=diagonal,
        gradient=xp.where(is_first, gradient, state.gradient),
        decrement=xp.where(
            is_first & is_definite, -xp.sum(gradient * newton_step), state.decrement
        ),
    )


def _compute_decrement(root: Array, gradient: Array) -> Array:
    return xp.sum(xp.square(contract(root, gradient)))


def _bound_spectral_norm(symmetric: Array) -> Array:
    """Return (Σλ⁴)^¼, which exceeds the largest |λ| by a factor of at most n^¼."""
    norm = xp.sum(xp.square(contract(symmetric, symmetric))) ** 0.25
    # An overflow in the products is a large deviation, not a failed evaluation.
    return xp.where(xp.isnan(norm) & xp.all(xp.isfinite(symmetric)), xp.inf, norm)


def _factorize_with_shift(matrix: Array) -> tuple[Array, Array]:
    """Return the Cholesky factor of A + μ·|diag A|, and whether μ = 0.

    μ is about the smallest shift for which the factor exists. If A is so indefinite that no
    rounding error explains it, the factor is NaN.
    """
    diagonal = xp.abs(xp.diag(matrix))
    shift_matrix = xp.diag(xp.where(diagonal > 0, diagonal, 1))
    min_shift = float(xp.finfo(matrix.dtype).eps) * _SHIFT_RATIO

    def should_retry(carry: tuple[Array, Array]) -> Array:
        factor, shift = carry
        return ~xp.all(xp.diag(factor) > 0) & (shift < _SHIFT_RATIO**2)

    def factorize(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        _, shift = carry
        next_shift = xp.maximum(_SHIFT_RATIO * shift, min_shift)
        return xp.cholesky(matrix + shift * shift_matrix), next_shift

    initial = xp.zeros_like(matrix), xp.zeros((), matrix.dtype)
    factor, next_shift = while_loop(should_retry, factorize, initial)
    return factor, next_shift <= min_shift


@jax.custom_jvp
def _attach_root_derivative(problem: ReducedProblem, root: Array) -> Array:
    """Return `root` as a differentiable function of `problem`."""
    return root


def _compute_root_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Differentiating W·∇²f·Wᵀ = I gives dW = −Φ(W·d∇²f·Wᵀ)·W.

    Φ takes the lower triangle and halves the diagonal.
    """
    problem, root = primals[0], _attach_root_derivative(*primals)
    inputs = VaryingInputs.from_tangent(problem, tangents[0])

    def compute_gram(values: list[Array]) -> Array:
        varied = inputs.build_tree(values)
        return contract(varied.multiply_rows(varied.x, root)[1], root.T)

    _, gram_tangent = jax.jvp(compute_gram, (inputs.values,), (inputs.tangents,))
    lower = xp.tril(gram_tangent) - xp.diag(xp.diag(gram_tangent)) / 2
    return root, -contract(lower, root)


_attach_root_derivative.defjvp(_compute_root_jvp, symbolic_zeros=True)
