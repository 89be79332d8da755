"""SciPy's contract for a custom method: its options, bounds, callbacks, statuses and result."""

import dataclasses
import numbers
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from scipy.optimize import Bounds, OptimizeResult, OptimizeWarning

from lbfgs_jax.backend import validation
from lbfgs_jax.core.line_search.zoom import Zoom
from lbfgs_jax.core.state import IterationState
from lbfgs_jax.methods import BFGS, LBFGS, Method
from lbfgs_jax.problem.constraints import flatten_constraints
from lbfgs_jax.problem.options import Options
from lbfgs_jax.problem.resolved_options import ResolvedOptions
from lbfgs_jax.problem.signatures import get_parameters
from lbfgs_jax.problem.user_warnings import warn_caller
from lbfgs_jax.scipy.calibration import RequestedSteps
from lbfgs_jax.scipy.constrained_solve import ConstrainedProblem, solve_constrained
from lbfgs_jax.scipy.constraints import StackedConstraints
from lbfgs_jax.scipy.driver import Driver, FiniteDifferenceDriver, GradientDriver, run_solve
from lbfgs_jax.scipy.finite_differences import FiniteDifferences
from lbfgs_jax.scipy.inverse_hessian import InverseHessian
from lbfgs_jax.scipy.noise import compute_min_noise
from lbfgs_jax.scipy.objective import CountedObjective
from lbfgs_jax.scipy.secant_correction import GradientSample, correct_inverse_hessian
from lbfgs_jax.scipy.statuses import OTHER_FAILURE_CODE, get_message, get_status_code
from lbfgs_jax.scipy.stencil import Stencil
from lbfgs_jax.scipy.workers import open_workers

_DEFAULT_MAXLS = 20


def lbfgsb(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    *,
    maxcor: int = 10,
    maxls: int = _DEFAULT_MAXLS,
    maxfun: Any = None,
    tol: Any = None,
    gtol: Any = None,
    ftol: Any = None,
    **options: Any,
) -> OptimizeResult:
    """Minimize with L-BFGS-B. Pass this function as the `method` of `scipy.optimize.minimize`.

    >>> from scipy.optimize import minimize, rosen
    >>> result = minimize(rosen, [0, 0], method=lbfgsb, bounds=[(0, 0.5), (None, None)])
    >>> print(result.success, result.x.round(4))
    True [0.5  0.25]

    Only the tolerances that are passed apply. With none, the default test of `lbfgs_jax.minimize`
    applies, because SciPy's defaults can report success far from a minimum.

    Args:
        fun: The objective, `fun(x, *args)`, for a float64 NumPy vector `x`.
        x0: The initial point.
        args: The extra arguments of `fun` and `jac`.
        maxcor: The number of stored secant pairs.
        maxls: The maximum number of evaluations in one line search.
        maxfun: The maximum number of calls of `fun`, including those for finite differences.
        tol: The default for both `gtol` and `ftol`.
        gtol: The tolerance on the infinity norm of the projected gradient.
        ftol: The tolerance on the relative decrease in one iteration.
        **options: `jac`, `bounds`, `constraints`, `callback`, `maxiter`, `eps`, `disp`,
            `finite_diff_rel_step`, `workers` and `return_all`, as in SciPy. `hess` and `hessp` are
            ignored.

    Returns:
        SciPy's result type, whose `hess_inv` is a `LinearOperator`.

    Raises:
        TypeError: If `x0` is complex.
        ValueError: If an option, a constraint or an output of `fun` is invalid.
    """
    line_search = Zoom(max_steps=validation.validate_integer("maxls", maxls, 1))
    method = LBFGS(validation.validate_integer("maxcor", maxcor, 1), line_search=line_search)
    gtol, ftol = (tol if tolerance is None else tolerance for tolerance in (gtol, ftol))
    tolerances = {"gtol": gtol, "ftol": ftol, "xtol": None}
    result = _minimize(method, fun, x0, args, tolerances, maxfun, **options)
    if result.status == OTHER_FAILURE_CODE and line_search.max_steps < _DEFAULT_MAXLS:
        result.message += f" Or raise maxls={maxls}, which may have ended the line search early."
    return result


