"""Calls to the `value_fn` argument of `update`, also under `optax.masked`."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from lbfgs_jax.backend.pytree import PyTree
from lbfgs_jax.optax.contract import is_empty_state, wrap_init
from lbfgs_jax.problem.layout import Layout
from lbfgs_jax.problem.objective import Objective, trace_objective
from lbfgs_jax.problem.signatures import get_parameters

_FULL_PARAMS = "full_params"
_MASKED_USAGE_MESSAGE = """\
optax.masked and optax.partition hide some parameters from this transformation, but value_fn needs
them. Also pass all parameters as full_params, and leave mask_compatible_extra_args false:
    value, grad = jax.value_and_grad(loss)(params)
    updates, state = opt.update(
        grad, state, params, value=value, grad=grad, value_fn=loss, full_params=params
    )"""


def trace_loss(
    value_fn: Callable[..., ArrayLike],
    extra_args: dict[str, Any],
    layout: Layout,
    fixed_leaves: list[ArrayLike],
) -> Objective:
    """Trace `value_fn` with those of the keyword arguments `extra_args` that it accepts."""

    def call_loss(x: PyTree, full_params: PyTree, kwargs: dict[str, Any]) -> ArrayLike:
        return _call_value_fn(value_fn, x, full_params, kwargs)

    args = extra_args.get(_FULL_PARAMS), _select_kwargs(value_fn, extra_args)
    return trace_objective(call_loss, args, layout, fixed_leaves)


def apply_mask(tree: PyTree, params: PyTree) -> PyTree:
    """Mask `tree` like `params`. By default optax does not mask keyword arguments."""
    if not _has_masked_node(params):
        return tree
    mask_leaf = lambda param, leaf: param if _is_masked_node(param) else leaf
    return jax.tree.map(mask_leaf, params, tree, is_leaf=_is_masked_node)


def add_mask_support(
    line_search: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Wrap one of optax's line searches, so that it accepts `full_params` too."""
    wrapped = optax.with_extra_args_support(line_search)

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        if is_empty_state(state):
            return updates, state
        full_params = extra_args.pop(_FULL_PARAMS, None)
        if extra_args.keys() >= {"value", "grad", "value_fn"} and _has_masked_node(params):
            value, grad, value_fn = (extra_args.pop(key) for key in ("value", "grad", "value_fn"))
            kwargs = _select_kwargs(value_fn, extra_args)
            extra_args = {
                "value": value,
                "grad": apply_mask(grad, params),
                "value_fn": lambda x: _call_value_fn(value_fn, x, full_params, kwargs),
            }
        return wrapped.update(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(wrap_init(line_search.init), update)


def _select_kwargs(
    value_fn: Callable[..., ArrayLike], extra_args: dict[str, Any]
) -> dict[str, Any]:
    """Return the arguments that `value_fn` accepts. The rest are for other transformations."""
    kwargs = {name: value for name, value in extra_args.items() if name != _FULL_PARAMS}
    if not kwargs:
        return kwargs
    parameters = get_parameters(value_fn)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return kwargs
    return {name: value for name, value in kwargs.items() if name in parameters}


def _call_value_fn(
    value_fn: Callable[..., ArrayLike], x: PyTree, full_params: PyTree, kwargs: dict[str, Any]
) -> ArrayLike:
    if full_params is not None:
        unmask_leaf = lambda leaf, full_leaf: full_leaf if _is_masked_node(leaf) else leaf
        x = jax.tree.map(unmask_leaf, x, full_params, is_leaf=_is_masked_node)
    try:
        return value_fn(x, **kwargs)
    except Exception as error:
        # A masked node alone is not an error: `value_fn` may ignore or replace it.
        if _has_masked_node(x):
            raise TypeError(_MASKED_USAGE_MESSAGE) from error
        raise


def _is_masked_node(node: PyTree) -> bool:
    return isinstance(node, optax.MaskedNode)


def _has_masked_node(tree: PyTree) -> bool:
    return any(map(_is_masked_node, jax.tree.leaves(tree, is_leaf=_is_masked_node)))
