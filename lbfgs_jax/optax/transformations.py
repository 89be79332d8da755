"""The public full-batch transformations. `line_search.py` and `preconditioning.py` run them."""

from typing import Any

import optax
from jax.typing import DTypeLike

from lbfgs_jax.backend.pytree import PyTree
from lbfgs_jax.core.hessian.lbfgs import Scaling
from lbfgs_jax.core.line_search.zoom import Zoom
from lbfgs_jax.methods import BFGS, LBFGS
from lbfgs_jax.optax.line_search import BuiltInLineSearch, build_line_search_transformation
from lbfgs_jax.optax.loss import add_mask_support
from lbfgs_jax.optax.options import LimitedMemoryOptions, TransformationOptions
from lbfgs_jax.optax.preconditioning import (
    EXTERNAL_LINE_SEARCH,
    build_preconditioning_transformation,
)
from lbfgs_jax.problem.options import Options

_DEFAULT_LINE_SEARCH = Zoom(max_steps=20)
_LINE_SEARCH_NAMES = "lbfgs_jax.Zoom(), Backtracking() or Exact()"

# memory_size defaults to None because optax.inject_hyperparams would trace a default of 10.


def scale_by_lbfgs(
    memory_size: int | None = None, scale_init_precond: bool = True, *, scaling: Scaling = "scalar"
) -> optax.GradientTransformation:
    """Multiply gradients by the L-BFGS approximation H of the inverse Hessian, giving +H·g.

    Each pair comes from the `params` and gradients of two successive calls. A pair of negative
    curvature is damped, so H stays positive definite.

    Args:
        memory_size: The number of pairs to store; 10 by default.
        scale_init_precond: If false, H₀ = I.
        scaling: With `"scalar"`, H₀ is min(1, 1/‖g‖)·I on the first call and (sᵀy / yᵀy)·I
            afterward, as in optax. `"diagonal"` learns a scale for each variable.

    Returns:
        A transformation whose `update` requires `params`.

    Raises:
        ValueError: If `memory_size` is not a positive integer, or `scaling` is unknown.
    """
    scaling = scaling if scale_init_precond else "none"
    method = LBFGS(scaling=scaling, line_search=EXTERNAL_LINE_SEARCH)
    options = LimitedMemoryOptions.from_method(method, memory_size)
    return build_preconditioning_transformation(options, should_limit_first_step=scaling != "none")


