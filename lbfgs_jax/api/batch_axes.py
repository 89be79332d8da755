"""The batch axis of each input of `minimize_batch`. An axis of `None` marks a shared input."""

from typing import Any

import jax
import numpy as np

from lbfgs_jax.api.constraint_axes import resolve_constraint_axes
from lbfgs_jax.backend.pytree import PyTree
from lbfgs_jax.problem.bounds import Bounds
from lbfgs_jax.problem.partition import is_array
from lbfgs_jax.problem.prefix import broadcast_prefix

type Axis = int | None


def get_batch_size(x0s: PyTree) -> int:
    """Return the length of axis 0 of the arrays in `x0s`.

    Raises:
        ValueError: `x0s` has no arrays, an array is a scalar, or the lengths differ.
    """
    shapes = {
        f"x0s{jax.tree_util.keystr(path)}": leaf.shape[:1]
        for path, leaf in jax.tree.leaves_with_path(x0s)
        if is_array(leaf)
    }
    distinct_shapes = set(shapes.values())
    if len(distinct_shapes) != 1 or () in distinct_shapes:
        summary = ", ".join(f"{name}: {shape or 'none'}" for name, shape in shapes.items())
        raise ValueError(
            "Every array in x0s needs a leading batch axis of the same length, but the leading "
            f"axes are {summary or 'missing'}. Repeat a shared initial point with jnp.broadcast_to."
        )
    return distinct_shapes.pop()[0]


def resolve_argument_axes(args: tuple[Any, ...], in_axes: Any, batch_size: int) -> list[Axis]:
    """Return the batch axis of each leaf of `args`.

    Raises:
        ValueError: `in_axes` is not a prefix of `args`, or an axis does not have `batch_size`
            elements.
    """
    try:
        requested_axes = broadcast_prefix("in_axes", in_axes, jax.tree.structure(args))
    except ValueError as error:
        raise ValueError(
            f"in_axes must be one axis or None, or a tuple with an entry for each of the "
            f"{len(args)} args (and none for x0s); not {in_axes!r}."
        ) from error
    axes = []
    for (path, leaf), axis in zip(jax.tree.leaves_with_path(args), requested_axes, strict=True):
        is_batched = is_array(leaf) and leaf.ndim > 0 and axis is not None
        if is_batched and not (-leaf.ndim <= axis < leaf.ndim and leaf.shape[axis] == batch_size):
            raise ValueError(
                f"x0s has {batch_size} problems, but args{jax.tree_util.keystr(path)} has shape "
                f"{leaf.shape} and is mapped over axis {axis}. If all problems share it, "
                "set its entry to None in in_axes."
            )
        axes.append(axis if is_batched else None)
    return axes


def resolve_option(name: str, value: Any, x0s: PyTree, batch_size: int) -> tuple[Any, list[Axis]]:
    """Find the batch axes of the option `name` of `minimize`.

    Returns:
        `value`, expanded to the structure of `x0s` if it has a batch axis, and the batch axis of
        each of its leaves.

    Raises:
        ValueError: The shape of an array in `value` is ambiguous, or does not match `batch_size`.
    """
    if name == "bounds":
        return _resolve_bounds(value, x0s, batch_size)
    if name == "constraints":
        return resolve_constraint_axes(value, x0s, batch_size)
    if name in ("l1", "frozen", "x_scale"):
        return _resolve_prefix(name, value, x0s, batch_size)
    is_batched = name == "warm_start" and np.ndim(getattr(value, "status", 0)) > 0
    return value, _repeat_axis(0 if is_batched else None, value)


def _resolve_bounds(value: Any, x0s: PyTree, batch_size: int) -> tuple[Any, list[Axis]]:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    bounds = Bounds(*value) if is_pair else value
    if type(bounds) is Bounds and any(map(is_array, jax.tree.leaves(bounds))):
        lower, lower_axes = _resolve_prefix("bounds.lower", bounds.lower, x0s, batch_size)
        upper, upper_axes = _resolve_prefix("bounds.upper", bounds.upper, x0s, batch_size)
        if lower is not bounds.lower or upper is not bounds.upper or 0 in lower_axes + upper_axes:
            return Bounds(lower, upper), lower_axes + upper_axes
    return value, _repeat_axis(None, value)


def _resolve_prefix(name: str, value: Any, x0s: PyTree, batch_size: int) -> tuple[Any, list[Axis]]:
    """Resolve an option that is a pytree prefix of `x0s`."""
    if value is None:
        return None, []
    x0_leaves, structure = jax.tree.flatten(x0s)
    entries, axes, is_modified = [], [], False
    for entry, x0_leaf in zip(broadcast_prefix(name, value, structure), x0_leaves, strict=True):
        resolved_entry, axis = _resolve_entry(name, entry, np.shape(x0_leaf), batch_size)
        is_modified |= axis == 0 or resolved_entry is not entry
        entries.append(resolved_entry)
        axes += _repeat_axis(axis, resolved_entry)
    if is_modified:
        return jax.tree.unflatten(structure, entries), axes
    return value, _repeat_axis(None, value)


def _resolve_entry(
    name: str, entry: Any, x0s_shape: tuple[int, ...], batch_size: int
) -> tuple[Any, Axis]:
    """Resolve an entry that broadcasts to `x0s_shape`. `l1` may also be one scalar per problem."""
    shape = np.shape(entry)
    if not shape or not x0s_shape:
        return entry, None
    if len(shape) == len(x0s_shape):
        if shape[0] not in (1, batch_size):
            raise ValueError(f"x0s has {batch_size} problems, but {name} has shape {shape}.")
        entry = entry if is_array(entry) else np.asarray(entry)
        return (entry, 0) if shape[0] == batch_size else (entry[0], None)
    if shape != (batch_size,) or batch_size == 1:
        return entry, None
    matches_last_axis = shape == x0s_shape[-1:]
    if name == "l1" and not matches_last_axis:
        return entry, 0
    if name != "l1" and matches_last_axis:
        return entry, None
    raise ValueError(
        f"{name} has shape {shape}, which is ambiguous for x0s of shape {x0s_shape}. Pass "
        f"{name}[:, None] for one number per problem, or {name}[None] for one per variable."
    )


def _repeat_axis(axis: Axis, tree: PyTree) -> list[Axis]:
    return [axis] * len(jax.tree.leaves(tree))
