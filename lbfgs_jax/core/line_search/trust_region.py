"""The trust region: a step strategy that minimizes the quadratic model within a radius."""

import dataclasses
from typing import ClassVar

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import apply_rarely, select
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.feasible_set.protocol import FeasibleSet, SearchDirection
from lbfgs_jax.core.hessian.protocol import HessianApproximation
from lbfgs_jax.core.line_search.state import LineSearchState
from lbfgs_jax.core.line_search.steihaug import solve_steihaug
from lbfgs_jax.core.line_search.zoom import Zoom


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrustRegion:
    """Minimize gᵀd + ½dᵀBd subject to ‖d / x_scale‖ ≤ Δ. B need not be positive definite.

    A Wolfe search then shortens or lengthens the step if necessary. That is cheaper than solving
    the subproblem again, and corrects the radius Δ in one iteration (Gertz 2004).

    Args:
        c1: The sufficient decrease parameter of that search, as in `Zoom`.
        c2: Its curvature parameter.
        max_steps: The number of evaluations after which it fails.

    Raises:
        ValueError: If a parameter is outside the range that `Zoom` accepts.
    """

    restricts_step: ClassVar[bool] = True
    c1: float = Zoom.c1
    c2: float = Zoom.c2
    max_steps: int = Zoom.max_steps

    def __post_init__(self) -> None:
        for name, validated in dataclasses.asdict(self.get_line_search()).items():
            object.__setattr__(self, name, validated)

    def get_line_search(self) -> Zoom:
        return Zoom(c1=self.c1, c2=self.c2, max_steps=self.max_steps)

    def init_state(self, x: Vector, x_scale: Vector | None) -> Array:
        """Return the initial radius: half the norm of `x`, or 1 at the origin."""
        norm = _compute_scaled_norm(vector.promote_dtype(x), x_scale)
        return xp.where(norm > 0, norm / 2, 1)

    def update_state(
        self,
        radius: Array,
        line: LineSearchState,
        is_search: Array,
        x_scale: Vector | None,
        eps: float,
    ) -> Array:
        """Grow or shrink `radius` by the step size and the actual over the predicted decrease."""
        t = line.step_size
        predicted_decrease = (
            -t * line.bracket.initial_slope - t * t * line.compute_predicted_curvature() / 2
        )
        ratio = line.compute_decrease(eps) / predicted_decrease
        step_norm = xp.where(is_search, t * _compute_scaled_norm(line.direction, x_scale), 0)
        is_good = (t > 1) | (ratio >= 0.5)
        is_poor = (t < 1) | (~is_good & (ratio < 0.1))
        grown = xp.where(is_good, xp.maximum(radius, 2 * step_norm), radius)
        shrunk = xp.where(t < 1, step_norm, step_norm / 2)
        return xp.where(step_norm > 0, xp.where(is_poor, shrunk, grown), radius)

    def compute_direction[H](
        self,
        radius: Array,
        feasible_set: FeasibleSet,
        hessian: HessianApproximation[H],
        hessian_state: H,
        x: Vector,
        gradient: Vector,
        x_scale: Vector | None,
    ) -> SearchDirection:
        """Return the quasi-Newton step if it is a minimum inside the region, else Steihaug's."""

        def solve_subproblem() -> tuple[Vector, Vector]:
            model = hessian.build_quadratic_model(hessian_state)
            step = solve_steihaug(model, gradient, x_scale or vector.full_like(x, 1), radius)
            return step, model.matvec(step)

        if not hessian.is_definite:
            return SearchDirection(*solve_subproblem())

        def restrict_step(newton: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
            # Rounding can make B indefinite. Then shorten the quasi-Newton step instead: once that
            # is an ascent direction, the search fails and the approximation restarts.
            steihaug, factor = solve_subproblem(), radius / newton_norm
            shortened = vector.scale(factor, newton[0]), vector.scale(factor, newton[1])
            return select(vector.dot(*steihaug) > 0, steihaug, shortened)

        newton = hessian.compute_descent(hessian_state, gradient), vector.negate(gradient)
        newton_norm = _compute_scaled_norm(newton[0], x_scale)
        return SearchDirection(*apply_rarely(newton_norm > radius, restrict_step, newton))


def _compute_scaled_norm(v: Vector, x_scale: Vector | None) -> Array:
    return vector.compute_norm(v if x_scale is None else vector.divide(v, x_scale))
