"""The method that `method="auto"` selects. docs/methods.md gives the reasons."""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar

import jax

from lbfgs_jax.core.hessian.adaptive_lbfgs import HISTORY_DTYPE, MIN_ONSET_COUNT
from lbfgs_jax.methods import BFGS, LBFGS, AdaptiveLBFGS, Method

# With constraints, each iteration may factorize the dense Hessian approximation.
_MAX_DENSE_SIZE, _MAX_CONSTRAINED_DENSE_SIZE = 100, 32
# Up to this size, the solver's run time depends on its operation count and hardly on n.
_MAX_SMALL_SIZE = 1000
# A secant pair costs about n operations per iteration. A short history may cost this fraction of
# an evaluation.
_HISTORY_COST_FRACTION = 1 / 20

# A long history needs the first number of pairs to pay off, and gains little beyond the second.
_MIN_LONG_MEMORY, _MAX_LONG_MEMORY = 256, 1024
# It is allocated before the solve, so it may take one byte per operation of an evaluation, within
# these limits.
_MIN_BYTE_LIMIT, _MAX_BYTE_LIMIT = 16 * 2**20, 64 * 2**20
_MAX_BATCH_BYTES = 256 * 2**20
# In operations per variable: below the first cost a long history never pays, and from the second
# it is in use from the start.
_MIN_ADAPTIVE_COST, _EXPENSIVE_COST = 100, 600
# The typical number of products with H in a step that bounds affect.
_CONSTRAINED_PRODUCT_COUNT = 4
# A group fits the cache of a CPU. An accelerator launches several kernels for each group.
_CPU_GROUP_SIZE, _ACCELERATOR_GROUP_COUNT = 8, 4

_batch_size: ContextVar[int] = ContextVar("batch_size", default=1)


@contextlib.contextmanager
def use_batch_size(batch_size: int) -> Iterator[None]:
    """Make `select_method` count memory for this many problems, which `vmap` hides from it."""
    token = _batch_size.set(_batch_size.get() * max(batch_size, 1))
    try:
        yield
    finally:
        _batch_size.reset(token)


def select_method(size: int, cost: float | None, is_constrained: bool) -> Method:
    """Select dense BFGS, or L-BFGS with an adaptive or a fixed history.

    Args:
        size: The number of variables.
        cost: The estimated operations in one evaluation, or `None` to assume an expensive one.
        is_constrained: Whether the problem has bounds or an L1 penalty.

    Returns:
        The method.
    """
    cost = math.inf if cost is None else cost
    if size <= (_MAX_CONSTRAINED_DENSE_SIZE if is_constrained else _MAX_DENSE_SIZE):
        return BFGS(scaling="diagonal")
    cost_per_product = cost / _CONSTRAINED_PRODUCT_COUNT if is_constrained else cost
    if adaptive := _select_adaptive_method(size, cost_per_product):
        return adaptive
    max_memory = _HISTORY_COST_FRACTION * cost / size
    if max_memory >= 40 and not is_constrained:
        return LBFGS(40)
    is_small_unconstrained = size <= _MAX_SMALL_SIZE and not is_constrained
    return LBFGS(20 if max_memory >= 20 or is_small_unconstrained else 10)


def _select_adaptive_method(size: int, cost: float) -> AdaptiveLBFGS | None:
    """Size the long history, or return `None` if it is too slow or too large."""
    cost_per_variable = cost / size
    byte_limit = min(
        max(cost, _MIN_BYTE_LIMIT), _MAX_BYTE_LIMIT, _MAX_BATCH_BYTES / _batch_size.get()
    )
    max_memory = byte_limit / (2 * size * HISTORY_DTYPE.itemsize)
    if cost_per_variable < _MIN_ADAPTIVE_COST or max_memory < _MIN_LONG_MEMORY:
        return None
    memory = max(cost_per_variable / 2, _MIN_LONG_MEMORY)
    memory = int(min(memory, 2 * size, max_memory, _MAX_LONG_MEMORY))
    is_cpu = jax.default_backend() == "cpu"
    group_size = _CPU_GROUP_SIZE if is_cpu else memory // _ACCELERATOR_GROUP_COUNT
    onset_count = MIN_ONSET_COUNT * max(1, _EXPENSIVE_COST / cost_per_variable) ** 2
    return AdaptiveLBFGS(memory // group_size, group_size, int(onset_count))
