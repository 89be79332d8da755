"""The public transformations for mini-batches. `online_update.py` implements them."""

import math
from typing import Literal

import optax

from lbfgs_jax.backend.validation import validate_choice, validate_number
from lbfgs_jax.methods import BFGS, LBFGS
from lbfgs_jax.optax.online_update import OnlineOptions, build_online_transformation
from lbfgs_jax.optax.options import LimitedMemoryOptions, TransformationOptions
from lbfgs_jax.optax.regularization import (
    OnlineApproximation,
    RegularizedDense,
    RegularizedLimitedMemory,
)
from lbfgs_jax.problem.options import Options

_DEFAULT_SMOOTHING = 0.65


def online_lbfgs(
    learning_rate: optax.ScalarOrSchedule | None = None,
    memory_size: int = 40,
    *,
    smoothing: float = _DEFAULT_SMOOTHING,
    horizon: float = math.inf,
    damping: float = 0.0,
    min_curvature: float | None = None,
    gradient_weight: float = 0.0,
    scaling: Literal["diagonal", "scalar"] = "diagonal",
) -> optax.GradientTransformationExtraArgs:
    """Online L-BFGS (Schraudolph, Yu and Günter 2007): the update is −learning_rate·H·m.

    m is an average of the gradients so far. Each update evaluates `value_fn` once, at the
    previous parameters, so that both gradients of a pair come from the same batch. A batch whose
    value or gradient is not finite is skipped, and counted in `state.skipped`.

    >>> import jax, jax.numpy as jnp
    >>> loss = lambda p, batch: jnp.mean((p - batch) ** 2)
    >>> opt, params = online_lbfgs(), jnp.zeros(())
    >>> state = opt.init(params)
    >>> for batch in jnp.array([[0.0, 2.0], [2.0, 4.0]] * 50):
    ...     grads = jax.grad(loss)(params, batch)
    ...     updates, state = opt.update(grads, state, params, value_fn=loss, batch=batch)
    ...     params = optax.apply_updates(params, updates)
    >>> print(params.round(1))
    2.0

    Args:
        learning_rate: A number or a schedule, where 1 is the quasi-Newton step. By default it
            adapts to how well the Hessian approximation B predicts each pair.
        memory_size: The number of pairs to store.
        smoothing: The weight of the prediction B·s in each y, at least 0 and below 1.
        horizon: The largest number of batches that m averages. With 1, m is the gradient of the
            current batch, and `learning_rate` must decay.
        damping: λ in y + λs, in the units of the Hessian.
        min_curvature: δ of Mokhtari and Ribeiro's regularized BFGS (RES), which keeps B ⪰ δI.
        gradient_weight: Γ of RES: the direction is −(H + ΓI)·m.
        scaling: The initial inverse Hessian H₀, as in `lbfgs_jax.LBFGS`.

    Returns:
        A transformation whose `update` requires `params` and `value_fn`, and passes further
        keyword arguments to `value_fn` if that accepts them. If an earlier transformation of a
        chain changes the gradients, pass the original ones as `grad`.

    Raises:
        ValueError: If a numeric option is not a scalar in its range, or `scaling` is unknown.
    """
    online_options = _validate_options(
        RegularizedLimitedMemory,
        learning_rate,
        smoothing,
        horizon,
        damping,
        min_curvature,
        gradient_weight,
    )
    validate_choice("scaling", scaling, ("diagonal", "scalar"))
    options = LimitedMemoryOptions.from_method(LBFGS(scaling=scaling), memory_size)
    return build_online_transformation(options, learning_rate, online_options)


def online_bfgs(
    learning_rate: optax.ScalarOrSchedule | None = None,
    *,
    smoothing: float = _DEFAULT_SMOOTHING,
    horizon: float = math.inf,
    damping: float = 0.0,
    min_curvature: float | None = None,
    gradient_weight: float = 0.0,
    self_scaling: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Online dense BFGS, in O(n²) time and space.

    Args:
        learning_rate: A number or a schedule, as in `online_lbfgs`. By default it adapts.
        smoothing: The weight of the prediction B·s in each y, at least 0 and below 1.
        horizon: The largest number of batches that the gradient estimate m averages.
        damping: λ in y + λs, in the units of the Hessian.
        min_curvature: δ of RES, which keeps B ⪰ δI. With it, an update takes O(n³) time.
        gradient_weight: Γ of RES: the direction is −(H + ΓI)·m.
        self_scaling: Whether to enlarge H while the pairs have less curvature, on average, than
            it predicts.

    Returns:
        A transformation whose `update` takes the same arguments as that of `online_lbfgs`.

    Raises:
        ValueError: If a numeric option is not a scalar in its range.
    """
    online_options = _validate_options(
        RegularizedDense, learning_rate, smoothing, horizon, damping, min_curvature, gradient_weight
    )
    method = BFGS(
        self_scaling=self_scaling, form="inverse" if min_curvature is None else "cholesky"
    )
    options = TransformationOptions(Options.from_arguments(method))
    return build_online_transformation(options, learning_rate, online_options)


def _validate_options(
    regularized_type: type[OnlineApproximation],
    learning_rate: optax.ScalarOrSchedule | None,
    smoothing: float,
    horizon: float,
    damping: float,
    min_curvature: float | None,
    gradient_weight: float,
) -> OnlineOptions:
    if not (learning_rate is None or callable(learning_rate)):
        validate_number("learning_rate", learning_rate)
    is_regularized = min_curvature is not None
    return OnlineOptions(
        smoothing=validate_number("smoothing", smoothing, below=1),
        horizon=validate_number("horizon", horizon, minimum=1, below=None),
        damping=validate_number("damping", damping),
        min_curvature=validate_number("min_curvature", min_curvature) if is_regularized else 0.0,
        gradient_weight=validate_number("gradient_weight", gradient_weight),
        approximation_type=regularized_type if is_regularized else OnlineApproximation,
    )
