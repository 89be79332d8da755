"""Parse each accepted format of `bounds` into a lower and an upper array per variable."""

import functools
from collections.abc import Iterator, ValuesView
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lbfgs_jax.backend.pytree import PyTree, is_traced, pytree_dataclass
from lbfgs_jax.problem.array_likes import convert_array_likes
from lbfgs_jax.problem.constraints import LinearConstraint, NonlinearConstraint
from lbfgs_jax.problem.layout import Layout, Variable
from lbfgs_jax.problem.partition import is_array
from lbfgs_jax.problem.prefix import broadcast_to_variables, raise_if_invalid


@pytree_dataclass
class Bounds:
    """The box constraint lower ≤ x ≤ upper.

    Attributes:
        lower: A scalar or a pytree prefix of `x0`. `None` means no lower bound.
        upper: A scalar or a pytree prefix of `x0`. `None` means no upper bound.
    """

    lower: PyTree = None
    upper: PyTree = None


@pytree_dataclass
class _ScipyBounds(Bounds):
    """Bounds whose `lower` and `upper` are scalars or 1-D arrays over all variables."""


def normalize_bounds(bounds: Any) -> PyTree:
    """Convert `bounds` to a pytree. SciPy's class is duck-typed, which avoids importing SciPy.

    Raises:
        TypeError: If `bounds` is a linear or nonlinear constraint.
    """
    is_scipy = hasattr(bounds, "lb") and hasattr(bounds, "ub") and not hasattr(bounds, "__array__")
    if isinstance(bounds, LinearConstraint | NonlinearConstraint) or (
        is_scipy and (hasattr(bounds, "A") or hasattr(bounds, "fun"))
    ):
        raise TypeError(
            f"bounds cannot be a {type(bounds).__name__}. Pass that as constraints, and use "
            "bounds=(lower, upper) for limits on single variables."
        )
    if not is_scipy:
        is_iterator = isinstance(bounds, Iterator | ValuesView)
        return convert_array_likes(list(bounds) if is_iterator else bounds)

    def convert_side(side: Any, default: float) -> np.ndarray:
        array = np.asarray(side)
        if array.dtype == object:
            array = np.where(np.equal(array, np.array(None)), default, array).astype(float)
        return array.reshape(()) if array.size == 1 else array

    return _ScipyBounds(convert_side(bounds.lb, -np.inf), convert_side(bounds.ub, np.inf))


def read_bounds(bounds: Any, layout: Layout) -> tuple[list[Any], list[Any]]:
    """Return the lower and the upper bound of each variable, rounded into its dtype.

    Args:
        bounds: The output of `normalize_bounds`.
        layout: The layout of `x0`.

    Raises:
        TypeError: If `bounds` has none of the accepted formats.
        ValueError: If `bounds` is ambiguous, does not match `x0`, or has no feasible point.
    """
    candidates = [bounds] if isinstance(bounds, Bounds) else _list_interpretations(bounds, layout)
    parsed, errors = [], []
    for candidate in candidates:
        try:
            parsed.append(_broadcast_and_validate(candidate, layout))
        except (TypeError, ValueError) as error:
            errors.append(error)
    if not parsed:
        raise errors[0]
    if len(parsed) > 1 and not _are_equal(*parsed):
        raise ValueError(
            f"bounds={bounds} can be read in two ways. If its rows are the lower and the upper "
            "bounds, write lbfgs_jax.Bounds(lower=[lo0, lo1], upper=[hi0, hi1]). If each row is "
            "one variable's, write a list of tuples: [(lo0, hi0), (lo1, hi1)]."
        )
    return parsed[0]


