"""Third-party packages that call this one, or that an objective calls."""

import chex
import diffrax
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import optimistix
import pytest
import scipy.optimize
from flax.training.train_state import TrainState
from numpy.testing import assert_allclose
from numpyro import distributions
from numpyro.infer.util import initialize_model
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from statsmodels.discrete.discrete_model import Logit

import lbfgs_jax as lj
from lbfgs_jax import optax as quasi_newton
from lbfgs_jax.scipy import bfgs, lbfgsb

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(40, 3))
TARGETS = FEATURES @ [1.0, -2.0, 0.5] + RNG.normal(size=40)
LEAST_SQUARES = np.linalg.lstsq(FEATURES, TARGETS)[0]


def compute_squared_error(params):
    return jnp.mean((FEATURES @ params["w"] - TARGETS) ** 2)


def test_diffrax_fit_matches_curve_fit_of_exact_solution():
    times = np.linspace(0, 2, 20)
    decay = lambda t, y0, rate: y0 * np.exp(-rate * t)
    observed = decay(times, 2, 1.5) + 0.05 * TARGETS[:20]
    sigma = np.full(20, 0.1)

    def loss(p):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, rate: -rate * y),
            *(diffrax.Heun(), 0, 2, 0.002, p[0], p[1]),
            saveat=diffrax.SaveAt(ts=times),
        )
        return jnp.sum(((solution.ys - observed) / sigma) ** 2) / 2

    expected, _ = scipy.optimize.curve_fit(decay, times, observed, sigma=sigma)
    assert_allclose(lj.minimize(loss, np.ones(2)).x, expected, rtol=1e-4)


def test_numpyro_model_has_exact_posterior_and_evidence():
    def model():
        w = numpyro.sample("w", distributions.Normal(0, 2).expand([3]))
        numpyro.sample("targets", distributions.Normal(FEATURES @ w), obs=TARGETS)

    info = initialize_model(jax.random.key(0), model)
    result = lj.minimize(info.potential_fn, info.param_info.z)
    fit = lj.laplace(info.potential_fn, result)
    covariance = np.linalg.inv(FEATURES.T @ FEATURES + np.eye(3) / 4)
    assert_allclose(result.x["w"], covariance @ FEATURES.T @ TARGETS, rtol=1e-5)
    assert_allclose(fit.covariance(), covariance, rtol=1e-8)
    marginal = stats.multivariate_normal(cov=4 * FEATURES @ FEATURES.T + np.eye(40))
    assert_allclose(fit.log_evidence, marginal.logpdf(TARGETS), rtol=1e-10)


@pytest.mark.parametrize("is_bounded", [False, True])
def test_optimistix_runs_transformation(is_bounded):
    bounds = {"w": np.full(3, -1.0)}, None
    optimizer = quasi_newton.lbfgsb(bounds) if is_bounded else quasi_newton.lbfgs(memory_size=5)
    solution = optimistix.minimise(
        lambda params, _: compute_squared_error(params),
        optimistix.OptaxMinimiser(optimizer, rtol=1e-9, atol=1e-9),
        {"w": jnp.zeros(3)},
    )
    expected = scipy.optimize.lsq_linear(FEATURES, TARGETS, (-1, np.inf), method="bvls").x
    assert_allclose(solution.value["w"], expected if is_bounded else LEAST_SQUARES, atol=1e-7)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("method", [lbfgsb, bfgs])
def test_statsmodels_fit_matches_newton(method):
    model = Logit(1.0 * (TARGETS > 0), FEATURES)
    fit = model.fit(method="minimize", min_method=method, disp=0)
    assert fit.mle_retvals["converged"]
    assert_allclose(fit.params, model.fit(disp=0).params, rtol=1e-5)


def test_scikit_learn_gaussian_process_matches_its_default_optimizer():
    def optimize(objective, theta, bounds):
        result = scipy.optimize.minimize(objective, theta, jac=True, bounds=bounds, method=lbfgsb)
        assert result.success
        return result.x, result.fun

    kernel = 1.0 * kernels.RBF() + kernels.WhiteKernel()
    data = FEATURES[:, :1], np.sin(2 * FEATURES[:, 0]) + 0.1 * FEATURES[:, 1]
    actual = GaussianProcessRegressor(kernel, optimizer=optimize).fit(*data)
    expected = GaussianProcessRegressor(kernel).fit(*data)
    assert actual.log_marginal_likelihood_value_ >= expected.log_marginal_likelihood_value_ - 1e-9
    assert_allclose(actual.kernel_.theta, expected.kernel_.theta, atol=1e-3)


@jax.jit
def run_train_step(state):
    value, grad = jax.value_and_grad(compute_squared_error)(state.params)
    updates, opt_state = state.tx.update(
        grad, state.opt_state, state.params, value=value, grad=grad, value_fn=compute_squared_error
    )
    params = optax.apply_updates(state.params, updates)
    return state.replace(step=state.step + 1, params=params, opt_state=opt_state)


@pytest.mark.parametrize("factory", [quasi_newton.lbfgs, quasi_newton.online_bfgs])
def test_flax_train_state_resumes_from_bytes(factory):
    initial = TrainState.create(apply_fn=None, params={"w": jnp.zeros(3)}, tx=factory())
    state = run_train_step(run_train_step(initial))
    data = flax.serialization.to_bytes(state)
    restored = flax.serialization.from_bytes(initial, data)
    chex.assert_trees_all_equal(run_train_step(restored), run_train_step(state))
    saved = flax.serialization.msgpack_restore(data)["opt_state"]
    chex.assert_trees_all_equal(
        quasi_newton.restore_state(saved, initial.opt_state), state.opt_state
    )


def test_flax_apply_gradients_runs_transformation_without_line_search():
    optimizer = quasi_newton.lbfgs(linesearch=None)
    state = TrainState.create(apply_fn=None, params={"w": jnp.zeros(3)}, tx=optimizer)
    step = jax.jit(lambda s: s.apply_gradients(grads=jax.grad(compute_squared_error)(s.params)))
    for _ in range(15):
        state = step(state)
    assert_allclose(state.params["w"], LEAST_SQUARES, atol=1e-8)
