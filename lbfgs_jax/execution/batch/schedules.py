"""The schedules for a batch on one device: sequential or vectorized, and one for accelerators."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lbfgs_jax.backend import xp
from lbfgs_jax.backend.control_flow import select
from lbfgs_jax.backend.memory import count_bytes
from lbfgs_jax.backend.platform import specialize_for_platform
from lbfgs_jax.execution import compiled, loops
from lbfgs_jax.execution.batch.inputs import BatchInputs
from lbfgs_jax.problem.executable_cache import jit_per_objective
from lbfgs_jax.problem.state import State

# On a CPU, vectorizing is faster only if all lanes read one large shared array. That saving must
# exceed the cost of copying each lane's state and inputs in every loop iteration.
_MIN_SHARED_SIZE = 2**16
_MIN_SHARED_TO_STATE_RATIO = 32
_MIN_SHARED_TO_BATCHED_RATIO = 8
_CPU_LANE_COUNT = 64
# XLA:CPU runs a loop of small solves as one kernel only if its operands are small, about 2 MB.
# Otherwise it dispatches dozens of operations per problem, which can take longer than the solve.
_MAX_CHUNK_BYTES = 2**19
# The memory for all lanes on an accelerator.
_MAX_ACCELERATOR_BYTES = 2**28


@functools.partial(jit_per_objective, static_argnames="problem_count")
def solve_range(batch: BatchInputs, start_index: Array | int, problem_count: int) -> State:
    """Solve `problem_count` consecutive problems of `batch`, beginning at `start_index`.

    Returns:
        The final states, stacked along axis 0.
    """
    state_shapes = get_state_shapes(batch)

    def run_schedule() -> State:
        if xp.MASKS_BRANCHES:
            return _solve_on_accelerator(batch, start_index, problem_count, state_shapes)
        lane_count = min(select_lane_count(batch, state_shapes), problem_count)
        if lane_count == 1:
            return _solve_sequential(batch, start_index, problem_count, state_shapes)
        return _solve_vectorized(batch, start_index, problem_count, lane_count, state_shapes)

    return specialize_for_platform(run_schedule)()


def get_state_shapes(batch: BatchInputs) -> State:
    """Return the shapes and dtypes of one problem's state."""
    # The lambda keeps the objective out of JAX's cache, which is not bounded per objective.
    return jax.eval_shape(lambda batch: _create_first_state(batch), batch)


def _solve_on_accelerator(
    batch: BatchInputs, start_index: Array | int, problem_count: int, state_shapes: State
) -> State:
    """Vectorize whole solves. A lane that needs rare work waits until all lanes do, or are done."""

    def solve_problem(offset: Array) -> State:
        inputs = batch.build_inputs(batch.gather_leaves(start_index + offset))
        # `compiled.solve` is jitted, so it would cache a trace made with these primitives.
        state = compiled.create_state(inputs)
        return compiled.run_loop(loops.run_until, inputs.options, inputs.objective, state)

    lane_bytes = _count_problem_bytes(batch, state_shapes)
    group_count = min(math.ceil(problem_count * lane_bytes / _MAX_ACCELERATOR_BYTES), problem_count)
    # Repeating the last problem makes the groups equal, so that they share one program.
    lane_count = math.ceil(problem_count / group_count)
    offsets = jnp.minimum(jnp.arange(group_count * lane_count), problem_count - 1)
    states = lax.map(solve_problem, offsets, batch_size=lane_count)
    return jax.tree.map(lambda leaf: leaf[:problem_count], states)


def select_lane_count(batch: BatchInputs, state_shapes: State) -> int:
    """Return the number of problems to vectorize over, given the shapes of one state."""
    shared_size = max(map(jnp.size, batch.shared_leaves))
    batched_size = sum(leaf.size for leaf in batch.batched_leaves) // batch.size
    state_size = sum(leaf.size for leaf in jax.tree.leaves(state_shapes))
    min_shared_size = max(
        _MIN_SHARED_SIZE,
        _MIN_SHARED_TO_BATCHED_RATIO * batched_size,
        _MIN_SHARED_TO_STATE_RATIO * state_size,
    )
    return _CPU_LANE_COUNT if shared_size >= min_shared_size else 1


