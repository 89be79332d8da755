"""Solve a case with lbfgs_jax and with SciPy, and classify each result."""

import enum
import functools
import warnings
from typing import NamedTuple

import jax
import numpy as np
import scipy.optimize

import lbfgs_jax as lj
from benchmarks.families.case import Case
from benchmarks.families.reference import Judgment, judge_point

# Where no minimum exists, a failure status is correct if it names that cause. These do not.
GENERIC_FAILURES = {"MAXITER", "MAXFUN", "STALLED", "LINE_SEARCH_FAILED", "NON_FINITE"}


class Outcome(enum.StrEnum):
    SOLVED = "solved"
    FALSE_SUCCESS = "false success"
    FALSE_FAILURE = "false failure"
    TRUE_FAILURE = "true failure"


class JudgedSolve(NamedTuple):
    outcome: Outcome
    status: str
    nfev: int
    x: np.ndarray
    judgment: Judgment


class Evaluation(NamedTuple):
    """The judged solves of one case by lbfgs_jax and by SciPy."""

    case: Case
    ours: JudgedSolve
    scipy: JudgedSolve

    @property
    def outcome(self):
        return self.ours.outcome

    @property
    def nfev_ratio(self):
        """Our evaluations over SciPy's if both points are solutions, whatever the statuses."""
        if self.ours.judgment.is_solution and self.scipy.judgment.is_solution:
            return self.ours.nfev / self.scipy.nfev
        return None


def judge_solve(case, x, success, status, nfev):
    judgment = judge_point(case, x)
    if judgment.is_solution:
        is_diagnosed = not case.family.has_minimum and status not in GENERIC_FAILURES
        outcome = Outcome.SOLVED if success or is_diagnosed else Outcome.FALSE_FAILURE
    else:
        outcome = Outcome.FALSE_SUCCESS if success else Outcome.TRUE_FAILURE
    return JudgedSolve(outcome, status, int(nfev), np.asarray(x), judgment)


def solve_case(case, **options):
    """Return the `Result` of `lj.minimize` with `options`, without a `ConvergenceWarning`."""
    bounds = lj.Bounds(case.lower, case.upper) if case.has_bounds else None
    with case.use_precision(), warnings.catch_warnings():
        warnings.simplefilter("ignore", lj.ConvergenceWarning)
        return lj.minimize(case.family.objective, case.x0, case.args, bounds=bounds, **options)


@functools.cache
def compile_value_and_grad(objective):
    return jax.jit(jax.value_and_grad(objective))


def solve_with_scipy(case):
    """Return the `JudgedSolve` of default L-BFGS-B, with the objective in the case's dtype."""
    compute_value_and_grad = compile_value_and_grad(case.family.objective)

    def evaluate_objective(x, *args):
        value, gradient = compute_value_and_grad(x.astype(case.dtype), *args)
        return float(value), np.asarray(gradient, np.float64)

    bounds = scipy.optimize.Bounds(case.lower, case.upper) if case.has_bounds else None
    with case.use_precision():
        result = scipy.optimize.minimize(
            evaluate_objective,
            np.float64(case.x0),
            jax.device_put(case.args),
            method="L-BFGS-B",
            jac=True,
            bounds=bounds,
        )
    status = ("CONVERGED", "MAXFUN", "LINE_SEARCH_FAILED")[result.status]
    return judge_solve(case, result.x.astype(case.dtype), result.success, status, result.nfev)


def evaluate_case(case, **options):
    """Return the `Evaluation` of `case`. `options` are passed to `lj.minimize`."""
    result = solve_case(case, **options)
    with case.use_precision():
        success, status = bool(result.success), lj.Status(int(result.status)).name
        x = np.asarray(result.x)
    ours = judge_solve(case, x, success, status, result.nfev)
    return Evaluation(case, ours, solve_with_scipy(case))
