"""The step of L-BFGS-B 3.0 (Morales and Nocedal 2011), for any Hessian approximation."""

import functools
from typing import NamedTuple

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import select, while_loop
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.feasible_set.cauchy_point import compute_cauchy_step
from lbfgs_jax.core.hessian.protocol import QuadraticModel

_MAX_PROJECTIONS = 3


class _ProjectionState(NamedTuple):
    """The result of one subspace minimization and its projection onto the box.

    Attributes:
        step: The projected step d.
        hessian_step: B·d.
        free: The mask of the variables that no projection has clipped.
        is_accepted: Whether `step` is the result.
        projection_count: The number of minimizations so far.
    """

    step: Vector
    hessian_step: Vector
    free: Vector
    is_accepted: Array
    projection_count: Array


def compute_subspace_step(
    model: QuadraticModel, gradient: Vector, min_step: Vector, max_step: Vector
) -> tuple[Vector, Vector]:
    """Find a step d within the bounds that decreases the quadratic model gᵀd + ½dᵀBd.

    The Cauchy point selects the free variables, the model is minimized over them, and the result
    is projected onto the box. The published method accepts any such descent direction, even one
    that increases the model, and so converges slowly on badly scaled problems. This one fixes the
    clipped variables and minimizes again. As a fallback, it backtracks from the first subspace
    minimizer toward the Cauchy point until the step is feasible.

    Args:
        model: B.
        gradient: g.
        min_step: The lower bounds on d, which are at most 0.
        max_step: The upper bounds on d, which are at least 0.

    Returns:
        d and B·d.
    """
    cauchy_step, cauchy_free = compute_cauchy_step(model, gradient, min_step, max_step)

    def backtrack_to_box(minimizer: Vector) -> Vector:
        direction = vector.subtract(minimizer, cauchy_step)
        bounds = vector.subtract(min_step, cauchy_step), vector.subtract(max_step, cauchy_step)
        fraction = xp.minimum(compute_max_step_size(direction, *bounds), 1)
        step = vector.add_scaled(cauchy_step, fraction, direction)
        return select(vector.dot(gradient, step) < 0, step, cauchy_step)

    def minimize_and_project(state: _ProjectionState) -> _ProjectionState:
        is_fallback = state.projection_count == _MAX_PROJECTIONS
        free, fixed_step = select(is_fallback, (cauchy_free, cauchy_step), (state.free, state.step))
        minimizer = model.minimize_subspace(gradient, free, fixed_step)
        step = select(
            is_fallback,
            backtrack_to_box(minimizer),
            vector.map_blocks(xp.clip, minimizer, min_step, max_step),
        )
        hessian_step, slope = model.matvec(step), vector.dot(gradient, step)
        has_decreased = (slope < 0) & (vector.dot(step, hessian_step) <= -1.5 * slope)
        free = vector.map_blocks(lambda free, a, b: free & (a == b), free, minimizer, step)
        return _ProjectionState(
            step, hessian_step, free, has_decreased | is_fallback, state.projection_count + 1
        )

    state = _ProjectionState(cauchy_step, cauchy_step, cauchy_free, xp.bool(False), xp.int32(0))
    state = while_loop(lambda state: ~state.is_accepted, minimize_and_project, state)
    return state.step, state.hessian_step


def compute_max_step_size(direction: Vector, min_step: Vector, max_step: Vector) -> Array:
    """Return the largest t for which `min_step` ≤ t·`direction` ≤ `max_step`."""

    def compute_block_limit(d: Array, min_step: Array, max_step: Array) -> Array:
        return xp.min(xp.where(d == 0, xp.inf, xp.where(d > 0, max_step, min_step) / d))

    limits = vector.map_blocks(compute_block_limit, direction, min_step, max_step)
    return functools.reduce(xp.minimum, limits)
