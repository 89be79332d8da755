"""`laplace`, compared with statsmodels, closed-form results and simulation."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.discrete.discrete_model import Logit, Poisson
from statsmodels.regression.linear_model import OLS

import lbfgs_jax as lj
from lbfgs_jax.api import laplace
from lbfgs_jax.differentiation.reduced_problem import SmoothGradient
from lbfgs_jax.problem.objective import trace_objective
from tests.differentiation.trend_data import make_trend_data
from tests.problems import make_spd_matrix

RNG = np.random.default_rng(0)
FEATURES = np.column_stack([np.ones(400), RNG.normal(size=(400, 2)) * [100, 0.01]])
TRUE_COEFFICIENTS = np.array([0.3, 0.005, -40])


def log_likelihood(w, counts, is_poisson):
    z = FEATURES @ w
    return jnp.mean(counts * z - jnp.where(is_poisson, jnp.exp(z), jnp.logaddexp(0, z))), z[0]


@pytest.mark.parametrize("model", [Logit, Poisson])
def test_laplace_matches_statsmodels(model):
    counts = RNG.poisson(np.exp(FEATURES @ TRUE_COEFFICIENTS))
    args = 1.0 * (counts if model is Poisson else counts > 1), np.array(model is Poisson)
    result = lj.maximize(log_likelihood, np.zeros(3), args, has_aux=True)
    fit, expected = lj.laplace(log_likelihood, result, args, 400), model(args[0], FEATURES).fit()
    assert_allclose(fit.standard_errors, expected.bse, rtol=1e-6)
    assert_allclose(fit.covariance(), expected.cov_params(), rtol=1e-5)
    assert_allclose(np.transpose(fit.interval(0.9)), expected.conf_int(0.1), rtol=1e-5)


def test_interval_has_nominal_coverage():
    def contains_true_coefficients(counts):
        args = counts, np.array(True)
        result = lj.maximize(log_likelihood, np.zeros(3), args, has_aux=True)
        lower, upper = lj.laplace(log_likelihood, result, args, 400).interval()
        return (lower < TRUE_COEFFICIENTS) & (upper > TRUE_COEFFICIENTS)

    counts = 1.0 * np.random.default_rng(1).poisson(
        np.exp(FEATURES @ TRUE_COEFFICIENTS), (2000, 400)
    )
    assert_allclose(
        jax.jit(jax.vmap(contains_true_coefficients))(counts).mean(axis=0), 0.95, atol=0.015
    )


@pytest.mark.parametrize("is_dense", [True, False])
def test_laplace_flags_and_conditions_on_fixed_variables(is_dense, monkeypatch):
    monkeypatch.setattr(laplace, "_MAX_DENSE_SIZE", 2000 if is_dense else 0)
    n = 6 if is_dense else 7
    hessian, center = make_spd_matrix(n, 1e3), np.append([9, 0.1], np.ones(n - 2))
    concatenate_leaves = lambda p: jnp.concatenate([p["a"], p["b"]])
    fun = lambda p: (
        (concatenate_leaves(p) - center) @ hessian @ (concatenate_leaves(p) - center) / 2
    )
    result = lj.minimize(
        *(fun, {"a": np.ones(3), "b": np.ones(n - 3), "count": np.arange(2)}),
        bounds=(None, {"a": [1, None, None], "b": None, "count": None}),
        l1={"a": [0, 50, 0], "b": 0, "count": 0},
        frozen={"a": [False, False, True], "b": False, "count": False},
    )
    fit = lj.laplace(fun, result, scale=4)
    masks = [mask["a"] for mask in (fit.at_bound, fit.at_zero, fit.frozen, fit.free)]
    assert_array_equal(masks, np.eye(4, 3))
    expected = np.pad(np.linalg.inv(4 * hessian[3:, 3:]), (3, 0))
    assert_allclose(fit.covariance(), expected, rtol=1e-6)
    assert_allclose(
        concatenate_leaves(fit.covariance_times(result.x)),
        expected @ concatenate_leaves(result.x),
        rtol=1e-6,
    )
    standard_errors = fit.standard_errors
    assert np.isnan(standard_errors["a"]).all()
    assert_allclose(standard_errors["b"], np.sqrt(np.diag(expected))[3:], rtol=1e-6)

    samples = fit.sample(jax.random.key(0), 4000)
    assert_array_equal(samples["a"], np.tile([1, 0, 1], (4000, 1)))
    whitened = (samples["b"] - result.x["b"]) @ np.linalg.cholesky(4 * hessian[3:, 3:])
    assert_allclose(whitened.T @ whitened / 4000, np.eye(n - 3), atol=0.07)


def test_laplace_rejects_singular_or_unconverged_result():
    fun = lambda x, a, shift: (x[0] + x[1] - shift) ** 2 + a * jnp.cosh(x[1])
    solve = lambda a, maxiter: lj.minimize(fun, [3.0, 1.0], (a, 0.0), maxiter=maxiter)
    with pytest.raises(ValueError, match=r"SINGULAR.*not positive definite"):
        lj.laplace(fun, solve(0.0, 99), (0.0, 0.0))
    with pytest.raises(ValueError, match=r"NOT_AT_OPTIMUM.*fun and args of the solve"):
        lj.laplace(fun, solve(1.0, 99), (1.0, 1.0))
    with pytest.warns(lj.ConvergenceWarning):
        unconverged = solve(1.0, 1)
    with pytest.raises(ValueError, match="MAXITER"):
        lj.laplace(fun, unconverged, (1.0, 0.0))
    fit = jax.jit(lambda result: lj.laplace(fun, result, (1.0, 0.0)))(unconverged)
    assert (fit.status, fit.success) == (lj.Status.MAXITER, False)
    assert np.isnan(fit.standard_errors).all()


def mean_squared_error(w, features, targets):
    return jnp.mean((features @ w - targets) ** 2) / 2


def solve_from_optimum(fun, x, args=(), **options):
    """Return a successful result at `x`, so that the test does not depend on the solver."""
    return lj.minimize(fun, x, args, gtol=np.inf, **options)


@pytest.mark.parametrize("is_dense", [True, False])
@pytest.mark.parametrize(("row_count", "first_year"), [(20_000, 1950), (500_000, 2010)])
def test_float32_trend_matches_statsmodels(row_count, first_year, is_dense, monkeypatch):
    monkeypatch.setattr(laplace, "_MAX_DENSE_SIZE", 2000 if is_dense else 0)
    for seed in range(4):
        features, targets = make_trend_data(row_count, first_year, seed)
        expected = OLS(np.float64(targets), np.float64(features)).fit()
        with jax.enable_x64(False):
            args = features, targets
            result = lj.minimize(mean_squared_error, np.zeros(2, "float32"), args)
            fit = lj.laplace(mean_squared_error, result, args, row_count / expected.scale)
            assert_allclose(fit.standard_errors, expected.bse, rtol=0.01)
        assert fit.hessian_error <= 0.02


def test_default_float32_solve_has_accurate_standard_errors_under_jit_and_vmap():
    def compute_standard_errors(*args):
        result = lj.minimize(mean_squared_error, jnp.zeros(2, "float32"), args)
        return lj.laplace(mean_squared_error, result, args, 20_000).standard_errors

    features, targets = zip(
        *(make_trend_data(20_000, 1950, seed) for seed in range(4)), strict=True
    )
    expected = [np.sqrt(np.diag(np.linalg.inv(np.float64(x).T @ x))) for x in features]
    actual = jax.jit(jax.vmap(compute_standard_errors))(np.stack(features), np.stack(targets))
    assert_allclose(actual, expected, rtol=0.01)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_laplace_rejects_every_exactly_singular_hessian(dtype):
    def overparameterized_loss(w, features, targets):
        return mean_squared_error(w[0] * w[1:], features, targets)

    for seed in range(20):
        rng = np.random.default_rng(seed)
        features, targets = rng.normal(size=(50, 2)), rng.normal(size=50)
        a, b = np.linalg.lstsq(features, targets)[0]
        collinear_features = np.column_stack([features, features.sum(axis=1)])
        for fun, x, matrix in [
            (overparameterized_loss, [0.7, a / 0.7, b / 0.7], features),
            (mean_squared_error, [a - 1, b - 1, 1], collinear_features),
        ]:
            args = matrix.astype(dtype), targets.astype(dtype)
            result = solve_from_optimum(fun, np.array(x, dtype), args)
            with pytest.raises(ValueError, match="SINGULAR"):
                lj.laplace(fun, result, args)


def test_laplace_removes_error_of_solve():
    fun = lambda x: jnp.exp(x) - 4 * x
    fit = lj.laplace(fun, solve_from_optimum(fun, np.log(4) + 0.04))
    assert_allclose(fit.standard_errors, 0.5, rtol=1e-5)
    assert_allclose(np.mean(fit.interval()), np.log(4), rtol=1e-5)


@pytest.mark.parametrize("is_dense", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_laplace_differences_callback_gradient_within_bounds(dtype, is_dense, monkeypatch):
    monkeypatch.setattr(laplace, "_MAX_DENSE_SIZE", 2000 if is_dense else 0)
    rates, points = np.array([4.0, 9.0, 0.25, 25.0]), []

    def evaluate_on_host(x):
        points.append(x := np.array(x))
        return np.sum(np.exp(x) - rates * x).astype(dtype), (np.exp(x) - rates).astype(dtype)

    fun = lambda x: jax.pure_callback(evaluate_on_host, (x[0], x), x)
    # The first variable is free, but closer to its bound than any usable step.
    x, lower = np.log([4, 9, 1, 25], dtype=dtype), np.array([np.log(4) - 1e-6, -9, 0, -9], dtype)
    result = solve_from_optimum(fun, x, bounds=(lower, None), value_and_grad=True)
    errors = lj.laplace(fun, result).standard_errors
    assert_allclose(errors, [1 / 2, 1 / 3, np.nan, 1 / 5], rtol=5e-3)
    assert (np.array(points) >= lower).all()


def test_laplace_supports_diffrax_with_saved_times():
    times = np.linspace(0, 3, 12)

    def fun(x):
        solution = diffrax.diffeqsolve(
            *(diffrax.ODETerm(lambda t, y, rate: -rate * y), diffrax.Heun(), 0.0, 3.0, 0.01),
            y0=x[0],
            args=x[1],
            saveat=diffrax.SaveAt(ts=times),
            max_steps=320,
        )
        return jnp.sum((solution.ys - 2 * np.exp(-0.7 * times)) ** 2) / 2

    fit = lj.laplace(fun, solve_from_optimum(fun, np.array([2.0, 0.7])))
    jacobian = np.exp(-0.7 * times)[:, None] * np.column_stack([np.ones(12), -2 * times])
    assert_allclose(fit.covariance(), np.linalg.inv(jacobian.T @ jacobian), rtol=1e-3)


def test_standard_errors_have_derivatives():
    def compute_standard_errors(t):
        fun = lambda x: jnp.exp(x[0]) - t * x[0] + t * (x[1] - x[0]) ** 2 / 2
        return lj.laplace(fun, lj.minimize(fun, np.zeros(2))).standard_errors

    # The variances are 1/t and 2/t.
    expected = -np.sqrt([1, 2]) / 16
    assert_allclose(jax.jit(jax.jacrev(compute_standard_errors))(4.0), expected, rtol=1e-5)


def test_small_laplace_compiles_only_hessian_products(no_compilation):
    fun = lambda x: jnp.sum(jnp.exp(x) - 4 * x)
    result = lj.minimize(fun, np.zeros(13))
    objective = trace_objective(fun, (), result.state.layout, []).prepare_for_differentiation()
    SmoothGradient(objective, [], result.state.layout, 1).multiply_rows((np.zeros(13),), np.eye(13))
    with no_compilation():
        fit = lj.laplace(fun, result)
        outputs = fit.standard_errors, *fit.interval(), fit.covariance(), fit.success
    assert all(isinstance(output, jax.Array) for output in outputs)
    assert_allclose(outputs[0], 0.5, rtol=1e-6)


def test_laplace_uses_current_custom_derivative_rule():
    def create_objective(curvature):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda primals, tangents: (*primals, curvature * tangents[0]))
        half_square = jax.custom_jvp(lambda x: x**2 / 2)
        half_square.defjvp(lambda x, dx: (x[0] ** 2 / 2, identity(x[0]) * dx[0]))
        return lambda x: half_square(x)

    for curvature in 4.0, 9.0:
        fun = create_objective(curvature)
        assert_allclose(lj.laplace(fun, lj.minimize(fun, 0.0)).standard_errors, curvature**-0.5)
