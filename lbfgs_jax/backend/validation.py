"""Validation of scalar options. Each error names the argument, its range and the value given."""

import math
import numbers
from collections.abc import Collection
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

MAX_COUNT = int(np.iinfo(np.int32).max)


def validate_integer(name: str, value: object, minimum: int) -> int:
    """Return the count `value`, capped at `MAX_COUNT`. Floats such as 1e4 and inf are accepted.

    Raises:
        ValueError: If `value` is not a concrete integer of at least `minimum`.
    """
    number = _read_real_scalar(value)
    if number is None or not number >= minimum or not (math.isinf(number) or number.is_integer()):
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(min(number, MAX_COUNT))


def validate_budget(name: str, value: object, minimum: int) -> Any:
    """Like `validate_integer`, but also accept a traced real scalar, whose value is unknown."""
    return value if _is_traced_real_scalar(value) else validate_integer(name, value, minimum)


def validate_number(
    name: str, value: object, minimum: float = 0, below: float | None = math.inf, advice: str = ""
) -> float | Array:
    """Validate a real scalar, which may be traced.

    Args:
        name: The name of the argument, for the error message.
        value: The caller's value. If it is traced, only its shape and dtype are checked.
        minimum: The inclusive lower limit.
        below: The exclusive upper limit, or `None` to accept infinity too.
        advice: A sentence to append to the error message.

    Returns:
        `value` itself if it is traced, and otherwise `value` as a float.

    Raises:
        ValueError: If `value` is not a real scalar in that range.
    """
    if _is_traced_real_scalar(value):
        return value
    number = _read_real_scalar(value)
    if number is not None and number >= minimum and (below is None or number < below):
        return number
    limits = f"at least {minimum}" + ("" if below is None else f" and below {below}")
    raise ValueError(f"{name} must be a scalar of {limits}, not {value!r}. {advice}".rstrip())


def validate_tolerance(name: str, value: object) -> float | Array | None:
    """Like `validate_number`, for a nonnegative tolerance that may be `None`."""
    advice = "Omit it to use the default stopping test."
    return None if value is None else validate_number(name, value, below=None, advice=advice)


def validate_interval(name: str, value: object, low: float, high: float) -> float:
    """Return `value` as a float.

    Raises:
        ValueError: If `value` is not a concrete real scalar strictly between `low` and `high`.
    """
    number = _read_real_scalar(value)
    if number is None or not low < number < high:
        raise ValueError(f"{name} must be a number above {low} and below {high}, not {value!r}.")
    return number


def validate_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise `ValueError` unless `value` is one of `choices`."""
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def _read_real_scalar(value: object) -> float | None:
    """Return `value` as a float, or `None` if it is not a concrete real scalar."""
    is_concrete = not isinstance(value, jax.core.Tracer)
    if isinstance(value, np.ndarray | np.generic | Array) and is_concrete and value.shape == ():
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else None


def _is_traced_real_scalar(value: object) -> TypeGuard[Array]:
    return (
        isinstance(value, jax.core.Tracer)
        and value.shape == ()
        and jnp.isdtype(value.dtype, ("integral", "real floating"))
    )
