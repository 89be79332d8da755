"""Explicit tolerances (`gtol`, `ftol`, `xtol`) and the iteration limit."""

import jax.numpy as jnp
import numpy as np
import pytest

import lbfgs_jax as lj
from lbfgs_jax import Status
from tests.helpers import collect_states, minimize_without_warnings
from tests.problems import PROBLEMS, ROSENBROCK_2D_X0, rosenbrock_2d

CRITERIA = {
    "gtol": lambda old, new: np.max(abs(new.jac)),
    "ftol": lambda old, new: (old.fun - new.fun) / max(abs(old.fun), abs(new.fun), 1),
    "xtol": lambda old, new: np.max(abs(new.x - old.x) / np.maximum(abs(new.x), 1)),
}


@pytest.mark.parametrize("name", CRITERIA)
def test_tolerance_stops_solve_when_first_satisfied(name):
    states = collect_states(lj.Solver(rosenbrock_2d, **{name: 1e-4}), ROSENBROCK_2D_X0)
    *previous, last = map(CRITERIA[name], states[:-1], states[1:], strict=True)
    assert last <= 1e-4 < min(previous)
    assert states[-1].status == Status[name.upper()]


@pytest.mark.parametrize("name", CRITERIA)
def test_tolerance_is_not_satisfied_by_failed_line_search(name):
    negated_gradient = lambda x: (jnp.sum(x**2), -2 * x)
    assert not minimize_without_warnings(
        negated_gradient, [1.0, 2.0], value_and_grad=True, **{name: 1e-6}
    ).success


def test_gtol_below_floating_point_resolution_reports_stalled():
    problem = PROBLEMS["logistic"]
    result = minimize_without_warnings(problem.fun, problem.x0.astype("float32"), gtol=1e-14)
    assert (result.status, result.success) == (Status.STALLED, False)
    assert result.nfev < 400
    np.testing.assert_allclose(result.x, problem.solution, atol=1e-5)


def test_minimize_reports_non_finite_at_domain_boundary():
    result = minimize_without_warnings(lambda x: jnp.where(x < 1, -x, jnp.nan), 0.0)
    assert result.status == Status.NON_FINITE
    assert 0.99 < result.x < 1


def test_zero_maxiter_evaluates_x0():
    result = minimize_without_warnings(rosenbrock_2d, ROSENBROCK_2D_X0, maxiter=0)
    assert (result.fun, result.nit, result.nfev) == (104.125, 0, 1)


def test_minimize_warns_once_at_call_site_on_failure():
    with pytest.warns(lj.ConvergenceWarning, match="raise maxiter") as warning_records:
        lj.minimize(rosenbrock_2d, ROSENBROCK_2D_X0, maxiter=2.0)
    assert [warning.filename for warning in warning_records] == [__file__]
