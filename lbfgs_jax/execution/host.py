"""The host executor: the iteration runs on NumPy arrays, and only the objective is compiled.

Compiling the whole solve takes seconds, and a typical small fit needs less than a hundred
evaluations. So a small solve starts here. Once the evaluations that one program has had on the
host would have paid for its compilation, it moves to the compiled executor. The rule counts
evaluations, not seconds, so that a script gives the same bits on every run.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from lbfgs_jax.backend import host
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.execution import loops
from lbfgs_jax.execution.compiled import Loop
from lbfgs_jax.problem.executable_cache import MAX_CACHED_OBJECTIVES
from lbfgs_jax.problem.inputs import SolveInputs
from lbfgs_jax.problem.layout import Layout
from lbfgs_jax.problem.state import State

# This many evaluations on the host take about as long as compiling the solver.
MAX_HOST_NFEV = 2000
# Beyond this many variables, NumPy's temporary arrays cost more than Python's overhead.
MAX_HOST_SIZE = 2**11


@dataclasses.dataclass
class _WorkCounter:
    nfev: int = 0


class HostSolve:
    """Runs the loops of one solve on states with NumPy leaves."""

    def __init__(self, inputs: SolveInputs) -> None:
        self._inputs = inputs
        self._counter = (
            _get_work_counter(_describe_program(inputs)) if _suits_host(inputs) else None
        )

    @property
    def remaining_nfev(self) -> int:
        """The evaluations after which this program should be compiled."""
        if self._counter is None:
            return 0
        options = self._inputs.options
        cost = options.method.estimate_host_cost(options.layout.size)
        return MAX_HOST_NFEV // cost - self._counter.nfev

    def create_state(self) -> State:
        """Return a state that has not been evaluated yet."""
        inputs = self._inputs
        data, structure = jax.tree.flatten(
            (inputs.objective, inputs.options.constraints, inputs.fixed_leaves)
        )
        compiled_objective = _compile_objective(structure, inputs.options.layout, inputs.sign)
        self._evaluate = functools.partial(compiled_objective, jax.device_put(data))
        options, variables, warm_start = host.convert_to_numpy(
            (inputs.options, inputs.variables, inputs.warm_start)
        )
        # The compiled executor may take over, and it donates the state's buffers.
        fixed_leaves = jax.device_put(inputs.fixed_leaves, may_alias=False)
        inputs = SolveInputs(
            options, inputs.objective, variables, fixed_leaves, warm_start, inputs.sign
        )
        self.options = inputs.options
        with host.use_numpy():
            self._algorithm = loops.build_algorithm(inputs.options, inputs.objective)
            return loops.create_state(self._algorithm, inputs)

    def move_to_device(self, state: State) -> State:
        """Return `state` with JAX arrays as leaves."""
        return state if isinstance(state.status, jax.Array) else jax.device_put(state)

    def run_loop(self, loop: Loop, state: State) -> State:
        """Run `loop` from `state`, and count its evaluations."""
        with host.use_numpy():
            iteration_state = loop(self._algorithm, self._evaluate_on_device, state.iteration)
        assert self._counter is not None
        self._counter.nfev += int(iteration_state.counts.nfev - state.nfev)
        return dataclasses.replace(state, iteration=iteration_state)

    def _evaluate_on_device(self, x: Vector) -> loops.Evaluation:
        with host.use_jax():
            return host.convert_to_numpy(self._evaluate(x))


def _suits_host(inputs: SolveInputs) -> bool:
    """Whether the solve is small, has its data on one CPU device, and needs only NumPy."""
    options, aux_leaves = inputs.options, jax.tree.leaves(inputs.objective.get_output_shapes()[1])
    is_small = options.layout.size <= MAX_HOST_SIZE
    return (
        is_small
        and "preconditioner" not in options.initial_hessian
        and all(isinstance(leaf.dtype, np.dtype) for leaf in aux_leaves)  # not a PRNG key
        and host.is_on_one_cpu(jax.tree.leaves(inputs))
    )


def _describe_program(inputs: SolveInputs) -> Hashable:
    leaves, structure = jax.tree.flatten(dataclasses.replace(inputs, warm_start=None))
    return structure, tuple(map(np.shape, leaves))


@functools.lru_cache(MAX_CACHED_OBJECTIVES)
def _get_work_counter(program: Hashable) -> _WorkCounter:
    return _WorkCounter()


@functools.lru_cache(MAX_CACHED_OBJECTIVES)
def _compile_objective(structure: Any, layout: Layout, sign: int) -> Any:
    """The function takes flat leaves, so a call need not compare the traced objective again."""

    def evaluate(data: list[Any], x: Vector) -> loops.Evaluation:
        objective, constraints, fixed_leaves = jax.tree.unflatten(structure, data)
        return loops.evaluate_objective(layout, sign, objective, constraints, fixed_leaves, x)

    return jax.jit(evaluate)
