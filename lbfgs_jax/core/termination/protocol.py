"""The interface between the iteration and a termination test."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.feasible_set.protocol import FeasibleSet, SearchDirection
from lbfgs_jax.core.line_search.state import LineSearchState, Point
from lbfgs_jax.core.termination.stall import StallState


class TerminationContext(NamedTuple):
    """What a test can read at the end of an iteration. It changes none of it.

    Attributes:
        line: The line search that has ended. `line.best` is the point under test.
        trial: The last evaluation.
        is_search: Whether `line` was a search, not the first evaluation or a probe.
        is_budget_exhausted: Whether a budget is spent, so that no further evaluation will follow.
        stall: The record of progress, including `line`.
        iteration_count: The iterations since the start or the last refresh.
        feasible_set: The region in which x may move.
        apply_inverse_hessian: The product with the approximation H.
        estimate_inverse_diagonal: Returns a positive estimate of the diagonal of H.
        eps: The machine epsilon.
    """

    line: LineSearchState
    trial: Point
    is_search: Array
    is_budget_exhausted: Array
    stall: StallState
    iteration_count: Array
    feasible_set: FeasibleSet
    apply_inverse_hessian: Callable[[Vector], Vector]
    estimate_inverse_diagonal: Callable[[], Vector]
    eps: float


class TerminationResult[T](NamedTuple):
    """The outcome of a test.

    Attributes:
        state: The test's next state.
        status: A `Status`, which is `RUNNING` if the solve continues.
        search_direction: The next direction: the method's, unless the test has replaced it.
        slope: The directional derivative along it.
    """

    state: T
    status: Array
    search_direction: SearchDirection
    slope: Array


class Termination[T](Protocol):
    """Decides when a solve ends, and may request evaluations of its own. `T` is its state type."""

    def init_state(self, x: Vector, x_scale: Vector | None) -> T:
        """Return the state for a solve that starts at `x`."""

    def is_probing(self, state: T) -> Array:
        """Whether the next evaluation is a probe, which the test reads and x does not follow."""

    def get_value_error(self, state: T) -> Array | float:
        """Return an error in the value that the next line search must tolerate."""

    def should_restart(self, state: T, stall: StallState) -> Array:
        """Whether to restart the Hessian approximation before the next direction."""

    def test(
        self, state: T, context: TerminationContext, search_direction: SearchDirection, slope: Array
    ) -> TerminationResult[T]:
        """Test `context.line.best`, from which the method proposes `search_direction`."""

    def get_optimality_gap(self, state: T) -> Array | None:
        """Return the measured f − f*: NaN if not yet measured, `None` if the test never does."""
