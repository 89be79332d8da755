"""A matrix W whose rows are vectors, accessed only by matrix products and single-row writes."""

import functools
from collections.abc import Callable

import numpy as np

from lbfgs_jax.backend import sharding, vector, xp
from lbfgs_jax.backend.vector import Vector, contract
from lbfgs_jax.backend.xp import Array

type HistoryBuffer = tuple[Array, ...]  # for each block, an array of shape (m, *block.shape)


def create_zeros(row_count: int, like: Vector, dtype: np.dtype) -> HistoryBuffer:
    """Return `row_count` zero rows of `dtype`, with the shapes and shardings of `like`."""
    return tuple(
        xp.broadcast_to(xp.zeros_like(block, dtype), (row_count, *block.shape)) for block in like
    )


def write_row(buffer: HistoryBuffer, index: Array, row: Vector) -> HistoryBuffer:
    """Return `buffer` with `row` at `index`, clipped to the finite range of the buffer's dtype."""

    def write_block(rows: Array, block: Array) -> Array:
        # One infinite element would turn every later product into NaN, even with a zero weight.
        limit = float(xp.finfo(rows.dtype).max)
        return xp.write_index(rows, index, xp.clip(block, -limit, limit).astype(rows.dtype))

    return vector.map_blocks(write_block, buffer, row)


def matvec(buffer: HistoryBuffer, v: Vector, cast_scale: Array) -> Array:
    """Return W·v, in the dtype of `v`.

    If `buffer` has a narrower dtype, `v` is divided by `cast_scale`, its approximate magnitude,
    before the cast. That prevents overflow and underflow.
    """

    def multiply_block(rows: Array, block: Array) -> Array:
        multiply = lambda block: contract(rows, block, block.ndim)
        return _apply_in_dtype(multiply, block, rows.dtype, cast_scale)

    return functools.reduce(xp.add, vector.map_blocks(multiply_block, buffer, v))


def rmatvec(weights: Array, buffer: HistoryBuffer, cast_scale: Array) -> Vector:
    """Return weightsᵀ·W, with `cast_scale` as in `matvec`."""

    def multiply_block(rows: Array) -> Array:
        multiply = lambda weights: contract(weights, rows)
        return _apply_in_dtype(multiply, weights, rows.dtype, cast_scale)

    return vector.map_blocks(multiply_block, buffer)


def flatten(buffer: HistoryBuffer) -> Array:
    """Return W as one matrix, with its columns in block order."""
    return xp.concatenate([sharding.replicate(rows).reshape(len(rows), -1) for rows in buffer], 1)


def compute_gram_matrix(left: HistoryBuffer, right: HistoryBuffer) -> Array:
    """Return the inner products of the rows of `left` with the rows of `right`."""

    def multiply_block(a: Array, b: Array) -> Array:
        # Like LAPACK, a matrix product keeps XLA from compiling a small loop into one kernel.
        if a.ndim == 2 and max(a.shape) <= xp.MAX_ELIMINATION_SIZE:
            return xp.sum(a[:, None] * b[None], axis=2)
        axes = tuple(range(1, a.ndim))
        return contract(a, b, (axes, axes))

    return functools.reduce(xp.add, vector.map_blocks(multiply_block, left, right))


def _apply_in_dtype(
    linear_map: Callable[[Array], Array], operand: Array, dtype: np.dtype, cast_scale: Array
) -> Array:
    """Apply `linear_map` in the buffer's `dtype`. Promoting the buffer instead would copy it."""
    if operand.dtype == dtype:
        return linear_map(operand)
    return linear_map((operand * (1 / cast_scale)).astype(dtype)).astype(operand.dtype) * cast_scale
