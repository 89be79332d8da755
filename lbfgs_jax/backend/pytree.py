"""Frozen dataclasses that are pytrees, and the tracers among the leaves of a pytree."""

import dataclasses
from typing import Any, dataclass_transform

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

type PyTree = Any

# Every class that `pytree_dataclass` has created, for libraries with a registry of their own.
PYTREE_DATACLASSES: list[type] = []

with jax.core.eval_context():
    _EAGER_TRACE_STATE = get_opaque_trace_state()


def static_field(**options: Any) -> Any:
    """Declare a field that is part of the compiled program, not of its data."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static_field,))
def pytree_dataclass[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree."""
    PYTREE_DATACLASSES.append(cls)
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf belongs to a JAX transformation that is in progress."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_inside_jit() -> bool:
    """Whether a `jit` is being traced. There even an operation on constants returns a tracer."""
    is_eager = get_opaque_trace_state() == _EAGER_TRACE_STATE
    return not is_eager and is_traced(jax.device_put(np.int32(0)))


def stop_gradient[T](tree: T) -> T:
    """Apply `jax.lax.stop_gradient` to the traced leaves of `tree`."""
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)
