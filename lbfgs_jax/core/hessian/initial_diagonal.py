"""The diagonal initial inverse Hessian D = H₀: its value at a restart, and its update."""

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array


def compute_initial_diagonal(diagonal_scale: Vector, x: Vector, gradient: Vector) -> Vector:
    """Return the multiple D of `diagonal_scale` whose step −D·g is half the magnitude of `x`.

    That magnitude is a mean of |x|, weighted by the squared step of each variable, so that a
    variable near 1 does not move by 50 because another is near 100. Magnitudes are in units of
    √diagonal_scale, and at x = 0 the step is one unit. The step is invariant to the scale of f.
    """
    units = vector.map_blocks(xp.sqrt, diagonal_scale)
    abs_x = vector.map_blocks(lambda x, unit: xp.abs(x) / unit, vector.promote_dtype(x), units)
    gradient_inf_norm = vector.compute_inf_norm(vector.multiply(gradient, units))
    weights = vector.map_blocks(
        lambda g, unit: xp.square(g * unit / gradient_inf_norm), gradient, units
    )
    weighted_mean = vector.dot(weights, abs_x) / vector.sum_elements(weights)
    magnitude = xp.fmax(weighted_mean, vector.compute_inf_norm(abs_x) / 100)
    # An initial point that was clipped to a bound such as 1e-300 carries no scale information.
    is_zero = magnitude < float(xp.finfo(magnitude.dtype).tiny) ** 0.5
    factor = xp.where(is_zero, 1, magnitude / 2) / gradient_inf_norm
    return vector.scale(xp.where(xp.isfinite(factor) & (factor > 0), factor, 1), diagonal_scale)


def update_diagonal(diagonal: Vector, s: Vector, y: Vector, gamma: Array) -> Vector:
    """Move γ·D toward the diagonal of its BFGS update, for a pair with sᵀy = 1 and γ = 1 / yᵀDy.

        D₊ᵢ = γ·Dᵢ·((2 + uᵢ) / (2 − uᵢ))⁴,   uᵢ = sᵢ² / (Dᵢ·sᵀD⁻¹s) − γ·Dᵢ·yᵢ²

    Update 4.9 of Gilbert and Lemaréchal (1989) has 1 / (1 − uᵢ) as its last factor. This one adapts
    four times as fast. Its logarithm is odd in uᵢ, and Σuᵢ = 0, so the elements of the variables
    that move do not drift upward relative to that of a variable that does not.
    """
    s_terms = vector.map_blocks(lambda s, d: s / d * s, s, diagonal)
    normalizer = 1 / vector.sum_elements(s_terms)

    def update_block(d: Array, s_term: Array, y: Array) -> Array:
        u = s_term * normalizer - gamma * d * y * y
        return gamma * d * xp.square(xp.square((2 + u) / (2 - u)))

    return vector.map_blocks(update_block, diagonal, s_terms, y)
