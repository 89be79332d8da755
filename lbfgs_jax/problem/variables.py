"""Decide which leaves of the caller's pytree are variables."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lbfgs_jax.backend import sharding
from lbfgs_jax.backend.manual_axes import get_varying_axes, mark_varying
from lbfgs_jax.backend.pytree import PyTree
from lbfgs_jax.problem.array_likes import convert_array_like
from lbfgs_jax.problem.layout import MIN_SEPARATE_BLOCK_SIZE, Layout, Variable, is_number
from lbfgs_jax.problem.narrowing import validate_narrowing
from lbfgs_jax.problem.partition import HashableWrapper, StaticTree, is_array
from lbfgs_jax.problem.user_warnings import warn_caller


def build_layout(
    x0: PyTree,
    is_frozen: Sequence[bool] | None = None,
    *,
    use_runtime_sharding: bool = False,
    data: PyTree = None,
) -> tuple[Layout, list[Any], list[Any]]:
    """Partition `x0` into variables, fixed arrays and static leaves.

    Args:
        x0: The initial point.
        is_frozen: For each leaf of `x0`, whether it is fixed even if it could be a variable.
            If `None`, the caller has no such option, and integers are fixed without a check.
        use_runtime_sharding: Whether a leaf that is sharded over `Auto` axes gets its own block.
            Such a sharding is not visible under `jit`, so the caller must store the layout.
        data: The data of the objective. Unsharded variables are replicated over its mesh.

    Returns:
        The layout, the values of the variables, and the fixed arrays.

    Raises:
        ValueError: If `x0` has no variable, or a fixed array that 32 bits cannot represent.
    """
    leaves, structure = jax.tree.flatten(x0)
    leaves = list(map(convert_array_like, leaves))
    is_item = list(_mark_container_items(structure))
    dtypes: list[Any] = [
        _get_dtype(leaf) if is_array(leaf) or (is_number(leaf) and is_item[index]) else None
        for index, leaf in enumerate(leaves)
    ]
    is_candidate = [dtype is not None and jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes]
    for index in _find_integer_coordinates(x0):
        is_candidate[index], dtypes[index] = True, _get_dtype(0.0)
    if not any(is_candidate):
        is_candidate = [d is not None and jnp.issubdtype(d, jnp.integer) for d in dtypes]
        dtypes = [_get_dtype(0.0)] * len(leaves)

    variables, values, fixed_leaves, static_leaves = [], [], [], []
    replicated = sharding.get_replicated_sharding((leaves, data))
    for index, leaf in enumerate(leaves):
        is_dynamic = is_candidate[index] or is_array(leaf)
        if is_candidate[index] and np.size(leaf) > 0 and not (is_frozen and is_frozen[index]):
            explicit = sharding.get_explicit_sharding(leaf)
            is_separate = np.size(leaf) >= MIN_SEPARATE_BLOCK_SIZE or explicit is not None
            is_separate |= use_runtime_sharding and sharding.is_sharded(leaf)
            variables.append(
                Variable(index, np.shape(leaf), dtypes[index], is_separate, explicit or replicated)
            )
            values.append(leaf)
        elif is_dynamic:
            fixed_leaves.append(leaf)
        static_leaves.append(None if is_dynamic else HashableWrapper(leaf))
    if not variables:
        raise ValueError(
            "x0 has nothing to optimize. It must contain at least one number or non-empty numeric "
            f"array that is not frozen; got a {type(x0).__name__} with {len(leaves)} leaves."
        )
    _warn_if_narrowed(values, variables)
    if any(isinstance(leaf, np.ndarray | np.generic | float) for leaf in fixed_leaves):
        fixed_ids = {id(leaf) for leaf in fixed_leaves}
        converted = jax.tree.unflatten(structure, leaves)
        validate_narrowing("x0", converted, lambda leaf: id(leaf) in fixed_ids)
    integer_indices = tuple(
        index
        for index, leaf in enumerate(leaves)
        if is_item[index] and _is_python_integer(leaf)
        if not (is_candidate[index] or is_frozen is None or is_frozen[index])
    )
    static_tree, axes = StaticTree(structure, tuple(static_leaves)), get_varying_axes(values)
    layout = Layout(static_tree, tuple(variables), integer_indices, axes)
    return layout, mark_varying(values, axes), fixed_leaves


def _get_dtype(leaf: Any) -> Any:
    dtype = type(leaf) if is_number(leaf) else leaf.dtype
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def _is_python_integer(leaf: Any) -> bool:
    """Under `jit`, a Python integer becomes a weakly typed scalar."""
    if isinstance(leaf, jax.Array):
        return jnp.issubdtype(leaf.dtype, jnp.integer) and leaf.weak_type and leaf.ndim == 0
    return type(leaf) is int


def _mark_container_items(structure: Any, is_item: bool = True) -> Iterator[bool]:
    """Yield for each leaf whether it is the root or an item of a dict, list or tuple."""
    node = structure.node_data()
    if node is None:
        yield is_item
        return
    for child in structure.children():
        yield from _mark_container_items(child, issubclass(node[0], dict | list | tuple))


def _find_integer_coordinates(tree: PyTree) -> Iterator[int]:
    """Yield the leaf indices of sequences such as (0, 0.5), whose integers are coordinates."""

    def is_mixed(node: Any) -> bool:
        return type(node) in (list, tuple) and set(map(type, node)) == {int, float}

    index = 0
    for node in jax.tree.leaves(tree, is_leaf=is_mixed):
        leaf_count = len(node) if is_mixed(node) else 1
        if is_mixed(node):
            yield from range(index, index + leaf_count)
        index += leaf_count


def _warn_if_narrowed(values: list[Any], variables: list[Variable]) -> None:
    for value, variable in zip(values, variables, strict=True):
        if is_array(value) and value.dtype.kind in "fc" and value.dtype != variable.dtype:
            warn_caller(
                f"x0 is {value.dtype}, but JAX's 64-bit mode is off, so the solve runs in "
                f'{variable.dtype}. Call jax.config.update("jax_enable_x64", True) at start-up '
                "to keep the precision."
            )
            return
