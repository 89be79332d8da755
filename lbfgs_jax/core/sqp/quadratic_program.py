"""The subproblem: minimize qᵀd + ½dᵀBd subject to lower ≤ A·d ≤ upper.

Its solution is d = H·(Aᵀλ − q), where λ maximizes the concave dual function. The only constraints
on λ are signs, so the dual is solved by an active-set method in the manner of Lawson and Hanson
(1974), with projected steps so that a pass can add or drop any number of rows. Each step raises the
dual function, which prevents cycling.

A general constraint with an elasticity δ > 0 becomes the penalty violation² / 2δ.
"""

import functools
from typing import NamedTuple

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import apply_if, select, while_loop
from lbfgs_jax.backend.vector import Vector, map_blocks
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.sqp.kkt_system import KKTSystem, Reduction, Rows

# A projected step that is shorter than this saves less than its product with H costs.
_MIN_PROJECTED_STEP_SIZE = 0.01
# Refinement ends when a pass leaves more than this fraction of the squared residual.
_MAX_RESIDUAL_RATIO = 0.8
_MAX_EXTRAPOLATION_COUNT = 4
_MAX_CANCELLATION = 100


class QuadraticProgram(NamedTuple):
    """The data of a subproblem, other than q.

    Attributes:
        system: A and H.
        lower: The lower limits on A·d.
        upper: The upper limits on A·d.
        tolerance: The rounding errors of the limits.
    """

    system: KKTSystem
    lower: Rows
    upper: Rows
    tolerance: Rows


class _DualState(NamedTuple):
    """The carry of the active-set method.

    Attributes:
        step: d. It is updated by increments, so that each pass also refines A·d.
        multipliers: λ.
        side: 1 for a working row at its lower limit, −1 at its upper limit, and otherwise 0.
        residual: The gradient of the dual function.
        reduction: The result of `eliminate_bounds` in the last pass.
        is_reduction_stale: Whether a bound has entered or left the working set since then.
        dual_increase: The increase of the dual function since rows were last added.
        error: The squared residual after the last full step, if the working set is the same.
        extrapolation: The factor that multiplies the next Newton step.
        extrapolation_count: The passes so far in which that factor was not 1.
        pass_count: The passes so far.
        is_done: Whether another pass cannot help.
    """

    step: Vector
    multipliers: Rows
    side: Rows
    residual: Rows
    reduction: Reduction
    is_reduction_stale: Array
    dual_increase: Array
    error: Array
    extrapolation: Array
    extrapolation_count: Array
    pass_count: Array
    is_done: Array


class _DualStep(NamedTuple):
    """A projected step of the multipliers: its size t, Δλ, Δd, ΔλᵀAHAᵀΔλ and its effect."""

    size: Array
    multiplier_change: Rows
    step_change: Vector
    curvature: Array
    dual_increase: Array


def solve_quadratic_program(
    program: QuadraticProgram, linear_term: Vector, multipliers: Rows
) -> tuple[Vector, Rows]:
    """Return d and λ, starting from `multipliers`. If no d is feasible, d violates the limits."""
    system, infinity = program.system, xp.full((), xp.inf, multipliers[0].dtype)
    row_norms = estimate_row_norms(system)
    # No pass would reduce the multiplier of a zero row, or multipliers that cancel.
    multipliers = map_blocks(lambda m, norm: xp.where(norm > 0, m, 0), multipliers, row_norms)
    product = system.multiply_transposed(multipliers)
    product_norm = vector.dot(
        map_blocks(xp.abs, product), map_blocks(xp.sqrt, system.inverse_diagonal)
    )
    is_cancelling = (
        vector.dot(map_blocks(xp.abs, multipliers), row_norms) > _MAX_CANCELLATION * product_norm
    )
    factor = (~is_cancelling).astype(product_norm.dtype)
    multipliers, product = vector.scale(factor, multipliers), vector.scale(factor, product)
    step = system.apply_inverse(vector.subtract(product, linear_term))
    values = system.multiply(step)
    side = map_blocks(
        lambda multiplier, value, lower, upper: xp.where(
            lower == upper,
            1,
            xp.sign(xp.where(multiplier == 0, xp.clip(value, lower, upper) - value, multiplier)),
        ),
        *(multipliers, values, program.lower, program.upper),
    )
    # A step of this norm is what refinement leaves of a step that is zero.
    min_step_norm = xp.finfo(infinity.dtype).eps ** 1.5 * xp.sqrt(
        vector.dot(linear_term, vector.multiply(linear_term, system.inverse_diagonal))
    )
    max_pass_count = 100 + 4 * len(multipliers[0])
    state = while_loop(
        lambda state: ~state.is_done & (state.pass_count < max_pass_count),
        functools.partial(_run_pass, program, row_norms, min_step_norm),
        _DualState(
            step,
            multipliers,
            side,
            _compute_residual(program, values, multipliers, side),
            reduction=system.create_reduction(system.hessian, len(values[0]), infinity.dtype),
            is_reduction_stale=xp.bool(True),
            dual_increase=infinity,
            error=infinity,
            extrapolation=xp.ones_like(infinity),
            extrapolation_count=xp.int32(0),
            pass_count=xp.int32(0),
            is_done=xp.bool(False),
        ),
    )
    is_zero = compute_step_norm(system, state.step) < min_step_norm
    step = select(is_zero, vector.full_like(step, 0), state.step)
    if not system.has_bounds:
        return step, state.multipliers
    step = map_blocks(
        lambda d, side, lower, upper: xp.where(
            side == 0, xp.clip(d, lower, upper), xp.where(side > 0, lower, upper)
        ),
        *(step, state.side[1:], program.lower[1:], program.upper[1:]),
    )
    return step, state.multipliers


