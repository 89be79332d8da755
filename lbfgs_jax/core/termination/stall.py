"""Detect that a solve has stopped making progress, and find the cause."""

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.line_search.state import LineSearchState
from lbfgs_jax.core.status import Status, select_status

# A solve fails after this many stalls with no measurable decrease between them.
MAX_STALL_COUNT = 3


@pytree_dataclass
class StallState:
    """The record of progress.

    A stall is a failed search, or a long run of iterations that lower neither the value nor the
    predicted decrease. The second record keeps a solve going when a large constant in the
    objective hides its changes.

    Attributes:
        total_decrease: f₀ − f, estimated from slopes where the values do not resolve it.
        best_value: The value after the last decrease that exceeded the noise.
        min_descent: The smallest −gᵀd since then.
        noise: The largest error in the value that has been observed since then.
        stalled_iteration_count: The iterations since either record last improved.
        stall_count: The stalls since `best_value` last improved.
        is_stalled: Whether the last search was a stall.
        cause: The `Status` to report if the solve gives up.
    """

    total_decrease: Array
    best_value: Array
    min_descent: Array
    noise: Array
    stalled_iteration_count: Array
    stall_count: Array
    is_stalled: Array
    cause: Array

    @staticmethod
    def create(total_decrease: Array) -> StallState:
        infinity = xp.full_like(total_decrease, xp.inf)
        return StallState(
            total_decrease=total_decrease,
            best_value=infinity,
            min_descent=infinity,
            noise=xp.zeros_like(total_decrease),
            stalled_iteration_count=xp.int32(0),
            stall_count=xp.int32(0),
            is_stalled=xp.bool(False),
            cause=xp.int32(Status.STALLED),
        )

    @property
    def is_exhausted(self) -> Array:
        """Whether the last search was the last stall that a solve is allowed."""
        return self.is_stalled & (self.stall_count >= MAX_STALL_COUNT)

    def update(
        self, line: LineSearchState, is_search: Array, iteration_count: Array, eps: float
    ) -> StallState:
        """Account for a finished `line`. `is_search` is false for a first evaluation or a probe."""
        bracket, value = line.bracket, line.best.value
        resolution = xp.maximum(bracket.compute_resolution(value, eps), self.noise)
        has_decreased = value < self.best_value - resolution
        descent = -bracket.initial_slope
        is_flatter = is_search & (descent < 0.25 * self.min_descent)
        count = xp.where(
            has_decreased | is_flatter, 0, self.stalled_iteration_count + is_search.astype(xp.int32)
        )
        has_failed = is_search & ~bracket.is_accepted
        # A search that fails this early, as with a small `max_steps`, is no evidence about f.
        is_truncated = has_failed & (bracket.trial_count <= 2)
        is_stalled = has_failed | (count > 12 + iteration_count // 4)

        noise = xp.maximum(bracket.noise, xp.where(has_decreased, 0, self.noise))
        # A decrease that the gradient predicts and no step achieves is noise, if it is small.
        is_non_finite = has_failed & xp.isnan(bracket.high.change)
        is_unachievable = has_failed | (is_stalled & (self.stall_count > 0))
        is_unachievable &= ~has_decreased & ~is_non_finite & ~is_truncated
        noise = xp.where(
            is_unachievable & (descent <= bracket.noise_limit), xp.maximum(noise, descent), noise
        )

        # Rounding leaves a minimum between steps of opposite slope. With a wrong gradient, the
        # value increases while the slope is still negative.
        cause = select_status(
            (is_non_finite, Status.NON_FINITE),
            (has_failed & bracket.high.is_contradictory, Status.LINE_SEARCH_FAILED),
            (is_stalled, Status.STALLED),
            (xp.bool(True), self.cause),
        )
        return StallState(
            total_decrease=self.total_decrease + line.compute_decrease(eps),
            best_value=xp.where(has_decreased, value, self.best_value),
            min_descent=xp.where(
                has_decreased, xp.inf, xp.where(is_flatter, descent, self.min_descent)
            ),
            noise=noise,
            stalled_iteration_count=xp.where(is_stalled, 0, count),
            stall_count=xp.where(has_decreased & ~is_truncated, 0, self.stall_count)
            + is_stalled.astype(xp.int32),
            is_stalled=is_stalled,
            cause=cause,
        )


def has_diverged(x: Vector) -> Array:
    """Whether x is so large that its square, and with it H, is close to overflow."""
    max_abs_x = vector.compute_inf_norm(vector.promote_dtype(x))
    return max_abs_x > float(xp.finfo(max_abs_x.dtype).max) ** 0.47