def bfgs(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    *,
    c1: float = 1e-4,
    c2: float = 0.9,
    hess_inv0: Any = None,
    maxfun: Any = None,
    tol: Any = None,
    gtol: Any = None,
    ftol: Any = None,
    norm: float = np.inf,
    xrtol: Any = None,
    **options: Any,
) -> OptimizeResult:
    """Minimize with self-scaled dense BFGS. Unlike SciPy's BFGS, this method supports bounds.

    Pass this function as the `method` of `scipy.optimize.minimize`. Only the tolerances that are
    passed apply. With none, the default test of `lbfgs_jax.minimize` applies.

    Args:
        fun: The objective, `fun(x, *args)`, for a float64 NumPy vector `x`.
        x0: The initial point.
        args: The extra arguments of `fun` and `jac`.
        c1: The line search's sufficient decrease parameter.
        c2: The line search's curvature parameter.
        hess_inv0: The initial inverse Hessian, symmetric and positive definite.
        maxfun: The maximum number of calls of `fun`, including those for finite differences.
        tol: The default for `gtol`.
        gtol: The tolerance on the norm of the projected gradient.
        ftol: The tolerance on the relative decrease in one iteration.
        norm: The order of the norm for `gtol`.
        xrtol: The tolerance on the relative step.
        **options: The same as for `lbfgsb`.

    Returns:
        SciPy's result type, whose `hess_inv` is an array.

    Raises:
        TypeError: If `x0` is complex.
        ValueError: If an option, a constraint or an output of `fun` is invalid.
    """
    _validate_definiteness(hess_inv0)
    method = BFGS(hess_inv0=hess_inv0, line_search=Zoom(c1=c1, c2=c2))
    gtol = validation.validate_tolerance("gtol", tol if gtol is None else gtol)
    if gtol is not None and norm > 0:
        gtol /= np.size(x0) ** (1 / norm)  # ‖g‖ₚ ≤ n^(1/p)·max |gᵢ|
    tolerances = {"gtol": gtol, "ftol": ftol, "xtol": xrtol or None}
    return _minimize(method, fun, x0, args, tolerances, maxfun, **options)


def _minimize(
    method: Method,
    fun: Callable[..., Any],
    x0: Any,
    args: Any,
    tolerances: dict[str, Any],
    maxfun: Any,
    *,
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    callback: Callable[..., Any] | None = None,
    maxiter: Any = None,
    eps: Any = None,
    finite_diff_rel_step: Any = None,
    workers: Any = None,
    disp: Any = None,
    return_all: bool = False,
    **unknown_options: Any,
) -> OptimizeResult:
    if unknown_options:
        warn_caller(f"Unknown solver options: {', '.join(unknown_options)}", OptimizeWarning)
    if np.iscomplexobj(x0):
        raise TypeError("x0 must be real. For complex variables, use lbfgs_jax.minimize.")
    x0 = np.asarray(x0, np.float64).ravel()
    bounds = _convert_bounds(bounds, x0.size)
    # SciPy iterates while `nit < maxiter`, so it accepts a fraction.
    maxiter, maxfun = _round_fraction(maxiter, np.ceil), _round_fraction(maxfun, np.floor)
    options = _resolve_options(
        Options.from_arguments(method, tolerances, maxiter, maxfun, bounds=bounds), x0
    )
    lower, upper = (
        np.broadcast_to(side[0], x0.shape) for side in options.bounds or ([-np.inf], [np.inf])
    )
    x0 = np.clip(x0, lower, upper)
    args = args if isinstance(args, tuple) else (args,)
    iterates = [x0.copy()] if return_all else None
    is_dense = isinstance(method, BFGS)
    # Enough for a verification of convergence, and for n iterations before it.
    samples: deque[GradientSample] = deque(maxlen=3 * x0.size + 10 if is_dense else 0)
    report_iterate = _wrap_callback(callback, iterates)
    max_call_count = np.inf if maxfun is None else int(options.budget.nfev)
    if flatten_constraints(constraints)[0]:
        objective = CountedObjective(fun, jac, args, map)
        problem = ConstrainedProblem(
            objective,
            StackedConstraints(constraints, x0),
            x0,
            lower,
            upper,
            RequestedSteps(eps, finite_diff_rel_step),
        )
        return _report_result(
            solve_constrained(options, problem, max_call_count, report_iterate), iterates, disp
        )
    with open_workers(workers) as map_function:
        objective = CountedObjective(fun, jac, args, map_function)
        driver: Driver
        if objective.has_gradient:
            driver = GradientDriver(options, x0, objective)
        else:
            stencil = Stencil(objective.compute_value, lower, upper, objective.compute_values)
            differences = FiniteDifferences(stencil, RequestedSteps(eps, finite_diff_rel_step))
            driver = FiniteDifferenceDriver(options, x0, objective, differences)
        # The initial point has been evaluated, which a result needs whatever `maxfun` is.
        objective.max_call_count = max_call_count
        status = run_solve(driver, samples, report_iterate)

    state = driver.solve.state
    point, status_code = state.line.best, get_status_code(status)
    # A finite difference in a variable whose bounds are equal would leave the bounds.
    is_unknown = (lower == upper) & (not objective.has_gradient)
    hess_inv = InverseHessian(driver.solve.algorithm.hessian, state.hessian, x0.size)
    result = OptimizeResult(
        message=get_message(status),
        success=status_code == 0,
        status=status_code,
        fun=float(point.value),
        x=np.array(point.x[0]),
        jac=np.where(is_unknown, np.nan, point.gradient[0]),
        nit=int(state.counts.nit),
        nfev=objective.call_count,
        njev=int(state.counts.nfev),
        hess_inv=_build_dense_inverse(hess_inv, state, samples) if is_dense else hess_inv,
    )
    return _report_result(result, iterates, disp)


