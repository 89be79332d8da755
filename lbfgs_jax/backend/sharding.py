"""Queries on meshes and shardings.

On mesh axes of type `Auto`, the compiler propagates shardings. On `Explicit` axes, an array's
sharding is part of its type, so some operations must specify the sharding of their output.
"""

from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from lbfgs_jax.backend.pytree import PyTree, is_traced


def find_mesh(tree: PyTree) -> Any:
    """Return the first multi-device mesh of a leaf of `tree`, or `None`.

    A mesh with manual axes, as inside `jax.shard_map`, is ignored.
    """
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((mesh for mesh in meshes if mesh.size > 1 and not mesh.manual_axes), None)


def get_explicit_sharding(leaf: Any) -> NamedSharding | None:
    """Return the sharding in the type of `leaf`, or `None` if that has no sharded axis."""
    sharding = jax.typeof(leaf).sharding if isinstance(leaf, jax.Array) else None
    return sharding if sharding is not None and any(sharding.spec) else None


def is_sharded(leaf: Any) -> bool:
    """Return whether `leaf` is known to be sharded. For a tracer, that needs `Explicit` axes."""
    if is_traced(leaf):
        return get_explicit_sharding(leaf) is not None
    return isinstance(leaf, jax.Array) and not leaf.sharding.is_fully_replicated


def get_replicated_sharding(tree: PyTree) -> NamedSharding | None:
    """Return the replicated sharding on the mesh of an explicitly sharded leaf, or `None`."""
    sharding = next(filter(None, map(get_explicit_sharding, jax.tree.leaves(tree))), None)
    return sharding and sharding.update(spec=PartitionSpec())


def reshard(array: Array, sharding: NamedSharding | None) -> Array:
    """Return `array` with `sharding`, or unchanged if `sharding` is `None`."""
    return array if sharding is None else jax.sharding.reshard(array, sharding)


def replicate(array: Array) -> Array:
    """Return `array` replicated on its mesh, or unchanged if it is not explicitly sharded."""
    return reshard(array, get_replicated_sharding(array))


def get_contraction_sharding(
    a: Array, b: Array, axes: tuple[tuple[int, ...], ...]
) -> NamedSharding | None:
    """Return the output sharding of `tensordot(a, b, axes)`, after its all-reduce.

    The result is `None` if neither operand is explicitly sharded.
    """
    sharding = get_explicit_sharding(a) or get_explicit_sharding(b)
    if sharding is None:
        return None
    specs = (jax.typeof(operand).sharding.spec for operand in (a, b))
    partitions = [
        partition
        for spec, contracted_axes in zip(specs, axes, strict=True)
        for axis, partition in enumerate(spec)
        if axis not in contracted_axes
    ]
    return sharding.update(spec=PartitionSpec(*partitions))
