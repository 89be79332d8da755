"""The accelerator executor: one evaluation and one host synchronization per pass of a hot loop.

The hot loop has no branch. When an evaluation calls for rare work, such as a restart, a
verification or a full bounded step, it exits, and an outer loop processes that evaluation.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from lbfgs_jax.backend import accelerator_primitives, jax_primitives, xp
from lbfgs_jax.backend.accelerator_primitives import RarePolicy
from lbfgs_jax.backend.control_flow import apply_if
from lbfgs_jax.backend.packed_tree import PackedTree
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core import iteration
from lbfgs_jax.core.algorithm import Algorithm
from lbfgs_jax.core.line_search.state import LineSearchState, Point
from lbfgs_jax.core.state import IterationState


class _Carry(NamedTuple):
    """The carry of both loops.

    Attributes:
        state: The state of the solve.
        trial: The last evaluation.
        is_pending: Whether `trial` ended an iteration that has yet to be finished.
    """

    state: IterationState
    trial: Point
    is_pending: Array


def run_while(
    should_continue: Callable[[IterationState], Array],
    algorithm: Algorithm,
    evaluate_trial: Callable[[LineSearchState], Point],
    state: IterationState,
    should_peel: bool,
) -> IterationState:
    """Evaluate and advance while `should_continue`, which is tested after each evaluation.

    With `should_peel`, the hot loop runs once before the outer loop, which is then seldom
    entered. That compiles the objective twice.
    """

    def run_hot_pass(carry: _Carry) -> _Carry:
        trial = evaluate_trial(carry.state.line)
        state = iteration.record_evaluation(algorithm, carry.state, trial)
        finish = functools.partial(iteration.finish_iteration_if_due, algorithm, trial=trial)
        state, is_pending = accelerator_primitives.try_without_rare_work(finish, state)
        return _Carry(state, trial, is_pending)

    def run_hot_loop(carry: _Carry) -> _Carry:
        # Each scalar of the carry would be written by a kernel of its own.
        def pack_carry(carry: _Carry) -> tuple[Array, PackedTree[_Carry]]:
            should_repeat = ~carry.is_pending & should_continue(carry.state)
            return should_repeat, PackedTree.from_tree(carry, max_size=1)

        run_pass = lambda packed: pack_carry(run_hot_pass(packed[1].unpack()))
        _, packed = jax_primitives.while_loop(lambda packed: packed[0], run_pass, pack_carry(carry))
        return packed.unpack()

    def process_pending_trial(carry: _Carry) -> _Carry:
        finish = functools.partial(iteration.finish_iteration, algorithm, trial=carry.trial)
        state = accelerator_primitives.run_with_policy(
            RarePolicy.MASK, apply_if, carry.is_pending, finish, carry.state
        )
        return _Carry(state, carry.trial, xp.bool(False))

    carry = _Carry(state, state.line.best, xp.bool(False))
    if should_peel:
        is_unfinished, carry = lambda carry: carry.is_pending, run_hot_loop(carry)
        run_outer_pass = lambda carry: run_hot_loop(process_pending_trial(carry))
    else:
        is_unfinished = lambda carry: should_continue(carry.state)
        run_outer_pass = lambda carry: process_pending_trial(run_hot_loop(carry))
    return jax_primitives.while_loop(is_unfinished, run_outer_pass, carry).state