def _report_result(
    result: OptimizeResult, iterates: list[np.ndarray] | None, disp: Any
) -> OptimizeResult:
    if iterates is not None:
        result.allvecs = iterates
    if disp:
        print(result)
        if not result.success:
            warn_caller(result.message, OptimizeWarning)
    return result


def _validate_definiteness(hess_inv0: Any) -> None:
    """Raise with SciPy's message. That of `BFGS` suggests SR1, which this module does not have."""
    if np.ndim(hess_inv0) == 2 and len(set(np.shape(hess_inv0))) == 1:
        try:
            np.linalg.cholesky(hess_inv0)
        except np.linalg.LinAlgError:
            raise ValueError(
                "'hess_inv0' matrix isn't positive definite. Add a multiple of the identity."
            ) from None


def _round_fraction(budget: Any, round_function: Callable[[Any], Any]) -> Any:
    is_fraction = isinstance(budget, numbers.Real) and not isinstance(budget, numbers.Integral)
    return round_function(budget) if is_fraction and budget > 0 else budget


def _build_dense_inverse(
    hess_inv: InverseHessian, state: IterationState, samples: Iterable[GradientSample]
) -> np.ndarray:
    point: Any = state.line.best
    solution = GradientSample(point.x[0], point.gradient[0], *point.gradient_error or ())
    noise = max(float(state.stall.noise), 8 * compute_min_noise(point.value))
    return correct_inverse_hessian(hess_inv.todense(), solution, samples, noise)


def _convert_bounds(bounds: Any, size: int) -> Any:
    """Convert a sequence to SciPy's class, because here it never means (lower, upper)."""
    if bounds is None or hasattr(bounds, "lb"):
        return bounds
    message = (
        f"bounds must be scipy.optimize.Bounds, or one (lo, hi) pair for each of the {size} "
        "variables."
    )
    try:
        pairs = [(np.asarray(lo).item(), np.asarray(hi).item()) for lo, hi in bounds]
    except (TypeError, ValueError) as error:
        raise ValueError(message) from error
    if len(pairs) not in (0, 1, size):
        raise ValueError(message)
    return Bounds(*np.array(pairs, object).T) if pairs else None


def _resolve_options(options: Options, x0: np.ndarray) -> ResolvedOptions:
    """Resolve `options` for float64, and drop bounds that are all infinite."""
    with jax.enable_x64(True):
        layout, _, fixed_leaves = options.build_layout(x0)
        resolved = options.resolve(layout, fixed_leaves)
    is_bounded = any(np.isfinite(side).any() for side in jax.tree.leaves(resolved.bounds))
    return resolved if is_bounded else dataclasses.replace(resolved, bounds=None)


def _wrap_callback(
    callback: Callable[..., Any] | None, iterates: list[np.ndarray] | None
) -> Callable[[np.ndarray, float], None] | None:
    """Return a function of (x, value) that appends x to `iterates` and calls `callback`."""
    if callback is None and iterates is None:
        return None
    # SciPy distinguishes the two signatures of a callback by the name of the parameter.
    parameter_names = set() if callback is None else set(get_parameters(callback))

    def report_iterate(x: np.ndarray, value: float) -> None:
        if iterates is not None:
            iterates.append(x.copy())
        if callback is not None and parameter_names == {"intermediate_result"}:
            callback(intermediate_result=OptimizeResult(x=x, fun=value))
        elif callback is not None:
            callback(x)

    return report_iterate
