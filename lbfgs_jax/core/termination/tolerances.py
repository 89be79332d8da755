"""The tests that the caller requested. Meeting any one of them is success."""

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.feasible_set.protocol import SearchDirection
from lbfgs_jax.core.line_search.state import LineSearchState
from lbfgs_jax.core.status import Status, select_status
from lbfgs_jax.core.termination.protocol import TerminationContext, TerminationResult
from lbfgs_jax.core.termination.stall import StallState


@pytree_dataclass
class Tolerances:
    """A `Termination` without state. A tolerance of `None` is not tested.

    A failed search makes a short step for the wrong reason, so `ftol` and `xtol` must also hold
    for the step that it attempted. They ignore a step whose slope is as steep as at its start.

    Attributes:
        gtol: Requires |gᵢ| ≤ gtol for every i.
        ftol: Requires f − f₊ ≤ ftol·max(|f|, |f₊|, 1).
        xtol: Requires |x₊ᵢ − xᵢ| ≤ xtol·max(|x₊ᵢ|, 1) for every i.
    """

    gtol: Array | float | None
    ftol: Array | float | None
    xtol: Array | float | None

    def init_state(self, x: Vector, x_scale: Vector | None) -> None:
        return None

    def is_probing(self, state: None) -> Array:
        return xp.bool(False)

    def get_value_error(self, state: None) -> float:
        return 0.0

    def should_restart(self, state: None, stall: StallState) -> Array:
        return stall.is_stalled

    def get_optimality_gap(self, state: None) -> None:
        return None

    def test(
        self,
        state: None,
        context: TerminationContext,
        search_direction: SearchDirection,
        slope: Array,
    ) -> TerminationResult[None]:
        line, bracket, dtype = context.line, context.line.bracket, slope.dtype
        is_still_steep = bracket.is_accepted & (line.slope < 0.99 * bracket.initial_slope)
        is_step_informative = context.is_search & ~is_still_steep
        gradient = context.feasible_set.project_gradient(line.best.x, line.best.gradient)
        # A zero gradient meets every tolerance.
        gtol = xp.asarray(0 if self.gtol is None else self.gtol, dtype)
        is_stationary = vector.all_true(lambda g: xp.abs(g) <= gtol, gradient)
        cases = [] if self.gtol is None else [(is_stationary, Status.GTOL)]
        if self.ftol is not None:
            is_met = is_step_informative & _meets_ftol(line, xp.asarray(self.ftol, dtype))
            cases.append((is_met | is_stationary, Status.FTOL))
        if self.xtol is not None:
            is_met = is_step_informative & _meets_xtol(line, xp.asarray(self.xtol, dtype))
            cases.append((is_met | is_stationary, Status.XTOL))
        status = select_status(*cases, (context.stall.is_exhausted, context.stall.cause))
        return TerminationResult(None, status, search_direction, slope)


def _meets_ftol(line: LineSearchState, ftol: Array) -> Array:
    old, new, bracket = line.origin.value, line.best.value, line.bracket
    attempted_decrease = xp.where(bracket.is_accepted, 0, xp.abs(bracket.initial_slope))
    magnitude = xp.maximum(xp.maximum(xp.abs(old), xp.abs(new)), 1)
    return xp.maximum(old - new, attempted_decrease) <= ftol * magnitude


def _meets_xtol(line: LineSearchState, xtol: Array) -> Array:
    def is_short(s: Array, d: Array, x: Array) -> Array:
        attempted_step = xp.where(line.bracket.is_accepted, 0, xp.abs(d))
        return xp.maximum(xp.abs(s), attempted_step) <= xtol * xp.maximum(xp.abs(x), 1)

    s = vector.subtract(line.best.x, line.origin.x)
    return vector.all_true(is_short, s, line.direction, vector.promote_dtype(line.best.x))
