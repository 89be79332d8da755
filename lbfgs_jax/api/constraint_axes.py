"""The batch axis of each array in the `constraints` of `minimize_batch`."""

import dataclasses
from typing import Any

import jax
import numpy as np

from lbfgs_jax.backend.pytree import PyTree
from lbfgs_jax.problem.constraints import (
    NonlinearConstraint,
    flatten_constraints,
    is_linear,
    normalize_constraints,
)
from lbfgs_jax.problem.partition import is_array, partition_tree
from lbfgs_jax.problem.traced_constraints import get_limit_entries, name_errors

type Axis = int | None


def resolve_constraint_axes(
    constraints: Any, x0s: PyTree, batch_size: int
) -> tuple[Any, list[Axis]]:
    """Return `constraints` in normal form, and the batch axis of each of its leaves.

    Raises:
        ValueError: An array could be shared or batched.
    """
    named, structure = flatten_constraints(normalize_constraints(constraints))
    resolved, axes = [], []
    for name, constraint in named.items():
        if is_linear(constraint):
            constraint = _resolve_matrix(name, constraint, batch_size)
        argument_axes = _resolve_argument_axes(name, constraint, x0s, batch_size)
        with name_errors(name):
            output = _compute_output_shapes(constraint, argument_axes, x0s)
        limits = []
        for side, default in ("lower", -np.inf), ("upper", np.inf):
            label = f"The {side} limit of {name}"
            entries = get_limit_entries(label, getattr(constraint, side), output, default)
            pairs = [
                _resolve_limit(label, entry, leaf.shape, batch_size)
                for entry, leaf in zip(entries, jax.tree.leaves(output), strict=True)
            ]
            limits.append(
                jax.tree.unflatten(jax.tree.structure(output), [entry for entry, _ in pairs])
            )
            axes += [axis for _, axis in pairs]
        resolved.append(NonlinearConstraint(constraint.fun, limits[0], limits[1], constraint.args))
        axes += argument_axes
    return structure.unflatten(resolved), axes


def _resolve_matrix(
    name: str, constraint: NonlinearConstraint, batch_size: int
) -> NonlinearConstraint:
    """Drop a batch axis of length 1 from A, and refuse an A whose rows could be the problems."""
    shape: tuple[int, ...] = getattr(constraint.args[0], "shape", ())
    if len(shape) == 3 and shape[0] == 1:
        return dataclasses.replace(constraint, args=(constraint.args[0][0],))
    if len(shape) == 2 and shape[0] == batch_size > 1:
        raise ValueError(
            f"A of {name} has shape {shape}, which is ambiguous for {batch_size} problems. Pass "
            "A[:, None] for one row per problem, or A[None] for a matrix that all problems share."
        )
    return constraint


def _resolve_argument_axes(
    name: str, constraint: NonlinearConstraint, x0s: PyTree, batch_size: int
) -> list[Axis]:
    leaves = jax.tree.leaves(constraint.args)
    if is_linear(constraint):
        # Without a batch axis, an array of A has at most one axis more than its variables.
        matrix = constraint.args[0]
        if is_array(matrix) or is_array(x0s):
            return [0 if np.ndim(leaf) == 3 else None for leaf in leaves]
        is_batched = lambda x, block: None if block is None else np.ndim(block) > np.ndim(x)
        return [
            0 if flag else None for flag in jax.tree.leaves(jax.tree.map(is_batched, x0s, matrix))
        ]
    axes = [0 if is_array(leaf) and leaf.shape[:1] == (batch_size,) else None for leaf in leaves]
    if 0 in axes and any(batch_size in np.shape(leaf)[1:] for leaf in jax.tree.leaves(x0s)):
        raise ValueError(
            f"An argument of {name} has a first axis of length {batch_size}, which is both the "
            "number of problems and a dimension of x. If all problems share it, let the function "
            "close over it. Otherwise use jax.vmap of minimize."
        )
    return axes


def _compute_output_shapes(
    constraint: NonlinearConstraint, axes: list[Axis], x0s: PyTree
) -> PyTree:
    """Return the shapes of the output for one problem."""
    x_arrays, x_tree = partition_tree(x0s)
    leaves, structure = jax.tree.flatten(constraint.args)

    def evaluate(x_arrays: list[Any], batched: list[Any]) -> PyTree:
        remaining = iter(batched)
        merged = [
            leaf if axis is None else next(remaining)
            for leaf, axis in zip(leaves, axes, strict=True)
        ]
        # `minimize` also converts integer variables.
        x_arrays = (
            x_arrays
            if any(x.dtype.kind in "fcV" for x in x_arrays)
            else [1.0 * x for x in x_arrays]
        )
        return constraint.fun(x_tree.fill(x_arrays), *jax.tree.unflatten(structure, merged))

    batched = [leaf for leaf, axis in zip(leaves, axes, strict=True) if axis is not None]
    drop_axis = lambda array: jax.ShapeDtypeStruct(
        array.shape[1:], jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    )
    return jax.eval_shape(evaluate, *jax.tree.map(drop_axis, (x_arrays, batched)))


def _resolve_limit(
    name: str, entry: Any, shape: tuple[int, ...], batch_size: int
) -> tuple[Any, Axis]:
    """A limit is batched if it has more axes than its constraint, or one number per problem."""
    entry_shape = np.shape(entry)
    if entry_shape[:1] != (batch_size,) or batch_size == 1:
        has_extra_axis = len(entry_shape) > len(shape) and entry_shape[0] == 1
        return entry[0] if has_extra_axis else entry, None
    if len(entry_shape) > len(shape):
        return entry, 0
    if len(entry_shape) > 1:
        return entry, None
    if shape[-1] != batch_size:
        return entry, 0
    raise ValueError(
        f"{name} has shape {entry_shape}, which is ambiguous for {batch_size} problems and a "
        f"constraint of shape {shape}. Pass limit[:, None] for one number per problem, or "
        "limit[None] for one per row."
    )
