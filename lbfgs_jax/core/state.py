"""The arrays that the iteration carries from one evaluation to the next."""

from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.hessian.protocol import HessianState
from lbfgs_jax.core.line_search.state import LineSearchState
from lbfgs_jax.core.status import is_running
from lbfgs_jax.core.termination.stall import StallState
from lbfgs_jax.core.trace import TraceBuffer


@pytree_dataclass
class Counts:
    """Work that has been spent, or is allowed.

    Attributes:
        nit: The number of iterations.
        nfev: The number of evaluations.
    """

    nit: Array
    nfev: Array


@pytree_dataclass
class IterationState[H: HessianState, S, T]:
    """The state of a solve, in block vectors.

    Attributes:
        line: The line search in progress. `line.best` is the current iterate.
        hessian: The state of the Hessian approximation.
        step_strategy: The state of the step strategy: a trust region's radius, or `None`.
        termination: The state of the termination test, or `None` if it has none.
        stall: The record of progress, which detects stalls.
        counts: The iterations and evaluations so far.
        counts_at_refresh: `counts` at the last `Solver.refresh`. The budgets apply from there.
        status: A `Status`.
        trace: The record of each iteration, if the solve keeps one.
    """

    line: LineSearchState
    hessian: H
    step_strategy: S
    termination: T
    stall: StallState
    counts: Counts
    counts_at_refresh: Counts
    status: Array
    trace: TraceBuffer | None

    @property
    def done(self) -> Array:
        return ~is_running(self.status)
