"""Lower and upper bounds on each variable: L-BFGS-B and BFGS-B."""

from typing import ClassVar

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import apply_rarely
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.feasible_set.dual_step import compute_dual_step
from lbfgs_jax.core.feasible_set.protocol import SearchDirection
from lbfgs_jax.core.feasible_set.subspace_step import compute_max_step_size, compute_subspace_step
from lbfgs_jax.core.feasible_set.unconstrained import Unconstrained
from lbfgs_jax.core.hessian.protocol import HessianApproximation


@pytree_dataclass
class Box:
    """The `FeasibleSet` lower ≤ x ≤ upper.

    Attributes:
        lower: The lower bounds, in the dtypes of x so that a variable can equal its bound exactly.
        upper: The upper bounds, likewise.
        unconstrained: The same set without bounds, which has the mask of frozen variables.
    """

    is_constrained: ClassVar[bool] = True
    lower: Vector
    upper: Vector
    unconstrained: Unconstrained

    def project(self, x: Vector) -> Vector:
        return vector.map_blocks(xp.clip, x, self.lower, self.upper)

    def mask_frozen(self, v: Vector) -> Vector:
        return self.unconstrained.mask_frozen(v)

    def add_penalty(self, x: Vector, value: Array) -> Array:
        return value

    def mask_gradient(self, x: Vector, gradient: Vector) -> Vector:
        """Also zero the infinite components of active variables, such as that of √x at 0."""

        def mask_block(g: Array, is_active: Array) -> Array:
            return xp.where(is_active & ~xp.isfinite(g), 0, g)

        active_mask = self._compute_active_mask(x, gradient)
        return self.mask_frozen(vector.map_blocks(mask_block, gradient, active_mask))

    def project_gradient(self, x: Vector, gradient: Vector) -> Vector:
        return _zero_active(gradient, self._compute_active_mask(x, gradient))

    def compute_direction[H](
        self, hessian: HessianApproximation[H], hessian_state: H, x: Vector, gradient: Vector
    ) -> SearchDirection:
        """Return the L-BFGS-B step, or a cheaper one if that is accurate enough."""
        active_mask = self._compute_active_mask(x, gradient)
        min_step, max_step = self._compute_step_bounds(x)
        negative_gradient = _zero_active(vector.negate(gradient), active_mask)
        apply_inverse = lambda v: hessian.apply_inverse(hessian_state, v, active_mask)
        inverse_diagonal = hessian.estimate_inverse_diagonal(hessian_state)
        bounds = _zero_active(min_step, active_mask), _zero_active(max_step, active_mask)
        if hessian.has_cheap_model:
            direction, is_acceptable = _compute_clipped_step(
                apply_inverse(negative_gradient),
                inverse_diagonal,
                negative_gradient,
                bounds,
                hessian.clipping_tolerance,
            )
            hessian_direction = negative_gradient
        else:
            direction, hessian_direction, is_acceptable = compute_dual_step(
                apply_inverse, inverse_diagonal, negative_gradient, *bounds
            )

        def solve_subproblem(_: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
            step_bounds = self.mask_frozen(min_step), self.mask_frozen(max_step)
            model = hessian.build_step_model(hessian_state)
            step, hessian_step = compute_subspace_step(model, gradient, *step_bounds)
            # If the model only approximates B, its product with the step is not B·d.
            return step, hessian_step if hessian.has_cheap_model else vector.full_like(step, 0)

        direction, hessian_direction = apply_rarely(
            ~is_acceptable, solve_subproblem, (direction, hessian_direction)
        )
        max_step_size = xp.fmax(compute_max_step_size(direction, min_step, max_step), 1)
        return SearchDirection(direction, hessian_direction, max_step_size)

    def compute_free_mask(self, x: Vector, gradient: Vector) -> Vector:
        def is_free(
            is_unfrozen: Array, is_active: Array, g: Array, lower: Array, upper: Array
        ) -> Array:
            return is_unfrozen & (~is_active | ((g == 0) & (lower < upper)))

        masks = (
            self.unconstrained.compute_free_mask(x, gradient),
            self._compute_active_mask(x, gradient),
        )
        return vector.map_blocks(is_free, *masks, gradient, self.lower, self.upper)

    def clip_step(self, x: Vector, direction: Vector) -> Vector:
        return vector.map_blocks(xp.clip, direction, *self._compute_step_bounds(x))

    def compute_trial_point(self, x: Vector, direction: Vector, step: Array) -> Vector:
        """Set a variable that reaches a bound to that bound: x + (bound − x) may be inexact."""
        padded_step = step * (1 + 4 * xp.finfo(step.dtype).eps)

        def snap_to_bounds(
            x: Array, d: Array, min_step: Array, max_step: Array, lower: Array, upper: Array
        ) -> Array:
            change = padded_step * d
            x = xp.where(change < min_step, lower, xp.where(change > max_step, upper, x))
            return xp.clip(x, lower, upper)

        trial = self.unconstrained.compute_trial_point(x, direction, step)
        return vector.map_blocks(
            snap_to_bounds, trial, direction, *self._compute_step_bounds(x), self.lower, self.upper
        )

    def compute_slope(self, x: Vector, direction: Vector, gradient: Vector) -> Array:
        return vector.dot(gradient, direction)

    def _compute_step_bounds(self, x: Vector) -> tuple[Vector, Vector]:
        """Return the smallest and the largest feasible step of each variable."""
        return vector.subtract(self.lower, x), vector.subtract(self.upper, x)

    def _compute_active_mask(self, x: Vector, gradient: Vector) -> Vector:
        """Mark the variables with equal bounds, and those at a bound that blocks their descent."""

        def is_active(x: Array, g: Array, lower: Array, upper: Array) -> Array:
            return ((x <= lower) & (g >= 0)) | ((x >= upper) & (g <= 0)) | (lower == upper)

        return vector.map_blocks(is_active, x, gradient, self.lower, self.upper)


def _compute_clipped_step(
    unclipped: Vector,
    inverse_diagonal: Vector,
    negative_gradient: Vector,
    bounds: tuple[Vector, Vector],
    tolerance: float,
) -> tuple[Vector, Array]:
    """Clip the quasi-Newton step of the inactive variables, and say whether that is acceptable.

    Clipping by e loses ½eᵀBe of the predicted decrease −½gᵀd, which the diagonal of H estimates.
    Once the active set is constant, e = 0 and the step is that of L-BFGS-B.
    """
    direction = vector.map_blocks(xp.clip, unclipped, *bounds)
    excess = vector.subtract(unclipped, direction)
    loss = vector.dot(excess, vector.divide(excess, inverse_diagonal))
    return direction, loss <= tolerance * vector.dot(negative_gradient, direction)


def _zero_active(v: Vector, active_mask: Vector) -> Vector:
    return vector.map_blocks(lambda v, is_active: xp.where(is_active, 0, v), v, active_mask)
