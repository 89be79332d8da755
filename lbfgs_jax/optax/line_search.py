"""The transformation that runs one iteration, including its line search, in each update."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from lbfgs_jax.backend import vector
from lbfgs_jax.backend.control_flow import apply_if, select, while_loop
from lbfgs_jax.backend.platform import specialize_for_platform
from lbfgs_jax.backend.pytree import PyTree, pytree_dataclass
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.core.algorithm import Algorithm
from lbfgs_jax.core.feasible_set.protocol import FeasibleSet
from lbfgs_jax.core.hessian.protocol import HessianState
from lbfgs_jax.core.line_search.backtracking import Backtracking
from lbfgs_jax.core.line_search.state import LineSearchState, Point
from lbfgs_jax.core.line_search.zoom import Exact, Zoom
from lbfgs_jax.optax.contract import wrap_init
from lbfgs_jax.optax.inputs import LossInputs, UpdateInputs, build_update_function
from lbfgs_jax.optax.options import TransformationOptions
from lbfgs_jax.optax.secant_state import SecantState
from lbfgs_jax.problem.executable_cache import jit_per_objective
from lbfgs_jax.problem.layout import Layout
from lbfgs_jax.problem.objective import unpack_gradient
from lbfgs_jax.problem.partition import is_array
from lbfgs_jax.problem.variables import build_layout

BuiltInLineSearch = Zoom | Backtracking | Exact

_USAGE_MESSAGE = """\
This transformation runs a line search, so update requires params, value, grad and value_fn:
    value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
    updates, state = opt.update(grad, state, params, value=value, grad=grad, value_fn=loss)"""


@pytree_dataclass
class SearchHistory:
    """What each line search needs from the earlier ones.

    Attributes:
        noise: The estimated error in the values of the loss.
        total_decrease: The decrease of the loss over all searches.
        failure_count: The number of consecutive failed searches.
        satisfies_curvature_condition: Whether the last search ensured sᵀy > 0.
    """

    noise: Array
    total_decrease: Array
    failure_count: Array
    satisfies_curvature_condition: Array


class SearchInfo(NamedTuple):
    """Statistics of the last line search, under the names that optax uses.

    Attributes:
        num_linesearch_steps: The number of evaluations.
        decrease_error: The violation of the sufficient decrease condition, or 0 on success.
        curvature_error: The violation of the curvature condition, or 0 on success.
    """

    num_linesearch_steps: Array
    decrease_error: Array
    curvature_error: Array


class LineSearchOptimizerState(NamedTuple):
    """The state of `lbfgs`, `bfgs`, `lbfgsb` and `owlqn` with a line search of this package.

    Attributes:
        count: The number of updates.
        learning_rate: The step size that the last search found.
        value: The value of `value_fn` at the parameters after the last update, initially inf.
        grad: Its gradient there, in the convention of `jax.grad`.
        info: Statistics of the last search.
        secant: The Hessian approximation and the last call.
        search_history: What the next search needs from the earlier ones.
    """

    count: Array  # type: ignore[assignment]
    learning_rate: Array
    value: Array
    grad: PyTree
    info: SearchInfo
    secant: SecantState
    search_history: SearchHistory


def build_line_search_transformation(
    options: TransformationOptions,
    line_search: BuiltInLineSearch,
    learning_rate: optax.ScalarOrSchedule | None,
    value_dtype: DTypeLike | None,
) -> optax.GradientTransformationExtraArgs:
    """Build the transformation for `options`, whose method uses `line_search`. See `lbfgs`."""

    def init(params: PyTree) -> LineSearchOptimizerState:
        layout, variables, fixed_leaves = build_layout(params)
        # Each leaf has its own buffer, so that the state can be donated.
        create_zero = functools.partial(jnp.zeros, (), layout.dtype)
        zero_gradients = [jnp.zeros_like(variable) for variable in layout.cast(variables)]
        return LineSearchOptimizerState(
            count=jnp.int32(0),
            learning_rate=jnp.ones((), layout.dtype),
            value=jnp.asarray(jnp.inf, _resolve_value_dtype(layout, value_dtype)),
            grad=_build_gradient_tree(layout, zero_gradients, fixed_leaves),
            info=SearchInfo(jnp.int32(0), create_zero(), create_zero()),
            secant=options.create_secant_state(layout, variables, fixed_leaves),
            search_history=SearchHistory(
                create_zero(), create_zero(), jnp.int32(0), jnp.bool(True)
            ),
        )

    def run_iteration(
        inputs: UpdateInputs, loss: LossInputs, state: LineSearchOptimizerState
    ) -> tuple[list[Array], LineSearchOptimizerState]:
        step, state = _run_iteration(inputs, loss, state._replace(grad=None), line_search)
        grad = _build_gradient_tree(inputs.layout, state.grad, inputs.fixed_leaves)
        return step, state._replace(grad=grad)

    update = build_update_function(
        run_iteration,
        options,
        learning_rate,
        requires_value_and_grad=True,
        usage_message=_USAGE_MESSAGE,
    )
    return optax.GradientTransformationExtraArgs(wrap_init(init), update)


@functools.partial(jit_per_objective, static_argnums=3)
@specialize_for_platform
def _run_iteration(
    inputs: UpdateInputs,
    loss: LossInputs,
    state: LineSearchOptimizerState,
    line_search: BuiltInLineSearch,
) -> tuple[list[Array], LineSearchOptimizerState]:
    """Return the step of each variable and the next state, whose `grad` is a list likewise."""
    assert loss.value is not None
    layout, history = inputs.layout, state.search_history
    algorithm = inputs.options.build_algorithm(loss.objective.get_output_shapes()[0].dtype)
    feasible_set, eps = algorithm.feasible_set, algorithm.eps
    unprojected_x = inputs.pack_variables()
    x = feasible_set.project(unprojected_x)

    # The direction follows `updates`, which a chain may have changed. The search follows the loss.
    updates = feasible_set.mask_gradient(x, inputs.pack_updates())
    hessian_state = _update_hessian(algorithm, state, x, updates)
    search_direction = algorithm.compute_direction(None, hessian_state, x, updates)
    secant = state.secant.record_call(hessian_state, x, updates, search_direction)
    if loss.learning_rate is not None:
        factor = jnp.asarray(loss.learning_rate, layout.dtype)
        direction = vector.scale(factor, search_direction.direction)
        search_direction = search_direction._replace(direction=direction)

    def build_point(x: Vector, value: Array, gradient: Vector) -> Point:
        smooth_value = value.astype(state.value.dtype)
        return algorithm.build_point(x, value.astype(layout.dtype), gradient, aux=smooth_value)

    origin = build_point(x, loss.value, loss.pack_gradient(inputs))
    slope = feasible_set.compute_slope(x, search_direction.direction, origin.gradient)
    is_infeasible = jnp.bool(False)
    if inputs.options.bounds is not None:
        # With a NaN slope, the search only evaluates the loss at the projected parameters.
        is_infeasible = ~vector.all_true(jnp.equal, x, unprojected_x)
        slope = jnp.where(is_infeasible, jnp.nan, slope)

    def evaluate_trial(line: LineSearchState) -> LineSearchState:
        trial_x = line.compute_trial_point(feasible_set)
        trial = build_point(trial_x, *loss.evaluate_loss(inputs, trial_x))
        return line.record_trial(line_search, feasible_set, trial, eps, is_first=is_infeasible)

    line = LineSearchState.from_direction(
        origin, search_direction, slope, history.noise, history.total_decrease, eps
    )
    line = while_loop(lambda line: line.bracket.is_running, evaluate_trial, line)

    step = vector.subtract(line.best.x, unprojected_x)
    if inputs.options.is_constrained:
        step = _round_step_inward(feasible_set, unprojected_x, step)
        # The state has no status, so invalid traced bounds or L1 weights give NaN updates.
        step = select(algorithm.is_valid, step, vector.map_blocks(lambda s: s * jnp.nan, step))
    return layout.unpack(step), LineSearchOptimizerState(
        count=optax.safe_increment(state.count),
        learning_rate=line.step_size,
        value=line.best.aux,
        grad=unpack_gradient(layout, line.best.gradient, 1),
        info=_compute_search_info(line_search, line),
        secant=secant,
        search_history=SearchHistory(
            noise=line.decayed_noise,
            total_decrease=history.total_decrease + line.compute_decrease(eps),
            failure_count=jnp.where(line.bracket.is_accepted, 0, history.failure_count + 1),
            satisfies_curvature_condition=line.satisfies_curvature_condition(line_search),
        ),
    )


def _update_hessian(
    algorithm: Algorithm, state: LineSearchOptimizerState, x: Vector, gradient: Vector
) -> HessianState:
    """Apply the pair since the last call. Restart on the first call and after a failed search."""
    history, is_first = state.search_history, state.count == 0
    pair, hessian_step = state.secant.build_pair(
        x, gradient, is_first, algorithm.feasible_set.is_constrained
    )
    hessian_state = algorithm.update_hessian(
        state.secant.hessian, pair, hessian_step, ~history.satisfies_curvature_condition
    )

    def restart_hessian(hessian_state: HessianState) -> HessianState:
        return algorithm.restart_hessian(hessian_state, x, gradient, history.failure_count)

    return apply_if(is_first | (history.failure_count > 0), restart_hessian, hessian_state)


def _round_step_inward(feasible_set: FeasibleSet, x: Vector, step: Vector) -> Vector:
    """Move `step` by one ulp wherever the caller's x + step would round to an infeasible value."""
    step = vector.map_blocks(lambda x, step: step.astype(x.dtype), x, step)
    next_x = vector.map_blocks(jnp.add, x, step)

    def round_block(step: Array, next_x: Array, projected: Array) -> Array:
        inward = jnp.where(projected > next_x, jnp.inf, -jnp.inf).astype(step.dtype)
        return jnp.where(projected == next_x, step, jnp.nextafter(step, inward))

    return vector.map_blocks(round_block, step, next_x, feasible_set.project(next_x))


