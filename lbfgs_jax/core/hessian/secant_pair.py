"""The secant pair of one step, and the damping of a pair whose curvature sᵀy is too low."""

import dataclasses

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import apply_if
from lbfgs_jax.backend.pytree import pytree_dataclass, static_field
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array


@pytree_dataclass
class SecantPair:
    """The input of one Hessian update.

    Attributes:
        s: The step x₊ − x.
        y: The gradient change g₊ − g, unless the pair is damped.
        sy: The measured curvature sᵀy. NaN makes every approximation skip the pair.
        sbs: The predicted curvature sᵀBs, or 0 if the step did not come from B.
        gradient: g₊.
        is_damped: Whether y differs from g₊ − g, or `None` in a program without damping.
        is_constrained: Whether a bound or an orthant may have blocked components of the step.
    """

    s: Vector
    y: Vector
    sy: Array
    sbs: Array
    gradient: Vector
    is_damped: Array | None = None
    is_constrained: bool = static_field(default=False)

    @property
    def masked_y(self) -> Vector:
        """y, with zeros for the blocked variables, whose curvature the step did not measure."""
        if not self.is_constrained:
            return self.y
        return vector.map_blocks(lambda s, y: xp.where(s == 0, 0, y), self.s, self.y)

    @property
    def is_usable(self) -> Array:
        """Whether sᵀy is finite and above ε²·sᵀBs, which is a scale-invariant test."""
        limits = xp.finfo(self.sy.dtype)
        threshold = xp.fmax(limits.eps**2 * self.sbs, limits.tiny)
        return (self.sy > threshold) & xp.isfinite(self.sy)


def damp_pair(pair: SecantPair, hessian_step: Vector, should_damp: Array) -> SecantPair:
    """Apply Powell's damping (1978): if sᵀy < 0.2·sᵀBs, restore equality by y ← θ·y + (1 − θ)·Bs.

    Args:
        pair: The undamped pair.
        hessian_step: B·s.
        should_damp: If false, y is unchanged whatever its curvature.

    Returns:
        The pair, with `is_damped` set.
    """
    is_damped = should_damp & (pair.sbs > 0) & (pair.sy < 0.2 * pair.sbs)
    theta = 0.8 * pair.sbs / (pair.sbs - pair.sy)

    def damp_y(y: Vector) -> Vector:
        return vector.map_blocks(lambda y, bs: theta * y + (1 - theta) * bs, y, hessian_step)

    sy = xp.where(is_damped, 0.2 * pair.sbs, pair.sy)
    y = apply_if(is_damped, damp_y, pair.y)
    return dataclasses.replace(pair, y=y, sy=sy, is_damped=is_damped)
