"""The transformation that estimates curvature from mini-batches. It has no line search."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from lbfgs_jax.backend import vector
from lbfgs_jax.backend.control_flow import apply_if
from lbfgs_jax.backend.platform import specialize_for_platform
from lbfgs_jax.backend.pytree import PyTree, pytree_dataclass, static_field
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.core.feasible_set.protocol import SearchDirection
from lbfgs_jax.core.hessian.secant_pair import SecantPair, damp_pair
from lbfgs_jax.optax.contract import wrap_init
from lbfgs_jax.optax.gradient_averaging import GradientAverageState
from lbfgs_jax.optax.inputs import LossInputs, UpdateInputs, build_update_function
from lbfgs_jax.optax.options import TransformationOptions
from lbfgs_jax.optax.regularization import OnlineApproximation
from lbfgs_jax.optax.secant_state import SecantState
from lbfgs_jax.problem.executable_cache import jit_per_objective
from lbfgs_jax.problem.variables import build_layout

_USAGE_MESSAGE = """\
This transformation takes a second gradient on each batch, so update requires params and value_fn:
    grads = jax.grad(loss)(params, batch=batch)
    updates, state = opt.update(grads, state, params, value_fn=loss, batch=batch)"""

_MAX_LEARNING_RATE = 0.35  # the default learning rate if B predicts every pair exactly
_EMA_WEIGHT = 0.1  # the weight of the newest pair in an exponential moving average
_MAX_EMA_SAMPLE = 1e3  # limits how long an outlier can suppress the learning rate
_HALVING_ASCENT_COUNT = 20  # the `ascent_count` at which the default learning rate is halved
_FIRST_STEP_FACTOR = 0.01  # the first step is taken without any curvature information
_MAX_STEP_GROWTH = 2.0  # the largest step norm, relative to `recent_step_norm`
_STEP_NORM_DECAY = 0.9  # the factor on `recent_step_norm` in each step


@pytree_dataclass
class OnlineOptions:
    """The options of `online_lbfgs` and `online_bfgs`. The numbers may be traced.

    Attributes:
        smoothing: The weight of B·s in each y.
        horizon: The largest number of batches that the gradient estimate averages.
        damping: λ in y + λs.
        min_curvature: δ in B ⪰ δI.
        gradient_weight: Γ in the direction −(H + ΓI)·m.
        approximation_type: The class that applies `min_curvature`.
    """

    smoothing: float | Array
    horizon: float | Array
    damping: float | Array
    min_curvature: float | Array
    gradient_weight: float | Array
    approximation_type: type[OnlineApproximation] = static_field()


@pytree_dataclass
class StepSizeState:
    """The statistics that determine the step size.

    Attributes:
        secant_mismatch: The moving average of sᵀBs·yᵀHy / (sᵀy)², which is 1 if y ∥ Bs.
        curvature_ratio: The moving average of sᵀy / sᵀBs, after smoothing.
        ascent_count: Increases by 1 for each step that raises the loss of the next batch, and
            decreases by ½ for each other step, down to 0.
        recent_step_norm: A decaying maximum of the step norms, before the caller's learning rate.
            It is 0 until the first nonzero step.
    """

    secant_mismatch: Array
    curvature_ratio: Array
    ascent_count: Array
    recent_step_norm: Array


class OnlineState(NamedTuple):
    """The state of `online_lbfgs` and `online_bfgs`.

    Attributes:
        count: The number of steps taken.
        skipped: The number of batches skipped because a value or gradient was not finite.
        learning_rate: The learning rate of the last step.
        secant: The Hessian approximation and the last call, with the averaged gradient.
        gradient_average: The error estimates of that average.
        step_size_state: The statistics that determine the step size.
    """

    count: Array  # type: ignore[assignment]
    skipped: Array
    learning_rate: Array
    secant: SecantState
    gradient_average: GradientAverageState
    step_size_state: StepSizeState


def build_online_transformation(
    options: TransformationOptions,
    learning_rate: optax.ScalarOrSchedule | None,
    online_options: OnlineOptions,
) -> optax.GradientTransformationExtraArgs:
    """Build the transformation from validated options. See `online_lbfgs`."""

    def init(params: PyTree) -> OnlineState:
        layout, variables, fixed_leaves = build_layout(params)
        return OnlineState(
            count=jnp.int32(0),
            skipped=jnp.int32(0),
            learning_rate=jnp.zeros((), layout.dtype),
            secant=options.create_secant_state(layout, variables, fixed_leaves),
            gradient_average=GradientAverageState.create_empty(layout.dtype),
            step_size_state=StepSizeState(
                secant_mismatch=jnp.ones((), layout.dtype),
                curvature_ratio=jnp.ones((), layout.dtype),
                ascent_count=jnp.zeros((), layout.dtype),
                recent_step_norm=jnp.zeros((), layout.dtype),
            ),
        )

    update = build_update_function(
        lambda inputs, loss, state: _run_iteration(inputs, loss, state, online_options),
        options,
        learning_rate,
        requires_value_and_grad=False,
        usage_message=_USAGE_MESSAGE,
    )
    return optax.GradientTransformationExtraArgs(wrap_init(init), update)


@jit_per_objective
@specialize_for_platform
def _run_iteration(
    inputs: UpdateInputs, loss: LossInputs, state: OnlineState, options: OnlineOptions
) -> tuple[list[Array], OnlineState]:
    """Measure y on this batch, and take a step unless the batch is not finite."""
    cast = lambda number: jnp.asarray(number, inputs.layout.dtype)
    learning_rate, options = jax.tree.map(cast, (loss.learning_rate, options))
    hessian = inputs.options.build_algorithm().hessian
    approximation = options.approximation_type(hessian, options.min_curvature)
    x, updates, has_previous = inputs.pack_variables(), inputs.pack_updates(), state.count > 0

    # The second gradient is at the previous point, so s is independent of the batch that gives y.
    previous_x = vector.map_blocks(lambda a, b: jnp.where(has_previous, a, b), state.secant.x, x)
    previous_value, previous_gradient = loss.evaluate_loss(inputs, previous_x)
    y = vector.subtract(loss.pack_gradient(inputs), previous_gradient)
    y = vector.map_blocks(lambda y: jnp.where(has_previous, y, 0 * y), y)

    is_finite = vector.all_true(lambda g, y: jnp.isfinite(g) & jnp.isfinite(y), updates, y)
    is_finite &= jnp.isfinite(previous_value) & (loss.value is None or jnp.isfinite(loss.value))
    step, state = apply_if(
        is_finite,
        lambda carry: _take_step(approximation, options, learning_rate, carry[1], x, updates, y),
        (vector.full_like(x, 0), state),
    )
    skipped = jnp.where(is_finite, state.skipped, optax.safe_increment(state.skipped))
    return inputs.layout.unpack(step), state._replace(skipped=skipped)


def _take_step(
    approximation: OnlineApproximation,
    options: OnlineOptions,
    learning_rate: Array | None,
    state: OnlineState,
    x: Vector,
    gradient: Vector,
    y: Vector,
) -> tuple[Vector, OnlineState]:
    secant, statistics = state.secant, state.step_size_state
    is_first, has_pairs = statistics.recent_step_norm == 0, secant.hessian.count > 0
    mean_gradient, gradient_average = state.gradient_average.update_estimate(
        secant.gradient, gradient, y, state.count, options.horizon
    )

    pair, hessian_step = secant.build_pair(x, mean_gradient, is_first)
    # Skip the pair if both gradients are zero, since damping it would only enlarge H.
    is_flat = vector.all_true(lambda g, y: (g == 0) & (y == 0), gradient, y)
    y = vector.add_scaled(y, options.damping, pair.s)
    sy = jnp.where(is_first | is_flat, jnp.nan, vector.dot(pair.s, y))
    pair = dataclasses.replace(pair, y=y, sy=sy)
    secant_mismatch = _update_moving_average(
        statistics.secant_mismatch, _compute_secant_mismatch(approximation, secant.hessian, pair)
    )
    # Before its first pair, B has no curvature information to smooth with.
    pair = _smooth_pair(pair, hessian_step, jnp.where(has_pairs, options.smoothing, 0))
    curvature_ratio = _update_moving_average(
        statistics.curvature_ratio,
        jnp.where(pair.is_usable & has_pairs, pair.sy / pair.sbs, jnp.nan),
    )
    # Self-scaling enlarges H by sᵀBs / sᵀy and never shrinks it, so it gets the averaged ratio.
    pair = dataclasses.replace(pair, sbs=pair.sy / curvature_ratio)
    hessian_state = approximation.update(secant.hessian, pair)

    hessian_state, direction = _compute_direction(
        approximation, hessian_state, x, mean_gradient, should_restart=is_first
    )
    direction = vector.map_blocks(
        lambda d, g: d - options.gradient_weight * g, direction, mean_gradient
    )

    # The trapezoid rule estimates the change in loss. A step of pure noise ascends half the time.
    is_ascent = vector.dot(gradient, pair.s) > sy / 2
    ascent_count = jnp.maximum(statistics.ascent_count + jnp.where(is_ascent, 1, -0.5), 0)
    step_norm = vector.compute_norm(direction)
    if learning_rate is None:
        decay = 1 + ascent_count / _HALVING_ASCENT_COUNT
        learning_rate = _MAX_LEARNING_RATE / secant_mismatch**2 / decay
        step_norm *= learning_rate
    clip_factor, recent_step_norm = _clip_step_norm(step_norm, statistics.recent_step_norm)
    return vector.scale(learning_rate * clip_factor, direction), state._replace(
        count=optax.safe_increment(state.count),
        learning_rate=learning_rate,
        secant=secant.record_call(hessian_state, x, mean_gradient, SearchDirection(direction)),
        gradient_average=gradient_average,
        step_size_state=StepSizeState(
            secant_mismatch, curvature_ratio, ascent_count, recent_step_norm
        ),
    )


def _compute_secant_mismatch[H](
    approximation: OnlineApproximation[H], hessian_state: H, pair: SecantPair
) -> Array:
    """Return max(1, sᵀBs·yᵀHy / (sᵀy)²).

    With the exact Hessian, n variables and a batch size of b, it is about 1 + n/b. The iteration
    is stable only if the learning rate is below about its reciprocal.
    """
    yhy = vector.dot(pair.y, approximation.apply_inverse(hessian_state, pair.y))
    return jnp.maximum(pair.sbs / pair.sy * (yhy / pair.sy), 1)


def _update_moving_average(average: Array, sample: Array) -> Array:
    """Add `sample` to an exponential moving average, unless it is NaN."""
    updated = average + _EMA_WEIGHT * (jnp.minimum(sample, _MAX_EMA_SAMPLE) - average)
    return jnp.where(jnp.isnan(sample), average, updated)


def _smooth_pair(pair: SecantPair, hessian_step: Vector, weight: Array) -> SecantPair:
    """Set y ← (1 − w)·y + w·Bs for w = `weight`, so that B averages over batches."""
    pair = damp_pair(pair, hessian_step, should_damp=pair.sy <= 0)
    y = vector.map_blocks(lambda y, bs: y + weight * (bs - y), pair.y, hessian_step)
    sy = pair.sy + weight * (pair.sbs - pair.sy)
    return dataclasses.replace(pair, y=y, sy=sy, is_damped=jnp.bool(True))


def _compute_direction[H](
    approximation: OnlineApproximation[H],
    hessian_state: H,
    x: Vector,
    gradient: Vector,
    should_restart: Array,
) -> tuple[H, Vector]:
    """Return the state and −H·g. Restart if `should_restart`, or if gᵀHg is negative or NaN."""
    hessian = approximation.hessian

    def restart_hessian(carry: tuple[H, Vector]) -> tuple[H, Vector]:
        state = hessian.restart(carry[0], vector.full_like(x, 1), x, gradient)
        return state, vector.multiply(hessian.estimate_inverse_diagonal(state), gradient)

    product = approximation.apply_inverse(hessian_state, gradient)
    ghg = vector.dot(product, gradient)
    should_restart |= (ghg < 0) | ~jnp.isfinite(ghg)
    hessian_state, product = apply_if(should_restart, restart_hessian, (hessian_state, product))
    return hessian_state, vector.negate(product)


def _clip_step_norm(step_norm: Array, recent_step_norm: Array) -> tuple[Array, Array]:
    """Return the factor that limits the growth of the step, and the next `recent_step_norm`."""
    is_first, max_norm = recent_step_norm == 0, _MAX_STEP_GROWTH * recent_step_norm
    clipped_norm = jnp.where(is_first, step_norm, jnp.minimum(step_norm, max_norm))
    factor = jnp.where(is_first, _FIRST_STEP_FACTOR, jnp.fmin(1, clipped_norm / step_norm))
    next_norm = jnp.maximum(clipped_norm, _STEP_NORM_DECAY * recent_step_norm)
    return factor, jnp.where(step_norm > 0, next_norm, recent_step_norm)
