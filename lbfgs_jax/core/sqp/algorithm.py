"""A method, configured for one problem with general constraints."""

import numpy as np

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.pytree import pytree_dataclass, static_field
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.algorithm import Algorithm
from lbfgs_jax.core.line_search.state import Point
from lbfgs_jax.core.sqp.kkt_system import KKTSystem, Reduction, Rows
from lbfgs_jax.core.sqp.linearization import Linearization, compute_violation
from lbfgs_jax.core.sqp.state import ConstrainedPoint, SQPState
from lbfgs_jax.core.termination.tolerances import Tolerances


@pytree_dataclass
class SQPAlgorithm:
    """The parts of an `Algorithm`, and the limits of the general constraints.

    Attributes:
        base: The Hessian approximation, the bounds, the budgets and the line search's constants.
        lower: The lower limits.
        upper: The upper limits.
        tolerances: The caller's tolerances, or `None` for the default test.
        system_type: The linear algebra that suits the Hessian approximation.
    """

    base: Algorithm
    lower: Array
    upper: Array
    tolerances: Tolerances | None
    system_type: type[KKTSystem] = static_field()

    @property
    def has_bounds(self) -> bool:
        return self.base.feasible_set.is_constrained

    def build_point(self, point: Point, constraints: Linearization) -> ConstrainedPoint:
        """Zero the frozen columns of J, and the non-finite entries of its inactive rows.

        Such entries are common: ‖x‖ ≤ 1 has no derivative at x = 0.
        """
        is_inactive = (constraints.values > self.lower) & (constraints.values < self.upper)
        is_unfrozen = self.base.feasible_set.mask_frozen(vector.full_like(point.x, 1))

        def mask_block(rows: Array, is_unfrozen: Array) -> Array:
            is_ignored = is_inactive.reshape((-1,) + (1,) * is_unfrozen.ndim) & ~xp.isfinite(rows)
            return xp.where(is_ignored | (is_unfrozen[None] == 0), 0, rows)

        jacobian = vector.map_blocks(mask_block, constraints.jacobian, is_unfrozen)
        return ConstrainedPoint(point, Linearization(constraints.values, jacobian))

    def compute_violation(self, point: ConstrainedPoint) -> Array:
        """Return the signed violation of each constraint."""
        return compute_violation(point.constraints.values, self.lower, self.upper)

    def compute_merit(self, state: SQPState, value: Array, violation: Array) -> Array:
        """Return f + Σ μᵢ·|violationᵢ| or, during restoration, ½·Σ wᵢ·violationᵢ²."""
        penalized = value + xp.sum(state.penalties * xp.abs(violation))
        return xp.where(state.is_restoring, state.compute_infeasibility(violation), penalized)

    def compute_gradient(
        self, state: SQPState, point: ConstrainedPoint, violation: Array
    ) -> Vector:
        """Return the Lagrangian's gradient at `point` or, in a restoration, Jᵀ·(w·violation)."""
        product = point.constraints.multiply_transposed(state.compute_row_weights(violation))
        return vector.map_blocks(xp.add, self.mask_objective(state, point.point.gradient), product)

    def mask_objective(self, state: SQPState, gradient: Vector) -> Vector:
        """Return `gradient`, or zero during restoration, which ignores the objective."""
        return vector.map_blocks(lambda g: xp.where(state.is_restoring, 0, g), gradient)

    def compute_step_limits(self, x: Vector, values: Array) -> tuple[Rows, Rows]:
        """Return the limits on A·d at `x`, where the constraints have `values`."""

        def compute_limit(limit: Array, step: float) -> Rows:
            clipped = self.base.feasible_set.clip_step(x, vector.full_like(x, step))
            return limit - values, *(clipped if self.has_bounds else ())

        return compute_limit(self.lower, -xp.inf), compute_limit(self.upper, xp.inf)

    def create_reduction(self, dtype: np.dtype) -> Reduction:
        """Return zeros with the shapes of the KKT system's `Reduction`."""
        return self.system_type.create_reduction(self.base.hessian, len(self.lower), dtype)

    def build_system(self, state: SQPState) -> KKTSystem:
        """Prepare the linear algebra at the current point."""
        elasticity = xp.where(state.is_restoring, 1 / state.weights, 0)
        return self.system_type(
            self.base.hessian, state.hessian, state.current.constraints, self.has_bounds, elasticity
        )
