"""No constraints, other than frozen variables."""

from typing import ClassVar

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.feasible_set.protocol import SearchDirection
from lbfgs_jax.core.hessian.protocol import HessianApproximation


@pytree_dataclass
class Unconstrained:
    """The `FeasibleSet` of a problem without bounds or an L1 penalty.

    Attributes:
        frozen: The mask of the frozen variables, if there are any. Their gradient components are
            zeroed, so the secant pairs and the search directions are zero there too.
    """

    is_constrained: ClassVar[bool] = False
    frozen: Vector | None = None

    def project(self, x: Vector) -> Vector:
        return x

    def mask_frozen(self, v: Vector) -> Vector:
        if self.frozen is None:
            return v
        return vector.map_blocks(lambda frozen, v: xp.where(frozen, 0, v), self.frozen, v)

    def mask_gradient(self, x: Vector, gradient: Vector) -> Vector:
        return self.mask_frozen(gradient)

    def add_penalty(self, x: Vector, value: Array) -> Array:
        return value

    def project_gradient(self, x: Vector, gradient: Vector) -> Vector:
        return gradient

    def compute_direction[H](
        self, hessian: HessianApproximation[H], hessian_state: H, x: Vector, gradient: Vector
    ) -> SearchDirection:
        return SearchDirection(hessian.compute_descent(hessian_state, gradient))

    def compute_free_mask(self, x: Vector, gradient: Vector) -> Vector:
        return vector.map_blocks(lambda one: one > 0, self.mask_frozen(vector.full_like(x, 1)))

    def clip_step(self, x: Vector, direction: Vector) -> Vector:
        return direction

    def compute_trial_point(self, x: Vector, direction: Vector, step: Array) -> Vector:
        def advance_block(x: Array, promoted: Array, d: Array) -> Array:
            return xp.where(step > 0, promoted + step * d, promoted).astype(x.dtype)

        return vector.map_blocks(advance_block, x, vector.promote_dtype(x), direction)

    def compute_slope(self, x: Vector, direction: Vector, gradient: Vector) -> Array:
        return vector.dot(gradient, direction)
