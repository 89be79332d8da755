"""Derivatives and error bars with general constraints, against closed forms and KKT matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.stats

import lbfgs_jax as lj
from lbfgs_jax import LinearConstraint, NonlinearConstraint


def assert_trees_close(actual, expected, tolerance):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance), actual, expected)


def test_first_and_second_derivatives_match_projection_onto_sphere():
    def solve(parameters):
        target, center, radius = parameters
        ball = NonlinearConstraint(
            lambda x, c: jnp.sum((x - c) ** 2), upper=radius**2, args=(center,)
        )
        inactive = LinearConstraint(np.ones(3), upper=100 + radius)
        fun = lambda x: (-jnp.sum((x - target) ** 2), x[0] * radius)
        result = lj.maximize(fun, np.zeros(3), constraints=[ball, inactive], has_aux=True)
        return result.x, result.fun, result.multipliers[0], result.jac, result.aux

    def project(parameters):
        target, center, radius = parameters
        distance = jnp.linalg.norm(target - center)
        x = center + radius * (target - center) / distance
        return (
            x,
            -((distance - radius) ** 2),
            distance / radius - 1,
            2 * (target - x),
            x[0] * radius,
        )

    parameters = np.array([3.0, 1, 2]), np.array([0.5, -1, 0]), 1.5
    assert_trees_close(
        jax.jit(jax.jacrev(solve))(parameters), jax.jacrev(project)(parameters), 1e-6
    )
    compute_hessian = lambda f: jax.jit(jax.hessian(lambda p: f(p)[0][0] + f(p)[2]))(parameters)
    assert_trees_close(compute_hessian(solve), compute_hessian(project), 1e-5)


@pytest.mark.parametrize(
    ("n", "dtype", "tolerance"), [(5, np.float32, 2e-3), (150, np.float64, 1e-5)]
)
def test_derivatives_with_bounds_and_repeated_rows_match_kkt_system(n, dtype, tolerance):
    rng = np.random.default_rng(0)
    curvatures, matrix, weights = (
        array.astype(dtype)
        for array in (rng.uniform(1, 4, n), rng.normal(size=(2, n)), rng.normal(size=n))
    )

    def solve(matrix, limits, floor):
        rows = [
            LinearConstraint(matrix, limits, limits),
            LinearConstraint(2 * matrix[0], 2 * limits[0], 2 * limits[0]),
        ]
        lower = jnp.full(n, -jnp.inf, dtype).at[0].set(floor)
        fun = lambda x: jnp.sum(curvatures * x**2) / 2
        return (
            weights @ lj.minimize(fun, np.zeros(n, dtype), bounds=(lower, None), constraints=rows).x
        )

    def solve_kkt_system(matrix, limits, floor):
        rows = jnp.vstack([matrix, jnp.eye(n)[0]])
        kkt = jnp.block([[jnp.diag(curvatures), rows.T], [rows, jnp.zeros((3, 3))]])
        return (
            weights
            @ jnp.linalg.solve(kkt, jnp.zeros(n + 3).at[n:].set(jnp.append(limits, floor)))[:n]
        )

    inputs = matrix, np.array([1, -2], dtype), dtype(3)
    expected = jax.grad(solve_kkt_system, (0, 1, 2))(*inputs)
    with jax.enable_x64(dtype is np.float64):
        actual = jax.jit(jax.grad(solve, (0, 1, 2)))(*inputs)
    assert_trees_close(actual, expected, tolerance)


def test_derivative_resolves_nearly_parallel_rows_and_masks_nan_of_inactive_constraint():
    def solve(level):
        rows = LinearConstraint([[1, 1, 1, 0], [1.003, 1.006, 1.009, 0]], [1, level], [1, level])
        inactive = NonlinearConstraint(lambda x: jnp.linalg.norm(x[3:]), upper=5)
        return lj.minimize(lambda x: x @ x, jnp.zeros(4), constraints=[rows, inactive]).x

    with jax.enable_x64(False):
        derivative = jax.jit(jax.jacrev(solve))(1.006)
    np.testing.assert_allclose(derivative, np.array([-1, 0, 1, 0]) / 0.006, atol=0.1)


def test_derivative_at_degenerate_vertex_is_nan_only_for_data_of_constraint():
    def solve(budget, target):
        fun, constraint = (
            lambda x: jnp.sum((x - target) ** 2),
            LinearConstraint(np.ones(3), budget, budget),
        )
        return lj.minimize(fun, np.zeros(3), bounds=(0, 1), constraints=constraint).x[1]

    by_budget, by_target = jax.jit(jax.grad(solve, (0, 1)))(1.0, np.array([3, 0.5, 0]))
    assert np.isnan(by_budget)
    np.testing.assert_array_equal(by_target, 0)


def test_laplace_is_gaussian_on_tangent_space():
    # A multinomial likelihood, whose covariance on the simplex is (diag p − ppᵀ) / N.
    counts = np.array([10.0, 20, 30, 40])
    p, fun = counts / 100, lambda p: -counts @ jnp.log(p)
    simplex = [LinearConstraint(np.ones((2, 4)), 1, 1), LinearConstraint([1, 0, 0, 0], upper=0.5)]
    fit = lj.laplace(fun, lj.minimize(fun, np.ones(4), bounds=(1e-9, None), constraints=simplex))
    covariance = (np.diag(p) - np.outer(p, p)) / 100
    np.testing.assert_allclose(fit.covariance(), covariance, rtol=1e-6)
    np.testing.assert_allclose(fit.standard_errors, np.sqrt(np.diag(covariance)), rtol=1e-6)
    np.testing.assert_allclose(fit.covariance_times(counts), covariance @ counts, atol=1e-8)
    np.testing.assert_allclose(fit.sample(jax.random.key(0), 5).sum(axis=1), 1, rtol=1e-9)
    point = p + np.array([0.02, -0.01, 0.03, -0.04])
    expected = scipy.stats.multivariate_normal(p, covariance, allow_singular=True).logpdf(point)
    np.testing.assert_allclose(fit.log_prob(point), expected, rtol=1e-6)


def test_laplace_includes_curvature_of_constraint():
    # The von Mises distribution, whose angle has the variance 1/κ. The objective is linear.
    fun = lambda x: -25 * x[0]
    result = lj.minimize(fun, [0.0, 1], constraints=NonlinearConstraint(lambda x: x @ x, 1, 1))
    np.testing.assert_allclose(lj.laplace(fun, result).standard_errors, [0, 0.2], atol=1e-7)


def test_matrix_free_laplace_matches_closed_form():
    curvatures = np.linspace(1, 3, 2100)
    fun = lambda x: jnp.sum(curvatures * (x - 1) ** 2) / 2
    result = lj.minimize(
        fun, np.zeros(2100), constraints=LinearConstraint(np.arange(2100) < 3, 0, 0)
    )
    variances = 1 / curvatures
    variances[:3] -= variances[:3] ** 2 / variances[:3].sum()
    np.testing.assert_allclose(
        lj.laplace(fun, result).standard_errors, np.sqrt(variances), rtol=1e-5
    )
