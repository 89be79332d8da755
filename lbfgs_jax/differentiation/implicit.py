"""Derivatives of a solution, by the implicit function theorem.

With r(x, θ) the gradient of the free variables, r = 0 gives ∇²f·dx = −∂r/∂θ·dθ. The optimal
value needs no linear solve, since it does not depend on x to first order.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lbfgs_jax.backend import vector
from lbfgs_jax.backend.pytree import PyTree
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.core.line_search.state import Point
from lbfgs_jax.core.status import is_success
from lbfgs_jax.differentiation.active_set import ActiveSet
from lbfgs_jax.differentiation.dense_inverse import refine_dense_inverse
from lbfgs_jax.differentiation.differenced_jvp import compute_differenced_jvp
from lbfgs_jax.differentiation.inverse_hessian import Refinement
from lbfgs_jax.differentiation.matrix_free_inverse import refine_matrix_free_inverse
from lbfgs_jax.differentiation.reduced_problem import ReducedProblem, can_trace
from lbfgs_jax.differentiation.tangent_solve import solve_tangent
from lbfgs_jax.differentiation.tangent_space import ConstrainedOutput, reduce_objective
from lbfgs_jax.differentiation.varying_inputs import VaryingInputs
from lbfgs_jax.problem.inputs import SolveInputs
from lbfgs_jax.problem.objective import pack_gradient
from lbfgs_jax.problem.state import State

# Beyond this many variables, conjugate gradients need fewer products than a dense Hessian.
_MAX_DENSE_SIZE = 100
# Differences need many linear solves, which repay a dense Hessian up to this size.
_MAX_DENSE_SIZE_WITH_DIFFERENCES = 2000


def attach_derivatives(inputs: SolveInputs, state: State) -> State:
    """Return `state`, which was solved with constant inputs, as a function of `inputs`."""
    objective = inputs.objective.prepare_for_differentiation()
    inputs = dataclasses.replace(inputs, objective=objective, warm_start=None)
    best = _get_solution_jitted(inputs, state)
    if state.constraint_count:
        (aux, multipliers), old = best.aux, state.iteration
        current = dataclasses.replace(old.current, point=dataclasses.replace(best, aux=aux))
        state = state.replace_iteration(
            current=current, multipliers=(multipliers, *old.multipliers[1:])
        )
    else:
        state = state.replace_iteration(line=dataclasses.replace(state.iteration.line, best=best))
    return dataclasses.replace(state, fixed_leaves=inputs.fixed_leaves)


@jax.custom_jvp
def _get_solution(inputs: SolveInputs, state: State) -> Point:
    return _read_solution(state)


def _read_solution(state: State) -> Point:
    """Return all that has a derivative. The multipliers, if there are any, are added to `aux`."""
    if not state.constraint_count:
        return state.point
    return dataclasses.replace(state.point, aux=(state.point.aux, state.iteration.multipliers[0]))


# Without jit, custom_jvp rejects a NumPy array that vmap has wrapped.
_get_solution_jitted = jax.jit(_get_solution)


@functools.partial(_get_solution.defjvp, symbolic_zeros=True)
def _compute_solution_jvp(
    primals: tuple[SolveInputs, State], tangents: PyTree
) -> tuple[Point, Point]:
    inputs, state = primals
    # For higher derivatives, the point of this derivative must be differentiable too.
    state = attach_derivatives(inputs, state)
    varying_inputs = VaryingInputs.from_tangent(inputs, tangents[0])
    return _read_solution(state), _compute_tangent(varying_inputs, state)


@jax.jit
def _compute_tangent(inputs: VaryingInputs[SolveInputs], state: State) -> Point:
    options = inputs.tree.options
    objective = reduce_objective(options, inputs.tree.objective, state)
    active_set = ActiveSet.from_solution(options, state)
    evaluate = functools.partial(_evaluate, inputs, objective, active_set)

    def compute_vjp(values: list[Array], x: Vector) -> PyTree:
        residual, pullback = jax.vjp(lambda *point: evaluate(*point)[1], values, x)
        return jax.vmap(lambda factor: pullback(vector.scale(factor, residual)))(
            jnp.ones(2, state.layout.dtype)
        )

    x = vector.promote_dtype(state.point.x)
    uses_differences = not can_trace(compute_vjp, inputs.values, x)
    problem = ReducedProblem.from_solution(options, objective, state, uses_differences)
    max_dense_size = _MAX_DENSE_SIZE_WITH_DIFFERENCES if uses_differences else _MAX_DENSE_SIZE
    if state.layout.size <= max_dense_size:
        refinement = refine_dense_inverse(problem)
    else:
        refinement = refine_matrix_free_inverse(problem, options, state.iteration.hessian)
    differentiate = _differentiate_by_differences if uses_differences else _differentiate_by_jvp
    tangent = differentiate(inputs, problem, refinement, is_success(state.status))
    if state.constraint_count and not uses_differences:
        tangent = _invalidate_blocked(inputs, problem, tangent)
    x_tangent = vector.map_blocks(lambda dx, x: dx.astype(x.dtype), tangent.x, state.point.x)
    return dataclasses.replace(tangent, x=x_tangent)


def _evaluate(
    inputs: VaryingInputs[SolveInputs],
    reduced: Any,
    active_set: ActiveSet,
    values: list[Array],
    x: Vector,
) -> tuple[Point, Vector]:
    """Return the point and the residual r for the varying inputs `values` and the free `x`."""
    varied = inputs.build_tree(values)
    layout = varied.options.layout
    lower, upper, l1_weights, _ = varied.options.pack_constraints()
    x = active_set.substitute_fixed(x, lower, upper, layout.cast_and_pack(varied.variables))
    objective, constraints = varied.objective, varied.options.constraints
    if constraints is not None:
        objective = dataclasses.replace(reduced, objective=objective, constraints=constraints)
    value, gradients, aux = objective.evaluate(layout.unpack(x), varied.fixed_leaves)
    gradient = pack_gradient(layout, gradients, varied.sign)
    l1_gradient = vector.multiply(l1_weights, active_set.signs)
    value = varied.sign * value.astype(layout.dtype) + vector.dot(l1_gradient, x)
    residual = active_set.mask_fixed(vector.map_blocks(jnp.add, gradient, l1_gradient))
    if isinstance(aux, ConstrainedOutput):
        gradient = vector.map_blocks(
            lambda frozen, g: jnp.where(frozen, 0, g), active_set.frozen, aux.gradient
        )
        return Point(aux.x, value, gradient, (aux.aux, aux.multipliers)), residual
    # At a solution, r = 0 determines the gradient of the free variables.
    gradient = vector.map_blocks(
        lambda free, frozen, g, l1: jnp.where(free, -l1, jnp.where(frozen, 0, g)),
        *(active_set.free, active_set.frozen, gradient, l1_gradient),
    )
    return Point(x, value, gradient, aux), residual


def _differentiate_by_jvp(
    inputs: VaryingInputs[SolveInputs],
    problem: ReducedProblem,
    refinement: Refinement,
    is_solved: Array,
) -> Point:
    evaluate = functools.partial(
        _evaluate, inputs, problem.smooth_gradient.objective, problem.active_set
    )
    _, apply_jvp = jax.linearize(evaluate, inputs.values, refinement.x)
    compute_residual = lambda *tangents: apply_jvp(*tangents)[1]
    x_tangent = solve_tangent(compute_residual, refinement, inputs.tangents, problem)
    x_tangent = _invalidate_unless(is_solved & refinement.accuracy.is_accurate, x_tangent)
    tangent, _ = apply_jvp(inputs.tangents, problem.active_set.mask_fixed(x_tangent))
    # This does not read `refinement`, so a derivative of the value alone computes no Hessian.
    compute_value = lambda values: evaluate(values, problem.x)[0].value
    _, value_tangent = jax.jvp(compute_value, (inputs.values,), (inputs.tangents,))
    return dataclasses.replace(tangent, value=_invalidate_unless(is_solved, value_tangent))


def _differentiate_by_differences(
    inputs: VaryingInputs[SolveInputs],
    problem: ReducedProblem,
    refinement: Refinement,
    is_solved: Array,
) -> Point:
    """Difference the map θ ↦ x − ∇²f⁻¹·r(x, θ), which has the derivative of the solution."""
    evaluate = functools.partial(
        _evaluate, inputs, problem.smooth_gradient.objective, problem.active_set
    )
    is_accurate = refinement.accuracy.is_accurate

    def take_newton_step(values: list[Array]) -> Point:
        step = refinement.inverse.solve(evaluate(values, refinement.x)[1])
        step = vector.map_blocks(lambda step: jnp.where(is_accurate, step, 0), step)
        point, _ = evaluate(values, problem.clip(vector.subtract(refinement.x, step)))
        # Errors are compared across the components of x, so these need similar scales.
        return dataclasses.replace(point, x=vector.divide(point.x, problem.scales))

    tangent, is_reliable = compute_differenced_jvp(
        take_newton_step, inputs.values, inputs.tangents, problem.eps
    )
    is_x_valid = is_solved & is_accurate & jnp.all(jnp.stack(is_reliable.x))
    validity = dataclasses.replace(
        jax.tree.map(lambda flag: flag & is_x_valid, is_reliable),
        value=is_reliable.value & is_solved,
    )
    tangent = dataclasses.replace(tangent, x=vector.multiply(tangent.x, problem.scales))
    return jax.tree.map(_invalidate_unless, validity, tangent)


def _invalidate_blocked(
    inputs: VaryingInputs[SolveInputs], problem: ReducedProblem, tangent: Point
) -> Point:
    """Make dx NaN if the inputs move an active constraint whose variables are all on bounds.

    The two one-sided derivatives then differ, because a different variable leaves its bound.
    """
    reduced: Any = problem.smooth_gradient.objective

    def compute_residual(values: list[Array]) -> Array:
        varied = inputs.build_tree(values)
        lower, upper, _, _ = varied.options.pack_constraints()
        x0 = varied.options.layout.cast_and_pack(varied.variables)
        x = problem.active_set.substitute_fixed(problem.x, lower, upper, x0)
        objective = dataclasses.replace(reduced, constraints=varied.options.constraints)
        return jnp.where(reduced.is_blocked, objective.compute_residual(varied.fixed_leaves, x), 0)

    _, change = jax.jvp(compute_residual, (inputs.values,), (inputs.tangents,))
    # Each element of dx gets a copy, so that cotangents cannot cancel.
    copies = vector.map_blocks(lambda dx: jnp.zeros_like(dx) + jnp.sum(change), tangent.x)
    flags = _invalidate_unless(~jnp.any(reduced.is_blocked), copies)
    return dataclasses.replace(tangent, x=vector.map_blocks(jnp.add, tangent.x, flags))


def _invalidate_unless(is_valid: Array, tangent: Any) -> Any:
    """Return `tangent` if `is_valid` or it is zero, and otherwise NaN. The transpose is the same.

    So a failed solve that a loss masks out does not affect the gradient of the rest of its batch.
    """
    if jax.tree.leaves(tangent)[0].dtype == jax.dtypes.float0:
        return tangent

    def invalidate(_: Any, tangent: Any) -> Any:
        is_zero = vector.all_true(lambda leaf: leaf == 0, tuple(jax.tree.leaves(tangent)))
        return jax.tree.map(lambda leaf: jnp.where(is_valid | is_zero, leaf, jnp.nan), tangent)

    return lax.custom_linear_solve(lambda tangent: tangent, tangent, invalidate, symmetric=True)
