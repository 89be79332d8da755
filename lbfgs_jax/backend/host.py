"""Run the algorithm on NumPy arrays, with Python's control flow and no compilation."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from lbfgs_jax.backend import jax_primitives, numpy_primitives, sharding, xp
from lbfgs_jax.backend.pytree import PyTree, is_inside_jit, is_traced

_MAX_SMALL_ELEMENTS = 2**16
_jit = functools.cache(jax.jit)


@contextlib.contextmanager
def use_numpy() -> Iterator[None]:
    """Resolve `xp` to NumPy in this thread. As in JAX, NaN and overflow give no warning."""
    with xp.use_primitives(numpy_primitives), np.errstate(all="ignore"):
        yield


def use_jax() -> contextlib.AbstractContextManager[None]:
    """Resolve `xp` to JAX again, for code inside `use_numpy` that may trace a function."""
    return xp.use_primitives(jax_primitives)


def can_run_on_host(inputs: PyTree) -> bool:
    """Whether `inputs` are concrete and not sharded, and no `jit` is being traced."""
    return not (is_traced(inputs) or is_inside_jit()) and sharding.find_mesh(inputs) is None


def run_on_host[T](function: Callable[..., T], *inputs: PyTree) -> T:
    """Call `function`, which is written in `xp`, on NumPy arrays, and return JAX arrays."""
    inputs = convert_to_numpy(inputs)
    with use_numpy():
        outputs = function(*inputs)
    return jax.device_put(outputs)


def run_jitted[T](function: Callable[..., T], *inputs: PyTree) -> T:
    """Call `function`, which must be defined at module level, under `jax.jit`."""
    with use_jax():
        return _jit(function)(*inputs)


def jit_unless_small[T](function: Callable[..., T]) -> Callable[..., T]:
    """Jit `function`, but run it on NumPy if its arguments are small arrays on one CPU.

    For such arguments a compilation costs far more than it saves. `function` must be written in
    `xp`, and its arguments must be pytrees of arrays.
    """

    @functools.wraps(function)
    def call(*inputs: PyTree) -> T:
        leaves = jax.tree.leaves(inputs)
        is_small = is_on_one_cpu(leaves) and sum(map(np.size, leaves)) <= _MAX_SMALL_ELEMENTS
        return (run_on_host if is_small else run_jitted)(function, *inputs)

    return call


def is_on_one_cpu(leaves: list[Any]) -> bool:
    """Whether every array among `leaves` is concrete and on the default device, which is a CPU."""
    if is_traced(leaves) or jax.default_backend() != "cpu":
        return False
    # An array on a mesh of one device does not count, because the result must keep its sharding.
    return all(
        not isinstance(leaf.sharding, jax.sharding.NamedSharding)
        and leaf.devices() == {jax.local_devices()[0]}
        for leaf in leaves
        if isinstance(leaf, jax.Array)
    )


def convert_to_numpy[T](tree: T) -> T:
    """Replace the JAX arrays of `tree` by NumPy views. PRNG keys have none, and stay."""

    def convert(leaf: Any) -> Any:
        is_numeric = isinstance(leaf, jax.Array) and isinstance(leaf.dtype, np.dtype)
        return np.asarray(leaf)[()] if is_numeric else leaf

    return jax.tree.map(convert, tree)