def lbfgs(
    learning_rate: optax.ScalarOrSchedule | None = None,
    memory_size: int | None = None,
    scale_init_precond: bool = True,
    linesearch: BuiltInLineSearch | optax.GradientTransformation | None = _DEFAULT_LINE_SEARCH,
    *,
    scaling: Scaling | None = None,
    value_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """L-BFGS with a line search for the step size t: the update is −t·learning_rate·H·g.

    >>> import jax, jax.numpy as jnp
    >>> loss = lambda p: jnp.sum((p - 2) ** 2)
    >>> opt, params = lbfgs(), jnp.zeros(3)
    >>> state = opt.init(params)
    >>> for _ in range(3):
    ...     value, grad = jax.value_and_grad(loss)(params)
    ...     updates, state = opt.update(grad, state, params, value=value, grad=grad, value_fn=loss)
    ...     params = optax.apply_updates(params, updates)
    >>> print(params.round(3))
    [2. 2. 2.]

    Args:
        learning_rate: A factor or a schedule that scales the direction before the line search.
        memory_size: The number of pairs to store; 10 by default.
        scale_init_precond: If false, H₀ = I.
        linesearch: A line search of this package or of optax, or `None` for t = 1.
        scaling: The initial inverse Hessian H₀, `"diagonal"` or `"scalar"`. The default is
            `"diagonal"` with a line search of this package, and otherwise `"scalar"`, as in optax.
        value_dtype: The dtype of the loss, if it differs from that of the parameters. Only
            `optax.value_and_grad_from_state` needs it.

    Returns:
        A transformation whose `update` requires `params` and, with a line search, `value`, `grad`
        and `value_fn`. It passes further keyword arguments to `value_fn` if that accepts them.
        Under `optax.masked` or `optax.partition`, also pass `full_params=params`.

    Raises:
        TypeError: If `linesearch` has an unsupported type.
        ValueError: If `memory_size` is not a positive integer, `scaling` is unknown, or
            `value_dtype` is given without a line search of this package.
    """
    if not isinstance(linesearch, BuiltInLineSearch):
        scaling = scaling or "scalar"
        preconditioner = scale_by_lbfgs(memory_size, scale_init_precond, scaling=scaling)
        return _chain_step_size(preconditioner, learning_rate, linesearch, value_dtype)
    scaling = (scaling or "diagonal") if scale_init_precond else "none"
    method = LBFGS(scaling=scaling, line_search=linesearch)
    options = LimitedMemoryOptions.from_method(method, memory_size)
    return build_line_search_transformation(options, linesearch, learning_rate, value_dtype)


def bfgs(
    learning_rate: optax.ScalarOrSchedule | None = None,
    linesearch: BuiltInLineSearch | optax.GradientTransformation | None = _DEFAULT_LINE_SEARCH,
    *,
    self_scaling: bool = True,
    value_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Dense BFGS with a line search, in O(n²) time and space.

    Args:
        learning_rate: A factor or a schedule that scales the direction before the line search.
        linesearch: A line search of this package or of optax, or `None` for a step size of 1.
        self_scaling: Whether to enlarge H before an update, if the pair shows it to be too small.
        value_dtype: The dtype of the loss, as in `lbfgs`.

    Returns:
        A transformation whose `update` takes the same arguments as that of `lbfgs`.

    Raises:
        TypeError: If `linesearch` has an unsupported type.
        ValueError: If `value_dtype` is given without a line search of this package.
    """

    def build_options(line_search: BuiltInLineSearch) -> TransformationOptions:
        method = BFGS(self_scaling=self_scaling, line_search=line_search)
        return TransformationOptions(Options.from_arguments(method))

    if not isinstance(linesearch, BuiltInLineSearch):
        options = build_options(EXTERNAL_LINE_SEARCH)
        preconditioner = build_preconditioning_transformation(options, should_limit_first_step=True)
        return _chain_step_size(preconditioner, learning_rate, linesearch, value_dtype)
    options = build_options(linesearch)
    return build_line_search_transformation(options, linesearch, learning_rate, value_dtype)


def lbfgsb(
    bounds: Any,
    memory_size: int | None = None,
    linesearch: BuiltInLineSearch = _DEFAULT_LINE_SEARCH,
    *,
    value_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """L-BFGS-B: L-BFGS with bounds on the parameters.

    `params + updates` always satisfies the bounds, so this must be the last transformation of a
    chain. If `params` violates them, the update only projects it onto them.

    Args:
        bounds: The bounds, in any format that `minimize` accepts.
        memory_size: The number of pairs to store; 10 by default.
        linesearch: A line search of this package.
        value_dtype: The dtype of the loss, as in `lbfgs`.

    Returns:
        A transformation whose `update` takes the same arguments as that of `lbfgs`.

    Raises:
        TypeError: If `linesearch` or `bounds` has an unsupported type.
        ValueError: If `memory_size` is not a positive integer.
    """
    return owlqn(None, memory_size, linesearch, bounds=bounds, value_dtype=value_dtype)


def owlqn(
    l1: PyTree,
    memory_size: int | None = None,
    linesearch: BuiltInLineSearch = _DEFAULT_LINE_SEARCH,
    *,
    bounds: Any = None,
    value_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """OWL-QN: L-BFGS for `value_fn` + Σ l1ᵢ·|xᵢ|, with exact zeros in the solution.

    Args:
        l1: The nonnegative weights: a number, or a pytree prefix of the parameters.
        memory_size: The number of pairs to store; 10 by default.
        linesearch: A line search of this package.
        bounds: Optional bounds, as in `lbfgsb`.
        value_dtype: The dtype of the loss, as in `lbfgs`.

    Returns:
        A transformation whose `update` takes the same arguments as that of `lbfgs`. `value`,
        `grad` and `value_fn` exclude the penalty, and so do `value` and `grad` in the state.

    Raises:
        TypeError: If `linesearch` or `bounds` has an unsupported type.
        ValueError: If `memory_size` is not a positive integer.
    """
    if not isinstance(linesearch, BuiltInLineSearch):
        raise TypeError(
            f"With bounds or l1, linesearch must be {_LINE_SEARCH_NAMES}, not {linesearch!r}."
        )
    method = LBFGS(line_search=linesearch)
    options = LimitedMemoryOptions.from_method(method, memory_size, bounds=bounds, l1=l1)
    return build_line_search_transformation(options, linesearch, None, value_dtype)


def _chain_step_size(
    preconditioner: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule | None,
    linesearch: optax.GradientTransformation | None,
    value_dtype: DTypeLike | None,
) -> optax.GradientTransformationExtraArgs:
    """Chain `preconditioner` with the learning rate, and with optax's line search if given."""
    if not (linesearch is None or isinstance(linesearch, optax.GradientTransformation)):
        raise TypeError(
            f"linesearch must be {_LINE_SEARCH_NAMES}, an optax line search, or None; "
            f"not {linesearch!r}."
        )
    if value_dtype is not None:
        raise ValueError(
            f"value_dtype applies only if linesearch is {_LINE_SEARCH_NAMES}. Omit it."
        )
    return optax.chain(
        preconditioner,
        optax.scale_by_learning_rate(1.0 if learning_rate is None else learning_rate),
        optax.identity() if linesearch is None else add_mask_support(linesearch),
    )
