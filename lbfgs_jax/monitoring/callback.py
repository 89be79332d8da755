"""The `callback` option: a function that is called on the host after each iteration."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from lbfgs_jax.backend.host import convert_to_numpy
from lbfgs_jax.backend.packed_tree import PackedTree
from lbfgs_jax.backend.pytree import PyTree, is_traced
from lbfgs_jax.problem.objective import PartitionedTree
from lbfgs_jax.problem.state import State


@dataclasses.dataclass(frozen=True)
class Iterate:
    """The argument of a callback: the current point of the solve, and its counts.

    Attributes:
        x: The variables, in the structure of `x0`.
        fun: The value of the objective at `x`.
        jac: The gradient at `x`, in the structure of `x0`.
        aux: The auxiliary output at `x`, or `None` without `has_aux`.
        nit: The number of iterations so far.
        nfev: The number of evaluations so far.
    """

    x: PyTree
    fun: Any
    jac: PyTree
    aux: PyTree
    nit: int
    nfev: int
    _state: State | PackedTree[State] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )

    @functools.cached_property
    def state(self) -> State:
        """The whole state of the solve, for a checkpoint or for `warm_start`.

        Raises:
            ValueError: If the solve runs under a JAX transformation on a GPU or TPU.
        """
        if self._state is None:
            raise ValueError(
                "iterate.state is not available under jit or vmap on a GPU or TPU, because every "
                "iteration would copy the whole state to the host. Call minimize outside jit."
            )
        state = self._state
        return jax.device_put(
            convert_to_numpy(state).unpack() if isinstance(state, PackedTree) else state
        )


@dataclasses.dataclass(frozen=True, eq=False)
class _StateReference:
    """Not a pytree, so the arrays of a concrete state are not transferred unless they are read."""

    state: State


type Callback = Callable[[Iterate], Any]


def pack_iterate(state: State) -> PartitionedTree:
    """Return the fields of an `Iterate`, as a pytree that can be passed to a host callback."""
    carried_state: Any = _StateReference(state)
    if is_traced(state):
        # A host callback has a cost for each array that it receives.
        carried_state = PackedTree.from_tree(state) if jax.default_backend() == "cpu" else None
    fields = state.x, state.fun, state.jac, state.aux, state.nit, state.nfev, carried_state
    return PartitionedTree.from_tree(fields)


def call_callback(callback: Callback, iterate_fields: PartitionedTree) -> bool:
    """Call `callback` with the `Iterate` whose fields are `iterate_fields`.

    Returns:
        Whether the solve should stop: `callback` returned `True` or raised `StopIteration`.
    """
    x, fun, jac, aux, nit, nfev, state = iterate_fields.tree
    state = state.state if isinstance(state, _StateReference) else state
    try:
        output = callback(Iterate(x, fun, jac, aux, int(nit), int(nfev), state))
    except StopIteration:
        return True
    # Ignore other truthy values, such as the count that `lambda it: file.write(...)` returns.
    return output is True or (getattr(output, "dtype", None) == np.dtype(bool) and bool(output))
