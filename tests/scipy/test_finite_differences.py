"""The SciPy adapter without `jac`, compared with known minima and with SciPy's call counts."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import Bounds, minimize, rosen

from benchmarks.numpy_objectives import PROBLEM_BUILDERS
from lbfgs_jax.scipy import bfgs, lbfgsb
from lbfgs_jax.scipy.calibration import RequestedSteps
from lbfgs_jax.scipy.finite_differences import FiniteDifferences
from lbfgs_jax.scipy.noise import measure_noise
from lbfgs_jax.scipy.stencil import Stencil
from tests.scipy.helpers import record_calls


def float32_quadratic(x):
    return float(np.sum((np.float32(x) - np.float32([2, -3])) ** 2))


@pytest.mark.parametrize(
    "bounds", [[(-2, 0.5), (None, 3)], Bounds(-2, [0.5, 3]), np.array([[-2, 0.5], [-9, 3]])]
)
def test_finite_differences_respect_bounds(method, bounds):
    fun, points = record_calls(rosen)
    result = minimize(fun, [4, 4], bounds=bounds, method=method)
    assert result.success
    assert result.x[0] == 0.5
    assert_allclose(result.x[1], 0.25, atol=1e-6)
    assert np.all(np.max(points, axis=0) <= [0.5, 3])


def test_finite_differences_handle_equal_and_narrow_bounds():
    fun, points = record_calls(lambda x: np.sum((x - 1) ** 2))
    result = minimize(fun, [0, 0], bounds=[(2, 2), (0, 1e-10)], method=lbfgsb)
    assert result.success
    assert_array_equal(result.x, [2, 1e-10])
    assert all(x[0] == 2 and 0 <= x[1] <= 1e-10 for x in points)
    assert_array_equal(np.isnan(result.jac), [True, False])
    assert_allclose(result.jac[1], -2, rtol=1e-3)


@pytest.mark.parametrize("name", PROBLEM_BUILDERS)
def test_lbfgsb_reaches_minimum_within_three_times_scipy_call_count(name):
    fun, x0, bounds, accurate_fun = PROBLEM_BUILDERS[name](np.random.default_rng(0))
    result = minimize(fun, x0, bounds=bounds, method=lbfgsb)
    # SciPy's fixed step fails on a noisy objective, so it gets the accurate one.
    scipy_result = minimize(accurate_fun or fun, x0, bounds=bounds, method="L-BFGS-B")
    assert result.success
    assert result.nfev <= 3 * scipy_result.nfev
    tolerance = 1e-10 if accurate_fun is None else 1e-5
    assert (accurate_fun or fun)(result.x) <= scipy_result.fun + tolerance * max(abs(result.fun), 1)


def test_finite_differences_solve_garch_with_small_intercept(method):
    fun, x0, bounds, _ = PROBLEM_BUILDERS["GARCH(1,1)"](np.random.default_rng(1))
    scales, options = np.array([1e-5, 1, 1]), {"xatol": 1e-9, "fatol": 1e-11}
    expected = minimize(
        lambda z: fun(z * scales), [0.5, 0.1, 0.85], method="Nelder-Mead", options=options
    )
    result = minimize(fun, x0, bounds=bounds, method=method)
    assert result.success
    assert_allclose(result.x, expected.x * scales, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"eps": 1e-8}, {"finite_diff_rel_step": 1e-9}])
@pytest.mark.parametrize("x0", [[1, 1], [0, 0], [1e-12, 500]])
def test_finite_differences_resolve_float32_objective(method, x0, options):
    result = minimize(float32_quadratic, x0, method=method, options=options)
    assert result.success
    assert_allclose(result.x, [2, -3], atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("x0", [[0, 0], [-1.2, 1]])
@pytest.mark.parametrize("scales", [[1e-7, 1e-7], [1e5, 1e5], [1e-6, 1e3]])
def test_finite_differences_adapt_to_scale_of_each_variable(scales, x0, dtype):
    fun = lambda x: float(1 + rosen(dtype(x / scales)))
    result = minimize(fun, np.multiply(x0, scales), method=lbfgsb)
    assert result.success
    assert_allclose(result.x / scales, 1, atol=1e-5 if dtype is np.float64 else 3e-3)


@pytest.mark.parametrize("seed", range(4))
def test_finite_differences_stop_at_noise_floor_of_stochastic_objective(method, seed):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(12, 5))
    compute_excess = lambda x: np.sum((matrix @ (x - 1)) ** 2)
    result = minimize(lambda x: compute_excess(x) + rng.normal(1, 1e-5), np.zeros(5), method=method)
    assert result.success
    assert result.nfev <= 3 * minimize(compute_excess, np.zeros(5), method="L-BFGS-B").nfev
    assert compute_excess(result.x) < 1e-4


@pytest.mark.parametrize("bounds", [None, Bounds(-5, 5)])
@pytest.mark.parametrize("seed", range(4))
def test_finite_differences_recalibrate_after_leaving_linear_region(seed, bounds):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(60, 3)) + 5 * rng.normal(size=(60, 1))
    targets = features @ rng.normal(size=3) + rng.normal(size=60)

    def compute_loss(x, dtype=np.float32):
        return float(np.mean(np.hypot(1, dtype(features) @ dtype(x) - dtype(targets))))

    result = minimize(compute_loss, np.full(3, 4), bounds=bounds, method=lbfgsb)
    expected = minimize(compute_loss, np.zeros(3), np.float64, method="BFGS")
    assert result.success
    assert compute_loss(result.x, np.float64) < expected.fun + 1e-5


@pytest.mark.parametrize("center", [1e4, 3e6, 1.7e9])
def test_finite_differences_do_not_mistake_curvature_for_noise_far_from_origin(method, center):
    fun = lambda x: np.hypot(1, x[0] - center) + (x[1] - 1) ** 2
    result = minimize(fun, [center + 5, 0], method=method)
    assert result.success
    assert_allclose(result.x - [center, 1], 0, atol=1e-4)


@pytest.mark.parametrize("sign", [1, -1])
def test_finite_differences_start_at_edge_of_domain(sign):
    fun = lambda x: math.nan if sign * x[0] < 0 else (sign * x[0] - 2) ** 2 + (x[1] - 1) ** 2
    assert_allclose(minimize(fun, [0, 0], method=lbfgsb).x, [2 * sign, 1], atol=1e-6)


def test_finite_differences_keep_steps_short_for_variable_without_effect():
    times = np.linspace(0, 2, 20)
    compute_loss = lambda x: sum((x[0] * math.exp(x[1] * t) - 3 * math.exp(-t)) ** 2 for t in times)
    fun, points = record_calls(compute_loss)
    minimize(fun, [0, 0, 0], method=lbfgsb, options={"maxiter": 0})
    assert np.abs(points).max() <= 0.1
    result = minimize(fun, [0, 0, 0], method=lbfgsb)
    assert result.success
    assert_allclose(result.x, [3, -1, 0], atol=1e-5)


@pytest.mark.parametrize("value", [0.0, 5.0, math.nan, math.inf])
def test_finite_differences_handle_constant_objective(method, value):
    result = minimize(lambda x: value, [1, 0], method=method)
    assert (result.success, result.nit) == (math.isfinite(value), 0)
    assert_array_equal(result.x, [1, 0])


def test_finite_differences_use_callers_larger_step():
    fun, points = record_calls(lambda x: np.sum((x - 1) ** 2))
    result = minimize(fun, [3, 4], method=lbfgsb, options={"eps": [0.25, 0.125]})
    assert {(3.25, 4), (3, 4.125)} <= set(map(tuple, points))
    assert_allclose(result.x, 1, atol=1e-6)


@pytest.mark.parametrize("x0", [[-1.2, 1], [1.3, 0.7, 0.8, 1.9, 1.2]])
@pytest.mark.parametrize("gtol", [None, 1e-14])
def test_bfgs_ends_promptly_with_accurate_line_search(x0, gtol):
    fun = lambda x: 1 + rosen(x)
    result = minimize(fun, x0, method=bfgs, options={"c2": 1e-2, "gtol": gtol})
    assert_allclose(result.x, 1, atol=1e-5)
    assert result.success or gtol is not None
    options = {"c2": 1e-2} if gtol is None else {"c2": 1e-2, "gtol": gtol}
    assert result.nfev <= 3 * minimize(fun, x0, method="BFGS", options=options).nfev


@pytest.mark.parametrize("expected", [1e-11, 1e-7, 1e-3])
def test_measure_noise_recovers_standard_deviation(expected):
    rng, x = np.random.default_rng(0), np.array([100.3, -0.5])
    fun = lambda x: np.sum(np.sin(x)) + expected * rng.normal()
    estimates = [measure_noise(fun, x, fun(x), 1e-4 * x, np.abs(x), 0) for _ in range(40)]
    assert expected / 5 < min(estimates) < max(estimates) < 5 * expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gradient_error_bounds_true_error_near_calibration(dtype):
    rng, scales = np.random.default_rng(0), np.array([1e-6, 1, 1e4])
    fun = lambda x: float(np.sum(np.exp(dtype(x / scales))))
    ratios = []
    for _ in range(20):
        stencil = Stencil(fun, np.full(3, -np.inf), np.full(3, np.inf), lambda xs: [*map(fun, xs)])
        differences, x = FiniteDifferences(stencil, RequestedSteps()), rng.uniform(1, 2, 3) * scales
        for point in (x, x * (1 + 1e-7)):
            gradient, error = differences.estimate_gradient(point, fun(point), may_calibrate=False)
            expected = np.exp(point / scales) / scales
            ratios.extend(np.abs(gradient - expected) / error)
            assert np.all(error < 50 * np.sqrt(np.finfo(dtype).eps) * expected)
    # The bound is statistical, since it rests on a measured noise level.
    assert np.quantile(ratios, 0.95) < 1
    assert max(ratios) < 2
