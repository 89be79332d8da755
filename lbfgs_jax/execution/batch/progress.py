"""The progress bar of a batch, which advances after each slice of problems."""

import contextlib
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from lbfgs_jax.backend.pytree import is_traced
from lbfgs_jax.execution.batch.inputs import BatchInputs
from lbfgs_jax.execution.batch.thread_pool import solve_in_thread_pool
from lbfgs_jax.monitoring.progress_bar import ProgressBar
from lbfgs_jax.problem.state import State

_MAX_SLICE_COUNT = 20
# A smaller slice would leave cores idle.
_MIN_SLICE_SIZE = 64


def solve_with_progress_bar(
    solve_batch: Callable[[BatchInputs], State], batch: BatchInputs
) -> State:
    """Apply `solve_batch` to consecutive slices of `batch`, and report on each slice.

    The bar shows the number of solved problems, and the median value and gradient norm of the
    last slice.

    Returns:
        The final states, stacked along axis 0.
    """
    bar = ProgressBar("solve", batch.size)
    slice_size = min(max(math.ceil(batch.size / _MAX_SLICE_COUNT), _MIN_SLICE_SIZE), batch.size)

    def solve_slice(start_index: Array | int) -> State:
        batch_slice = _slice_batch(batch, start_index, slice_size)
        states = solve_batch(batch_slice)
        solved_count = jnp.minimum(start_index + slice_size, batch.size)
        medians = _compute_medians(batch_slice, states)
        jax.debug.callback(bar.show, solved_count, *medians, solved_count == batch.size)
        return states

    if not is_traced(batch):
        slices = [solve_slice(index) for index in range(0, batch.size, slice_size)]
        return _concatenate_states(slices, batch.size)
    stacked_slices = lax.map(solve_slice, jnp.arange(0, batch.size, slice_size))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[: batch.size], stacked_slices)


def solve_in_thread_pool_with_progress_bar(batch: BatchInputs) -> State:
    """Run `solve_in_thread_pool`, and show the same bar after each of its tasks."""
    bar = ProgressBar("solve", batch.size)

    def report_task(solved_count: int, start_index: int, states: State) -> None:
        value, norm = _compute_medians(_slice_batch(batch, start_index, len(states.status)), states)
        bar.show(solved_count, value, norm, is_last=False)

    with contextlib.closing(bar):
        return solve_in_thread_pool(batch, report_task)


_slice_batch = jax.jit(BatchInputs.slice, static_argnames="size")


@functools.partial(jax.jit, static_argnames="batch_size")
def _concatenate_states(states: list[State], batch_size: int) -> State:
    """Concatenate `states` along the batch axis, and drop the padding after `batch_size`."""
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[:batch_size], *states)


@jax.jit
def _compute_medians(batch: BatchInputs, states: State) -> tuple[Array, Array]:
    """Return the medians of the value and of the projected gradient's infinity norm."""

    def compute_gradient_inf_norm(problem_leaves: list[Array], state: State) -> Array:
        return batch.build_inputs(problem_leaves).options.compute_gradient_inf_norm(state.iteration)

    norms = jax.vmap(compute_gradient_inf_norm)(batch.batched_leaves, states)
    return jnp.nanmedian(states.fun), jnp.nanmedian(norms)
