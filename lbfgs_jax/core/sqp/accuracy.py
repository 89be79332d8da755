"""The scales of a constrained solve, and the tolerances that follow from them.

Each tolerance has the units of the quantity that it limits, so no test depends on the units of the
objective or of a constraint.
"""

from typing import TYPE_CHECKING

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array

if TYPE_CHECKING:
    from lbfgs_jax.core.sqp.algorithm import SQPAlgorithm
    from lbfgs_jax.core.sqp.state import SQPState

# After a stall, a constraint may be this many times noisier than the rounding of its terms.
_STALLED_FEASIBILITY_FACTOR = 2


@pytree_dataclass
class Accuracy:
    """The tolerances at the current point.

    Attributes:
        max_step: The largest step of each variable that is negligible.
        rounding: The rounding error of each constraint: ε times the magnitude of its terms.
        max_violation: The largest violation of each constraint that counts as feasible.
        max_stalled_violation: The same after a stall.
        max_constraint_noise: The largest violation that can be attributed to noise.
        value_scale: The magnitude of the merit function, without any constant that is added to it.
        max_decrease: The largest predicted decrease of the merit function that is negligible.
        resolution: The rounding error of the merit function.
        max_noise: The largest change of the merit function that can be attributed to noise.
    """

    max_step: Vector
    rounding: Array
    max_violation: Array
    max_stalled_violation: Array
    max_constraint_noise: Array
    value_scale: Array
    max_decrease: Array
    resolution: Array
    max_noise: Array

    @staticmethod
    def from_state(algorithm: SQPAlgorithm, state: SQPState) -> Accuracy:
        point, progress, eps = state.point, state.progress, algorithm.base.eps
        abs_x = vector.map_blocks(xp.abs, vector.promote_dtype(point.x))
        inverse_diagonal = algorithm.base.hessian.estimate_inverse_diagonal(state.hessian)
        magnitudes = progress.constraint_scale
        max_constraint_noise = eps**0.4 * magnitudes
        noise = xp.minimum(progress.constraint_noise, 4 * max_constraint_noise)
        # Rounding x changes a constraint by up to ε/2 times its magnitude. Its evaluation adds ε/2.
        rounding_limit = max(eps, 1e-12) * magnitudes

        violation = xp.abs(algorithm.compute_violation(state.current))
        # Terms that cancel in f are about as large as xᵀBx, or as the range of f.
        cancelled = xp.minimum(
            progress.value_range, vector.dot(abs_x, vector.divide(abs_x, inverse_diagonal))
        )
        terms = (
            xp.abs(point.value) + cancelled + xp.sum(state.penalties * (magnitudes + noise / eps))
        )
        terms += vector.dot(abs_x, vector.map_blocks(xp.abs, point.gradient))
        resolution = eps * xp.where(
            state.is_restoring, xp.sum(state.weights * violation * (violation + magnitudes)), terms
        )
        value_scale = xp.where(
            state.is_restoring,
            state.compute_infeasibility(violation),
            xp.minimum(xp.abs(point.value), progress.value_range),
        )
        return Accuracy(
            max_step=vector.scale(max(32 * eps, 1e-8), progress.x_scale),
            rounding=eps * magnitudes,
            max_violation=xp.maximum(rounding_limit, noise),
            max_stalled_violation=xp.maximum(_STALLED_FEASIBILITY_FACTOR * rounding_limit, noise),
            max_constraint_noise=max_constraint_noise,
            value_scale=value_scale,
            max_decrease=max(eps / 100, 1e-13) * value_scale,
            resolution=resolution,
            max_noise=eps ** (-1 / 3) * resolution,
        )

    @property
    def min_escape_decrease(self) -> Array:
        """The smallest decrease of the merit function that shows a point not to be a minimum."""
        return 10 * xp.maximum(self.max_decrease, self.resolution)

    def is_negligible(self, step: Vector) -> Array:
        """Whether `step` changes no variable by more than the accuracy that is asked of x."""
        return vector.all_true(lambda d, limit: xp.abs(d) <= limit, step, self.max_step)


def update_accuracy(algorithm: SQPAlgorithm, state: SQPState) -> SQPState:
    """Recompute the tolerances after a change of the point, of H or of the merit function."""
    return state.replace(accuracy=Accuracy.from_state(algorithm, state))
