"""The primitives of `xp` for the host. Each addition behaves like that of `jax_primitives.py`."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.linalg import slogdet
lazy from scipy import linalg as scipy_linalg

# `from numpy import *` would also import every submodule, which takes longer than a small solve.
globals().update(
    {name: vars(np)[name] for name in np.__all__ if name in vars(np) and name[0] != "_"}
)

MAX_ELIMINATION_SIZE = 0
MASKS_BRANCHES = False
finfo = functools.cache(jnp.finfo)  # NumPy's own does not know bfloat16.
concatenate_leaves = np.concatenate
# NumPy's functions of these names spend most of their time on dispatch.
sum = functools.partial(np.add.reduce, axis=None)
max = functools.partial(np.maximum.reduce, axis=None)
min = functools.partial(np.minimum.reduce, axis=None)
all = functools.partial(np.logical_and.reduce, axis=None)
# A ufunc converts scalars to arrays, which takes several times as long as the operation in Python.
_FLOAT_TYPES = frozenset((np.float32, np.float64))


def select_tree[T](condition: Any, if_true: T, if_false: T) -> T:
    return if_true if condition else if_false


def apply_if[T](condition: Any, function: Callable[[T], T], operand: T) -> T:
    return function(operand) if condition else operand


apply_rarely = apply_if


def while_loop[T](condition: Callable[[T], Any], body: Callable[[T], T], carry: T) -> T:
    while condition(carry):
        carry = body(carry)
    return carry


def fori_loop[T](lower: Any, upper: Any, body: Callable[[Any, T], T], carry: T) -> T:
    for index in np.arange(lower, upper, dtype=np.int32):
        carry = body(index, carry)
    return carry


def bounded_fori_loop[T](
    lower: int, upper: Any, max_upper: int, body: Callable[[Any, T], T], carry: T
) -> T:
    return fori_loop(lower, upper, body, carry)


def scan[T](
    body: Callable[[T, Any], tuple[T, Any]], carry: T, inputs: Any, reverse: Any = False
) -> tuple[T, Any]:
    (leaves, structure), order, outputs = jax.tree.flatten(inputs), -1 if reverse else 1, []
    for entries in list(zip(*leaves, strict=True))[::order]:
        carry, output = body(carry, jax.tree.unflatten(structure, entries))
        outputs.append(output)
    return carry, jax.tree.map(lambda *rows: np.stack(rows), *outputs[::order])


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Scalars bypass NumPy's arrays. A choice between Python numbers stays weakly typed."""
    true_type: Any = type(if_true)
    false_type: Any = type(if_false)
    if true_type is np.ndarray or false_type is np.ndarray or type(condition) is np.ndarray:
        return np.where(condition, if_true, if_false)[()]
    chosen = if_true if condition else if_false
    return chosen if true_type is false_type else _get_promoted_type(true_type, false_type)(chosen)


@functools.cache
def _get_promoted_type(a: type, b: type) -> type:
    return type(a(0) + b(0))


def maximum(a: Any, b: Any) -> Any:
    if type(a) in _FLOAT_TYPES and type(b) is type(a):
        return a if a > b or a != a else b
    return np.maximum(a, b)


def minimum(a: Any, b: Any) -> Any:
    if type(a) in _FLOAT_TYPES and type(b) is type(a):
        return a if a < b or a != a else b
    return np.minimum(a, b)


def clip(array: Any, lower: Any, upper: Any) -> Any:
    return minimum(maximum(array, lower), upper)


def isfinite(array: Any) -> Any:
    return np.bool(math.isfinite(array)) if type(array) in _FLOAT_TYPES else np.isfinite(array)


def rem(a: Any, b: Any) -> Any:
    return a % b if type(a) is type(b) is np.int32 and a >= 0 and b > 0 else np.fmod(a, b)


def rsqrt(array: Any) -> Any:
    return 1 / np.sqrt(array)


def take_index(array: np.ndarray, index: Any, axis: int = 0) -> Any:
    if 0 <= axis <= 1 and 0 <= index < array.shape[axis]:
        return array[:, index] if axis else array[index]
    return array.take(index, axis, mode="clip")


def write_index(array: np.ndarray, index: Any, entry: Any) -> np.ndarray:
    array = array.copy()
    array[index] = entry
    return array


def combine_rows(weights: np.ndarray, array: np.ndarray, start: Any) -> np.ndarray:
    return contract(weights, array[start : start + len(weights)], ((0,), (0,)))


def reverse_cumsum(array: np.ndarray) -> np.ndarray:
    return np.cumsum(array[::-1])[::-1]


def split_leaves(block: np.ndarray, sizes: Sequence[int]) -> Sequence[np.ndarray]:
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [block[..., start:end] for start, end in ends]


def make_complex(real: np.ndarray, imaginary: np.ndarray) -> np.ndarray:
    return real + 1j * imaginary


def reshard(array: np.ndarray, sharding: Any) -> np.ndarray:
    return array


def contract(a: np.ndarray, b: np.ndarray, axes: Any) -> Any:
    is_matmul = axes == ((a.ndim - 1,), (0,)) and b.ndim <= 2
    return a @ b if is_matmul else np.tensordot(a, b, axes)


def _return_nan_on_failure(function: Callable[..., Any]) -> Callable[..., Any]:
    """JAX reports a failed factorization by NaN. The result has the shape of the last argument."""

    def call(*arrays: Any, **options: Any) -> Any:
        try:
            return function(*arrays, **options)
        except np.linalg.LinAlgError:
            return np.full_like(arrays[-1], np.nan)

    return call


cholesky = _return_nan_on_failure(np.linalg.cholesky)
inv = _return_nan_on_failure(np.linalg.inv)
solve = _return_nan_on_failure(np.linalg.solve)


@_return_nan_on_failure
def solve_triangular(factor: np.ndarray, right: np.ndarray, **options: Any) -> np.ndarray:
    return scipy_linalg.solve_triangular(factor, right, check_finite=False, **options)


def cho_solve(factor: tuple[np.ndarray, Any], right: np.ndarray) -> np.ndarray:
    return scipy_linalg.cho_solve(factor, right, check_finite=False)
