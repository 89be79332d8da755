"""The memory, the threads and the Ctrl-C handling of a batch on a CPU."""

import itertools
import os
import signal
import types
from concurrent import futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lbfgs_jax as lj
from lbfgs_jax.backend import memory
from lbfgs_jax.execution.batch import output_buffer, schedules, thread_pool
from lbfgs_jax.monitoring import interrupt

CENTERS = np.linspace(1, 2, 37)


def sum_cosh(x, center):
    return jnp.sum(jnp.cosh(x - center))


def solve_batch(centers=CENTERS):
    return lj.minimize_batch(sum_cosh, np.zeros((len(centers), 2)), centers, gtol=1e-9)


def test_jitted_batch_stores_only_its_outputs():
    solve = jax.jit(lambda x0s: lj.minimize_batch(sum_cosh, x0s, 1.0, method="bfgs", gtol=1e-3).x)
    # The states of this batch would take more than 3 TB.
    compiled = solve.lower(jax.ShapeDtypeStruct((20_000_000, 100), np.float64)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**22


def test_jitted_batch_matches_unjitted_batch_with_overlapping_chunks(monkeypatch):
    expected = solve_batch()
    state_bytes = memory.count_bytes(expected.state) // len(CENTERS)
    monkeypatch.setattr(schedules, "_MAX_CHUNK_BYTES", 6 * state_bytes)
    solve = jax.jit(solve_batch)
    assert "f64[5,2]" in str(solve.trace(CENTERS).jaxpr)
    result = solve(CENTERS)
    assert_array_equal(result.nfev, expected.nfev)
    assert_allclose(result.x, np.column_stack([CENTERS, CENTERS]), atol=1e-9)


def test_output_buffer_keeps_dtypes_and_drops_padding():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 4)
    rows = [keys, jnp.arange(4, dtype=jnp.bfloat16), jnp.zeros((4, 0)), jnp.arange(4) > 0]
    slice_rows = lambda start, stop: [leaf[start:stop] for leaf in rows]
    buffer = output_buffer.OutputBuffer(jax.eval_shape(lambda: [r[0] for r in rows]), 3)
    buffer.write(2, slice_rows(2, 4))
    buffer.write(0, slice_rows(0, 2))
    actual = buffer.build_tree()
    for leaf, expected in zip(actual, slice_rows(0, 3), strict=True):
        assert (leaf.shape, leaf.dtype) == (expected.shape, expected.dtype)
        assert jnp.all(leaf == expected)


def test_thread_count_follows_cpu_affinity(monkeypatch):
    thread_counts, executor = [], futures.ThreadPoolExecutor
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)
    monkeypatch.setattr(thread_pool, "_TASKS_PER_CORE", 8)
    monkeypatch.setattr(
        futures, "ThreadPoolExecutor", lambda count: thread_counts.append(count) or executor(count)
    )
    assert solve_batch().success.all()
    assert thread_counts == [1]


@pytest.fixture
def interrupt_after_tasks(monkeypatch):
    """Raise SIGINT when that many of eight tasks have been stored, five mock seconds in."""

    def schedule(task_count):
        write, counter = output_buffer.OutputBuffer.write, itertools.count(1)

        def write_and_interrupt(*arguments):
            write(*arguments)
            if next(counter) == task_count:
                signal.raise_signal(signal.SIGINT)

        monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
        monkeypatch.setattr(
            interrupt, "time", types.SimpleNamespace(monotonic=itertools.count(0, 5).__next__)
        )
        monkeypatch.setattr(output_buffer.OutputBuffer, "write", write_and_interrupt)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield schedule
    assert signal.signal(signal.SIGINT, previous_handler) is signal.default_int_handler


def test_sigint_keeps_finished_problems(interrupt_after_tasks):
    interrupt_after_tasks(2)
    with pytest.warns(lj.ConvergenceWarning, match="of 37 solves failed.*Ctrl-C"):
        result = solve_batch()
    is_finished = np.asarray(result.success)
    assert is_finished.sum() in (7, 10)  # The last task has two problems, and the others five.
    assert_allclose(result.x[:, 0], np.where(is_finished, CENTERS, 0), atol=1e-9)
    assert_array_equal(result.status == lj.Status.INTERRUPTED, ~is_finished)
    assert_array_equal(result.nfev == 0, ~is_finished)
    resumed = lj.minimize_batch(sum_cosh, result.x, CENTERS, gtol=1e-9, warm_start=result)
    assert_allclose(resumed.x[:, 0], CENTERS, atol=1e-9)


def test_sigint_after_last_task_is_not_lost(interrupt_after_tasks):
    interrupt_after_tasks(8)
    with pytest.raises(KeyboardInterrupt):
        solve_batch()
