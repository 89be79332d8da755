"""The default test at stationary points that are not minima."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import lbfgs_jax as lj
from benchmarks.families import build_case, solve_case
from benchmarks.families.factorizations import RANK, ROW_COUNT
from tests.core.test_faults import METHODS
from tests.helpers import collect_states, record_evaluations

# SR1 and trust regions support neither bounds nor l1.
LINE_SEARCH_METHODS = [name for name in METHODS if name not in ("sr1", "trust region")]
# The first has a zero gradient. From the second, gradient steps keep x[0] = x[1] = 0.
INITIAL_POINTS = {"at saddle": np.zeros(3), "on stable manifold": np.array([0.0, 0.0, 2.0])}


@pytest.fixture(params=INITIAL_POINTS.values(), ids=INITIAL_POINTS)
def x0(request):
    return request.param


def double_well(x):
    """A saddle at 0, with positive curvature along every axis, and minima of −1 at ±(1, 1, 0)."""
    mean, difference = (x[0] + x[1]) / 2, x[0] - x[1]
    return mean**4 - 2 * mean**2 + difference**2 + x[2] ** 2


def assert_minimum(result, expected_abs_x=(1, 1, 0), expected_value=-1):
    assert np.all(result.status == lj.Status.CONVERGED)
    assert_allclose(np.abs(result.x) - np.array(expected_abs_x), 0, atol=1e-5)
    assert_allclose(result.fun, expected_value, atol=1e-9)


@pytest.mark.parametrize("name", METHODS)
def test_minimize_escapes_saddle(name, x0):
    assert_minimum(lj.minimize(double_well, x0, method=METHODS[name]))


@pytest.mark.parametrize("name", LINE_SEARCH_METHODS)
@pytest.mark.parametrize(
    ("lower", "upper", "expected_mean"),
    [(-3, 3, 1), (-0.5, 0.5, 0.5), (0, 3, 1), (-3, 0, 1)],
    ids=["inactive", "active at minimum", "lower active at saddle", "upper active at saddle"],
)
def test_minimize_escapes_saddle_with_bounds(lower, upper, expected_mean, name, x0):
    bounds = lj.Bounds(np.array([lower, lower, -3.0]), np.array([upper, upper, 3.0]))
    result = lj.minimize(double_well, x0, method=METHODS[name], bounds=bounds)
    expected_x = np.array([expected_mean, expected_mean, 0])
    assert_minimum(result, expected_x, double_well(expected_x))


@pytest.mark.parametrize("name", LINE_SEARCH_METHODS)
def test_minimize_escapes_saddle_with_l1_on_other_variable(name, x0):
    result = lj.minimize(double_well, x0, method=METHODS[name], l1=np.array([0, 0, 0.5]))
    assert_minimum(result)
    assert result.x[2] == 0


@pytest.mark.parametrize("name", LINE_SEARCH_METHODS)
def test_minimize_accepts_saddle_that_l1_makes_a_minimum(name, x0):
    assert_minimum(lj.minimize(double_well, x0, method=METHODS[name], l1=0.5), (0, 0, 0), 0)


@pytest.mark.parametrize("name", METHODS)
def test_minimize_escapes_saddle_with_frozen_variable(name, x0):
    frozen = np.array([False, False, True])
    result = lj.minimize(double_well, x0, method=METHODS[name], frozen=frozen)
    assert_minimum(result, (1, 1, x0[2]), x0[2] ** 2 - 1)
    assert result.x[2] == x0[2]


@pytest.mark.parametrize("name", METHODS)
def test_minimize_ignores_negative_curvature_of_frozen_variable(name, x0):
    frozen = np.array([True, False, False])
    assert_minimum(lj.minimize(double_well, x0, method=METHODS[name], frozen=frozen), (0, 0, 0), 0)


@jax.jit
def solve_under_jit(x0):
    return lj.minimize(double_well, x0)


def solve_with_step(x0):
    solver = lj.Solver(double_well)
    return solver.result(collect_states(solver, x0)[-1])


def solve_with_ask_tell(x0):
    return record_evaluations(double_well, x0)[0]


@pytest.mark.parametrize("solve", [solve_under_jit, solve_with_step, solve_with_ask_tell])
def test_entry_points_escape_saddle(solve, x0):
    assert_minimum(solve(x0))


def test_minimize_batch_escapes_saddle():
    x0s = np.array([*INITIAL_POINTS.values(), [1, 1, 0], [2, 0.5, -1]])
    assert_minimum(lj.minimize_batch(double_well, x0s))


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_minimize_passes_inflection_point(dtype, name):
    """A first step of length 1 ends at 0, where the gradient and the curvature vanish."""
    with jax.enable_x64(dtype == "float64"):
        fun = lambda x: jnp.sum(x**3 + x**4)
        result = lj.minimize(fun, np.ones(1, dtype), method=METHODS[name])
    assert result.status == lj.Status.CONVERGED
    assert_allclose(result.x, -0.75, rtol=1e-4 if dtype == "float32" else 1e-6)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float64", 1e-5)])
def test_minimize_separates_two_exponentials_from_symmetric_x0(dtype, tolerance, seed):
    case = build_case("two_exponentials", seed, dtype)
    expected, _ = scipy.optimize.curve_fit(
        lambda t, a, b, c, d: a * np.exp(-b * t) + c * np.exp(-d * t),
        *map(np.float64, case.args),
        p0=[2, 0.3, 3, 3],
        ftol=1e-14,
        xtol=1e-14,
    )
    result = solve_case(case)
    terms = np.asarray(result.x).reshape(2, 2)
    assert result.status == lj.Status.CONVERGED
    assert_allclose(terms[np.argsort(terms[:, 1])].ravel(), expected, rtol=tolerance)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-7)])
def test_minimize_finds_best_low_rank_fit_from_zeros(dtype, tolerance, seed):
    case = build_case("factorization_from_zeros", seed, dtype)
    matrix = np.float64(case.args[0])
    result = solve_case(case)
    left, right = np.split(np.float64(result.x).reshape(-1, RANK), [ROW_COUNT])
    expected = np.sum(np.linalg.svdvals(matrix)[RANK:] ** 2)
    assert result.status == lj.Status.CONVERGED
    assert_allclose(np.sum((left @ right.T - matrix) ** 2), expected, rtol=tolerance)


def indefinite_quartic(x, matrix):
    """Each eigenvalue λ < 0 gives a stationary value of −λ² / 4. Only the lowest is a minimum."""
    return x @ matrix @ x / 2 + (x @ x) ** 2 / 4


@pytest.mark.parametrize("method", ["auto", "lbfgs"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-7)])
def test_minimize_escapes_saddles_of_random_indefinite_problems(dtype, tolerance, method):
    size = 6
    for seed in range(8):
        rng = np.random.default_rng(seed)
        eigenvectors = np.linalg.qr(rng.normal(size=(size, size))).Q
        eigenvalues = 10 ** rng.uniform(-1, 1, size)
        eigenvalues[: rng.integers(2, size)] *= -1
        matrix = np.asarray(eigenvectors * eigenvalues @ eigenvectors.T, dtype)
        lowest, second = np.argsort(eigenvalues)[:2]
        saddle = np.sqrt(-eigenvalues[second]) * eigenvectors[:, second]
        for x0 in (np.zeros(size), saddle):
            with jax.enable_x64(dtype == "float64"):
                result = lj.minimize(indefinite_quartic, x0.astype(dtype), matrix, method=method)
            assert result.status == lj.Status.CONVERGED, (seed, x0)
            value = indefinite_quartic(np.float64(result.x), np.float64(matrix))
            assert_allclose(value, -(eigenvalues[lowest] ** 2) / 4, tolerance, err_msg=f"{seed=}")


@pytest.mark.parametrize("name", LINE_SEARCH_METHODS)
@pytest.mark.parametrize("shift", [3, 5])
def test_minimize_escapes_saddle_where_l1_penalty_cancels_smooth_part(name, shift):
    fun = lambda x: double_well(x - shift) - 0.5 * jnp.sum(x)
    result = lj.minimize(fun, np.array([0.0, 0, 7]) + shift, method=METHODS[name], l1=0.5)
    assert result.status == lj.Status.CONVERGED
    assert_allclose(np.abs(result.x - shift), [1, 1, 0], atol=1e-5)


@pytest.mark.parametrize("activation", [jnp.sin, jnp.tanh])
def test_minimize_escapes_saddle_in_corner_of_bounds(activation):
    times = np.linspace(0, 4, 20)
    fun = lambda x: jnp.sum((x[0] * activation(x[1] * times) - 2 * activation(0.5 * times)) ** 2)
    result = lj.minimize(fun, np.zeros(2), bounds=(0, None))
    assert result.status == lj.Status.CONVERGED
    assert_allclose(result.x, [2, 0.5], rtol=1e-5)


@pytest.mark.parametrize("method", ["auto", "lbfgs"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("depth", [1e-1, 1e-3, 1e-5])
@pytest.mark.parametrize("lower", [-np.inf, 0])
def test_minimize_escapes_saddle_beside_blocked_negative_curvature(lower, depth, dtype, method):
    fun = lambda x: 10 * x[0] * x[1] + x[0] ** 2 + x[1] ** 2 + depth * (x[2] ** 2 - 1) ** 2
    bounds = lj.Bounds(np.array([0.0, 0, lower]), np.inf)
    result = lj.minimize(fun, np.zeros(3, dtype), bounds=bounds, method=method)
    assert result.status == lj.Status.CONVERGED
    assert_allclose(np.abs(result.x), [0, 0, 1], atol=1e-4)


@pytest.mark.parametrize("method", ["auto", "lbfgs"])
@pytest.mark.parametrize(("dtype", "unit"), [("float32", 1e4), ("float64", 1e9)])
def test_minimize_leaves_maximum_at_origin_when_variables_have_large_units(dtype, unit, method):
    fun = lambda x: jnp.sum(((x / unit) ** 2 - 1) ** 2 + 1)
    result = lj.minimize(fun, np.zeros(3, dtype), method=method)
    assert result.status == lj.Status.CONVERGED
    assert_allclose(np.abs(result.x), unit, rtol=1e-3)