def _solve_sequential(
    batch: BatchInputs, start_index: Array | int, problem_count: int, state_shapes: State
) -> State:
    """Solve sequentially, so no problem waits for a slower one and each state stays in cache."""
    max_chunk_size = max(_MAX_CHUNK_BYTES // _count_problem_bytes(batch, state_shapes), 1)
    chunk_count = math.ceil(problem_count / max_chunk_size)
    chunk_size = math.ceil(problem_count / chunk_count)

    def solve_chunk(offset: Array | int) -> State:
        leaves = batch.slice(start_index + offset, chunk_size).batched_leaves
        return lax.map(lambda problem: compiled.solve(batch.build_inputs(problem)), leaves)

    def write_chunk(chunk_index: Array, states: State) -> State:
        # The last chunk overlaps the one before, so that the output needs no padding.
        offset = jnp.minimum(chunk_index * chunk_size, problem_count - chunk_size)
        write = lambda buffer, chunk: lax.dynamic_update_slice_in_dim(buffer, chunk, offset, 0)
        return jax.tree.map(write, states, solve_chunk(offset))

    if chunk_count == 1:
        return solve_chunk(0)
    return lax.fori_loop(0, chunk_count, write_chunk, _allocate_states(state_shapes, problem_count))


class _LaneState(NamedTuple):
    """The carry of the vectorized schedule.

    Attributes:
        states: The state of each lane.
        problem_indices: Each lane's problem, relative to `start_index`. A lane is idle if its
            index is `problem_count` or more.
        needs_init: Whether each lane has just been assigned a new problem.
        final_states: The output buffer, with one state per problem.
    """

    states: State
    problem_indices: Array
    needs_init: Array
    final_states: State


def _solve_vectorized(
    batch: BatchInputs,
    start_index: Array | int,
    problem_count: int,
    lane_count: int,
    state_shapes: State,
) -> State:
    """Advance `lane_count` solves by one evaluation at a time, and refill the finished lanes."""
    create_states = jax.vmap(functools.partial(_create_state, batch))

    @jax.vmap
    def evaluate_once(problem_leaves: list[Array], state: State) -> State:
        inputs = batch.build_inputs(problem_leaves)
        return compiled.evaluate_once(inputs.options, inputs.objective, state)

    def run_until_refill(lanes: _LaneState) -> _LaneState:
        indices = lanes.problem_indices
        lane_leaves = batch.gather_leaves(start_index + indices)
        next_index = jnp.max(indices) + 1
        # A refill costs about one loop iteration, so amortize it over a quarter of the lanes.
        min_done_count = jnp.where(
            next_index < problem_count, math.ceil(lane_count / 4), lane_count
        )
        states = lax.while_loop(
            lambda states: jnp.sum(states.done) < min_done_count,
            functools.partial(evaluate_once, lane_leaves),
            jax.vmap(select)(lanes.needs_init, create_states(lane_leaves), lanes.states),
        )
        output_indices = jnp.where(states.done, indices, problem_count)
        final_states = jax.tree.map(
            lambda buffer, leaf: buffer.at[output_indices].set(leaf, mode="drop"),
            lanes.final_states,
            states,
        )
        indices = jnp.where(states.done, next_index + jnp.cumsum(states.done) - 1, indices)
        return _LaneState(states, indices, states.done & (indices < problem_count), final_states)

    def has_active_lane(lanes: _LaneState) -> Array:
        return jnp.any(lanes.problem_indices < problem_count)

    lanes = _LaneState(
        states=_allocate_states(state_shapes, lane_count),
        problem_indices=jnp.arange(lane_count),
        needs_init=jnp.ones(lane_count, bool),
        final_states=_allocate_states(state_shapes, problem_count),
    )
    return lax.while_loop(has_active_lane, run_until_refill, lanes).final_states


def _allocate_states(state_shapes: State, count: int) -> State:
    return jax.tree.map(lambda leaf: jnp.zeros((count, *leaf.shape), leaf.dtype), state_shapes)


def _count_problem_bytes(batch: BatchInputs, state_shapes: State) -> int:
    return count_bytes(state_shapes) + count_bytes(batch.batched_leaves) // batch.size


@jit_per_objective
def _create_first_state(batch: BatchInputs) -> State:
    return _create_state(batch, batch.gather_leaves(0))


def _create_state(batch: BatchInputs, problem_leaves: list[Array]) -> State:
    return compiled.create_state(batch.build_inputs(problem_leaves))
