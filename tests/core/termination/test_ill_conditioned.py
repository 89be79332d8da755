"""The default test on collinear or unscaled columns, compared with a float64 `lstsq`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from statsmodels.discrete.discrete_model import Logit, Poisson

import lbfgs_jax as lj
from benchmarks.families import build_case, solve_case
from benchmarks.families.regression import compute_least_squares_loss
from tests.helpers import minimize_without_warnings


def solve_least_squares(features, targets):
    """Return the float64 solution. Equilibration keeps `lstsq` from truncating a small column."""
    features, targets = np.float64(features), np.float64(targets)
    norms = np.linalg.norm(features, axis=0)
    return np.linalg.lstsq(features / norms, targets)[0] / norms


def compute_relative_gap(x, features, targets):
    """Return (f(x) − f*) / f* in float64."""
    expected = solve_least_squares(features, targets)
    compute_loss = lambda x: np.mean((np.float64(features) @ np.float64(x) - targets) ** 2)
    return compute_loss(x) / compute_loss(expected) - 1


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", ["collinear_coordinates", "timestamps"])
def test_minimize_solves_float32_regression_on_raw_columns(name, seed):
    case = build_case(name, seed, "float32")
    result = solve_case(case)
    assert result.status == lj.Status.CONVERGED
    assert compute_relative_gap(result.x, *case.args) <= 1e-4


@pytest.mark.parametrize("seed", range(3))
def test_minimize_solves_float32_regression_with_500_000_rows(seed):
    case = build_case("tall_regression", seed, "float32")
    result = solve_case(case)
    assert result.status == lj.Status.CONVERGED
    # The gap times the row count is the squared distance to the solution, in standard errors.
    distance = np.sqrt(abs(compute_relative_gap(result.x, *case.args)) * len(case.args[1]))
    assert distance <= 0.1


def generate_collinear_regression(rng, max_condition_number):
    """Return (features, targets), with random singular values and then random column scales."""
    row_count, column_count = 60, 5
    left = np.linalg.qr(rng.normal(size=(row_count, column_count))).Q
    right = np.linalg.qr(rng.normal(size=(column_count, column_count))).Q
    singular_values = max_condition_number ** -rng.random(column_count)
    features = (left * singular_values) @ right * 10 ** rng.uniform(-3, 3, column_count)
    return features, left @ rng.normal(0, 10, column_count) + rng.normal(size=row_count)


@pytest.mark.parametrize("method", ["auto", "lbfgs"])
@pytest.mark.parametrize(
    ("dtype", "max_condition_number", "tolerance"),
    [("float32", 1e4, 1e-4), ("float64", 1e8, 1e-7)],
)
def test_minimize_solves_random_collinear_regressions(
    dtype, max_condition_number, tolerance, method
):
    for seed in range(10):
        arrays = generate_collinear_regression(np.random.default_rng(seed), max_condition_number)
        args = tuple(array.astype(dtype) for array in arrays)
        with jax.enable_x64(dtype == "float64"):
            x0 = np.zeros(args[0].shape[1], dtype)
            result = lj.minimize(compute_least_squares_loss, x0, args, method=method)
        assert result.status == lj.Status.CONVERGED, seed
        assert compute_relative_gap(result.x, *args) <= tolerance, seed


@pytest.mark.parametrize("seed", range(6))
def test_minimize_solves_float32_quadratic_trend(seed):
    case = build_case("quadratic_trend", seed, "float32")
    result = solve_case(case)
    assert result.status == lj.Status.CONVERGED
    assert compute_relative_gap(result.x, *case.args) <= 1e-4


@pytest.mark.parametrize("method", ["auto", "lbfgs"])
def test_float32_logistic_fit_on_coordinates_has_no_false_success(method):
    """The intercept, near 300, is almost collinear with the latitude and the longitude."""
    fun = lambda x, features, labels: jnp.sum(jax.nn.softplus((1 - 2 * labels) * (features @ x)))
    for rng in map(np.random.default_rng, range(4)):
        offsets = rng.normal(size=(3000, 2)) * [0.03, 0.02]
        features = np.float32(np.column_stack([np.ones(3000), offsets + np.array([40.75, -73.98])]))
        labels = np.float32(rng.logistic(size=3000) < offsets @ [20, 15])
        result = minimize_without_warnings(
            fun, np.zeros(3, np.float32), (features, labels), method=method
        )
        expected = Logit(labels, np.float64(features)).fit(disp=False)
        assert not result.success or result.fun + expected.llf < -1e-3 * expected.llf


@pytest.mark.parametrize("method", ["auto", "lbfgs"])
def test_minimize_solves_float32_poisson_fit_on_raw_years_and_their_squares(method):
    """The linear trend alone is 5% above the minimum. The scaled condition number is 1e11."""

    def fun(x, features, counts):
        log_rates = features @ x
        return jnp.mean(jnp.exp(log_rates) - counts * log_rates)

    for seed in range(4):
        rng = np.random.default_rng(seed)
        years = rng.integers(2000, 2021, 400)
        centered = np.vander((years - 2010) / 6, 3)
        counts = np.float32(rng.poisson(np.exp(centered @ [-0.3, 0.3, 0.5])))
        features = np.float32(np.vander(years, 3))
        result = lj.minimize(fun, np.zeros(3, np.float32), (features, counts), method=method)
        expected = fun(Poisson(counts, centered).fit(disp=False).params, centered, counts)
        assert result.status == lj.Status.CONVERGED, seed
        assert fun(np.float64(result.x), np.float64(features), counts) <= 1.01 * expected, seed


def test_overflow_of_measured_curvature_is_not_success():
    """At the solution the amplitude is 1e-24, and its curvature exceeds the range of float32."""
    years = np.arange(1990, 2021, dtype=np.float32)
    fun = lambda x: jnp.sum(
        (x[0] * jnp.exp(x[1] * years) - 100 * np.exp(0.03 * (years - 1990))) ** 2
    )
    result = minimize_without_warnings(fun, np.float32([1, 0]))
    assert not result.success or result.fun < 1
