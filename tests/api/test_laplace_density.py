"""`Laplace.log_prob` and `log_evidence`, compared with closed forms."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import lbfgs_jax as lj
from lbfgs_jax.api import laplace

RNG = np.random.default_rng(0)
FEATURES, TARGETS = RNG.normal(size=(30, 4)) * [1, 10, 0.1, 1], RNG.normal(size=30)


def mean_log_joint(w, prior_std):
    log_prior = jax.scipy.stats.norm.logpdf(w[1:], 0, prior_std).sum()
    return (jax.scipy.stats.norm.logpdf(TARGETS, FEATURES @ w).sum() + log_prior) / 30


def fit_regression(prior_std):
    frozen = np.arange(4) == 0
    result = lj.maximize(mean_log_joint, np.full(4, 0.5), prior_std, frozen=frozen)
    return lj.laplace(mean_log_joint, result, prior_std, scale=30)


def compute_log_evidence(prior_std):
    covariance = prior_std**2 * FEATURES[:, 1:] @ FEATURES[:, 1:].T + np.eye(30)
    return multivariate_normal.logpdf(TARGETS, 0.5 * FEATURES[:, 0], covariance)


@pytest.mark.parametrize("max_dense_size", [2000, 0])
def test_densities_match_bayesian_linear_regression(max_dense_size, monkeypatch):
    monkeypatch.setattr(laplace, "_MAX_DENSE_SIZE", max_dense_size)
    fit = fit_regression(2.0)
    assert (fit.source is None) == (max_dense_size > 0)
    covariance = np.linalg.inv(FEATURES[:, 1:].T @ FEATURES[:, 1:] + np.eye(3) / 4)
    mean = covariance @ FEATURES[:, 1:].T @ (TARGETS - 0.5 * FEATURES[:, 0])
    points = RNG.normal(size=(5, 4))
    expected = multivariate_normal.logpdf(points[:, 1:], mean, covariance)
    assert_allclose(fit.log_prob(points[0]), expected[0], rtol=1e-7)
    assert_allclose(jax.vmap(fit.log_prob)(points), expected, rtol=1e-7)
    assert_allclose(fit.log_evidence, compute_log_evidence(2.0), rtol=1e-9)
    assert repr(fit) == "Laplace(status=CONVERGED, variables=4)"


def test_log_evidence_has_hyperparameter_gradient():
    gradient = jax.jit(jax.grad(lambda prior_std: fit_regression(prior_std).log_evidence))(2.0)
    expected = (compute_log_evidence(2 + 1e-5) - compute_log_evidence(2 - 1e-5)) / 2e-5
    assert_allclose(gradient, expected, rtol=1e-6)


def test_densities_are_nan_for_singular_hessian():
    fun = lambda x: (x[0] + x[1]) ** 2
    fit = jax.jit(lambda result: lj.laplace(fun, result))(lj.minimize(fun, [3.0, 1.0]))
    assert fit.status_name == "SINGULAR"
    assert np.isnan([fit.log_evidence, fit.log_prob(np.zeros(2))]).all()
