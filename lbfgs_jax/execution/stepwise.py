"""`step`, `ask` and `tell` for a Python loop, which pass the state from call to call packed."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from lbfgs_jax.backend import sharding
from lbfgs_jax.backend.nan_checks import disable_nan_checks
from lbfgs_jax.backend.packed_tree import PackedTree
from lbfgs_jax.backend.pytree import is_traced
from lbfgs_jax.execution import compiled
from lbfgs_jax.problem.executable_cache import jit_per_objective
from lbfgs_jax.problem.objective import Objective, PartitionedTree
from lbfgs_jax.problem.resolved_options import ResolvedOptions
from lbfgs_jax.problem.state import PackedState, State


class Stepper:
    """The functions of `compiled.py` for one set of options and one objective.

    Attributes:
        options: The options.
        objective: The objective, or `None` if the caller makes the evaluations.
    """

    def __init__(self, options: ResolvedOptions, objective: Objective | None) -> None:
        self.options, self.objective = options, objective

    @disable_nan_checks
    def step(self, state: State) -> State:
        """Behave like `compiled.step`."""
        assert self.objective is not None
        if not _can_pack(state, self.options, self.objective):
            return compiled.step(self.options, self.objective, state)
        return state.replace_arrays(self._bound_step(_get_packed(state)))

    def ask(self, state: State) -> list[Array]:
        """Behave like `compiled.ask`."""
        if state.packed is None:
            return compiled.ask(self.options, state)
        return self._bound_ask(state.packed.tree)

    @disable_nan_checks
    def tell(self, state: State, value: Array, gradients: list[Any], aux: PartitionedTree) -> State:
        """Behave like `compiled.tell`."""
        if not _can_pack(state, self.options, value, gradients):
            return compiled.tell(self.options, state, value, gradients, aux)
        return state.replace_arrays(self._bound_tell(_get_packed(state), value, gradients, aux))

    @functools.cached_property
    def _bound_step(self) -> Callable[..., PackedState]:
        return _step_packed.bind(self.options, self.objective)

    @functools.cached_property
    def _bound_ask(self) -> Callable[..., list[Array]]:
        return _ask_packed.bind(self.options)

    @functools.cached_property
    def _bound_tell(self) -> Callable[..., PackedState]:
        return _tell_packed.bind(self.options)


def _can_pack(state: State, *inputs: Any) -> bool:
    if state.packed is not None:
        return True
    return not is_traced((state, inputs)) and sharding.find_mesh((state, inputs)) is None


def _get_packed(state: State) -> PackedTree[State]:
    return _pack_tree(state) if state.packed is None else state.packed.tree


_pack_tree = jax.jit(PackedTree.from_tree)


@jit_per_objective
def _step_packed(
    options: ResolvedOptions, objective: Objective, packed: PackedTree[State]
) -> PackedState:
    return PackedState.from_state(compiled.step(options, objective, packed.unpack()))


@jit_per_objective
def _ask_packed(options: ResolvedOptions, packed: PackedTree[State]) -> list[Array]:
    return compiled.ask(options, packed.unpack())


@jit_per_objective
def _tell_packed(
    options: ResolvedOptions, packed: PackedTree[State], *evaluation: Any
) -> PackedState:
    return PackedState.from_state(compiled.tell(options, packed.unpack(), *evaluation))
