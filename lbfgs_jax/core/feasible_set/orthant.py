"""An L1 penalty Σ cᵢ·|xᵢ|, with or without bounds: OWL-QN (Andrew and Gao 2007).

Within one orthant the penalty is linear, and an orthant is a box. So each iteration selects an
orthant by the pseudo-gradient and takes a bound-constrained step inside it. That minimizes the
quadratic model over the nonzero variables, whereas the published method only masks the step −H·g.
"""

from typing import ClassVar

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.feasible_set.box import Box
from lbfgs_jax.core.feasible_set.protocol import SearchDirection
from lbfgs_jax.core.hessian.protocol import HessianApproximation


@pytree_dataclass
class Orthant:
    """The `FeasibleSet` of a problem with an L1 penalty.

    Attributes:
        weights: The nonnegative weights c.
        box: The bounds, which are infinite if the caller gave none.
    """

    is_constrained: ClassVar[bool] = True
    weights: Vector
    box: Box

    def project(self, x: Vector) -> Vector:
        return self.box.project(x)

    def mask_frozen(self, v: Vector) -> Vector:
        return self.box.mask_frozen(v)

    def mask_gradient(self, x: Vector, gradient: Vector) -> Vector:
        return self.box.mask_gradient(x, gradient)

    def add_penalty(self, x: Vector, value: Array) -> Array:
        return value + vector.dot(self.weights, vector.map_blocks(xp.abs, vector.promote_dtype(x)))

    def project_gradient(self, x: Vector, gradient: Vector) -> Vector:
        return self.box.project_gradient(x, self._compute_pseudo_gradient(x, gradient))

    def compute_direction[H](
        self, hessian: HessianApproximation[H], hessian_state: H, x: Vector, gradient: Vector
    ) -> SearchDirection:
        steepest_descent = vector.negate(self._compute_pseudo_gradient(x, gradient))
        total_gradient = self._add_l1_gradient(x, steepest_descent, gradient)
        box = self._build_orthant_box(x, steepest_descent)
        return box.compute_direction(hessian, hessian_state, x, total_gradient)

    def compute_free_mask(self, x: Vector, gradient: Vector) -> Vector:
        downhill = vector.negate(self._compute_pseudo_gradient(x, gradient))
        box = self._build_orthant_box(x, downhill)
        return box.compute_free_mask(x, self._add_l1_gradient(x, downhill, gradient))

    def clip_step(self, x: Vector, direction: Vector) -> Vector:
        return self._build_orthant_box(x, direction).clip_step(x, direction)

    def compute_trial_point(self, x: Vector, direction: Vector, step: Array) -> Vector:
        return self._build_orthant_box(x, direction).compute_trial_point(x, direction, step)

    def compute_slope(self, x: Vector, direction: Vector, gradient: Vector) -> Array:
        return vector.dot(self._add_l1_gradient(x, direction, gradient), direction)

    def _compute_pseudo_gradient(self, x: Vector, gradient: Vector) -> Vector:
        """Return the subgradient of minimum norm."""

        def compute_block(x: Array, g: Array, c: Array) -> Array:
            return xp.where(x == 0, g - xp.clip(g, -c, c), g + c * xp.sign(x))

        return self.mask_frozen(
            vector.map_blocks(compute_block, vector.promote_dtype(x), gradient, self.weights)
        )

    def _add_l1_gradient(self, x: Vector, direction: Vector, gradient: Vector) -> Vector:
        """Add the gradient of the penalty in the orthant that `direction` enters from `x`."""
        l1_gradient = self.mask_frozen(vector.multiply(self.weights, _compute_signs(x, direction)))
        return vector.map_blocks(xp.add, gradient, l1_gradient)

    def _build_orthant_box(self, x: Vector, direction: Vector) -> Box:
        """Intersect the bounds with that orthant. A variable of weight 0 may change its sign."""

        def tighten_lower(bound: Array, sign: Array, c: Array) -> Array:
            return xp.where((c > 0) & (sign >= 0), xp.maximum(bound, 0), bound)

        def tighten_upper(bound: Array, sign: Array, c: Array) -> Array:
            return xp.where((c > 0) & (sign <= 0), xp.minimum(bound, 0), bound)

        signs = _compute_signs(x, direction)
        return Box(
            vector.map_blocks(tighten_lower, self.box.lower, signs, self.weights),
            vector.map_blocks(tighten_upper, self.box.upper, signs, self.weights),
            self.box.unconstrained,
        )


def _compute_signs(x: Vector, direction: Vector) -> Vector:
    """Return the sign of each variable or, where it is zero, the sign of `direction`."""
    return vector.map_blocks(
        lambda x, d: xp.sign(xp.where(x == 0, d, x)), vector.promote_dtype(x), direction
    )
