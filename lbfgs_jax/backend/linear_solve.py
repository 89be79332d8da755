"""Linear systems. A small one needs no library call."""

from lbfgs_jax.backend import xp
from lbfgs_jax.backend.control_flow import fori_loop
from lbfgs_jax.backend.xp import Array


def solve(matrix: Array, right: Array) -> Array:
    """Return A⁻¹·right for a positive definite A, and NaN for any other.

    In a compiled program a small system gets Gauss–Jordan elimination on [A | right], which for
    such an A needs no pivoting: step k divides row k by Aₖₖ, and subtracts Aᵢₖ times the result
    from every other row i.
    """
    n = len(matrix)
    if n > xp.MAX_ELIMINATION_SIZE:
        return xp.cho_solve((xp.cholesky(matrix), True), right)

    def eliminate_column(k: Array, augmented: Array) -> Array:
        column = xp.take_index(augmented, k, 1)
        pivot = xp.take_index(column, k)
        row = xp.take_index(augmented, k)[None] * xp.where(pivot > 0, 1 / pivot, xp.nan)
        return xp.where(xp.arange(n)[:, None] == k, row, augmented - column[:, None] * row)

    augmented = fori_loop(0, n, eliminate_column, xp.column_stack([matrix, right]))
    return augmented[:, n:].reshape(right.shape)


def solve_indefinite(matrix: Array, right: Array) -> Array:
    """Return A⁻¹·right for any nonsingular A, by `solve`'s elimination with partial pivoting."""
    n = len(matrix)
    # An accelerator would launch several kernels for each column.
    if n > xp.MAX_ELIMINATION_SIZE or xp.MASKS_BRANCHES:
        return xp.solve(matrix, right)
    indices = xp.arange(n, dtype=xp.int32)

    def eliminate_column(k: Array, augmented: Array) -> Array:
        magnitudes = xp.where(indices >= k, xp.abs(xp.take_index(augmented, k, 1)), -1)
        pivot_index = xp.max(xp.where(magnitudes == xp.max(magnitudes), indices, 0))
        row = xp.take_index(augmented, pivot_index)
        row = row[None] / xp.take_index(row, k)
        is_swapped = indices[:, None] == pivot_index
        augmented = xp.where(is_swapped, xp.take_index(augmented, k)[None], augmented)
        column = xp.take_index(augmented, k, 1)
        return xp.where(indices[:, None] == k, row, augmented - column[:, None] * row)

    bounds = xp.int32(0), xp.int32(n)
    augmented = fori_loop(*bounds, eliminate_column, xp.column_stack([matrix, right]))
    return augmented[:, n:].reshape(right.shape)


def invert(matrix: Array) -> Array:
    """Return A⁻¹ for a positive definite A, and NaN for any other."""
    return solve(matrix, xp.eye(len(matrix), dtype=matrix.dtype))
