"""A running estimate of the gradient of the mean loss, from all batches so far."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from lbfgs_jax.backend import vector
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.vector import Vector

_PROCESS_NOISE = 0.5  # the variance that a step adds to the estimate, as a fraction of ‖y‖²
_EMA_WEIGHT = 0.1  # the weight of the newest batch in an exponential moving average


@pytree_dataclass
class GradientAverageState:
    """Root-mean-square norms. They are not stored as squares, which could overflow in float32.

    Attributes:
        error: The error of the estimate.
        noise: The error of the gradient of one batch.
        gradient_norm: The gradient of one batch.
    """

    error: Array
    noise: Array
    gradient_norm: Array

    @staticmethod
    def create_empty(dtype: np.dtype) -> GradientAverageState:
        """Return the state before the first batch."""
        return GradientAverageState(*(jnp.zeros((), dtype) for _ in range(3)))

    def update_estimate(
        self, estimate: Vector, gradient: Vector, y: Vector, count: Array, horizon: float | Array
    ) -> tuple[Vector, GradientAverageState]:
        """Transport the estimate m to the new point, and average it with this batch's gradient g.

            m₊ = (1 − a)·(m + y) + a·g,    a = P / (P + R)

        The recursion is STORM's (Cutkosky and Orabona 2019), and a is the gain of a scalar Kalman
        filter. R is the variance of g, and P that of m + y, which each step increases by ½‖y‖².
        So a stays high while x moves, and decays like 1/k once noise dominates.

        Args:
            estimate: m, at the previous point.
            gradient: g, at the new point.
            y: The change in this batch's gradient between the two points.
            count: The number of earlier batches.
            horizon: The largest number of batches to average, so that a ≥ 1 / horizon.

        Returns:
            m₊ and the next state.
        """
        innovation = vector.map_blocks(lambda g, m, y: g - y - m, gradient, estimate, y)
        innovation_norm = vector.compute_norm(innovation)
        noise = jnp.where(count > 1, _update_rms(self.noise, innovation_norm), innovation_norm)
        error = jnp.hypot(
            jnp.where(count > 1, self.error, noise), _PROCESS_NOISE**0.5 * vector.compute_norm(y)
        )
        min_gain = 1 / jnp.minimum(count.astype(error.dtype) + 1, horizon)
        gain = jnp.where(count > 0, jnp.fmax((error / jnp.hypot(error, noise)) ** 2, min_gain), 1)
        estimate = vector.map_blocks(lambda g, r: g - (1 - gain) * r, gradient, innovation)
        error = jnp.hypot((1 - gain) * error, gain * noise)

        # The norm of a mean is at most that of its samples. Any excess is accumulated error, which
        # would keep moving x where the loss is flat.
        norm = vector.compute_norm(gradient)
        rms_norm = jnp.where(count > 0, _update_rms(self.gradient_norm, norm), norm)
        factor = jnp.fmin(1, jnp.maximum(rms_norm, norm) / vector.compute_norm(estimate))
        return vector.scale(factor, estimate), GradientAverageState(error, noise, rms_norm)


def _update_rms(rms: Array, sample: Array) -> Array:
    return jnp.hypot((1 - _EMA_WEIGHT) ** 0.5 * rms, _EMA_WEIGHT**0.5 * sample)
