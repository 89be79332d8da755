"""The primitives of `xp` for GPUs and TPUs, where the host must read each branch's condition.

That read drains the device's queue. So a branch always runs here, and a mask selects its result.
The mask belongs to one trace: code under it must not call a jitted function that is written in
`xp`, and the body of a loop with a static trip count must hold no rare work.
"""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lbfgs_jax.backend import jax_primitives
from lbfgs_jax.backend.jax_primitives import *

MASKS_BRANCHES = True
_MAX_UNROLL_COUNT = 64


class RarePolicy(enum.Enum):
    """How to lower work that is rare and expensive: `apply_rarely` and `while_loop`."""

    BRANCH = "skip it at run time, at the cost of a synchronization"
    MASK = "always run it"
    DEFER = "leave it out, and report whether it was needed"


@dataclasses.dataclass(frozen=True)
class _Scope:
    """The context of the code that is being traced.

    Attributes:
        policy: The treatment of rare work.
        mask: The conjunction of the enclosing conditions.
        deferred: The conditions of the rare work that has been left out.
        writes: By `id`, each result of `write_index` and the array that it was first derived from.
    """

    policy: RarePolicy
    mask: Any = True
    deferred: list[Array] = dataclasses.field(default_factory=list)
    writes: dict[int, tuple[Array, Array]] = dataclasses.field(default_factory=dict)

    def get_base_buffer(self, array: Array) -> Array:
        return self.writes.get(id(array), (array, array))[1]


_scope: ContextVar[_Scope] = ContextVar("scope")


def run_with_policy[T](policy: RarePolicy, function: Callable[..., T], *operands: Any) -> T:
    """Call `function` outside any mask."""
    with _enter_scope(_Scope(policy)):
        return function(*operands)


def try_without_rare_work[T](function: Callable[[T], T], operand: T) -> tuple[T, Array]:
    """Return `function(operand)` and false, or `operand` and true if that needs rare work.

    Undoing a `write_index` would take a copy of its array, so it is not undone. The caller must
    then run `function` in full, which writes the same entry again.
    """
    with _enter_scope(_Scope(RarePolicy.DEFER)) as scope:
        result = function(operand)
        is_deferred = functools.reduce(jnp.logical_or, scope.deferred, jnp.bool(False))
        return _merge_results(~is_deferred, result, operand), is_deferred


def select_tree[T](condition: Array, if_true: T, if_false: T) -> T:
    select = lambda a, b: a if a is b else lax.select(condition, a, b)
    return jax.tree.map(select, if_true, if_false)


def apply_if[T](condition: Array, function: Callable[[T], T], operand: T) -> T:
    scope = _scope.get()
    with _enter_scope(dataclasses.replace(scope, mask=scope.mask & condition)):
        return _merge_results(condition, function(operand), operand)


def apply_rarely[T](condition: Array, function: Callable[[T], T], operand: T) -> T:
    if _scope.get().policy is RarePolicy.MASK:
        return apply_if(condition, function, operand)
    body = lambda carry: (jnp.bool(False), function(carry[1]))
    return while_loop(lambda carry: carry[0], body, (condition, operand))[1]


def while_loop[T](condition: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T:
    scope = _scope.get()
    if scope.policy is RarePolicy.DEFER:
        scope.deferred.append(scope.mask & condition(carry))
        return carry
    run_unmasked = functools.partial(run_with_policy, scope.policy)
    return jax_primitives.while_loop(
        lambda carry: scope.mask & run_unmasked(condition, carry),
        functools.partial(run_unmasked, body),
        carry,
    )


def bounded_fori_loop[T](
    lower: int, upper: Array, max_upper: int, body: Callable[[Array, T], T], carry: T
) -> T:
    """A static trip count needs no synchronization, and unrolling lets XLA fuse the iterations."""
    run_masked = lambda index, carry: select_tree(index < upper, body(index, carry), carry)
    return jax_primitives.fori_loop(lower, max_upper, run_masked, carry, unroll=_MAX_UNROLL_COUNT)


def write_index(array: Array, index: Array, entry: Array) -> Array:
    """Mask the write, so that no enclosing branch has to select between two copies of `array`."""
    scope = _scope.get()
    index = jnp.where(scope.mask, index, len(array))
    result = array.at[index].set(entry, mode="drop", wrap_negative_indices=False)
    scope.writes[id(result)] = result, scope.get_base_buffer(array)
    return result


def contract(a: Array, b: Array, axes: Any) -> Array:
    """Multiply and sum if one operand is a vector. Unlike a library call, that can be fused."""
    a_axes, b_axes = axes
    if len(b_axes) == b.ndim:
        return jnp.sum(a * b, a_axes)
    if len(a_axes) == a.ndim:
        return jnp.sum(a.reshape(a.shape + (1,) * (b.ndim - a.ndim)) * b, b_axes)
    return jax_primitives.contract(a, b, axes)


def _merge_results[T](condition: Array, new: T, old: T) -> T:
    """Select `new` or `old`, except for arrays that differ only by masked writes."""
    scope = _scope.get()

    def merge_leaves(new: Array, old: Array) -> Array:
        is_same = scope.get_base_buffer(new) is scope.get_base_buffer(old)
        return new if is_same else lax.select(condition, new, old)

    return jax.tree.map(merge_leaves, new, old)


@contextlib.contextmanager
def _enter_scope(scope: _Scope) -> Iterator[_Scope]:
    token = _scope.set(scope)
    try:
        yield scope
    finally:
        _scope.reset(token)
