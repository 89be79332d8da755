"""Decide which literals of a jaxpr stay constants, and which become inputs.

XLA simplifies operations on constants, so a literal is lifted only after two traces with the same
structure had different values for it. The decision depends only on the sequence of traces, and a
trace gets the earliest specialization that fits it, so repeating a call repeats its result bitwise.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence

import jax.numpy as jnp

from lbfgs_jax.problem.partition import HashableWrapper
from lbfgs_jax.problem.tracing.fingerprint import describe_value
from lbfgs_jax.problem.tracing.lifting import Constant

_MAX_STRUCTURE_COUNT = 256
# After this many specializations of one structure, every floating-point literal is lifted.
_MAX_SPECIALIZATION_COUNT = 4


@dataclasses.dataclass
class _History:
    """The traces of one structure.

    Attributes:
        structure: The first instance of the fingerprint. Keys share it, so they compare quickly.
        specializations: For each, the description of every constant, or `None` if it is lifted.
    """

    structure: HashableWrapper
    specializations: list[tuple[Hashable, ...]] = dataclasses.field(default_factory=list)


def select_specialization(
    structure: Hashable, constants: Sequence[Constant]
) -> tuple[Hashable, list[bool]]:
    """Return a cache key for a jaxpr, and for each of its constants whether to lift it.

    Args:
        structure: The fingerprint of the jaxpr, without the values of `constants`.
        constants: The constants of the jaxpr. Closed-over arrays are always lifted.
    """
    history = _get_history(HashableWrapper(structure))
    values = [
        None if not c.is_literal and c.is_liftable else describe_value(c.value) for c in constants
    ]
    for specialization in history.specializations:
        pairs = zip(specialization, values, constants, strict=True)
        if all(old == new or (old is None and c.is_liftable) for old, new, c in pairs):
            break
    else:
        specialization = _generalize(history.specializations, values, constants)
        history.specializations[_MAX_SPECIALIZATION_COUNT:] = [specialization]
    return (history.structure, specialization), [value is None for value in specialization]


@functools.lru_cache(_MAX_STRUCTURE_COUNT)
def _get_history(structure: HashableWrapper) -> _History:
    return _History(structure)


def _generalize(
    specializations: list[tuple[Hashable, ...]],
    values: list[Hashable],
    constants: Sequence[Constant],
) -> tuple[Hashable, ...]:
    """Return `values` with `None` for each that differs from the latest specialization."""
    if not specializations:
        return tuple(values)
    lifts_all_floats = len(specializations) >= _MAX_SPECIALIZATION_COUNT

    def should_lift(old: Hashable, new: Hashable, constant: Constant) -> bool:
        return constant.is_liftable and (
            old != new or (lifts_all_floats and jnp.issubdtype(constant.aval.dtype, jnp.inexact))
        )

    triples = zip(specializations[-1], values, constants, strict=True)
    return tuple(None if should_lift(old, new, c) else new for old, new, c in triples)
