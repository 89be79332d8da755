"""`constraints` through `scipy.optimize.minimize`, with NumPy functions."""

import numpy as np
import pytest
from scipy.optimize import LinearConstraint, NonlinearConstraint, minimize, rosen, rosen_der

from lbfgs_jax.scipy import bfgs, lbfgsb
from tests.problems import HS71_MULTIPLIERS, HS71_SOLUTION, HS71_X0, hs71


@pytest.mark.parametrize("method", [lbfgsb, bfgs])
def test_finite_differences_solve_within_bounds_and_compile_nothing(method, no_compilation):
    points = []

    def compute_product(x):
        points.append(x)
        return np.prod(x) - 25

    constraints = [
        {"type": "ineq", "fun": compute_product},
        NonlinearConstraint(lambda x: np.dot(x, x), 40, 40),
    ]
    with no_compilation():
        result = minimize(
            hs71, HS71_X0, method=method, bounds=[(1, 5)] * 4, constraints=constraints
        )
    assert result.success and result.constraint_violation < 1e-8
    np.testing.assert_allclose(result.x, HS71_SOLUTION, rtol=1e-6)
    np.testing.assert_allclose(result.multipliers, HS71_MULTIPLIERS, rtol=1e-5)
    assert np.min(points) == 1 and np.max(points) == 5


def test_given_jacobians_match_slsqp():
    constraints = [
        {"type": "ineq", "fun": lambda x, r: r - x @ x, "jac": lambda x, r: -2 * x, "args": [0.4]},
        LinearConstraint([[1, 2]], -np.inf, 5),
    ]
    options = {"jac": rosen_der, "constraints": constraints}
    iterates = []
    result = minimize(rosen, [0.5, 0], method=bfgs, callback=iterates.append, **options)
    expected = minimize(rosen, [0.5, 0], method="SLSQP", tol=1e-14, **options)
    np.testing.assert_allclose(result.x, expected.x, rtol=1e-6)
    np.testing.assert_allclose(result.multipliers, expected.multipliers, rtol=1e-4)
    assert result.nfev == result.njev and len(iterates) == result.nit


def test_inconsistent_constraints_and_spent_budget_fail():
    constraints = LinearConstraint([[1, 0], [1, 0]], [1, -np.inf], [np.inf, 0])
    result = minimize(rosen, [3, 3], method=lbfgsb, constraints=constraints)
    assert result.status == 2 and "INFEASIBLE" in result.message
    np.testing.assert_allclose(result.constraint_violation, 0.5, rtol=1e-6)
    result = minimize(rosen, [3, 3], method=lbfgsb, constraints=constraints, options={"maxfun": 7})
    assert result.status == 1 and result.nfev == 7


def test_wrong_jacobian_shape_names_constraint():
    constraint = {"type": "eq", "fun": np.sum, "jac": lambda x: np.ones(3)}
    with pytest.raises(ValueError, match=r"jac of constraints\[0\] must have shape \(1, 2\)"):
        minimize(rosen, [3, 3], method=lbfgsb, constraints=[constraint])


def test_finite_differences_resolve_start_on_tiny_bound():
    fun = lambda x: (x[0] - 1) ** 2 + (x[1] - 2) ** 2 + 5
    constraint = {"type": "ineq", "fun": lambda x: 2 - x[0] - x[1]}
    result = minimize(
        fun, [0, 0], method=lbfgsb, bounds=[(1e-12, None)] * 2, constraints=constraint
    )
    np.testing.assert_allclose(result.x, [0.5, 1.5], rtol=1e-6)
