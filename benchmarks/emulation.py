"""Run the accelerator executor on any device, and count its host synchronizations."""

import collections
import contextlib
import dataclasses
from unittest import mock

import jax

from lbfgs_jax.backend import platform
from lbfgs_jax.execution import host


@dataclasses.dataclass
class LoopCounts:
    """The number of conditions that loops have tested, and of their passes by nesting depth."""

    synchronization_count: int = 0
    pass_counts: collections.Counter = dataclasses.field(default_factory=collections.Counter)


@contextlib.contextmanager
def use_accelerator_executor():
    with (
        mock.patch.object(platform, "_dispatch", platform.trace_for_accelerator),
        mock.patch.object(host, "MAX_HOST_NFEV", 0),
    ):
        jax.clear_caches()
        try:
            yield
        finally:
            jax.clear_caches()


@contextlib.contextmanager
def count_synchronizations():
    """A GPU copies the condition of a `while_loop` to the host before each pass, and at the end."""
    counts, while_loop, depth = LoopCounts(), jax.lax.while_loop, 0

    def record_condition(pass_depth=None):
        counts.synchronization_count += 1
        counts.pass_counts[pass_depth] += 1

    def run_counted_loop(condition, body, carry):
        body_depth = depth

        def run_body(carry):
            nonlocal depth
            jax.debug.callback(lambda: record_condition(body_depth))
            depth = body_depth + 1
            carry = body(carry)
            depth = body_depth
            return carry

        jax.debug.callback(record_condition)
        return while_loop(condition, run_body, carry)

    jax.clear_caches()
    with mock.patch.object(jax.lax, "while_loop", run_counted_loop):
        yield counts
    jax.effects_barrier()
    jax.clear_caches()
