"""The `status` and `message` of SciPy's result."""

from lbfgs_jax.core.status import Status

OTHER_FAILURE_CODE = 2
_CODES = {
    **dict.fromkeys((Status.CONVERGED, Status.GTOL, Status.FTOL, Status.XTOL), 0),
    **dict.fromkeys((Status.MAXITER, Status.MAXFUN), 1),
    Status.CALLBACK: 99,
}
_RESUME = "To continue, pass result.x as x0."
# These replace the messages whose advice applies only to JAX objectives or to `lbfgs_jax.minimize`.
_MESSAGES = {
    Status.XTOL: "Converged: the last step was within xrtol. Lower it for more accuracy.",
    Status.MAXITER: f"Maximum number of iterations reached: raise maxiter. {_RESUME}",
    Status.MAXFUN: f"Maximum number of function evaluations reached: raise maxfun. {_RESUME}",
    Status.LINE_SEARCH_FAILED: (
        "The line search failed: the value does not improve where the gradient says it should. "
        "Check jac with scipy.optimize.check_grad, and check that fun is smooth."
    ),
    Status.NON_FINITE: (
        "x0, the value or the gradient is NaN or infinite, here or at every step tried. Start "
        "strictly inside the objective's domain and the bounds, or find the cause with "
        'np.errstate(all="raise").'
    ),
}


def get_status_code(status: Status) -> int:
    """Return 0 for success, 1 for a spent budget, 99 for `StopIteration`, and otherwise 2."""
    return _CODES.get(status, OTHER_FAILURE_CODE)


def get_message(status: Status) -> str:
    """Return what happened, and what a caller of SciPy can do next."""
    if status is Status.CALLBACK:
        return f"`callback` raised `StopIteration`. {_RESUME}"  # SciPy's text, which callers test
    return f"{status.name}: {_MESSAGES.get(status, status.message)}"
