"""The default convergence test, on rescaled and shifted variants of every problem."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lbfgs_jax as lj
from tests.helpers import minimize_without_warnings
from tests.problems import PROBLEMS, ROSENBROCK_2D_X0, make_spd_matrix, rosenbrock_2d


def make_problem_variants(problem, dtype):
    """Return (x0, objective scale, constant, variable scales) tuples. The first is unmodified."""
    rng, digits, n = np.random.default_rng(0), np.finfo(dtype).precision, len(problem.x0)
    variants = [(problem.x0, 1, 0, np.ones(n))]
    for _ in range(4):
        scales = np.full(n, 10 ** rng.uniform(-digits, digits))
        variants.append((problem.x0, 10 ** rng.uniform(-2 * digits, 2 * digits), 0, scales))
        variants.append((problem.x0, 1, 10 ** rng.uniform(0, digits), np.ones(n)))
        variants.append((problem.x0, 1, 0, 10 ** rng.uniform(-2, 2, n)))
        perturbation = 1 + 10 ** rng.uniform(-digits - 2, -3) * rng.normal(size=n)
        variants.append((problem.solution * perturbation, 1, 0, np.ones(n)))
    return [[np.asarray(entry, dtype) for entry in variant] for variant in variants]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", PROBLEMS)
def test_default_termination_is_scale_and_shift_invariant(name, dtype):
    problem = PROBLEMS[name]

    @jax.jit
    def solve(x0, scale, constant, scales):
        fun = lambda z: scale * (problem.fun(z / scales) + constant)
        result = lj.minimize(fun, x0 * scales, method="lbfgs")
        return result.x / scales, result.success

    eps = np.finfo(dtype).eps
    attainable_error = (
        eps ** (1 / 3) if np.isinf(problem.condition) else 10 * eps * problem.condition
    )
    tolerance = max(attainable_error, 5e-6 if dtype == np.float64 else 5e-5)
    magnitudes = np.where(problem.solution == 0, 1, np.abs(problem.solution))
    if tolerance > 1:
        pytest.skip(f"condition number {problem.condition:g} is too large for {dtype.__name__}")
    for variant in make_problem_variants(problem, dtype):
        x, success = solve(*variant)
        assert success, variant
        assert np.max(np.abs(x - problem.solution) / magnitudes) <= tolerance, variant


def test_default_termination_stops_before_machine_precision():
    problem = PROBLEMS["quadratic"]
    default_result = lj.minimize(problem.fun, problem.x0, method="lbfgs")
    zero_gtol_result = minimize_without_warnings(problem.fun, problem.x0, method="lbfgs", gtol=0)
    assert default_result.nfev < 0.7 * zero_gtol_result.nfev


def test_default_termination_detects_unconverged_large_variable():
    """x[2] has scale 1e12, so the quasi-Newton steps in it are about 1e-24 of its magnitude."""
    fun = lambda x: rosenbrock_2d(x) + (x[2] / 1e12 - 1) ** 2
    result = lj.minimize(fun, [*ROSENBROCK_2D_X0, 3e12], method="lbfgs")
    assert_allclose(result.x, [2, 4, 1e12], rtol=1e-6)


def test_default_termination_is_accurate_far_from_origin():
    result = lj.minimize(lambda x: rosenbrock_2d(x - 1e6), ROSENBROCK_2D_X0 + 1e6)
    assert_allclose(result.x - 1e6, [2, 4], atol=1e-4)


def test_default_termination_verifies_a_zero_gradient_with_one_probe():
    result = lj.minimize(lambda x: jnp.sum(x**2), jnp.zeros(3))
    assert (result.status, result.nit, result.nfev) == (lj.Status.CONVERGED, 0, 2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_default_termination_is_accurate_in_high_dimension(dtype):
    rng = np.random.default_rng(0)
    target = rng.normal(size=100_000).astype(dtype)
    fun = lambda x: jnp.sum((x - target) ** 2) + 3 * jnp.sum(jnp.diff(x - target) ** 2)
    result = lj.minimize(fun, jnp.zeros_like(target))
    assert_allclose(result.x, target, atol=1e-5)
    assert result.nfev < 120


def rank_one_quartic(error, _):
    return error @ error + (jnp.arange(1, error.size + 1, dtype=error.dtype) @ error) ** 4


def pseudo_huber(error, matrix):
    return jnp.sum(jnp.sqrt(1 + (matrix @ error) ** 2) - 1)


@pytest.mark.parametrize("method", ["auto", "lbfgs"])
@pytest.mark.parametrize(("loss", "n"), [(rank_one_quartic, 100), (pseudo_huber, 10)])
def test_default_termination_is_not_premature_with_high_curvature_direction(loss, n, method):
    rng = np.random.default_rng(0)
    scales = np.float32(10 ** rng.uniform(-4, 4, (40, n)))
    x0s, matrix = (
        np.float32(rng.uniform(-1, 1, (40, n))) / scales,
        np.float32(make_spd_matrix(n, 1e3)),
    )
    fun = lambda x, scales: loss(x * scales - 1, matrix)
    result = lj.minimize_batch(fun, x0s, scales, method=method)
    assert np.all(result.success)
    assert np.abs(result.x * scales - 1).max() < 0.03


def test_low_curvature_is_not_taken_for_flat_when_value_is_noisy():
    """√(1 + r²) − 1 has a rounding error of about 5e-7 in float32, but its gradient is accurate."""
    rng = np.random.default_rng(0)
    scales = np.float32(10 ** rng.uniform(-4, 4, (1000, 10)))
    x0s = np.float32(rng.uniform(-1, 1, scales.shape)) / scales
    matrix = np.float32(make_spd_matrix(10, 1e3))
    fun = lambda x, scales: pseudo_huber(x * scales - 1, matrix)
    result = lj.minimize_batch(fun, x0s, scales, method="lbfgs")
    assert np.all(result.success)
    residuals = np.float64(result.x * scales - 1) @ matrix.T
    assert np.sum(residuals**2, axis=1).max() / 2 < 1e-6


def test_default_termination_succeeds_at_rounding_level_with_random_units():
    problem, rng = PROBLEMS["rosenbrock"], np.random.default_rng(0)
    scales = np.float32(10 ** rng.uniform(-2, 2, (200, problem.x0.size)))
    fun = lambda z, scales: problem.fun(z / scales)
    result = lj.minimize_batch(fun, np.float32(problem.x0) * scales, scales, method="lbfgs")
    assert np.all(result.success)


def test_infinite_probe_value_is_not_taken_for_noise():
    result = minimize_without_warnings(lambda x: jnp.where(x < 1, -x, jnp.inf), 0.0)
    assert result.status == lj.Status.NON_FINITE


def test_decaying_loss_has_its_minimum_on_a_bound():
    result = lj.minimize(lambda x: jnp.exp(-x), 0.0, bounds=(0, 1000))
    assert result.status == lj.Status.CONVERGED and result.fun < 1e-100


def test_large_frozen_variable_is_not_divergence():
    fun, x0 = lambda x: jnp.cosh(x[0] - 1), np.float32([0, 1e20])
    assert_allclose(lj.minimize(fun, x0, frozen=[False, True]).x[0], 1, atol=1e-4)
    unreachable = minimize_without_warnings(
        lambda x: fun(x) + x[0] / 3, x0, frozen=[False, True], gtol=0
    )
    assert unreachable.status in (lj.Status.STALLED, lj.Status.GTOL)


def test_verification_on_the_last_allowed_evaluation_is_success():
    problem = PROBLEMS["logistic"]
    unlimited = lj.minimize(problem.fun, problem.x0)
    assert lj.minimize(problem.fun, problem.x0, maxfun=int(unlimited.nfev)).success


def test_saddle_escape_does_not_move_an_unused_variable():
    t = np.linspace(0, 2, 20)
    fun = lambda x: jnp.sum((x[0] * jnp.exp(x[1] * t) - 3 * np.exp(-t)) ** 2)
    for method in ("auto", "lbfgs"):
        assert_allclose(lj.minimize(fun, np.zeros(3), method=method).x, [3, -1, 0], rtol=1e-6)
