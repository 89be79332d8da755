"""Central differences whose step size is chosen by measurement."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax

from lbfgs_jax.backend import xp
from lbfgs_jax.backend.control_flow import select, while_loop
from lbfgs_jax.backend.xp import Array

_STEP_RATIO = 4.0
# Two quotients that differ by more than this say nothing about the derivative.
_MAX_DISCREPANCY = 0.1


class DifferenceEstimate(NamedTuple):
    """The best difference quotient of one array.

    Attributes:
        quotient: The estimate of the derivative.
        step_size: The step size that gave it.
        error: Its relative distance from the quotient of the next smaller step, or 1 if that
            distance is large for every step.
    """

    quotient: Array
    step_size: Array
    error: Array


class _SearchState(NamedTuple):
    best: DifferenceEstimate
    last: DifferenceEstimate
    is_finished: Array


type _Carry = tuple[Array, list[_SearchState]]


def search_step_size(
    compute_quotients: Callable[[Array], list[Array]],
    like: list[Array],
    min_scale: Array,
    scale: Array,
    eps: float,
) -> list[DifferenceEstimate]:
    """Return the most accurate quotient of each array, over a geometric sequence of steps.

    Rounding error falls with the step size h, and truncation error grows as h², so consecutive
    quotients agree best near the optimal h. The search goes upward and stops once it has passed
    that optimum, so the function is evaluated no further away than necessary. An array whose
    quotients never agree, as for a zero derivative, gets the usual step of ε^⅓·`scale`.

    Args:
        compute_quotients: Maps h to the quotients (F(h) − F(−h)) / 2h of a list of arrays.
        like: Arrays with the shapes and dtypes of those quotients.
        min_scale: The smallest plausible value of `scale`. The steps start at ε^⅔ times it.
        scale: The typical size of the argument. The steps end at a quarter of it.
        eps: The machine epsilon of F.
    """
    default_step = eps ** (1 / 3) * scale
    exponent = max(math.floor(-2 / 3 * math.log(eps, _STEP_RATIO)), 3)

    def update_state(state: _SearchState, quotient: Array, h: Array) -> _SearchState:
        norm = lambda array: xp.max(xp.abs(array), initial=0).astype(scale.dtype)
        discrepancy = norm(quotient - state.last.quotient) / norm(quotient)
        # Rounding error falls only in proportion to h. A faster fall is a coincidence.
        error = xp.maximum(discrepancy, state.last.error / _STEP_RATIO)
        is_default = (h <= 2 * default_step) & (state.best.error >= _MAX_DISCREPANCY)
        candidate = DifferenceEstimate(quotient, h, xp.where(error < _MAX_DISCREPANCY, error, 1))
        is_better = ~state.is_finished & ((candidate.error < state.best.error) | is_default)
        best = select(is_better, candidate, state.best)
        has_passed_optimum = (best.error < _MAX_DISCREPANCY) & (error > _STEP_RATIO * best.error)
        is_finished = state.is_finished | has_passed_optimum | (best.error <= eps**0.4)
        return _SearchState(best, DifferenceEstimate(quotient, h, discrepancy), is_finished)

    def try_step(carry: _Carry) -> _Carry:
        h, states = carry
        pairs = zip(states, compute_quotients(h), strict=True)
        return h * _STEP_RATIO, [update_state(*pair, h) for pair in pairs]

    def should_continue(carry: _Carry) -> Array:
        h, states = carry
        is_finished = xp.all(xp.stack([state.is_finished for state in states]))
        return (h > 0) & xp.isfinite(h) & (h <= scale / _STEP_RATIO) & ~is_finished

    def create_state(array: Array) -> _SearchState:
        best = DifferenceEstimate(array, scale, xp.ones_like(scale))
        last = jax.tree.map(lambda field: xp.full_like(field, xp.nan), best)
        return _SearchState(best, last, xp.zeros((), bool))

    initial = min_scale * _STEP_RATIO**-exponent, list(map(create_state, like))
    return [state.best for state in while_loop(should_continue, try_step, initial)[1]]
