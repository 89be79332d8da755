"""The algorithm's vector type: a short tuple of real arrays, called blocks."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from lbfgs_jax.backend import sharding, xp
from lbfgs_jax.backend.xp import Array

type Vector = tuple[Array, ...]

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def map_blocks(function: Callable[..., Array], *vectors: Vector) -> Vector:
    """Apply an elementwise function across vectors."""
    return tuple(itertools.starmap(function, zip(*vectors, strict=True)))


def count_elements(vector: Vector) -> int:
    return sum(block.size for block in vector)


def get_working_dtype(vector: Vector) -> np.dtype:
    """Return the dtype of the algorithm's arithmetic: float64 if any block has it, else float32."""
    return _FLOAT64 if _FLOAT64 in [block.dtype for block in vector] else _FLOAT32


def promote_dtype(vector: Vector) -> Vector:
    dtype = get_working_dtype(vector)
    return tuple([block if block.dtype == dtype else block.astype(dtype) for block in vector])


def full_like(like: Vector, value: float) -> Vector:
    dtype = get_working_dtype(like)
    return map_blocks(lambda block: xp.full_like(block, value, dtype), like)


def scale(factor: Array | float, vector: Vector) -> Vector:
    return tuple([factor * block for block in vector])


def negate(vector: Vector) -> Vector:
    return map_blocks(xp.negative, vector)


def add_scaled(a: Vector, factor: Array | float, b: Vector) -> Vector:
    """Return a + factor·b."""
    return map_blocks(lambda a, b: a + factor * b, a, b)


def subtract(a: Vector, b: Vector) -> Vector:
    return map_blocks(xp.subtract, promote_dtype(a), promote_dtype(b))


def multiply(a: Vector, b: Vector) -> Vector:
    return map_blocks(xp.multiply, a, b)


def divide(a: Vector, b: Vector) -> Vector:
    return map_blocks(xp.divide, a, b)


def sum_elements(vector: Vector) -> Array:
    return functools.reduce(xp.add, map(xp.sum, vector))


def dot(a: Vector, b: Vector) -> Array:
    # Multiply and sum: full precision on every accelerator, and no reshape that changes a sharding.
    return sum_elements(multiply(a, b))


def compute_inf_norm(vector: Vector) -> Array:
    """Return the largest absolute component."""
    return functools.reduce(xp.maximum, (xp.max(xp.abs(block)) for block in vector))


def normalize(vector: Vector) -> Vector:
    """Scale `vector` to an infinity norm of 1, unless it is zero."""
    norm = compute_inf_norm(vector)
    return scale(1 / xp.where(norm >= xp.finfo(norm.dtype).tiny, norm, 1), vector)


def compute_norm(vector: Vector) -> Array:
    """Return the Euclidean norm, without overflow or underflow in the squares."""
    normalized = normalize(vector)
    return compute_inf_norm(vector) * xp.sqrt(dot(normalized, normalized))


def all_true(condition: Callable[..., Array], *vectors: Vector) -> Array:
    """Whether an elementwise condition holds in every component."""
    return functools.reduce(xp.logical_and, map(xp.all, map_blocks(condition, *vectors)))


def contract(a: Array, b: Array, axes: Any = 1) -> Array:
    """Return `tensordot(a, b, axes)` at full precision."""
    if isinstance(axes, int):
        axes = tuple(range(a.ndim - axes, a.ndim)), tuple(range(axes))
    return xp.contract(a, b, axes)


def concatenate_blocks(vector: Vector) -> Array:
    """Return all the blocks as one 1-D array."""
    return xp.concatenate([sharding.replicate(block).ravel() for block in vector])


def split_into_blocks(flat: Array, like: Vector) -> Vector:
    """Invert `concatenate_blocks`."""
    parts = xp.split_leaves(flat, [block.size for block in like])
    return map_blocks(
        lambda part, block: sharding.reshard(
            part.reshape(block.shape), sharding.get_explicit_sharding(block)
        ),
        tuple(parts),
        like,
    )
