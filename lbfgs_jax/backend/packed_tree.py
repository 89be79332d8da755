"""A pytree whose small arrays share one buffer per dtype.

A call of a jitted function costs a few microseconds per array that it takes or returns. A solver's
state has dozens of scalars, so from a Python loop that costs far more than a small iteration.
"""

import dataclasses
import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lbfgs_jax.backend.nan_checks import disable_nan_checks
from lbfgs_jax.backend.pytree import pytree_dataclass, static_field

# Copying more elements than this takes longer than passing one more array.
_MAX_PACKED_SIZE = 2**12


@dataclasses.dataclass(frozen=True, eq=False)
class _PackingLayout:
    """Compared by identity, which is quick. `_intern_layout` makes equal layouts identical.

    Attributes:
        structure: The structure of the tree.
        shapes: The shape of each leaf.
        groups: The indices of the leaves in each buffer.
    """

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    groups: tuple[tuple[int, ...], ...]


_intern_layout = functools.lru_cache(256)(_PackingLayout)


@pytree_dataclass
class PackedTree[T]:
    """A tree of type `T` as a few arrays.

    Attributes:
        buffers: Each is one leaf as it is, or several that are flattened and concatenated.
        layout: What `unpack` needs to rebuild the tree.
    """

    buffers: list[Array]
    layout: _PackingLayout = static_field()

    @staticmethod
    def from_tree[U](tree: U, max_size: int = _MAX_PACKED_SIZE) -> PackedTree[U]:
        """Pack the leaves of at most `max_size` elements, which must not be sharded."""
        leaves, structure = jax.tree.flatten(tree)
        indices: dict[Any, list[int]] = {}
        for index, leaf in enumerate(leaves):
            group_key = str(leaf.dtype) if leaf.size <= max_size else index
            indices.setdefault(group_key, []).append(index)
        groups = tuple(map(tuple, indices.values()))
        buffers = [
            jnp.concatenate([leaves[i].ravel() for i in group]) if group[1:] else leaves[group[0]]
            for group in groups
        ]
        shapes = tuple(leaf.shape for leaf in leaves)
        return PackedTree(buffers, _intern_layout(structure, shapes, groups))

    def unpack(self) -> T:
        """Return the tree."""
        shapes = self.layout.shapes
        leaves: dict[int, Array] = {}
        for buffer, group in zip(self.buffers, self.layout.groups, strict=True):
            sizes = [math.prod(shapes[index]) for index in group]
            parts = _split(buffer, sizes) if group[1:] else [buffer]
            leaves |= {i: part.reshape(shapes[i]) for i, part in zip(group, parts, strict=True)}
        return jax.tree.unflatten(self.layout.structure, [leaves[i] for i in range(len(shapes))])

    def unpack_eagerly(self) -> T:
        """Return the tree as concrete arrays, on the device of the buffers.

        The caller may be inside a transformation, a mesh or another precision. JAX keeps those per
        thread, so a new thread is outside all of them.
        """

        @disable_nan_checks
        def unpack_on_device() -> T:
            with jax.enable_x64(True), jax.default_device(self.buffers[0].devices().pop()):
                return _unpack_jitted(self)

        with ThreadPoolExecutor(1) as executor:
            return executor.submit(unpack_on_device).result()


def _split(buffer: Any, sizes: list[int]) -> Any:
    """Split a NumPy array on the host, so that a host callback need not run a computation."""
    if isinstance(buffer, np.ndarray):
        return np.split(buffer, np.cumsum(sizes[:-1]))
    return lax.split(buffer, sizes)


_unpack_jitted = jax.jit(PackedTree.unpack)
