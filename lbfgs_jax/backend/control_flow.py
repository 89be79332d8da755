"""Every branch and loop of the algorithm whose condition is an array."""

from collections.abc import Callable
from typing import Any

from lbfgs_jax.backend import xp
from lbfgs_jax.backend.xp import Array


def select[T](condition: Array, if_true: T, if_false: T) -> T:
    """Choose between two pytrees of one structure by a scalar `condition`."""
    return xp.select_tree(condition, if_true, if_false)


def apply_if[T](condition: Array, function: Callable[[T], T], operand: T) -> T:
    """Return `function(operand)` if `condition` holds, and otherwise `operand`."""
    return xp.apply_if(condition, function, operand)


def apply_rarely[T](condition: Array, function: Callable[[T], T], operand: T) -> T:
    """Behave like `apply_if`, for expensive work that most iterations skip."""
    return xp.apply_rarely(condition, function, operand)


def while_loop[T](condition: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T:
    """Behave like `jax.lax.while_loop`."""
    return xp.while_loop(condition, body, carry)


def fori_loop[T](lower: Any, upper: Any, body: Callable[[Array, T], T], carry: T) -> T:
    """Behave like `jax.lax.fori_loop`, with a static trip count."""
    return xp.fori_loop(lower, upper, body, carry)


def bounded_fori_loop[T](
    lower: Any, upper: Array, max_upper: int, body: Callable[[Array, T], T], carry: T
) -> T:
    """Behave like `jax.lax.fori_loop`, for an `upper` of at most `max_upper`."""
    return xp.bounded_fori_loop(lower, upper, max_upper, body, carry)


def scan[T, Y](
    body: Callable[[T, Any], tuple[T, Y]], carry: T, inputs: Any, reverse: bool = False
) -> tuple[T, Y]:
    """Behave like `jax.lax.scan`."""
    return xp.scan(body, carry, inputs, reverse=reverse)
