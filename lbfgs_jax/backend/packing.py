"""Concatenate and split the leaves of a block, with a compile time that stays low for many leaves.

XLA:CPU compiles each distinct kernel once. Static slices all differ in their offsets, and the
compile time of one concatenation grows faster than its operand count. With many leaves, both are
therefore built from a few identical kernels. Derivatives use the plain operations, which transpose
to each other.
"""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Up to this many leaves, the plain operations compile quickly and XLA can fuse them.
MAX_PLAIN_LEAF_COUNT = 32
_FAN_IN = 8


def concatenate_leaves(parts: Sequence[Array]) -> Array:
    """Concatenate 1-D arrays."""
    if len(parts) <= MAX_PLAIN_LEAF_COUNT:
        return jnp.concatenate(parts)
    return _concatenate_in_groups(list(parts))


def split_leaves(block: Array, sizes: Sequence[int]) -> Sequence[Array]:
    """Split the last axis of `block` into parts of the given `sizes`."""
    if len(sizes) <= MAX_PLAIN_LEAF_COUNT:
        return lax.split(block, sizes, axis=block.ndim - 1)
    return _split_at_dynamic_offsets(block, tuple(sizes))


@jax.custom_jvp
def _concatenate_in_groups(parts: list[Array]) -> Array:
    while len(parts) > 1:
        groups = itertools.batched(parts, _FAN_IN, strict=False)
        # The barrier keeps XLA from merging the groups again.
        parts = lax.optimization_barrier([jnp.concatenate(group) for group in groups])
    return parts[0]


@_concatenate_in_groups.defjvp
def _concatenate_jvp(
    primals: tuple[list[Array]], tangents: tuple[list[Array]]
) -> tuple[Array, Array]:
    return _concatenate_in_groups(*primals), jnp.concatenate(*tangents)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _split_at_dynamic_offsets(block: Array, sizes: tuple[int, ...]) -> list[Array]:
    # The barrier keeps XLA from folding the offsets into the kernels.
    offsets = lax.optimization_barrier(list(np.cumsum((0, *sizes[:-1]), dtype=np.int32)))
    return [
        lax.dynamic_slice_in_dim(block, offset, size, block.ndim - 1, allow_negative_indices=False)
        for offset, size in zip(offsets, sizes, strict=True)
    ]


@_split_at_dynamic_offsets.defjvp
def _split_jvp(
    sizes: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[list[Array], list[Array]]:
    (block,), (tangent,) = primals, tangents
    return _split_at_dynamic_offsets(block, sizes), list(lax.split(tangent, sizes, block.ndim - 1))
