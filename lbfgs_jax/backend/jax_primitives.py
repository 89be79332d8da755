"""The primitives of `xp` for XLA:CPU. The other two modules of primitives mirror the additions."""

import builtins
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import complex as make_complex
from jax.lax import rem, rsqrt
from jax.numpy import *
from jax.numpy.linalg import cholesky, inv, slogdet, solve
from jax.scipy.linalg import cho_solve, solve_triangular

from lbfgs_jax.backend import sharding
from lbfgs_jax.backend.manual_axes import unify_carry
from lbfgs_jax.backend.packing import concatenate_leaves, split_leaves
from lbfgs_jax.backend.sharding import reshard

# A LAPACK call costs more than a system of this size, and keeps XLA from compiling the loop around
# it into one kernel. That makes a batch of tiny bounded problems ten times slower.
MAX_ELIMINATION_SIZE = 32
MASKS_BRANCHES = False
_MAX_FUSED_ROW_COUNT = 8


def select_tree[T](condition: Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(lambda a, b: lax.select(condition, a, b), if_true, if_false)


def while_loop[T](condition: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T:
    carry, unify = unify_carry(carry, lambda carry: (condition(carry), body(carry)))
    return lax.while_loop(condition, lambda carry: unify(body(carry)), carry)


def fori_loop[T](
    lower: Any, upper: Any, body: Callable[[Array, T], T], carry: T, unroll: int | None = None
) -> T:
    carry, unify = unify_carry(carry, lambda carry: (upper, body(jnp.asarray(lower), carry)))
    return lax.fori_loop(lower, upper, lambda i, carry: unify(body(i, carry)), carry, unroll=unroll)


def scan[T, Y](
    body: Callable[[T, Any], tuple[T, Y]], carry: T, inputs: Any, reverse: builtins.bool = False
) -> tuple[T, Y]:
    run_first_pass = lambda carry: body(carry, jax.tree.map(lambda leaf: leaf[0], inputs))
    carry, unify = unify_carry(carry, run_first_pass)

    def run_pass(carry: T, item: Any) -> tuple[T, Y]:
        carry, output = body(carry, item)
        return unify(carry), output

    return lax.scan(run_pass, carry, inputs, reverse=reverse)


def apply_if[T](condition: Array, function: Callable[[T], T], operand: T) -> T:
    """A loop of at most one iteration. XLA updates a loop's carry in place, whereas a `cond`
    copies its operands in the identity branch."""
    _, operand = while_loop(
        lambda carry: carry[0],
        lambda carry: (jnp.bool(False), function(carry[1])),
        (condition, operand),
    )
    return operand


apply_rarely = apply_if


def bounded_fori_loop[T](
    lower: int, upper: Array, max_upper: int, body: Callable[[Array, T], T], carry: T
) -> T:
    return fori_loop(lower, upper, body, carry)


def take_index(array: Array, index: Array, axis: int = 0) -> Array:
    """Return the slice of `array` at the non-negative `index` along `axis`."""
    return lax.dynamic_index_in_dim(
        array, index, axis, keepdims=False, allow_negative_indices=False
    )


def write_index(array: Array, index: Array, entry: Array) -> Array:
    """Return `array` with `entry` at the non-negative `index` of its first axis."""
    return lax.dynamic_update_index_in_dim(array, entry, index, 0, allow_negative_indices=False)


def combine_rows(weights: Array, array: Array, start: Array) -> Array:
    """Return Σⱼ weights[j]·array[start + j]. A short sum fuses, so it does not copy the rows."""
    if len(weights) > _MAX_FUSED_ROW_COUNT:
        return contract(weights, lax.dynamic_slice_in_dim(array, start, len(weights)), ((0,), (0,)))
    terms = (weights[j] * take_index(array, start + j) for j in range(len(weights)))
    return functools.reduce(jnp.add, terms)


def reverse_cumsum(array: Array) -> Array:
    """Return the sum of each element and all later ones."""
    return lax.cumsum(array, reverse=True)


def contract(a: Array, b: Array, axes: Any) -> Array:
    """`tensordot` at full precision. The CPU always has that, and asking for it is 10× slower."""
    product = functools.partial(
        jnp.tensordot, axes=axes, out_sharding=sharding.get_contraction_sharding(a, b, axes)
    )
    return lax.platform_dependent(
        a, b, cpu=product, default=functools.partial(product, precision="highest")
    )
