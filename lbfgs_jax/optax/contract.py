"""The parts of optax's contract that are the same for every transformation."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lbfgs_jax.backend.pytree import PYTREE_DATACLASSES, PyTree


class EmptyPartitionState(NamedTuple):
    """The state of a transformation that `optax.partition` gives no parameters."""


def wrap_init(init: Callable[[PyTree], Any]) -> Callable[[PyTree], Any]:
    """Make `init` accept `ShapeDtypeStruct`s, and a partition without parameters."""

    def init_any_params(params: PyTree) -> Any:
        register_with_flax()
        if all(getattr(leaf, "size", 1) == 0 for leaf in jax.tree.leaves(params)):
            return EmptyPartitionState()
        return init(jax.tree.map(_convert_abstract_leaf, params))

    return init_any_params


def is_empty_state(state: Any) -> bool:
    """Return whether `state` belongs to a partition without parameters, which needs no update."""
    return isinstance(state, EmptyPartitionState)


def register_with_flax() -> None:
    """Let `flax.serialization` handle this package's dataclasses, if the program has imported Flax.

    Flax looks up each node type in a registry. Importing it here would add most of a second to
    every program that does not use it.
    """
    if (serialization := sys.modules.get("flax.serialization")) is not None:
        for cls in PYTREE_DATACLASSES:
            _register_class(serialization, cls)


@functools.cache
def _register_class(serialization: Any, cls: type) -> None:
    names = [field.name for field in dataclasses.fields(cls) if not field.metadata.get("static")]
    get_fields = lambda node: {name: getattr(node, name) for name in names}

    def restore_node(node: Any, state_dict: dict[str, Any]) -> Any:
        return dataclasses.replace(
            node, **serialization.from_state_dict(get_fields(node), state_dict)
        )

    serialization.register_serialization_state(
        cls, lambda node: serialization.to_state_dict(get_fields(node)), restore_node
    )


def _convert_abstract_leaf(leaf: Any) -> Any:
    return jnp.zeros_like(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
