"""Interpolation of φ(t) = f(x + t·d) between two samples, to choose the next trial step."""

from lbfgs_jax.backend import xp
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.xp import Array


@pytree_dataclass
class LineSample:
    """One evaluation of φ.

    Attributes:
        step: The step size t.
        change: φ(t) − φ(0), or NaN outside the domain of f.
        slope: φ′(t), or NaN outside the domain of f.
    """

    step: Array
    change: Array
    slope: Array

    @property
    def is_contradictory(self) -> Array:
        """Whether φ has increased although it is descending, here and at t = 0."""
        return (self.change > 0) & (self.slope < 0)


def interpolate_minimum(low: LineSample, high: LineSample) -> Array:
    """Estimate the minimizer of φ, as the fraction u of the distance from `low` to `high`.

    The cubic φ_low + a·u + b·u² + c·u³ that matches both values and both slopes has its minimum at
    u = −a / (b + √(b² − 3ac)) (Nocedal and Wright, section 3.5).

    If `high` is far too long, φ often grows faster than a cubic, whose minimizer then reduces the
    step only by a constant factor. In that case the interpolant is φ_low + a·u + b·uᵖ, with its
    minimum at u = (−a / (p·b))^(1/(p−1)).

    Args:
        low: The sample with the smaller step size. Its slope is negative.
        high: The sample with the larger step size.

    Returns:
        u, or NaN if the interpolant has no minimum.
    """
    width = high.step - low.step
    # φ is scaled so that a = −1, which prevents overflow in the squares.
    above_tangent = (high.change - low.change) / (-low.slope * width) + 1
    slope_increase = 1 - high.slope / low.slope
    b, c = 3 * above_tangent - slope_increase, slope_increase - 2 * above_tangent
    cubic_minimizer = 1 / (b + xp.sqrt(b * b + 3 * c))
    power_minimizer = xp.exp(xp.log(slope_increase) / (1 - slope_increase / above_tangent))
    outgrows_cubic = (slope_increase > 3 * above_tangent) & (above_tangent > 1)
    return xp.where(outgrows_cubic, power_minimizer, cubic_minimizer)
