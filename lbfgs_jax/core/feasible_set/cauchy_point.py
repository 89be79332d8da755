"""The generalized Cauchy point of Byrd, Lu, Nocedal and Zhu (1995)."""

import functools
from typing import NamedTuple

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import while_loop
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.hessian.protocol import QuadraticModel

# Three or four are typical. At the limit the result is `low`, where the model has decreased.
_MAX_SEGMENTS = 20


class _PathSearchState(NamedTuple):
    """A bracket around a local minimizer of the model on the projected path.

    Attributes:
        low: A path parameter up to which the model decreases.
        high: An upper bound on the minimizer.
        t: The path parameter to examine next or, once found, the minimizer.
        is_found: Whether `t` is the minimizer.
        segment_count: The number of segments examined.
    """

    low: Array
    high: Array
    t: Array
    is_found: Array
    segment_count: Array


def compute_cauchy_step(
    model: QuadraticModel, gradient: Vector, min_step: Vector, max_step: Vector
) -> tuple[Vector, Vector]:
    """Minimize gᵀz + ½zᵀBz along the path z(t) = clip(−t·D·g, min_step, max_step).

    The path has a breakpoint wherever a variable reaches its bound, and the model is quadratic in
    t between breakpoints. The published method sorts them and visits each segment. This one moves
    to the minimizer of the current segment's quadratic, until that lies in its own segment or the
    bracket collapses to a breakpoint. Each move costs O(mn), however many breakpoints it crosses.

    Args:
        model: B, and the diagonal D as its `metric`.
        gradient: g.
        min_step: The lower bounds on z, which are at most 0.
        max_step: The upper bounds on z, which are at least 0.

    Returns:
        z, and the mask of the variables that have not reached a bound there.
    """
    direction = vector.map_blocks(lambda g, d: -g * d, gradient, model.metric)

    def compute_breakpoint(d: Array, min_step: Array, max_step: Array) -> Array:
        t = xp.where(d == 0, xp.inf, xp.where(d > 0, max_step, min_step) / d)
        return xp.where(min_step == max_step, 0, t)

    breakpoints = vector.map_blocks(compute_breakpoint, direction, min_step, max_step)

    def evaluate_path(t: Array) -> Vector:
        def evaluate_block(d: Array, t_break: Array, min_step: Array, max_step: Array) -> Array:
            return xp.where(t_break > t, t * d, xp.where(d > 0, max_step, min_step))

        return vector.map_blocks(evaluate_block, direction, breakpoints, min_step, max_step)

    def examine_segment(state: _PathSearchState) -> _PathSearchState:
        t = state.t
        z = evaluate_path(t)
        v = vector.map_blocks(lambda d, b: xp.where(b > t, d, 0), direction, breakpoints)
        vbv, vbz, zbz = model.compute_inner_products(v, z)
        slope = vector.dot(gradient, v) + vbz
        t_min = xp.where(vbv > 0, t - slope / vbv, -xp.inf)
        # The model can have several local minima on the path. Reject those above its value at 0.
        has_increased = vector.dot(gradient, z) + zbz / 2 > 0
        t_min = xp.where(has_increased, xp.minimum(t_min, t / 2), t_min)

        passed_breakpoints = vector.map_blocks(lambda b: xp.where(b <= t, b, 0), breakpoints)
        t_start = vector.compute_inf_norm(passed_breakpoints)
        next_breakpoints = (xp.min(xp.where(b > t, b, xp.inf)) for b in breakpoints)
        t_end = functools.reduce(xp.minimum, next_breakpoints)
        is_in_segment = (t_start <= t_min) & (t_min < t_end)
        low = xp.where(t_min >= t_end, t_end, state.low)
        high = xp.where(t_min < t_start, t_start, state.high)
        t_next = xp.where((low <= t_min) & (t_min < high), t_min, low + (high - low) / 2)
        t_next = xp.where(is_in_segment, t_min, xp.where(low < high, t_next, low))
        is_found = is_in_segment | ~(low < high)
        return _PathSearchState(low, high, t_next, is_found, state.segment_count + 1)

    zero = xp.zeros((), vector.get_working_dtype(gradient))
    state = while_loop(
        lambda state: ~state.is_found & (state.segment_count < _MAX_SEGMENTS),
        examine_segment,
        _PathSearchState(zero, zero + xp.inf, zero, xp.bool(False), xp.int32(0)),
    )
    t = xp.where(state.is_found, state.t, state.low)
    return evaluate_path(t), vector.map_blocks(lambda b: b > t, breakpoints)
