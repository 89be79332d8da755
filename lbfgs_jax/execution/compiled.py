"""The compiled executor: each function is one XLA program around a loop of `loops.py`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lbfgs_jax.backend.control_flow import apply_if, select
from lbfgs_jax.backend.platform import specialize_for_platform
from lbfgs_jax.core import iteration
from lbfgs_jax.core.status import Status
from lbfgs_jax.execution import loops
from lbfgs_jax.problem.executable_cache import jit_per_objective
from lbfgs_jax.problem.inputs import SolveInputs
from lbfgs_jax.problem.objective import Objective, PartitionedTree
from lbfgs_jax.problem.resolved_options import ResolvedOptions
from lbfgs_jax.problem.state import State, compute_signature

type Loop = Callable[[loops.AnyAlgorithm, loops.Evaluator, loops.AnyState], loops.AnyState]


def create_state(inputs: SolveInputs[Objective | None]) -> State:
    """Return a state that has not been evaluated yet."""
    return loops.create_state(loops.build_algorithm(inputs.options, inputs.objective), inputs)


@specialize_for_platform
def run_loop(loop: Loop, options: ResolvedOptions, objective: Objective, state: State) -> State:
    """Trace `loop` from `state`, with the evaluations of `objective` inside it."""
    evaluate = functools.partial(
        loops.evaluate_objective,
        state.layout,
        state.sign,
        objective,
        options.constraints,
        state.fixed_leaves,
    )
    algorithm = loops.build_algorithm(options, objective)
    return dataclasses.replace(state, iteration=loop(algorithm, evaluate, state.iteration))


@jit_per_objective
def solve(inputs: SolveInputs) -> State:
    """Run a whole solve. The first evaluation is in the loop, so the objective compiles once."""
    return run_loop(loops.run_until, inputs.options, inputs.objective, create_state(inputs))


@jit_per_objective
def init(inputs: SolveInputs[Objective | None]) -> State:
    """Return the initial state, evaluated if there is an objective."""
    return _evaluate_initial_point(inputs.options, inputs.objective, create_state(inputs))


@jit_per_objective
def refresh(options: ResolvedOptions, objective: Objective | None, state: State) -> State:
    """Warm-start from `state` at its own point, and keep its counts."""
    variables, counts = state.layout.unpack(state.point.x), state.iteration.counts
    inputs = SolveInputs(options, objective, variables, state.fixed_leaves, state, state.sign)
    state = create_state(inputs).replace_iteration(counts=counts, counts_at_refresh=counts)
    return _evaluate_initial_point(options, objective, state)


@jit_per_objective
def step(options: ResolvedOptions, objective: Objective, state: State) -> State:
    """Run one iteration that moves `x`, unless the solve ends first."""
    return run_loop(loops.run_step, options, objective, _adapt_state(options, state))


@jax.jit
def ask(options: ResolvedOptions, state: State) -> list[Array]:
    """Return the variables of the next trial point, or of the final point if `state` is done."""
    x = loops.compute_trial_point(options.build_any_algorithm(), state.iteration)
    is_done = iteration.resume_state(options.build_algorithm(), state.iteration).done
    return state.layout.unpack(select(is_done, state.point.x, x))


@jax.jit
@specialize_for_platform
def tell(
    options: ResolvedOptions, state: State, value: Array, gradients: list[Any], aux: PartitionedTree
) -> State:
    """Advance `state` with the evaluation at `ask(options, state)`."""
    if aux.static_tree != state.point.aux.static_tree:
        raise ValueError("aux must have the structure that fun returns under has_aux=True.")
    evaluation = loops.pack_evaluation(state.layout, state.sign, value, gradients, aux)
    algorithm, state = options.build_any_algorithm(value.dtype), _adapt_state(options, state)
    evaluate = functools.partial(
        loops.add_constraints, state.layout, options.constraints, state.fixed_leaves, evaluation
    )
    advance = functools.partial(loops.run_evaluation, algorithm, evaluate)
    return dataclasses.replace(state, iteration=apply_if(~state.done, advance, state.iteration))


def evaluate_once(options: ResolvedOptions, objective: Objective, state: State) -> State:
    """Advance `state` by exactly one evaluation."""
    return tell(options, state, *objective.evaluate(ask(options, state), state.fixed_leaves))


def _adapt_state(options: ResolvedOptions, state: State) -> State:
    """Prepare a state that the caller passed, which may come from another solver or a checkpoint.

    The checkpoint of another problem of the same size ends with `INVALID_INPUT`. A state that
    spent a smaller budget runs again.
    """
    algorithm = options.build_algorithm()
    is_same_problem = jnp.all(state.signature == compute_signature(state.layout, state.sign))
    status = iteration.resume_state(algorithm, state.iteration).status
    status = jnp.where(is_same_problem, status, Status.INVALID_INPUT.value)
    if state.constraint_count:
        return state.replace_iteration(status=status)
    termination = algorithm.termination.init_state(state.point.x, algorithm.x_scale)
    if type(termination) is type(state.iteration.termination):
        termination = state.iteration.termination
    return state.replace_iteration(status=status, termination=termination)


def _evaluate_initial_point(
    options: ResolvedOptions, objective: Objective | None, state: State
) -> State:
    if objective is None:
        return state
    return run_loop(
        functools.partial(loops.run_until, max_nfev=state.nfev + 1), options, objective, state
    )