def _compute_search_info(line_search: BuiltInLineSearch, line: LineSearchState) -> SearchInfo:
    bracket, change = line.bracket, line.best.value - line.origin.value
    violations = (
        change - line_search.c1 * line.step_size * bracket.initial_slope,
        jnp.abs(line.slope) + line_search.c2 * bracket.initial_slope,
    )
    errors = (jnp.where(bracket.is_accepted, 0, jnp.maximum(v, 0)) for v in violations)
    return SearchInfo(bracket.trial_count, *errors)


def _build_gradient_tree(
    layout: Layout, gradients: list[Array], fixed_leaves: list[ArrayLike]
) -> PyTree:
    """Put `None` for leaves without a gradient, as `equinox.filter` does to `params`."""
    has_gradient = lambda leaf: is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)
    tangent = layout.build_tangent(gradients, fixed_leaves)
    return jax.tree.map(lambda leaf: leaf if has_gradient(leaf) else None, tangent)


def _resolve_value_dtype(layout: Layout, value_dtype: DTypeLike | None) -> DTypeLike:
    """`optax.value_and_grad_from_state` requires the stored value in the dtype of the loss."""
    if value_dtype is None:
        return jnp.result_type(*(jnp.finfo(v.dtype).dtype for v in layout.variables))
    if not jnp.issubdtype(value_dtype, jnp.floating):
        raise TypeError(
            f"value_dtype must be the floating-point dtype of the loss, not {value_dtype!r}."
        )
    return value_dtype
