"""A square root L of a Hessian approximation A, with L·Lᵀ = A.

Let D be a positive diagonal matrix, and let the orthonormal columns of Q span a subspace outside
which Ã = D^−½·A·D^−½ is the identity. Then, with M = QᵀÃQ,

    L = D^½·(I + Q·(M^½ − I)·Qᵀ).

For L-BFGS, D is the initial matrix and Q spans the 2m scaled vectors of the history, as in
Pathfinder (Zhang, Carpenter, Gelman and Vehtari 2022). For a dense matrix, Q = I. The symmetric
root M^½ makes L independent of the choice of Q, so uncoupled variables stay uncoupled.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from lbfgs_jax.backend.vector import Vector, concatenate_blocks, contract, split_into_blocks
from lbfgs_jax.core.hessian import history_buffer
from lbfgs_jax.core.hessian.compact import CompactForm
from lbfgs_jax.core.hessian.protocol import QuadraticModel

type LinearMap = Callable[[Vector], Vector]


def build_square_root(model: QuadraticModel, multiply: LinearMap, is_inverse: bool) -> LinearMap:
    """Return v ↦ L·v. With m pairs, this call takes O(m²n), and each product O(mn).

    Args:
        model: The approximation B.
        multiply: The product with A.
        is_inverse: Whether A is H = B⁻¹ instead of B.

    Returns:
        The product, which is NaN if A is indefinite.
    """
    metric = concatenate_blocks(model.metric)
    scales = metric ** (0.5 if is_inverse else -0.5)
    if isinstance(model, CompactForm):
        basis = jnp.linalg.qr(history_buffer.flatten(model.z).astype(scales.dtype).T)[0].T
    else:
        basis = jnp.eye(len(scales), dtype=scales.dtype)

    def multiply_scaled(row: Array) -> Array:
        return concatenate_blocks(multiply(split_into_blocks(row / scales, model.metric))) / scales

    eigenvalues, eigenvectors = jnp.linalg.eigh(contract(jax.vmap(multiply_scaled)(basis), basis.T))
    # Rounding can make the smallest eigenvalues of a positive definite matrix slightly negative.
    tolerance = jnp.finfo(scales.dtype).eps ** 0.5 * jnp.max(eigenvalues)
    roots = jnp.sqrt(jnp.where(eigenvalues < -tolerance, jnp.nan, jnp.maximum(eigenvalues, 0)))
    directions = contract(eigenvectors.T, basis)
    is_complete = len(basis) == len(scales)

    def multiply_root(v: Vector) -> Vector:
        flat = concatenate_blocks(v)
        coordinates = contract(directions, flat)
        # If Q is square, I − QQᵀ is only rounding error, which would swamp a small root.
        remainder = 0 if is_complete else flat - contract(coordinates, directions)
        return split_into_blocks(
            scales * (remainder + contract(roots * coordinates, directions)), v
        )

    return multiply_root
