"""The interface between the iteration and a step strategy."""

from typing import TYPE_CHECKING, ClassVar, Protocol, runtime_checkable

from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.feasible_set.protocol import FeasibleSet, SearchDirection
from lbfgs_jax.core.hessian.protocol import HessianApproximation

if TYPE_CHECKING:
    from lbfgs_jax.core.line_search.bracket import LineSearch
    from lbfgs_jax.core.line_search.state import LineSearchState


@runtime_checkable
class StepStrategy[S](Protocol):
    """Chooses each search direction, and the line search along it. `S` is its state type.

    Attributes:
        restricts_step: Whether it replaces the feasible set's direction with a step of its own
            on the quadratic model. It then needs products with B and accepts an indefinite B,
            but does not support bounds, an L1 penalty or a preconditioner.
    """

    restricts_step: ClassVar[bool]

    def get_line_search(self) -> LineSearch:
        """Return the line search that runs along each direction."""

    def init_state(self, x: Vector, x_scale: Vector | None) -> S:
        """Return the state for a start or a restart at `x`."""

    def update_state(
        self, state: S, line: LineSearchState, is_search: Array, x_scale: Vector | None, eps: float
    ) -> S:
        """Adapt `state` to a finished `line`, which is informative only if `is_search`."""

    def compute_direction[H](
        self,
        state: S,
        feasible_set: FeasibleSet,
        hessian: HessianApproximation[H],
        hessian_state: H,
        x: Vector,
        gradient: Vector,
        x_scale: Vector | None,
    ) -> SearchDirection:
        """Return the next search direction from `x`."""
