"""The arguments of `update`, converted from the caller's pytrees to what `jit` can take."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from lbfgs_jax.backend import vector
from lbfgs_jax.backend.control_flow import select
from lbfgs_jax.backend.pytree import PyTree, pytree_dataclass
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.optax.contract import is_empty_state
from lbfgs_jax.optax.loss import apply_mask, trace_loss
from lbfgs_jax.optax.options import TransformationOptions
from lbfgs_jax.optax.secant_state import SecantState
from lbfgs_jax.problem.layout import Layout
from lbfgs_jax.problem.objective import Objective, pack_gradient, validate_real_scalar
from lbfgs_jax.problem.resolved_options import ResolvedOptions
from lbfgs_jax.problem.variables import build_layout


class TransformationState(Protocol):
    """The fields that the states of all transformations have."""

    @property
    def count(self) -> Array:
        """The number of steps taken."""

    @property
    def secant(self) -> SecantState:
        """The Hessian approximation and the last call."""


@pytree_dataclass
class UpdateInputs:
    """The positional arguments of `update`.

    Attributes:
        options: The options of the transformation, resolved for `params`.
        variables: The leaves of `params` that are optimized.
        fixed_leaves: The other arrays of `params`.
        updates: The entry of each variable in `updates`.
    """

    options: ResolvedOptions
    variables: list[ArrayLike]
    fixed_leaves: list[ArrayLike]
    updates: list[ArrayLike]

    @staticmethod
    def from_arguments(
        options: TransformationOptions, updates: PyTree, state: TransformationState, params: PyTree
    ) -> UpdateInputs:
        """Flatten the arguments. Raises `ValueError` if `updates` does not match `params`."""
        layout, variables, fixed_leaves = build_layout(params)
        resolved = options.get_update_options(state.secant).resolve(layout, fixed_leaves)
        return UpdateInputs(
            resolved, variables, fixed_leaves, layout.read_variables("grads", updates)
        )

    @property
    def layout(self) -> Layout:
        """The layout of `params`."""
        return self.options.layout

    def pack_variables(self) -> Vector:
        """Return `params` as a block vector."""
        return self.layout.cast_and_pack(self.variables)

    def pack_updates(self) -> Vector:
        """Return `updates` as a real gradient. By optax's convention it is already conjugated."""
        return vector.promote_dtype(self.layout.cast_and_pack(self.updates))

    def build_output(self, values: list[Array], updates: PyTree) -> PyTree:
        """Return `values` in the structure of `updates`, with `None` wherever that has `None`."""
        output = self.layout.build_tangent(values, self.fixed_leaves)
        select_leaf = lambda update, leaf: None if update is None else leaf
        return jax.tree.map(select_leaf, updates, output, is_leaf=lambda node: node is None)


@pytree_dataclass
class LossInputs:
    """The further inputs of a transformation that evaluates the loss.

    Attributes:
        objective: `value_fn`, traced with its keyword arguments.
        value: The loss at `params`, if the caller passed it.
        grad: The entry of each variable in `grad`, or `None` if `updates` is that gradient.
        learning_rate: The value of the learning rate schedule for this step, if there is one.
    """

    objective: Objective
    value: Array | None
    grad: list[ArrayLike] | None
    learning_rate: ArrayLike | None

    def pack_gradient(self, inputs: UpdateInputs) -> Vector:
        """Return the gradient of the loss, unaffected by earlier transformations of a chain."""
        layout = inputs.layout
        if self.grad is None:
            return inputs.pack_updates()
        gradient = pack_gradient(layout, self.grad, 1)
        if not any(variable.is_complex for variable in layout.variables):
            return gradient
        # `grad` should be the output of jax.grad, but some callers pass its conjugate for both
        # arguments. Object identity cannot detect that across a jit or a mask.
        is_conjugated = vector.all_true(
            jnp.equal, layout.cast_and_pack(self.grad), layout.cast_and_pack(inputs.updates)
        )
        return select(is_conjugated, inputs.pack_updates(), gradient)

    def evaluate_loss(self, inputs: UpdateInputs, x: Vector) -> tuple[Array, Vector]:
        """Return the value and the gradient of the loss at `x`."""
        value, gradients, _ = self.objective.evaluate(inputs.layout.unpack(x), inputs.fixed_leaves)
        return value, pack_gradient(inputs.layout, gradients, 1)


def build_update_function[S: TransformationState](
    run_iteration: Callable[[UpdateInputs, LossInputs, S], tuple[list[Array], S]],
    options: TransformationOptions,
    learning_rate: optax.ScalarOrSchedule | None,
    *,
    requires_value_and_grad: bool,
    usage_message: str,
) -> Callable[..., tuple[PyTree, S]]:
    """Build the `update` of a transformation that evaluates the loss.

    Args:
        run_iteration: Returns the step of each variable, and the next state.
        options: The options of the transformation.
        learning_rate: A number, a schedule or `None`.
        requires_value_and_grad: Whether those two keyword arguments are required.
        usage_message: The message of the `TypeError` for a missing argument.
    """

    def update(
        updates: PyTree,
        state: S,
        params: PyTree = None,
        *,
        value: ArrayLike | None = None,
        grad: PyTree = None,
        value_fn: Callable[..., ArrayLike] | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree, S]:
        if is_empty_state(state):
            return updates, state
        lacks_value_or_grad = requires_value_and_grad and (value is None or grad is None)
        if params is None or value_fn is None or lacks_value_or_grad:
            raise TypeError(usage_message)
        inputs = UpdateInputs.from_arguments(options, updates, state, params)
        grad_entries = None
        if grad is not None and grad is not updates:
            grad_entries = inputs.layout.read_variables("grad", apply_mask(grad, params))
        loss = LossInputs(
            objective=trace_loss(value_fn, extra_args, inputs.layout, inputs.fixed_leaves),
            value=None if value is None else validate_real_scalar(value, "value"),
            grad=grad_entries,
            learning_rate=learning_rate(state.count) if callable(learning_rate) else learning_rate,
        )
        step, state = run_iteration(inputs, loss, state)
        return inputs.build_output(step, updates), state

    return update