def _run_pass(
    program: QuadraticProgram, row_norms: Rows, min_step_norm: Array, state: _DualState
) -> _DualState:
    """Take Newton's step for the working set, drop blocking rows and add violated ones."""
    system = program.system
    is_working = map_blocks(lambda side: side != 0, state.side)
    residual = vector.multiply(state.residual, is_working)
    if reduction := state.reduction:
        eliminate_bounds = lambda _: system.eliminate_bounds(is_working)
        reduction = apply_if(state.is_reduction_stale, eliminate_bounds, reduction)
    change = vector.scale(state.extrapolation, system.solve(reduction, is_working, residual))
    breakpoints = map_blocks(
        lambda multiplier, change, side, lower, upper: xp.where(
            (side * change < 0) & (lower < upper), -multiplier / change, xp.inf
        ),
        *(state.multipliers, change, state.side, program.lower, program.upper),
    )
    first_breakpoint = functools.reduce(xp.minimum, map(xp.min, breakpoints))
    dual_step = _search_dual_step(system, state, residual, change, breakpoints, first_breakpoint)
    state = state._replace(
        step=map_blocks(xp.add, state.step, dual_step.step_change),
        multipliers=map_blocks(xp.add, state.multipliers, dual_step.multiplier_change),
        side=map_blocks(
            lambda side, t: xp.where(t <= dual_step.size, 0, side), state.side, breakpoints
        ),
        dual_increase=state.dual_increase + dual_step.dual_increase,
    )

    eps = xp.finfo(dual_step.size.dtype).eps
    step_norm = compute_step_norm(system, state.step) + min_step_norm
    # Adding a violated row does not change its residual, so the next pass can use this one.
    next_residual = _compute_residual(
        program, system.multiply(state.step), state.multipliers, state.side
    )
    excess = map_blocks(
        lambda r, tolerance, error, norm: xp.where(
            (xp.abs(r) > tolerance + error) & (norm > 0), r / norm, 0
        ),
        next_residual,
        program.tolerance,
        bound_row_errors(system, row_norms, state.step, step_norm),
        row_norms,
    )
    can_add = dual_step.size == 1
    added = map_blocks(
        lambda side, e: xp.where(can_add & (side == 0), xp.sign(e), 0), state.side, excess
    )
    has_added = ~vector.all_true(lambda side: side == 0, added)
    is_full_step, error = first_breakpoint > 1, vector.dot(excess, excess)
    is_improving = xp.where(
        has_added,
        state.dual_increase > xp.square(32 * eps * step_norm),
        (error > 0) & (error < _MAX_RESIDUAL_RATIO * state.error),
    )
    # For nearly dependent rows the regularization dominates, and refinement stagnates. The step's
    # own curvature then gives the exact step size, if it exceeds its rounding error.
    change_norm = vector.dot(map_blocks(xp.abs, change), row_norms)
    should_extrapolate = is_full_step & ~has_added & ~is_improving & (error > 0)
    should_extrapolate &= dual_step.curvature > xp.square(32 * eps * change_norm)
    should_extrapolate &= state.extrapolation_count < _MAX_EXTRAPOLATION_COUNT
    is_refining = is_full_step & ~has_added & ~should_extrapolate & (state.extrapolation == 1)
    side = map_blocks(xp.add, state.side, added)
    is_unchanged = lambda side, is_working: (side != 0) == is_working
    has_same_bounds = xp.bool(True)
    if reduction and system.has_bounds:
        has_same_bounds = vector.all_true(is_unchanged, side[1:], is_working[1:])
    return state._replace(
        residual=next_residual,
        reduction=reduction,
        is_reduction_stale=~has_same_bounds,
        extrapolation=xp.where(
            should_extrapolate, vector.dot(change, residual) / dual_step.curvature, 1
        ),
        extrapolation_count=state.extrapolation_count + should_extrapolate.astype(xp.int32),
        side=side,
        dual_increase=xp.where(has_added, 0, state.dual_increase),
        error=xp.where(is_refining, error, xp.inf),
        pass_count=state.pass_count + 1,
        is_done=(is_full_step & ~is_improving & ~should_extrapolate) | ~xp.isfinite(step_norm),
    )


