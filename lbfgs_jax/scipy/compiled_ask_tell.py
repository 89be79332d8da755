"""The compiled form of `ask_tell.py`, for problems whose evaluations repay a compilation."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lbfgs_jax.core import iteration
from lbfgs_jax.core.state import IterationState
from lbfgs_jax.core.status import Status
from lbfgs_jax.problem.resolved_options import ResolvedOptions
from lbfgs_jax.scipy.ask_tell import HostAskTell

# The extra time of an evaluation on the host is about that of touching each element of the state,
# and this many more. Compilation takes about as long as `MAX_HOST_WORK` elements. The rule counts
# work, not seconds, so that a script gives the same bits on every run.
_OVERHEAD_WORK, MAX_HOST_WORK = 2**19, 2**30
_MAX_CACHED_PROGRAMS = 256


@dataclasses.dataclass(eq=False)
class Program:
    """What all solves with the same method, size and kinds of option share.

    Attributes:
        value_dtype: The dtype in which the objective returns its value.
        host_work: The work of all their evaluations on the host.
        structure: The tree structure of (options, state), once the program has been traced.
        leaf_types: The shape and dtype of each of its leaves.
    """

    value_dtype: np.dtype
    host_work: int = 0
    structure: Any = None
    leaf_types: list[jax.ShapeDtypeStruct] = dataclasses.field(default_factory=list)

    @property
    def should_compile(self) -> bool:
        """Whether the work on the host so far would have paid for a compilation."""
        return self.host_work >= MAX_HOST_WORK

    def pack(self, leaves: list[Any], xp: Any) -> list[Any]:
        """Return one float64 array of the scalar `leaves`, followed by the other leaves."""
        pairs = list(zip(leaves, self.leaf_types, strict=True))
        scalars = xp.stack([xp.asarray(leaf, np.float64) for leaf, kind in pairs if not kind.ndim])
        return [scalars, *(xp.array(leaf, kind.dtype) for leaf, kind in pairs if kind.ndim)]

    def unpack(self, buffers: list[Any]) -> tuple[ResolvedOptions, IterationState]:
        """Invert `pack`."""
        scalars, arrays = iter(buffers[0]), iter(buffers[1:])
        return self.structure.unflatten(
            next(arrays) if kind.ndim else next(scalars).astype(kind.dtype)
            for kind in self.leaf_types
        )


def get_program(options: ResolvedOptions, value_dtype: np.dtype) -> Program:
    """Return the cached `Program` of solves with options like these."""
    leaves, structure = jax.tree.flatten(options)
    return _get_cached_program(structure, tuple(map(np.shape, leaves)), value_dtype)


def estimate_host_work(state: IterationState) -> int:
    """Return the work of one evaluation on the host."""
    return _OVERHEAD_WORK + sum(map(np.size, jax.tree.leaves(state)))


class CompiledAskTell:
    """Continues a `HostAskTell` with one compiled call per evaluation.

    A call has a cost for every array that goes in or out, and a state has dozens of scalars. So
    those are packed into one array, and the others are donated. 64-bit mode is on only during a
    call, so it never affects the caller's code.

    Args:
        program: The program of the solve.
        options: The options of the solve.
        solve: The solve to continue.

    Attributes:
        algorithm: The algorithm that `options` describe, with NumPy leaves.
        trial: The point to evaluate next.
        status: The status after the last `tell`.
        iteration_count: The number of iterations that moved x.
        is_probing: Whether `trial` belongs to the stopping test, not to a line search.
    """

    def __init__(self, program: Program, options: ResolvedOptions, solve: HostAskTell) -> None:
        if program.structure is None:
            with jax.enable_x64(True):
                shapes = jax.eval_shape(_init_state, options, solve.trial)
            program.leaf_types, program.structure = jax.tree.flatten(shapes)
        self._program = program
        self._buffers = program.pack(jax.tree.leaves((options, solve.state)), np)
        self.algorithm, self.trial = solve.algorithm, solve.trial
        self.status, self.iteration_count = solve.status, solve.iteration_count
        self.is_probing = solve.is_probing

    @property
    def state(self) -> IterationState:
        """The state, with NumPy leaves. Its buffers cannot be donated while it is referenced."""
        return self._program.unpack([np.asarray(buffer) for buffer in self._buffers])[1]

    def tell(self, value: float, gradient: np.ndarray) -> None:
        """Advance with the evaluation at `trial`."""
        with jax.enable_x64(True):
            self._buffers, outputs = _tell(self._program, self._buffers, np.append(gradient, value))
        outputs = np.asarray(outputs)
        self.trial, self.status = outputs[:-3], Status(int(outputs[-3]))
        self.iteration_count, self.is_probing = int(outputs[-2]), bool(outputs[-1])


@functools.lru_cache(_MAX_CACHED_PROGRAMS)
def _get_cached_program(structure: Any, shapes: tuple[Any, ...], value_dtype: np.dtype) -> Program:
    return Program(value_dtype)


def _init_state(options: ResolvedOptions, x: Array) -> tuple[ResolvedOptions, IterationState]:
    return options, iteration.init_state(options.build_algorithm(), (x,), None, 0)


@functools.partial(jax.jit, static_argnames="program", donate_argnames="buffers")
def _tell(program: Program, buffers: list[Array], evaluation: Array) -> tuple[list[Array], Array]:
    """Return the new buffers, and the next trial point followed by three scalars of the state."""
    options, state = program.unpack(buffers)
    algorithm = options.build_algorithm(program.value_dtype)
    x = iteration.compute_trial_point(algorithm, state.line)
    trial = algorithm.build_point(x, evaluation[-1], (evaluation[:-1],), None)
    state = iteration.advance_state(algorithm, state, trial)
    x = iteration.compute_trial_point(algorithm, state.line)
    is_probing = algorithm.termination.is_probing(state.termination)
    outputs = jnp.concatenate([*x, jnp.stack([state.status, state.counts.nit, is_probing])])
    return program.pack(jax.tree.leaves((options, state)), jnp), outputs
