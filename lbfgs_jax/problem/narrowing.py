"""Detect 64-bit data that is destroyed when JAX narrows it to 32 bits.

Without `jax_enable_x64`, JAX silently converts NumPy's default dtypes. That only rounds ordinary
data, but large integers wrap around, and timestamps collapse to a few distinct values.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from lbfgs_jax.backend.pytree import PyTree
from lbfgs_jax.problem.layout import is_number_list

_NARROW_DTYPES = {
    np.dtype(wide): np.dtype(narrow)
    for wide, narrow in [("f8", "f4"), ("c16", "c8"), ("i8", "i4"), ("u8", "u4")]
}
_EPS, _TINY, _MAX = (float(getattr(np.finfo(np.float32), name)) for name in ("eps", "tiny", "max"))
# A column has collapsed if its rounding error exceeds this fraction of its range.
_MAX_RELATIVE_ERROR = 0.01
_SCREENING_ROW_COUNT = 16
_CLOSURE_ROW_COUNT = 1024


class _Loss(NamedTuple):
    """The `values` that narrowing destroys, and a `description` of how."""

    values: np.ndarray
    description: str


def validate_narrowing(
    name: str, tree: PyTree, is_used: Callable[[Any], bool] = lambda leaf: True
) -> None:
    """Check the NumPy arrays and Python floats of `tree`, which is about to be passed to JAX.

    Args:
        name: The name of `tree`, for the error message.
        tree: A pytree. A list of floats is checked as one array.
        is_used: Whether the objective reads a leaf. It is called only for a destroyed leaf.

    Raises:
        ValueError: If narrowing destroys the values of a leaf that is used.
    """
    if jax.config.jax_enable_x64:
        return
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_number_list):
        leaves = node if type(node) is list else [node]
        if isinstance(leaves[0], np.ndarray | np.generic | float | complex):
            loss = _find_loss(np.asarray(node))
            if loss is not None and any(map(is_used, leaves)):
                raise _create_error(name + jax.tree_util.keystr(path), loss)


def validate_closure_narrowing(
    constants: Sequence[Any], named_arrays: Iterable[tuple[str, np.ndarray]]
) -> None:
    """Check the NumPy arrays that a traced function has closed over.

    A jaxpr holds only the narrowed arrays. So each candidate for their source is checked, and is
    reported only if one of `constants` consists of its narrowed values, including a destroyed one.
    An array that the function first rescales in NumPy therefore passes.

    Args:
        constants: The arrays in the jaxpr.
        named_arrays: The arrays that the function can reach. It is consumed only if needed.

    Raises:
        ValueError: If the jaxpr contains destroyed values of one of `named_arrays`.
    """
    if jax.config.jax_enable_x64:
        return
    narrowed = [np.asarray(c) for c in constants if isinstance(c, np.ndarray) and c.ndim]
    narrowed = [array for array in narrowed if array.dtype in _NARROW_DTYPES.values()]
    if not narrowed:
        return
    sizes = {array.size for array in narrowed}
    for name, array in named_arrays:
        # The function may use only a small part of a large array, so that is merely sampled.
        is_used_whole = array.size in sizes or array.size == 0
        loss = _find_loss(array if is_used_whole else _sample_rows(array, _CLOSURE_ROW_COUNT))
        if loss is not None and any(_is_narrowed_from(c, array, loss) for c in narrowed):
            raise _create_error(f"The array {name}, which fun closes over,", loss)


def _find_loss(array: np.ndarray) -> _Loss | None:
    if array.dtype not in _NARROW_DTYPES or array.size == 0:
        return None
    if array.dtype.kind == "c":
        loss = _find_range_loss(np.abs(array))
        return None if loss is None else _Loss(array, loss.description)
    if array.dtype.kind == "f":
        return _find_range_loss(array) or next(_find_collapsed_columns(array), None)
    limits = np.iinfo(_NARROW_DTYPES[array.dtype])
    if limits.min <= array.min() and array.max() <= limits.max:
        return None
    values = array[(array < limits.min) | (array > limits.max)]
    return _Loss(values, f"{values[0]} is outside the range of {limits.dtype}")


def _find_range_loss(array: np.ndarray) -> _Loss | None:
    """Find finite values that overflow, or an array all of whose values underflow."""
    max_abs = max(array.max(), -array.min())
    if not max_abs <= _MAX:  # also if the array contains NaN or infinity
        values = array[np.isfinite(array) & (np.abs(array) > _MAX)]
        return _Loss(values, f"{values[0]} overflows in float32") if values.size else None
    if 0 < max_abs < _TINY:
        return _Loss(array, f"all its values underflow in float32 (the largest is {max_abs})")
    return None


def _find_collapsed_columns(array: np.ndarray) -> Iterator[_Loss]:
    """Yield the columns whose variation is below float32 resolution. Rows are the longest axis.

    An absolute error below machine epsilon is accepted: a column such as 1 ± 1e-12 is a constant
    with rounding noise.
    """
    if array.size < 2:
        return
    # The range of a few rows is a lower bound on that of the column, which clears ordinary data.
    sample = _sample_rows(array, _SCREENING_ROW_COUNT)
    sample = np.where(np.isfinite(sample), sample, np.nan)
    low, high = np.fmin.reduce(sample), np.fmax.reduce(sample)
    error_bound = _EPS * np.maximum(high, -low)
    is_suspect = error_bound > np.maximum(_MAX_RELATIVE_ERROR * (high - low), 2 * _EPS)
    if not is_suspect.any():
        return
    columns = np.moveaxis(array, np.argmax(array.shape), -1)[is_suspect]
    columns = np.where(np.isfinite(columns), columns, np.nan)
    low, high = np.nanmin(columns, axis=1), np.nanmax(columns, axis=1)
    error = np.nanmax(np.abs(columns.astype(np.float32) - columns), axis=1)
    has_collapsed = (high - low > _EPS) & (error > _MAX_RELATIVE_ERROR * (high - low))
    for index in np.flatnonzero(has_collapsed):
        yield _Loss(
            columns[index],
            f"its values from {low[index]} to {high[index]} have rounding errors of up to "
            f"{error[index]:.3g} in float32",
        )


def _sample_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    """Return about `row_count` evenly spaced slices along the longest axis, as the first axis."""
    if array.ndim == 0:
        return array
    axis = array.shape.index(max(array.shape))
    rows = np.moveaxis(array, axis, 0) if axis else array
    return rows[:: max(len(rows) // row_count, 1)]


def _is_narrowed_from(constant: np.ndarray, array: np.ndarray, loss: _Loss) -> bool:
    if constant.dtype != _NARROW_DTYPES[array.dtype]:
        return False
    values = constant[~np.isnan(constant)]
    with np.errstate(over="ignore"):
        if not np.isin(values, loss.values.astype(constant.dtype)).any():
            return False
        return bool(np.isin(values, array.astype(constant.dtype)).all())


def _create_error(name: str, loss: _Loss) -> ValueError:
    return ValueError(
        f"{name} does not survive conversion to 32 bits: {loss.description}. Call "
        'jax.config.update("jax_enable_x64", True) at start-up, or shift and scale the data in '
        "NumPy. To accept the loss, convert it yourself with astype."
    )
