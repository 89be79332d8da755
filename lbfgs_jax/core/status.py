"""Why a solve stopped, and what to do next."""

import enum
import functools
import operator
from typing import Any, Literal

import numpy as np

from lbfgs_jax.backend import xp
from lbfgs_jax.backend.xp import Array


class Status(enum.IntEnum):
    """Whether a solve has ended, and why. The manual's page on stopping gives each remedy.

    Attributes:
        RUNNING: The solve has not ended.
        CONVERGED: Success by the default test.
        GTOL: Success by `gtol`.
        FTOL: Success by `ftol`.
        XTOL: Success by `xtol`.
        MAXITER: The iteration budget is spent.
        MAXFUN: The evaluation budget is spent.
        STALLED: Rounding, noise or a nondifferentiable point stopped progress.
        LINE_SEARCH_FAILED: The value does not decrease where the gradient says it should.
        NON_FINITE: NaN or infinity at the initial point, or at every trial step.
        UNBOUNDED: The value decreases without limit.
        CALLBACK: The callback stopped the solve.
        INVALID_INPUT: A traced option is invalid, or a saved state belongs to another problem.
        INTERRUPTED: Ctrl-C stopped the solve.
        SINGULAR: In `laplace`, the Hessian is not positive definite, or its error exceeds 2%.
        NOT_AT_OPTIMUM: In `laplace`, the result is not the optimum of that objective.
        NO_MINIMUM: The value decays to zero as x grows without limit.
        INFEASIBLE: No point near the result satisfies the constraints.
    """

    RUNNING = -1
    CONVERGED = 0
    GTOL = 1
    FTOL = 2
    XTOL = 3
    MAXITER = 4
    MAXFUN = 5
    STALLED = 6
    LINE_SEARCH_FAILED = 7
    NON_FINITE = 8
    UNBOUNDED = 9
    CALLBACK = 10
    INVALID_INPUT = 11
    INTERRUPTED = 12

    SINGULAR = 13
    NOT_AT_OPTIMUM = 14
    NO_MINIMUM = 15
    INFEASIBLE = 16

    @property
    def message(self) -> str:
        """What happened, and what to do next."""
        return _MESSAGES[self]


_SUCCESSES = (Status.CONVERGED, Status.GTOL, Status.FTOL, Status.XTOL)
_RESUME = "To continue, pass result.x as x0 and the result as warm_start."
_MESSAGES = {
    Status.RUNNING: "The solve has not finished. Keep stepping until state.done.",
    Status.CONVERGED: "Converged by the default test. Pass gtol to choose another accuracy.",
    Status.GTOL: "Converged: no gradient component exceeds gtol. Lower it for more accuracy.",
    Status.FTOL: "Converged: the last decrease was within ftol. Lower it for more accuracy.",
    Status.XTOL: "Converged: the last step was within xtol. Lower it for more accuracy.",
    Status.MAXITER: f"The iteration limit was reached: raise maxiter. {_RESUME}",
    Status.MAXFUN: f"The evaluation limit was reached: raise maxfun. {_RESUME}",
    Status.STALLED: (
        "Rounding or noise stopped progress before the stopping test was met. Loosen the "
        "tolerance or use float64, and check that the objective is smooth and deterministic."
    ),
    Status.LINE_SEARCH_FAILED: (
        "The line search failed: the value does not improve where the gradient says it should. "
        "Check the gradient with jax.test_util.check_grads; if the value is noisy, use float64."
    ),
    Status.NON_FINITE: (
        "x0, the value or the gradient is NaN or infinite, here or at every step tried. "
        "Start strictly inside the objective's domain and the bounds, or find the cause by calling "
        "jax.value_and_grad(fun) under jax.debug_nans."
    ),
    Status.UNBOUNDED: (
        "The objective appears to improve without limit. Check its sign, or add a penalty."
    ),
    Status.NO_MINIMUM: (
        "The objective has no minimum: it decays to 0 as x grows without limit, as a "
        "classification loss does on separable data. Add a penalty, such as 1e-4 * sum(x**2)."
    ),
    Status.INFEASIBLE: (
        "No nearby point satisfies the constraints and the bounds, and x minimizes the sum of the "
        "squared violations. Relax a limit or, for nonlinear constraints, try another x0."
    ),
    Status.CALLBACK: f"The callback stopped the solve. {_RESUME}",
    Status.INTERRUPTED: f"Ctrl-C stopped the solve at its best point so far. {_RESUME}",
    Status.INVALID_INPUT: (
        "A traced option is invalid: bounds or limits that cross or are NaN, a negative l1 weight, "
        "an x_scale that is not positive, or an initial matrix that is not positive definite. Run "
        "the same solve outside jit and vmap for the details. Or a saved state belongs to another "
        "problem, which Solver.restore explains."
    ),
    Status.SINGULAR: (
        "The Hessian is not positive definite to within rounding. Remove or freeze parameters "
        "that the data cannot tell apart, add a prior, or use float64."
    ),
    Status.NOT_AT_OPTIMUM: (
        "result.x is not the optimum of this fun. Pass the fun and args of the solve, and solve "
        "with a tighter tolerance, or none."
    ),
}


class ConvergenceWarning(RuntimeWarning):
    """A solve outside any JAX transformation ended without success."""


def is_success(status: Array) -> Array:
    """Whether a solve has met its stopping test."""
    return functools.reduce(operator.or_, (status == success.value for success in _SUCCESSES))


def is_failure(status: Any) -> Any:
    """Whether a solve ended without success, other than at the request of its callback."""
    return ~(is_success(status) | is_running(status) | (status == Status.CALLBACK.value))


def is_running(status: Array) -> Array:
    """Whether a solve has not ended yet."""
    return status == Status.RUNNING.value


def describe_statuses(codes: Any, attribute: Literal["name", "message"]) -> Any:
    """Return that attribute of a status code, or an array of them for an array of codes."""
    describe = np.vectorize(lambda code: getattr(Status(code), attribute), otypes=[object])
    return describe(codes)[()]


def select_status(*cases: tuple[Array, Status | Array]) -> Array:
    """The status of the first case whose condition holds, or else `RUNNING`."""
    status = xp.int32(Status.RUNNING)
    for condition, outcome in reversed(cases):
        status = xp.where(condition, xp.int32(outcome), status)
    return status
