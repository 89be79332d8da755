"""The general constraints as a caller writes them, in this library's classes or in SciPy's."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from lbfgs_jax.backend import jax_primitives
from lbfgs_jax.backend.pytree import PyTree, pytree_dataclass, static_field
from lbfgs_jax.methods import BFGS, LBFGS, Method
from lbfgs_jax.problem.array_likes import convert_array_likes
from lbfgs_jax.problem.partition import is_array

# The subproblem factorizes a matrix with a row and a column for each constraint.
MAX_CONSTRAINT_COUNT = 2000
# With bounds, each pass of a dense subproblem takes O(n³) operations.
_MAX_DENSE_SIZE = 100
_SCIPY_KEYS = {"type", "fun", "jac", "hess", "args"}


@pytree_dataclass
class LinearConstraint:
    """The constraint lower ≤ A·x ≤ upper. Equal limits make an equality.

    Attributes:
        A: A matrix with one row per constraint, or a vector for one constraint. It has a column
            for each element of the floating-point leaves of `x0`, in the order of
            `jax.tree.leaves`. It can also be a pytree like `x0`, whose arrays have a common leading
            axis for the rows, with `None` for a leaf that does not appear.
        lower: One limit, or one for each row. `None` and `-inf` mean no limit.
        upper: Likewise.
    """

    A: Any
    lower: Any = None
    upper: Any = None


@pytree_dataclass
class NonlinearConstraint:
    """The constraint lower ≤ fun(x, *args) ≤ upper. Equal limits make an equality.

    Attributes:
        fun: Returns any pytree of real arrays. JAX must be able to differentiate it.
        lower: One limit, or a pytree prefix of the output of `fun`. `None` means no limit.
        upper: Likewise.
        args: Further arguments of `fun`. New values do not recompile.
    """

    fun: Callable[..., Any] = static_field()
    lower: PyTree = None
    upper: PyTree = None
    args: Any = ()


def select_sqp_method(size: int) -> Method:
    """Return the method that `"auto"` selects for `size` variables with general constraints."""
    return BFGS(scaling="diagonal") if size <= _MAX_DENSE_SIZE else LBFGS()


def flatten_constraints(constraints: Any) -> tuple[dict[str, Any], Any]:
    """Return each constraint by its name for messages, and the structure that holds them."""
    pairs, structure = jax.tree.flatten_with_path(constraints, is_leaf=_is_constraint)
    return {f"constraints{jax.tree_util.keystr(path)}": leaf for path, leaf in pairs}, structure


def normalize_constraints(constraints: Any) -> PyTree:
    """Return `constraints` with a `NonlinearConstraint` for each, or `None` if there are none.

    Raises:
        TypeError: If an entry is not a constraint.
        ValueError: If an entry has an unsupported option.
    """
    named, structure = flatten_constraints(constraints)
    if not named:
        return None
    return structure.unflatten([_convert_constraint(*item) for item in named.items()])


def read_scipy_dict(name: str, entry: Mapping[str, Any]) -> NonlinearConstraint:
    """Convert {"type": "eq" or "ineq", "fun": ..., "args": ...}, where "ineq" means fun ≥ 0."""
    kind = str(entry.get("type")).lower()
    if kind not in ("eq", "ineq"):
        raise ValueError(f'{name}["type"] must be "eq" or "ineq", not {entry.get("type")!r}.')
    if unknown := set(entry) - _SCIPY_KEYS:
        raise ValueError(
            f"{name} has the unknown keys {sorted(unknown)}. Use type, fun, jac and args or, for "
            "other limits than 0, a NonlinearConstraint."
        )
    args = entry.get("args", ())
    args = tuple(args) if isinstance(args, list) else args
    return NonlinearConstraint(entry.get("fun"), 0.0, 0.0 if kind == "eq" else None, args)  # type: ignore[arg-type]


def raise_if_too_many(count: int) -> None:
    """Refuse more than `MAX_CONSTRAINT_COUNT` rows, before anything is allocated for them."""
    if count > MAX_CONSTRAINT_COUNT:
        raise ValueError(
            f"constraints has {count:,} rows, and the limit is {MAX_CONSTRAINT_COUNT:,}. Pass "
            "limits on single variables as bounds, which do not count, or aggregate the rows."
        )


def _is_constraint(node: Any) -> bool:
    if isinstance(node, Mapping):
        return "type" in node or "fun" in node
    return isinstance(node, LinearConstraint | NonlinearConstraint)


def _convert_constraint(name: str, entry: Any) -> NonlinearConstraint:
    if isinstance(entry, Mapping):
        entry = read_scipy_dict(name, entry)
    elif hasattr(entry, "lb") and (hasattr(entry, "A") or hasattr(entry, "fun")):
        if np.any(entry.keep_feasible):
            raise ValueError(
                f"{name} has keep_feasible=True, but iterates may violate a general constraint. "
                "Remove it, or use bounds, which are never violated."
            )
        is_linear = hasattr(entry, "A")
        constraint_type: Any = LinearConstraint if is_linear else NonlinearConstraint
        entry = constraint_type(entry.A if is_linear else entry.fun, entry.lb, entry.ub)
    if isinstance(entry, LinearConstraint):
        entry = NonlinearConstraint(
            _apply_matrix, entry.lower, entry.upper, (_read_matrix(entry.A),)
        )
    if not isinstance(entry, NonlinearConstraint):
        raise TypeError(
            f"{name} must be a LinearConstraint, a NonlinearConstraint or a dict with the keys "
            f'"type" and "fun", not a {type(entry).__name__}. Put several in a list.'
        )
    if not callable(entry.fun):
        raise TypeError(f"The fun of {name} must be a function of x, not {entry.fun!r}.")
    if entry.lower is None and entry.upper is None:
        raise ValueError(f"{name} has no limit. Pass lower, upper or both.")
    args = entry.args if type(entry.args) is tuple else (entry.args,)
    lower, upper = convert_array_likes((entry.lower, entry.upper))
    return NonlinearConstraint(entry.fun, lower, upper, args)


def is_linear(constraint: NonlinearConstraint) -> bool:
    """Whether `constraint` was a `LinearConstraint`, whose matrix is now its only argument."""
    return constraint.fun is _apply_matrix


def _read_matrix(matrix: Any) -> PyTree:
    if hasattr(matrix, "toarray"):  # a sparse matrix
        raise_if_too_many(matrix.shape[0])
        return matrix.toarray()
    if type(matrix) in (list, tuple) and all(map(np.isscalar, jax.tree.leaves(matrix))):
        return np.asarray(matrix, float)
    return np.asarray(matrix) if isinstance(matrix, np.matrix) else convert_array_likes(matrix)


def _apply_matrix(x: PyTree, matrix: PyTree) -> Any:
    xp = jax_primitives
    if is_array(x) and type(matrix) in (list, tuple):
        matrix = xp.stack([xp.asarray(row) for row in matrix])
    if is_array(matrix):
        is_variable = lambda leaf: is_array(leaf) and xp.issubdtype(leaf.dtype, xp.inexact)
        flat = xp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(x) if is_variable(leaf)])
        if matrix.ndim not in (1, 2) or matrix.shape[-1] != flat.size:
            raise ValueError(
                f"A has shape {matrix.shape}, but it needs one column for each of the {flat.size} "
                "variables."
            )
        return xp.contract(xp.asarray(matrix), flat, ((matrix.ndim - 1,), (0,)))

    def multiply_leaf(leaf: Any, block: Any) -> Any:
        if block is None:
            return None
        block = xp.asarray(block)
        axes = tuple(range(block.ndim - leaf.ndim, block.ndim))
        if (
            block.ndim - leaf.ndim not in (0, 1)
            or block.shape[block.ndim - leaf.ndim :] != leaf.shape
        ):
            raise ValueError(f"A has shape {block.shape} for a leaf of x0 of shape {leaf.shape}.")
        return xp.contract(block, leaf, (axes, tuple(range(leaf.ndim))))

    products = jax.tree.leaves(jax.tree.map(multiply_leaf, x, matrix))
    if len(shapes := {product.shape for product in products}) != 1:
        raise ValueError(f"The arrays of A must have one number of rows, not {sorted(shapes)}.")
    return sum(products)