def _search_dual_step(
    system: KKTSystem,
    state: _DualState,
    residual: Rows,
    change: Rows,
    breakpoints: Rows,
    first_breakpoint: Array,
) -> _DualStep:
    """Backtrack until the projected step is better than the step to the first breakpoint."""
    min_size = xp.minimum(first_breakpoint, 1)
    min_increase = min_size * (1 - min_size / 2) * vector.dot(change, residual)

    def try_next_size(previous: _DualStep) -> _DualStep:
        size = previous.size / 4
        size = select(size > _MIN_PROJECTED_STEP_SIZE, xp.maximum(size, min_size), min_size)
        projected = map_blocks(
            lambda multiplier, change, t: xp.where(t <= size, -multiplier, size * change),
            *(state.multipliers, change, breakpoints),
        )
        gradient_change = system.multiply_transposed(projected)
        step_change = system.apply_inverse(gradient_change)
        curvature = vector.dot(gradient_change, step_change)
        curvature += xp.sum(system.elasticity * xp.square(projected[0]))
        dual_increase = vector.dot(projected, residual) - curvature / 2
        return _DualStep(size, projected, step_change, curvature, dual_increase)

    initial = _DualStep(
        xp.full_like(min_size, 4), change, state.step, min_increase, -xp.abs(min_increase)
    )
    is_rejected = lambda step: (step.size > min_size) & ~(step.dual_increase > xp.abs(min_increase))
    return while_loop(is_rejected, try_next_size, initial)


def _compute_residual(
    program: QuadraticProgram, values: Rows, multipliers: Rows, side: Rows
) -> Rows:
    """Return the gradient of the dual function: how far each row must move to reach its limit."""
    values = values[0] + program.system.elasticity * multipliers[0], *values[1:]

    def compute_block(value: Array, side: Array, lower: Array, upper: Array) -> Array:
        limit = xp.where(side > 0, lower, xp.where(side < 0, upper, xp.clip(value, lower, upper)))
        return limit - value

    return map_blocks(compute_block, values, side, program.lower, program.upper)


def estimate_row_norms(system: KKTSystem) -> Rows:
    """Estimate √(aᵀHa) for each row a, which makes their residuals comparable."""
    scales = map_blocks(xp.sqrt, system.inverse_diagonal)
    norms = system.constraints.compute_abs().multiply(scales)
    return norms, *(scales if system.has_bounds else ())


def compute_step_norm(system: KKTSystem, step: Vector) -> Array:
    """Estimate √(dᵀBd)."""
    return xp.sqrt(vector.dot(step, vector.divide(step, system.inverse_diagonal)))


def bound_row_errors(system: KKTSystem, row_norms: Rows, step: Vector, step_norm: Array) -> Rows:
    """Return the rounding errors of A·d, including what refinement leaks from the other rows."""
    eps, abs_step = xp.finfo(step_norm.dtype).eps, map_blocks(xp.abs, step)
    terms = (
        system.constraints.compute_abs().multiply(abs_step),
        *(abs_step if system.has_bounds else ()),
    )
    return vector.add_scaled(vector.scale(4 * eps, terms), eps**1.5 * step_norm, row_norms)
