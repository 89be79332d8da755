"""The interface between the iteration and a feasible set."""

from typing import ClassVar, NamedTuple, Protocol

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.hessian.protocol import HessianApproximation


class SearchDirection(NamedTuple):
    """A direction to search along.

    Attributes:
        direction: d. The point x + d is feasible.
        hessian_direction: B·d, or `None` if d = −H·g, in which case it is −g.
        max_step_size: The largest t for which x + t·d is feasible.
    """

    direction: Vector
    hessian_direction: Vector | None = None
    max_step_size: Array | float = xp.inf


def compute_hessian_direction(hessian_direction: Vector | None, gradient: Vector) -> Vector:
    """Return B·d from the field of a `SearchDirection` and the gradient at its origin."""
    return vector.negate(gradient) if hessian_direction is None else hessian_direction


class FeasibleSet(Protocol):
    """The region in which x may move, with the L1 penalty that is linear on it.

    Attributes:
        is_constrained: Whether a bound or an orthant can block a step.
    """

    is_constrained: ClassVar[bool]

    def project(self, x: Vector) -> Vector:
        """Return the feasible point nearest to `x`."""

    def mask_frozen(self, v: Vector) -> Vector:
        """Zero the components of `v` that belong to frozen variables."""

    def mask_gradient(self, x: Vector, gradient: Vector) -> Vector:
        """Zero the components of the objective's `gradient` that the algorithm must ignore."""

    def add_penalty(self, x: Vector, value: Array) -> Array:
        """Add the L1 penalty at `x`, if there is one, to `value`."""

    def project_gradient(self, x: Vector, gradient: Vector) -> Vector:
        """Return the gradient that is zero at a solution: plain, projected or pseudo-gradient."""

    def compute_direction[H](
        self, hessian: HessianApproximation[H], hessian_state: H, x: Vector, gradient: Vector
    ) -> SearchDirection:
        """Return a feasible step that approximately minimizes the quadratic model."""

    def compute_free_mask(self, x: Vector, gradient: Vector) -> Vector:
        """Return which variables can move from `x` without a first-order increase in value."""

    def clip_step(self, x: Vector, direction: Vector) -> Vector:
        """Shorten each component of `direction` so that x + direction is feasible."""

    def compute_trial_point(self, x: Vector, direction: Vector, step: Array) -> Vector:
        """Return x + step·direction in the dtypes of `x`. A zero `step` ignores `direction`."""

    def compute_slope(self, x: Vector, direction: Vector, gradient: Vector) -> Array:
        """Return the slope, with the penalty, where the line from `x` has this `gradient`."""
