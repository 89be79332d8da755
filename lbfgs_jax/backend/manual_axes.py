"""Loops inside `jax.shard_map`, where an array's type lists the mesh axes over which it varies.

A loop's carry must keep its type. But a solve starts from constants, which vary over no axis, and
continues with values that differ between shards.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from lbfgs_jax.backend.pytree import PyTree


def get_manual_axes() -> frozenset[Any]:
    """Return the mesh axes of the enclosing `shard_map`s."""
    return frozenset(jax.sharding.get_abstract_mesh().manual_axes)


def get_varying_axes(tree: PyTree) -> frozenset[Any]:
    """Return the axes over which any array or array type in `tree` varies."""
    leaves = jax.tree.leaves(tree)
    types = (jax.typeof(leaf) if isinstance(leaf, jax.Array) else leaf for leaf in leaves)
    axis_types = (getattr(leaf_type, "manual_axis_type", None) for leaf_type in types)
    return frozenset().union(*(axis_type.varying for axis_type in axis_types if axis_type))


def mark_varying[T](tree: T, axes: frozenset[Any]) -> T:
    """Return `tree` with types that vary over `axes`. This changes no value."""

    def mark_leaf(leaf: Any) -> Any:
        missing_axes = tuple(axes - get_varying_axes(leaf))
        return lax.pcast(leaf, missing_axes, to="varying") if missing_axes else leaf

    return jax.tree.map(mark_leaf, tree) if axes else tree


def unify_carry[T](
    carry: T, run_pass: Callable[[T], PyTree]
) -> tuple[T, Callable[[PyTree], PyTree]]:
    """Give every leaf of a loop's carry the same varying axes.

    Args:
        carry: The initial carry.
        run_pass: Maps a carry to all that one pass of the loop computes.

    Returns:
        The initial carry, and the function to apply to each later one.
    """
    manual_axes, axes = get_manual_axes(), frozenset[Any]()
    # With `check_vma=False`, marking has no effect and the types need no care.
    if get_varying_axes(mark_varying(0.0, manual_axes)):
        axes = get_varying_axes(carry)
        if axes != manual_axes:
            axes |= get_varying_axes(jax.eval_shape(run_pass, carry))
    return mark_varying(carry, axes), lambda carry: mark_varying(carry, axes)
