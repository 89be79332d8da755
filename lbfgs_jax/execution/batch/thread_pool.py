"""An un-jitted batch on a CPU, as short tasks on one thread per core.

A compiled loop is single-threaded, but releases the GIL. The calling thread collects the tasks'
results, reports progress and handles Ctrl-C.
"""

import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures

import jax
import jax.numpy as jnp

from lbfgs_jax.backend.memory import count_bytes
from lbfgs_jax.core.status import Status
from lbfgs_jax.execution import compiled
from lbfgs_jax.execution.batch import schedules
from lbfgs_jax.execution.batch.inputs import BatchInputs
from lbfgs_jax.execution.batch.output_buffer import OutputBuffer
from lbfgs_jax.monitoring import interrupt
from lbfgs_jax.problem.executable_cache import jit_per_objective
from lbfgs_jax.problem.state import State

# Several tasks per core balance the load when some problems take longer than others.
_TASKS_PER_CORE = 4
_MAX_TASK_BYTES = 2**23
# Ctrl-C discards the tasks in progress, so a task should take about a second at most. This is the
# cost of one evaluation of all its problems. It counts work, not time, to keep results repeatable.
_MAX_TASK_COST = 1e7
_POLL_SECONDS = 0.1

type TaskCallback = Callable[[int, int, State], None]


def solve_in_thread_pool(batch: BatchInputs, report_task: TaskCallback | None = None) -> State:
    """Solve a concrete, non-empty `batch`.

    Args:
        batch: The problems.
        report_task: Called after each task, with the number of solved problems, and the task's
            start index and states.

    Returns:
        The final states, stacked along axis 0. After Ctrl-C, each unfinished problem has its
        initial state and the status `INTERRUPTED`.

    Raises:
        MemoryError: If the states do not fit in memory.
    """
    state_shapes, thread_count = schedules.get_state_shapes(batch), os.process_cpu_count() or 1
    task_size = _select_task_size(batch, state_shapes, thread_count)
    outputs = OutputBuffer(state_shapes, batch.size)
    batch = jax.device_put(batch)
    # Compile on this thread, because JAX's configuration is thread-local.
    executable = schedules.solve_range.lower(batch, 0, task_size).compile()
    tasks = {
        index: functools.partial(executable, batch, jax.device_put(index))
        for index in range(0, batch.size, task_size)
    }
    unfinished_indices, solved_count = set(tasks), 0
    with interrupt.defer_interrupt() as request:
        for start_index, states in _run_tasks(tasks, thread_count, request):
            outputs.write(start_index, states)
            unfinished_indices.remove(start_index)
            solved_count += min(task_size, batch.size - start_index)
            if report_task is not None:
                report_task(solved_count, start_index, states)
    if request.is_set() and not unfinished_indices:
        raise KeyboardInterrupt  # It came too late to stop any problem.
    for start_index in unfinished_indices:
        outputs.write(start_index, _create_interrupted_states(batch, start_index, task_size))
    return outputs.build_tree()


def _select_task_size(batch: BatchInputs, state_shapes: State, thread_count: int) -> int:
    inputs = batch.build_inputs(batch.batched_leaves)  # Only its static fields are read.
    cost = inputs.objective.cost + 100 * inputs.options.layout.size
    max_size = min(_MAX_TASK_COST // cost, _MAX_TASK_BYTES // count_bytes(state_shapes))
    # A vectorized task needs enough problems to refill its lanes.
    lane_count = schedules.select_lane_count(batch, state_shapes)
    max_size = max(int(max_size), 1 if lane_count == 1 else 2 * lane_count)
    task_count = max(_TASKS_PER_CORE * thread_count, math.ceil(batch.size / max_size))
    return math.ceil(batch.size / task_count)


def _run_tasks(
    tasks: Mapping[int, Callable[[], State]], thread_count: int, stop_request: threading.Event
) -> Iterator[tuple[int, State]]:
    """Yield the key and result of each task as it finishes, until `stop_request` is set."""
    pool, pending = futures.ThreadPoolExecutor(thread_count), iter(tasks)
    run_task = lambda key: (key, jax.block_until_ready(tasks[key]()))
    running: set[futures.Future[tuple[int, State]]] = set()
    try:
        while not stop_request.is_set():
            # Submitting few tasks at a time bounds the memory of the results that await collection.
            next_keys = itertools.islice(pending, 2 * thread_count - len(running))
            running |= {pool.submit(run_task, key) for key in next_keys}
            if not running:
                return
            done, running = futures.wait(running, _POLL_SECONDS, futures.FIRST_COMPLETED)
            yield from (future.result() for future in done if not stop_request.is_set())
    finally:
        # A compiled call cannot be stopped, so the tasks in progress end in the background.
        pool.shutdown(wait=False, cancel_futures=True)


@functools.partial(jit_per_objective, static_argnames="size")
def _create_interrupted_states(batch: BatchInputs, start_index: int, size: int) -> State:
    states = batch.slice(start_index, size).map(compiled.create_state)
    return states.replace_iteration(status=jnp.full_like(states.status, Status.INTERRUPTED.value))
