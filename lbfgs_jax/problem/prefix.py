"""Broadcast options that are pytree prefixes of `x0` to its variables."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lbfgs_jax.backend.pytree import PyTree, is_traced
from lbfgs_jax.problem.layout import Layout, Variable
from lbfgs_jax.problem.partition import is_array


def broadcast_prefix(name: str, prefix: PyTree, structure: Any, default: Any = None) -> list[Any]:
    """Return the entry of `prefix` that applies to each leaf of `structure`.

    Args:
        name: The name of the option, for error messages.
        prefix: A pytree prefix. A list or tuple in the position of a leaf is read as an array.
        structure: The treedef to broadcast to.
        default: Replaces each `None` in `prefix`.

    Raises:
        ValueError: If `prefix` is not a prefix of `structure`.
    """

    def broadcast(prefix: PyTree, subtree: PyTree) -> list[Any]:
        leaf_count = len(jax.tree.leaves(subtree))
        if isinstance(prefix, np.ndarray) and prefix.dtype == object:  # contains None
            prefix = prefix.tolist()
        if isinstance(subtree, int) and type(prefix) in (list, tuple):
            filled = jax.tree.map(lambda e: default if e is None else e, prefix, is_leaf=_is_none)
            return [jnp.array(filled) if is_traced(filled) else np.array(filled)]
        if prefix is None or jax.tree_util.all_leaves([prefix]):
            return [default if prefix is None else prefix] * leaf_count
        if type(prefix) in (list, tuple) and isinstance(subtree, list | tuple):
            pairs = zip(prefix, subtree, strict=True)
        else:
            root: Any
            children, root = jax.tree.flatten(prefix, is_leaf=lambda node: node is not prefix)
            pairs = zip(children, root.flatten_up_to(subtree), strict=True)
        return [leaf for pair in pairs for leaf in broadcast(*pair)]

    try:
        return broadcast(prefix, structure.unflatten(range(structure.num_leaves)))
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{name} must be one value, or a pytree prefix of x0. x0 has the structure "
            f"{structure}, but {name} has {jax.tree.structure(prefix)}."
        ) from error


def broadcast_to_variables(name: str, prefix: PyTree, layout: Layout, default: Any) -> list[Any]:
    """Return one array per variable that is broadcastable to the variable's shape.

    Args:
        name: The name of the option, for error messages.
        prefix: A pytree prefix of `x0`.
        layout: The layout of `x0`.
        default: Replaces each `None` in `prefix`.

    Raises:
        TypeError: If an entry is not real.
        ValueError: If the structure or a shape does not match `x0`.
    """
    entries = broadcast_prefix(name, prefix, layout.static_tree.structure, default)
    arrays = []
    for variable in layout.variables:
        entry = entries[variable.leaf_index]
        array = entry if is_array(entry) else np.asarray(entry)
        if not is_array(array) or array.dtype.kind == "c":
            raise TypeError(f"{name}{layout.get_path(variable)} must be real, not {entry!r}.")
        trailing_sizes = zip(array.shape[::-1], variable.shape[::-1], strict=False)
        if array.ndim > len(variable.shape) or any(a not in (1, b) for a, b in trailing_sizes):
            path = layout.get_path(variable)
            raise ValueError(
                f"{name}{path} has shape {array.shape}, but x0{path} has shape "
                f"{variable.shape}. Pass one value, or one for each element."
            )
        arrays.append(array)
    return arrays


def raise_if_invalid(
    is_invalid: Any, layout: Layout, variable: Variable, message: str, *arrays: Any
) -> None:
    """Raise a `ValueError` for the first element of `variable` for which `is_invalid` is true.

    `message` is formatted with the path of that element and its entry in each of `arrays`.
    """
    if not np.any(is_invalid):
        return
    flat_index = np.argmax(np.broadcast_to(is_invalid, variable.shape))
    index = np.unravel_index(flat_index, variable.shape)
    path = layout.get_path(variable) + (str(list(map(int, index))) if np.ndim(is_invalid) else "")
    entries = (np.broadcast_to(array, variable.shape)[index] for array in arrays)
    raise ValueError(message.format(path, *entries))


def _is_none(node: Any) -> bool:
    return node is None
