"""The transformation that multiplies gradients by H. The rest of its chain sets the step size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from lbfgs_jax.backend import vector
from lbfgs_jax.backend.control_flow import apply_rarely
from lbfgs_jax.backend.platform import specialize_for_platform
from lbfgs_jax.backend.pytree import PyTree
from lbfgs_jax.core.hessian.protocol import HessianState
from lbfgs_jax.core.line_search.backtracking import Backtracking
from lbfgs_jax.optax.contract import is_empty_state, wrap_init
from lbfgs_jax.optax.inputs import UpdateInputs
from lbfgs_jax.optax.options import TransformationOptions
from lbfgs_jax.optax.secant_state import SecantState
from lbfgs_jax.problem.variables import build_layout

# Represents the chain's step size rule in a `Method`, and is never run. Like that rule it does not
# ensure the curvature condition, so `Algorithm.update_hessian` damps pairs.
EXTERNAL_LINE_SEARCH = Backtracking()


class PreconditionerState(NamedTuple):
    """The state of `scale_by_lbfgs`, and of `lbfgs` and `bfgs` with optax's line search or none.

    Attributes:
        count: The number of updates.
        secant: The Hessian approximation and the last call.
    """

    count: Array  # type: ignore[assignment]
    secant: SecantState


def build_preconditioning_transformation(
    options: TransformationOptions, should_limit_first_step: bool
) -> optax.GradientTransformation:
    """Build the transformation that returns +H·g.

    Args:
        options: The options, whose method uses `EXTERNAL_LINE_SEARCH`.
        should_limit_first_step: Whether H is min(1, 1/‖g‖)·I on the first call, instead of I.
    """

    def init(params: PyTree) -> PreconditionerState:
        return PreconditionerState(jnp.int32(0), options.create_secant_state(*build_layout(params)))

    def update(
        updates: PyTree, state: PreconditionerState, params: PyTree = None
    ) -> tuple[PyTree, PreconditionerState]:
        if is_empty_state(state):
            return updates, state
        if params is None:
            raise TypeError("update requires params: call opt.update(grads, state, params).")
        inputs = UpdateInputs.from_arguments(options, updates, state, params)
        product, state = _precondition_gradient(inputs, state, should_limit_first_step)
        return inputs.build_output(product, updates), state

    return optax.GradientTransformation(wrap_init(init), update)  # type: ignore[arg-type]


@jax.jit(static_argnums=2)
@specialize_for_platform
def _precondition_gradient(
    inputs: UpdateInputs, state: PreconditionerState, should_limit_first_step: bool
) -> tuple[list[Array], PreconditionerState]:
    algorithm, is_first = inputs.options.build_algorithm(), state.count == 0
    x, gradient = inputs.pack_variables(), inputs.pack_updates()

    def limit_first_step(_: HessianState) -> HessianState:
        factor = jnp.minimum(1, lax.rsqrt(vector.dot(gradient, gradient)))
        return algorithm.hessian.init_state(vector.scale(factor, vector.full_like(x, 1)))

    hessian_state = state.secant.hessian
    if should_limit_first_step:
        hessian_state = apply_rarely(is_first, limit_first_step, hessian_state)
    pair, hessian_step = state.secant.build_pair(x, gradient, is_first)
    # Damping only nonpositive curvature keeps the other iterates equal to optax's.
    hessian_state = algorithm.update_hessian(hessian_state, pair, hessian_step, pair.sy <= 0)
    search_direction = algorithm.compute_direction(None, hessian_state, x, gradient)
    secant = state.secant.record_call(hessian_state, x, gradient, search_direction)
    product = inputs.layout.unpack(vector.negate(search_direction.direction))
    return product, PreconditionerState(optax.safe_increment(state.count), secant)
