"""The default test where a variable, or a combination of variables, no longer affects the value."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from statsmodels.discrete.discrete_model import Logit

import lbfgs_jax as lj
from benchmarks.families import build_case, evaluate_case, solve_case
from benchmarks.families.classification import compute_logistic_loss, sample_labels


def test_minimize_converges_for_gaussian_process_with_irrelevant_input():
    evaluations = [evaluate_case(build_case("gaussian_process", s, "float64")) for s in range(8)]
    for case, ours, _ in evaluations:
        assert ours.status == "CONVERGED", case
        assert ours.judgment.is_solution, case
        assert np.abs(ours.x).max() < 100, case
    assert scipy.stats.gmean([item.ours.nfev / item.scipy.nfev for item in evaluations]) <= 2


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float64", 1e-6)])
def test_minimize_converges_for_group_variance_of_zero(dtype, tolerance, seed):
    """Without a group variance, the estimates are those of ordinary least squares."""
    case = build_case("random_intercept", seed, dtype)
    covariates, targets = (np.float64(array).ravel() for array in case.args)
    design_matrix = np.column_stack([np.ones_like(covariates), covariates])
    coefficients, (residual_sum,), *_ = np.linalg.lstsq(design_matrix, targets)

    result = solve_case(case)
    x = np.float64(result.x)
    assert result.status == lj.Status.CONVERGED
    assert_allclose(x[:2], coefficients, atol=tolerance)
    assert_allclose(np.exp(x[2:]), [0, residual_sum / targets.size], atol=tolerance)
    assert x[2] > -100


def build_one_hot_case(seed, dtype, has_raw_column):
    """Columns 1 to 8 are indicators, whose sum is column 0."""
    case = build_case("logistic_one_hot", seed, dtype)
    if has_raw_column:
        return case
    rng, features = np.random.default_rng(seed), case.args[0].copy()
    features[:, -1] = rng.normal(size=len(features))
    labels = sample_labels(rng, features @ rng.normal(0, 0.7, features.shape[1]))
    return dataclasses.replace(case, args=(features, labels.astype(dtype)))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("has_raw_column", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-12)])
def test_minimize_converges_with_singular_hessian(dtype, tolerance, has_raw_column, seed):
    case = build_one_hot_case(seed, dtype, has_raw_column)
    features, labels = map(np.float64, case.args)
    expected = Logit(labels, features[:, 1:]).fit(disp=False)

    result = solve_case(case)
    assert result.status == lj.Status.CONVERGED
    loss = compute_logistic_loss(np.float64(result.x), features, labels)
    assert_allclose(loss, -expected.llf / len(labels), rtol=tolerance)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("has_raw_column", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_minimize_does_not_drift_along_null_direction(dtype, has_raw_column, seed):
    case = build_one_hot_case(seed, dtype, has_raw_column)
    features, labels = map(np.float64, case.args)
    expected = Logit(labels, features[:, 1:]).fit(disp=False)
    assert np.abs(solve_case(case).x).max() <= 2 * np.abs(expected.params).max()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("method", ["auto", "lbfgs"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_minimize_reports_no_minimum_for_separable_data(dtype, method, seed):
    case = build_case("logistic_separable", seed, dtype)
    features, labels = case.args
    result = solve_case(case, method=method)
    assert result.status == lj.Status.NO_MINIMUM
    assert not result.success
    assert result.nfev <= 1500
    assert "separable" in result.message
    assert np.array_equal(features @ np.asarray(result.x) > 0, labels)


def test_minimize_does_not_follow_rounding_error_along_null_direction_of_softmax():
    fun = lambda x, probabilities: -jnp.sum(probabilities * jax.nn.log_softmax(x))
    for probabilities in np.random.default_rng(1).dirichlet(np.ones(3), 30).astype(np.float32):
        result = lj.minimize(fun, np.zeros(3, np.float32), (probabilities,))
        assert result.status == lj.Status.CONVERGED
        assert abs(np.mean(result.x)) < 10


def test_minimize_converges_where_loss_reaches_zero_at_finite_x():
    result = lj.minimize(lambda x: jnp.sum(jnp.maximum(1 - x, 0) ** 3), np.float32([0, -3]))
    assert result.status == lj.Status.CONVERGED
    assert result.fun < 1e-12


@pytest.mark.parametrize("method", ["auto", "lbfgs"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_minimize_does_not_stop_on_plateau_that_first_step_overshoots_onto(dtype, method):
    temperatures = np.linspace(300, 380, 25, dtype=dtype)
    predict = lambda x: x[0] * jnp.exp(-x[1] / (8.314 * temperatures))
    expected = np.array([1e9, 6e4], dtype)
    fun = lambda x: jnp.sum((predict(x) - predict(expected)) ** 2)
    result = lj.minimize(fun, np.array([1e8, 5e4], dtype), method=method)
    assert result.status == lj.Status.CONVERGED
    assert_allclose(result.x, expected, rtol=1e-2)
