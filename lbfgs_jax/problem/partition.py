"""Partition a pytree into dynamic leaves, which JAX traces, and static leaves."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from lbfgs_jax.backend.pytree import PyTree


def is_array(leaf: Any) -> bool:
    """Return whether `leaf` is a JAX array, or a NumPy array or scalar with a numeric dtype."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array)


class HashableWrapper:
    """Any object as part of a cache key: compared by value if it is hashable, else by identity.

    Args:
        value: The wrapped object.
        key: Compared instead of `value`, if given.
    """

    def __init__(self, value: Any, key: Hashable | None = None) -> None:
        self.value, self._given_key = value, key
        self._key = (type(value), value) if key is None else key
        try:
            self._hash = hash(self._key)
        except TypeError:
            self._key = self._hash = id(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, HashableWrapper):
            return False
        return self._hash == other._hash and self._key == other._key

    def __reduce__(self) -> tuple[Any, ...]:
        # Hashes and identities are valid in one process only, so they are computed again.
        return HashableWrapper, (self.value, self._given_key)

    def __repr__(self) -> str:
        return f"<{type(self.value).__name__}>"


@dataclasses.dataclass(frozen=True)
class StaticTree:
    """A hashable pytree without its dynamic leaves.

    Attributes:
        structure: The treedef.
        leaves: Each static leaf, and `None` for each dynamic leaf.
    """

    structure: Any
    leaves: tuple[HashableWrapper | None, ...]

    def fill(self, data: Sequence[Any]) -> PyTree:
        """Return the pytree whose dynamic leaves are `data`."""
        remaining = iter(data)
        leaves = [next(remaining) if leaf is None else leaf.value for leaf in self.leaves]
        return self.structure.unflatten(leaves)


def partition_tree(
    tree: PyTree, is_dynamic: Callable[[Any], bool] = is_array
) -> tuple[list[Any], StaticTree]:
    """Return the leaves of `tree` that satisfy `is_dynamic`, and the rest of `tree`."""
    leaves, structure = jax.tree.flatten(tree)
    static_leaves = tuple(None if is_dynamic(leaf) else HashableWrapper(leaf) for leaf in leaves)
    data = [leaf for leaf, static in zip(leaves, static_leaves, strict=True) if static is None]
    return data, StaticTree(structure, static_leaves)
