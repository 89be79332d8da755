"""Convert objects that implement the array protocol, such as a pandas Series, to NumPy arrays."""

import numbers
from typing import Any

import jax
import numpy as np

from lbfgs_jax.backend.pytree import PyTree
from lbfgs_jax.problem.partition import is_array


def convert_array_like(leaf: Any) -> Any:
    """Return `leaf` as an array if it is a numeric array-like, and unchanged otherwise."""
    if not hasattr(type(leaf), "__array__") or is_array(leaf):
        return leaf
    array = np.asarray(leaf)
    # A DataFrame with nullable or mixed column types converts to an array of objects.
    if array.dtype == object and all(isinstance(x, numbers.Number | np.bool_) for x in array.flat):
        array = np.array(array.tolist())
    return array if is_array(array) else leaf


def convert_array_likes(tree: PyTree) -> PyTree:
    """Apply `convert_array_like` to each leaf. Return `tree` itself if no leaf changes."""
    leaves, structure = jax.tree.flatten(tree)
    converted = list(map(convert_array_like, leaves))
    is_unchanged = all(new is old for new, old in zip(converted, leaves, strict=True))
    return tree if is_unchanged else jax.tree.unflatten(structure, converted)
