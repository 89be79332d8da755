"""OWL-QN: exact zeros, traced L1 weights, and L1 penalties combined with bounds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Lasso, LogisticRegression

import lbfgs_jax as lj
from lbfgs_jax import Status
from tests.helpers import collect_states, record_evaluations

N, ROW_COUNT = 12, 40


@pytest.fixture(params=["lbfgs", lj.BFGS(scaling="diagonal")], ids=["lbfgs", "bfgs"])
def method(request):
    return request.param


def squared_distance(x):
    return 0.5 * jnp.sum((x - jnp.array([3, -0.5, -2], x.dtype)) ** 2)


def loss(x, a, b, is_logistic=False):
    """Logistic or squared loss, selected at run time so that both share one compilation."""
    return jnp.mean(jnp.where(is_logistic, jnp.logaddexp(0, -b * (a @ x)), (a @ x - b) ** 2 / 2))


def make_regression_data(seed):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=(ROW_COUNT, N)) + 0.5 * rng.normal(size=(ROW_COUNT, 1))
    return a, a @ (rng.normal(size=N) * (np.arange(N) % 2)) + rng.normal(size=ROW_COUNT)


def fit_l1_regression(a, b, l1, method, is_logistic=False, warm_start=None):
    x0 = jnp.zeros(N) if warm_start is None else warm_start.x
    args = (a, b, np.array(is_logistic))
    return lj.minimize(loss, x0, args, l1=l1, method=method, warm_start=warm_start)


def fit_sklearn_lasso(a, b, alpha, **options):
    return Lasso(alpha, fit_intercept=False, tol=1e-14, max_iter=10**5, **options).fit(a, b).coef_


def assert_close_with_same_sparsity(x, expected, atol=1e-6):
    assert_allclose(x, expected, atol=atol)
    assert_array_equal(np.asarray(x) == 0, np.asarray(expected) == 0)


@pytest.mark.parametrize(
    ("l1", "expected", "value"),
    [
        ([1.0, 1.0, 1.0], [2, 0, -1], 4.125),
        ([0.0, 1.0, 1.0], [3, 0, -1], 1.625),
        ([0.0, 0.0, 0.0], [3, -0.5, -2], 0),
        ([5.0, 5.0, 1e30], [0, 0, 0], 6.625),
    ],
    ids=["equal weights", "one unpenalized", "all unpenalized", "zero solution"],
)
def test_owlqn_matches_soft_thresholding(method, l1, expected, value):
    result, _, _ = record_evaluations(
        squared_distance, np.array([-1.0, 1, 0]), l1=l1, method=method
    )
    assert result.success
    assert_close_with_same_sparsity(result.x, expected)
    assert_allclose(result.fun, value, atol=1e-10)
    assert_allclose(result.jac, np.subtract(expected, [3, -0.5, -2]), atol=1e-6)


def test_owlqn_takes_no_step_from_optimal_zero_x0(method):
    result, _, _ = record_evaluations(
        squared_distance, np.zeros(3), l1=[5.0, 5.0, 5.0], method=method
    )
    assert (result.status, result.nit, result.fun) == (Status.CONVERGED, 0, 6.625)


def test_owlqn_matches_sklearn_lasso(method):
    for seed, alpha in enumerate([1e-3, 0.03, 0.1, 0.3, 1.0, 100.0]):
        a, b = make_regression_data(seed)
        assert_close_with_same_sparsity(
            fit_l1_regression(a, b, alpha, method).x, fit_sklearn_lasso(a, b, alpha)
        )


@pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning")
def test_owlqn_matches_sklearn_logistic_regression(method):
    options = {"solver": "saga", "l1_ratio": 1, "fit_intercept": False, "random_state": 0}
    for seed, alpha in enumerate([0.01, 0.03, 0.1]):
        a, b = make_regression_data(seed)
        model = LogisticRegression(C=1 / (ROW_COUNT * alpha), tol=1e-10, max_iter=10**5, **options)
        expected = model.fit(a, b > 0).coef_[0]
        result = fit_l1_regression(a, np.sign(b), alpha, method, is_logistic=True)
        assert_close_with_same_sparsity(result.x, expected, atol=1e-5)


def test_owlqn_does_not_recompile_for_new_weights(no_compilation):
    a, b = make_regression_data(0)
    fit_l1_regression(a, b, 0.1, "lbfgs")
    with no_compilation():
        solutions = [fit_l1_regression(a, b, alpha, "lbfgs").x for alpha in (0.0, 100.0)]
    assert [np.count_nonzero(np.asarray(x)) for x in solutions] == [N, 0]


def test_warm_started_l1_path_does_not_recompile(no_compilation):
    (a, b), alphas = make_regression_data(0), np.geomspace(10, 1e-3, 15).tolist()
    path = [fit_l1_regression(a, b, alphas[0], "lbfgs")]
    path.append(fit_l1_regression(a, b, alphas[1], "lbfgs", warm_start=path[0]))
    with no_compilation():
        for alpha in alphas[2:]:
            path.append(fit_l1_regression(a, b, alpha, "lbfgs", warm_start=path[-1]))
    for alpha, result in zip(alphas, path, strict=True):
        assert_close_with_same_sparsity(result.x, fit_sklearn_lasso(a, b, alpha))
    assert sum(r.nfev for r in path) < sum(
        fit_l1_regression(a, b, alpha, "lbfgs").nfev for alpha in alphas
    )


def test_step_solves_nonnegative_lasso_in_float32():
    a, b = make_regression_data(1)
    solver = lj.Solver(loss, (np.float32(a), np.float32(b)), "bfgs", l1=0.1, bounds=(0, None))
    states = collect_states(solver, np.ones(N, "float32"))
    assert states[-1].status == Status.CONVERGED
    assert np.min([state.x for state in states]) == 0
    assert_close_with_same_sparsity(
        states[-1].x, fit_sklearn_lasso(a, b, 0.1, positive=True), atol=1e-4
    )


def test_owlqn_with_bounds_under_vmap_reports_status_per_problem():
    rng, shape, dtype = np.random.default_rng(0), (43, N), "float32"
    a, b = (array.astype(dtype) for array in make_regression_data(0))
    weights = rng.exponential(0.3, shape) * (rng.random(shape) < 0.8)
    weights[:3, 0] = -1, np.nan, np.inf
    lower = rng.normal(size=shape) - 1
    upper = lower + rng.exponential(3, shape)
    x0, weights, lower, upper = np.array([rng.normal(size=shape), weights, lower, upper], dtype)

    def solve(x0, l1, *bounds):
        return lj.minimize(loss, x0, (a, b), l1=l1, bounds=bounds, method="lbfgs")

    result = jax.vmap(solve)(x0, weights, lower, upper)
    assert_array_equal(result.status, [Status.INVALID_INPUT] * 3 + [Status.CONVERGED] * 40)

    x, weights, lower, upper = (
        np.asarray(array)[3:] for array in (result.x, weights, lower, upper)
    )
    gradient, tolerance = (x @ a.T - b) @ a / ROW_COUNT, 1e-4
    assert np.all((lower <= x) & (x <= upper))
    assert np.all((gradient + np.where(x >= 0, weights, -weights))[x < upper] > -tolerance)
    assert np.all((gradient + np.where(x > 0, weights, -weights))[x > lower] < tolerance)


def test_maximize_subtracts_l1_penalty_given_as_pytree_prefix():
    fun = lambda p: -squared_distance(p["w"]) - (p["b"] - 0.25) ** 2
    x0 = {"w": np.array([-1.0, 1, 0]), "b": 1.0}
    result = lj.maximize(fun, x0, l1={"w": 1, "b": None}, method="OWL-QN")
    assert_close_with_same_sparsity(result.x["w"], [2, 0, -1])
    assert_allclose([result.x["b"], result.fun], [0.25, -4.125], atol=1e-6)


@pytest.mark.parametrize(
    ("x0", "l1", "message"),
    [
        (np.zeros(3), -1, "l1 must be finite and not negative, not -1"),
        (np.zeros(3), [0, np.nan, 1], r"l1\[1\] must be finite"),
        ({"w": np.zeros(2)}, {"w": [0, np.inf]}, r"l1\['w'\]\[1\] must be finite"),
        (np.zeros(3), np.ones(2), r"l1 has shape \(2,\), but x0 has shape \(3,\)"),
        ({"w": np.zeros(2), "b": 0.0}, {"w": 1}, "l1 must be one value, or a pytree prefix"),
        (np.zeros(3, complex), 1, "complex, so it cannot have an l1 weight"),
    ],
)
def test_init_rejects_invalid_l1_weights(x0, l1, message):
    with pytest.raises(ValueError, match=message):
        lj.Solver(l1=l1).init(x0)