def _parse_pairs(pairs: Any) -> Bounds:
    """Parse SciPy's sequence of one (lo, hi) per variable, in which `None` means no bound."""
    if is_array(pairs):
        return _ScipyBounds(pairs[:, 0], pairs[:, 1])
    stack = jnp.array if is_traced(pairs) else lambda side: np.array(side, float)
    lower = stack([-np.inf if low is None else low for low, _ in pairs])
    return _ScipyBounds(lower, stack([np.inf if high is None else high for _, high in pairs]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def round_inward(bound: Any, dtype: np.dtype, outward: float) -> Array:
    """Round `bound` to `dtype` toward the feasible side. `outward` is −inf or +inf."""
    exact = jnp.asarray(bound)
    exact = exact.astype(np.float64 if jax.config.jax_enable_x64 else np.float32)
    return _round_inward_with(jnp, exact, dtype, outward)


@round_inward.defjvp
def _round_inward_jvp(dtype: np.dtype, outward: float, primals: Any, tangents: Any) -> Any:
    return round_inward(primals[0], dtype, outward), jnp.asarray(tangents[0], dtype)


def _round_inward_with(xp: Any, exact: Any, dtype: np.dtype, outward: float) -> Any:
    rounded = exact.astype(dtype)
    widened = rounded.astype(exact.dtype)
    is_outside = widened > exact if outward > 0 else widened < exact
    rounded = xp.where(is_outside, xp.nextafter(rounded, xp.asarray(-outward, dtype)), rounded)
    # XLA flushes subnormal numbers to zero, which would turn x ≥ 1e-300 into x ≥ 0.
    tiny = float(jnp.finfo(dtype).tiny) if dtype != np.float16 else 0.0
    excludes_zero = exact < 0 if outward > 0 else exact > 0
    smallest_normal = xp.asarray(-tiny if outward > 0 else tiny, dtype)
    return xp.where(excludes_zero & (abs(exact) < tiny), smallest_normal, rounded)


def _list_interpretations(bounds: Any, layout: Layout) -> list[Bounds]:
    """Return each possible interpretation of a sequence: (lower, upper), or SciPy's pairs."""
    if _get_length(bounds) is None:
        raise TypeError(
            "bounds must be (lower, upper), lbfgs_jax.Bounds(lower, upper), or a list of one "
            f"(lo, hi) pair per variable; not {type(bounds).__name__}. For a pytree x0, lower and "
            "upper each have its structure."
        )
    if len(bounds) != 2 or _is_list_of_tuples(bounds):
        _validate_pairs(bounds, layout)
        return [_parse_pairs(bounds)]
    as_sides = Bounds(bounds[0], bounds[1])
    if layout.size != 2 or not all(map(_is_pair, bounds)):
        return [as_sides]
    if type(bounds) is tuple and all(
        is_array(row) or _is_named_tuple_like_x0(row, layout) for row in bounds
    ):
        return [as_sides]
    return [as_sides, _parse_pairs(bounds)]


def _is_list_of_tuples(bounds: Any) -> bool:
    """Return whether `bounds` has SciPy's format, even if its length does not match `x0`."""
    if type(bounds) is not list:
        return False
    rows = [row for row in bounds if row is not None]
    return bool(rows) and all(type(row) is tuple and _is_pair(row) for row in rows)


def _is_named_tuple_like_x0(row: Any, layout: Layout) -> bool:
    """Return whether `row` is a named tuple of the same class as `x0`."""
    node = layout.static_tree.structure.node_data()
    return hasattr(row, "_fields") and node is not None and type(row) is node[0]


def _validate_pairs(pairs: Any, layout: Layout) -> None:
    hint = f"Pass (lower, upper), or one (lo, hi) pair for each of the {layout.size} variables."
    if len(pairs) != layout.size:
        raise ValueError(f"bounds has {len(pairs)} entries. {hint}")
    if _contains_dict(layout.static_tree.structure) and len(layout.variables) > 1:
        raise ValueError(
            "A list of pairs does not say which key of x0 each belongs to. Pass (lower, upper), "
            "each with the keys of x0."
        )
    for index, row in enumerate(pairs[:1] if is_array(pairs) else pairs):
        if not _is_pair(row):
            raise ValueError(
                f"bounds[{index}] is {row!r}, not a pair of numbers. {hint} "
                "A variable with no bounds has (None, None)."
            )


def _contains_dict(structure: Any) -> bool:
    """JAX sorts the keys of a dict, so their order in the caller's code is unknown."""
    node = structure.node_data()
    return node is not None and (node[0] is dict or any(map(_contains_dict, structure.children())))


def _get_length(sequence: Any) -> int | None:
    is_sequence = isinstance(sequence, list | tuple) or getattr(sequence, "ndim", 0) > 0
    return len(sequence) if is_sequence else None


def _is_pair(row: Any) -> bool:
    if _get_length(row) != 2:
        return False
    return (
        row.ndim == 1
        if is_array(row)
        else all(b is None or np.isscalar(b) or getattr(b, "ndim", 1) == 0 for b in row)
    )


def _broadcast_and_validate(bounds: Bounds, layout: Layout) -> tuple[list[Any], list[Any]]:
    def broadcast_side(name: str, side: PyTree, default: float) -> list[Any]:
        if isinstance(bounds, _ScipyBounds) and side.shape == (layout.size,):
            ends = np.cumsum([variable.size for variable in layout.variables])
            pairs = zip(layout.variables, ends, strict=True)
            return [side[end - v.size : end].reshape(v.shape) for v, end in pairs]
        return broadcast_to_variables(name, side, layout, default)

    lowers = broadcast_side("The lower bound on x", bounds.lower, -np.inf)
    uppers = broadcast_side("The upper bound on x", bounds.upper, np.inf)
    for index, variable in enumerate(layout.variables):
        lower, upper = lowers[index], uppers[index]
        if variable.is_complex:
            if is_traced((lower, upper)) or np.isfinite(lower).any() or np.isfinite(upper).any():
                raise ValueError(
                    f"x{layout.get_path(variable)} is complex, so it cannot have bounds. Pass None "
                    "for it, or make its real and imaginary parts separate variables."
                )
            continue
        lowers[index], uppers[index] = _round_and_validate(lower, upper, layout, variable)
    return lowers, uppers


def _round_and_validate(
    lower: Any, upper: Any, layout: Layout, variable: Variable
) -> tuple[Any, Any]:
    """Round inward, except that equal bounds fix the variable at the nearest value."""
    dtype = variable.dtype

    def round_side(bound: Any, outward: float) -> Any:
        if is_traced(bound):
            return round_inward(bound, dtype, outward)
        # NumPy keeps the digits that JAX would drop with its 64-bit mode off.
        return _round_inward_with(np, bound, dtype, outward)

    xp: Any = jnp if is_traced((lower, upper)) else np
    lower, upper = ((jnp if is_traced(b) else np).asarray(b, float) for b in (lower, upper))
    with np.errstate(over="ignore"):
        is_fixed = xp.equal(lower, upper)
        low = xp.where(is_fixed, xp.asarray(lower).astype(dtype), round_side(lower, -np.inf))
        high = xp.where(is_fixed, xp.asarray(upper).astype(dtype), round_side(upper, np.inf))
    if xp is np:
        prefix = "The bounds on x{} are ({}, {})"
        message = (
            f"{prefix}. The lower must not exceed the upper; use None or ±inf, not NaN, for no "
            "bound."
        )
        raise_if_invalid(~(lower <= upper), layout, variable, message, lower, upper)
        message = (
            f"{prefix}, which contain no finite {dtype} value. Widen them, or make them equal to "
            "fix the variable."
        )
        is_empty = ~((low <= high) & (low < np.inf) & (high > -np.inf))
        raise_if_invalid(is_empty, layout, variable, message, lower, upper)
    return low, high


def _are_equal(first: Any, second: Any) -> bool:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return not is_traced((first, second)) and all(np.all(a == b) for a, b in pairs)
