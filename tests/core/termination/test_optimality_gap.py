"""`Result.optimality_gap`, compared with the true gap of quadratics."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lbfgs_jax as lj
from tests.helpers import minimize_without_warnings
from tests.problems import ROSENBROCK_2D_X0, make_spd_matrix, rosenbrock_2d


def quadratic(x, matrix, solution, constant):
    return (x - solution) @ matrix @ (x - solution) / 2 + constant


def solve_quadratic(seed, dtype, constant, method):
    """Return the reported gap, and the true gap computed in float64."""
    solution = np.random.default_rng(seed).normal(size=8).astype(dtype)
    matrix = np.asarray(make_spd_matrix(8, 1e3), dtype)
    with jax.enable_x64(dtype == "float64"):
        args = (matrix, solution, np.asarray(constant, dtype))
        result = lj.minimize(quadratic, np.zeros_like(solution), args, method=method)
        gap = float(result.optimality_gap)
    return gap, quadratic(np.float64(result.x), np.float64(matrix), np.float64(solution), 0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("constant", [0, 1, 1e4])
@pytest.mark.parametrize("method", ["auto", "lbfgs"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_optimality_gap_is_between_rounding_error_and_tolerance(dtype, method, constant, seed):
    gap, _ = solve_quadratic(seed, dtype, constant, method)
    eps = np.finfo(dtype).eps
    assert gap >= 0.99 * eps * constant
    # A final step may follow the measurement, so the limit is the gap at the tolerance for x.
    x_tolerance = max(1e-6, eps**0.7)
    assert gap <= max(10 * eps * constant, 1e3 * 8 * x_tolerance**2)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("constant", [0, 1, 1e4])
@pytest.mark.parametrize(
    ("dtype", "method"), [("float32", "auto"), ("float32", "lbfgs"), ("float64", "lbfgs")]
)
def test_optimality_gap_is_at_least_half_of_true_gap(dtype, method, constant, seed):
    gap, true_gap = solve_quadratic(seed, dtype, constant, method)
    assert gap >= 0.5 * true_gap


def noisy_quadratic(x, solution, amplitude):
    """The value has a pseudo-random error of at most `amplitude`, and the gradient is exact."""
    noise = jnp.sin(1e15 * jnp.sum(jnp.sin(x)))
    curvatures = jnp.arange(1, x.size + 1) ** 2
    return 1 + curvatures @ (x - solution) ** 2 + amplitude * jax.lax.stop_gradient(noise)


@pytest.mark.parametrize("seed", range(4))
def test_optimality_gap_is_of_the_order_of_the_noise(seed):
    amplitude = 1e-6
    solution = np.random.default_rng(seed).normal(size=6)
    result = lj.minimize(noisy_quadratic, np.zeros(6), (solution, np.float64(amplitude)))
    assert 0.1 * amplitude <= result.optimality_gap <= 100 * amplitude


@pytest.mark.parametrize(
    ("options", "expected_status"),
    [
        ({"gtol": 1e-6}, lj.Status.GTOL),
        ({"ftol": 1e-9}, lj.Status.FTOL),
        ({"xtol": 1e-6}, lj.Status.XTOL),
        ({"maxiter": 5}, lj.Status.MAXITER),
        ({"maxfun": 5}, lj.Status.MAXFUN),
    ],
)
def test_optimality_gap_is_nan_with_tolerance_or_spent_budget(options, expected_status):
    result = minimize_without_warnings(rosenbrock_2d, ROSENBROCK_2D_X0, **options)
    assert result.status == expected_status
    assert np.isnan(result.optimality_gap)


def test_optimality_gap_is_nan_if_budget_ends_during_verification():
    nfev = int(lj.minimize(rosenbrock_2d, ROSENBROCK_2D_X0).nfev)
    for maxfun in range(nfev - 4, nfev):
        result = minimize_without_warnings(rosenbrock_2d, ROSENBROCK_2D_X0, maxfun=maxfun)
        assert np.isnan(result.optimality_gap) == (result.status == lj.Status.MAXFUN), maxfun
