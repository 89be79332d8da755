"""Detect a loss that decays to zero as x grows without limit, as on separable data.

Locally that looks like the approach to a minimum, so two probes are made at multiples of x. At the
near one the loss must still be positive, unlike a hinge loss. At the far one it must underflow.
"""

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.termination.accuracy import get_value_tolerance
from lbfgs_jax.core.termination.protocol import TerminationContext

# A loss that has decayed exponentially to the value tolerance underflows this many times further.
_FAR_DISTANCE = 64
_NEAR_DISTANCE = 0.5


def is_decaying(context: TerminationContext, direction: Vector) -> Array:
    """Whether the value is nearly zero while `direction` still enlarges x."""
    x, value = vector.promote_dtype(context.line.best.x), context.line.best.value
    max_value = get_value_tolerance(context.eps) * context.stall.total_decrease
    return (value > 0) & (value <= max_value) & (vector.dot(x, direction) > 1e-3 * vector.dot(x, x))


def compute_tail_probe(context: TerminationContext, is_far: Array) -> tuple[Vector, Array]:
    """Return the step to the near or the far probe, and whether it is feasible."""
    x, feasible_set = context.line.best.x, context.feasible_set
    distance = xp.where(is_far, _FAR_DISTANCE, _NEAR_DISTANCE)
    step = feasible_set.mask_frozen(vector.scale(distance, vector.promote_dtype(x)))
    return step, vector.all_true(xp.equal, step, feasible_set.clip_step(x, step))


def is_still_decaying(context: TerminationContext) -> Array:
    """Whether the value at the near probe is lower, but not zero."""
    return (context.trial.value > 0) & (context.trial.value < context.line.best.value)


def has_vanished(context: TerminationContext) -> Array:
    """Whether the value at the far probe is zero."""
    return xp.abs(context.trial.value) <= context.line.best.value * context.eps**2
