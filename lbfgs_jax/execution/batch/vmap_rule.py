"""The `vmap` rule of a solve.

JAX's rule for nested loops makes every problem wait for the slowest line search of each
iteration. This rule passes the problems to the batch executor instead.
"""

import functools

import jax

from lbfgs_jax.backend.pytree import PyTree
from lbfgs_jax.execution.batch import progress
from lbfgs_jax.execution.batch.inputs import BatchInputs
from lbfgs_jax.execution.batch.parallel import solve_batch, uses_thread_pool
from lbfgs_jax.execution.chunked import Monitor, solve_compiled
from lbfgs_jax.monitoring.callback import Callback
from lbfgs_jax.problem.inputs import SolveInputs
from lbfgs_jax.problem.state import State


def solve_with_vmap_rule(monitor: Monitor, inputs: SolveInputs) -> State:
    """Run `solve_compiled(monitor, inputs)`, or the batch executor if under `jax.vmap`."""

    @jax.custom_batching.custom_vmap
    def solve(inputs: SolveInputs) -> State:
        return solve_compiled(monitor, inputs)

    @solve.def_vmap
    def solve_batched(
        batch_size: int, is_batched: list[PyTree], inputs: SolveInputs
    ) -> tuple[State, PyTree]:
        batch = BatchInputs.from_inputs(inputs, is_batched[0])
        run_batch = functools.partial(_solve_batch_with_callback, monitor.callback)
        if monitor.bar is None or batch_size == 0:
            states = run_batch(batch)
        elif monitor.callback is None and uses_thread_pool(batch):
            states = progress.solve_in_thread_pool_with_progress_bar(batch)
        else:
            states = progress.solve_with_progress_bar(run_batch, batch)
        return states, jax.tree.map(lambda _: True, states)

    return solve(inputs)


def _solve_batch_with_callback(callback: Callback | None, batch: BatchInputs) -> State:
    if callback is None:
        return solve_batch(batch)
    # No progress bar per problem: each finished lane would close it again.
    return batch.map(functools.partial(solve_compiled, Monitor(callback, None)))
