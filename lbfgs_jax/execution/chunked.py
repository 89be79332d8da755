"""The driver of `minimize`: a solve in chunks, between which the host can report and stop it."""

import contextlib
import dataclasses
import functools
import math
import time
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from lbfgs_jax.backend import host, xp
from lbfgs_jax.backend.validation import MAX_COUNT
from lbfgs_jax.core.status import Status
from lbfgs_jax.execution import compiled, loops
from lbfgs_jax.execution.host import HostSolve
from lbfgs_jax.monitoring import interrupt
from lbfgs_jax.monitoring.callback import Callback, call_callback, pack_iterate
from lbfgs_jax.monitoring.progress_bar import ProgressBar
from lbfgs_jax.problem.executable_cache import jit_per_objective
from lbfgs_jax.problem.inputs import SolveInputs
from lbfgs_jax.problem.objective import Objective
from lbfgs_jax.problem.resolved_options import ResolvedOptions
from lbfgs_jax.problem.state import State

_CHUNK_SECONDS = 0.2
# The first chunk has no timing to go by. This many operations take a fraction of a second.
_FIRST_CHUNK_OPERATIONS = 1e8
_MAX_FIRST_CHUNK_NFEV = 500


class ProgressReport(NamedTuple):
    """What the host reads after a chunk, in two arrays because each costs a transfer.

    Attributes:
        counts: `nit`, `nfev`, whether the chunk moved x, and whether the solve is done.
        values: The objective's value, and the infinity norm of the projected gradient.
    """

    counts: Array
    values: Array

    @property
    def done(self) -> bool:
        return bool(np.asarray(self.counts)[-1])


@dataclasses.dataclass(eq=False)
class Monitor:
    """The host's work between two chunks. With a callback, each chunk is one iteration.

    Attributes:
        callback: The caller's callback.
        bar: The progress bar.
    """

    callback: Callback | None
    bar: ProgressBar | None
    _previous: tuple[float, int] | None = None  # the time and nfev of the previous report

    def collect_iterate(self, state: State) -> Any:
        """Return what the callback needs of `state`, or `None` if there is no callback."""
        return None if self.callback is None else pack_iterate(state)

    def __call__(self, progress: ProgressReport, iterate: Any) -> np.int32:
        """Report, and return the `nfev` at which to report next, or 0 to stop."""
        nit, nfev, has_moved, done = np.asarray(progress.counts).tolist()
        should_stop = (
            self.callback is not None and has_moved and call_callback(self.callback, iterate)
        )
        if self.bar is not None:
            value, gradient_inf_norm = np.asarray(progress.values)
            self.bar.show(nit, value, gradient_inf_norm, is_last=done or should_stop)
        now, previous = time.perf_counter(), self._previous
        rate = 0 if previous is None else max(nfev - previous[1], 0) / (now - previous[0] + 1e-6)
        self._previous = None if done else (now, nfev)
        return np.int32(0 if should_stop else min(nfev + 1 + _CHUNK_SECONDS * rate, MAX_COUNT))


def solve_chunked(monitor: Monitor, inputs: SolveInputs) -> State:
    """Drive the solve from Python, which compiles nothing for a new callback and handles Ctrl-C."""
    host_solve = HostSolve(inputs)
    state = host_solve.create_state() if host_solve.remaining_nfev > 0 else _create_state(inputs)
    max_nfev = _estimate_first_chunk_nfev(inputs)
    with interrupt.defer_interrupt() as request, contextlib.closing(monitor.bar or ProgressBar()):
        while True:
            if host_solve.remaining_nfev > 0:
                state, progress = _run_host_chunk(monitor, host_solve, state, max_nfev)
            else:
                state, progress = _run_compiled_chunk(monitor, inputs, state, max_nfev)
            max_nfev = monitor(progress, jax.device_put(monitor.collect_iterate(state)))
            if progress.done or max_nfev == 0 or request.is_set():
                break
    state = host_solve.move_to_device(state)
    # Ctrl-C takes precedence even over success, or a caller's loop of solves would not notice it.
    if request.is_set():
        return state.replace_iteration(status=xp.full_like(state.status, Status.INTERRUPTED.value))
    return state if progress.done else _stop_if(state, True, Status.CALLBACK)


def solve_compiled(monitor: Monitor, inputs: SolveInputs) -> State:
    """Run the same loop as one program, which calls the host only to report progress."""
    if monitor.callback is None and monitor.bar is None:
        return compiled.solve(inputs)

    def run_chunk(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, progress = _run_compiled_chunk(monitor, inputs, *carry)
        iterate = monitor.collect_iterate(state)
        max_nfev = jax.pure_callback(monitor, carry[1], progress, iterate, vmap_method="sequential")
        return _stop_if(state, max_nfev == 0, Status.CALLBACK), max_nfev

    initial = _create_state(inputs), xp.int32(1)
    return lax.while_loop(lambda carry: ~carry[0].done, run_chunk, initial)[0]


def _estimate_first_chunk_nfev(inputs: SolveInputs) -> np.int32:
    objective, solver_cost = inputs.objective, 100 * inputs.options.layout.size
    cost = objective.cost + solver_cost if objective.traced_function.is_cost_known else math.inf
    return np.int32(1 + min(_FIRST_CHUNK_OPERATIONS / cost, _MAX_FIRST_CHUNK_NFEV))


def _run_host_chunk(
    monitor: Monitor, host_solve: HostSolve, state: State, max_nfev: Any
) -> tuple[State, ProgressReport]:
    max_nfev = min(int(max_nfev), int(state.nfev) + host_solve.remaining_nfev)
    run_until = functools.partial(loops.run_until, max_nfev=max_nfev)
    new = host_solve.run_loop(run_until if monitor.callback is None else loops.run_step, state)
    with host.use_numpy():
        return new, _build_report(host_solve.options, state, new)


def _run_compiled_chunk(
    monitor: Monitor, inputs: SolveInputs, state: State, max_nfev: Any
) -> tuple[State, ProgressReport]:
    if monitor.callback is None:
        return _run_until(inputs.options, inputs.objective, state, max_nfev)
    return _run_step(inputs.options, inputs.objective, state)


_create_state = jit_per_objective(compiled.create_state)


@functools.partial(jit_per_objective, donate_argnames="state")
def _run_until(
    options: ResolvedOptions, objective: Objective, state: State, max_nfev: Any
) -> tuple[State, ProgressReport]:
    loop = functools.partial(loops.run_until, max_nfev=max_nfev)
    new = compiled.run_loop(loop, options, objective, state)
    return new, _build_report(options, state, new)


@jit_per_objective
def _run_step(
    options: ResolvedOptions, objective: Objective, state: State
) -> tuple[State, ProgressReport]:
    """A callback may keep the arrays that it is given, so `state` is not donated."""
    new = compiled.step(options, objective, state)
    return new, _build_report(options, state, new)


def _build_report(options: ResolvedOptions, old: State, new: State) -> ProgressReport:
    counts = xp.array([new.nit, new.nfev, new.nit > old.nit, new.done], xp.int32)
    return ProgressReport(
        counts, xp.stack([new.fun, options.compute_gradient_inf_norm(new.iteration)])
    )


def _stop_if(state: State, should_stop: Any, cause: Status) -> State:
    status = xp.where(should_stop & ~state.done, cause.value, state.status)
    return state.replace_iteration(status=status)
