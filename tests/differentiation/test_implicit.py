"""Implicit differentiation of a solution, compared with closed-form derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lbfgs_jax as lj
from lbfgs_jax.differentiation import implicit
from tests.differentiation.trend_data import make_trend_data
from tests.problems import make_spd_matrix


def exp_minus_linear(x, t):
    return jnp.sum(jnp.exp(x) - t * x)


def squared_distance(x, t):
    return jnp.sum((x - t) ** 2) / 2


def test_solution_has_first_and_second_derivatives():
    solve = lambda t, x0: lj.minimize(exp_minus_linear, x0, t).x
    assert_allclose(jax.grad(solve, (0, 1))(4.0, 0.0), [0.25, 0], atol=1e-7)
    assert_allclose(jax.jit(jax.jacfwd(jax.grad(solve)))(4.0, 0.0), -1 / 16, atol=1e-7)


def test_maximize_differentiates_value_and_aux_of_closure():
    def solve(t):
        result = lj.maximize(lambda x: (-exp_minus_linear(x, t), x * t), 0.0, has_aux=True)
        return jnp.stack([result.fun, result.aux, result.jac])

    t = jnp.array([2.0, 4.0])
    expected = np.transpose([np.log(t), np.log(t) + 1, 0 * t])
    assert_allclose(jax.jit(jax.vmap(jax.jacfwd(solve)))(t), expected, atol=1e-6)


def test_jacobian_matches_finite_differences_with_active_constraints():
    hessian = make_spd_matrix(5, 10)

    def solve(t, lower, upper, l1, x0):
        fun = lambda x: (x - t) @ hessian @ (x - t) / 2
        frozen = np.arange(5) == 4
        return lj.minimize(fun, x0, bounds=(lower, upper), l1=l1, frozen=frozen, gtol=1e-12).x

    inputs = np.array([3.0, 9, -9, 0.1, 1]), -np.ones(5), np.array([9.0, 1, 1, 1, 1])
    inputs += np.array([0.01, 0, 0, 9, 0]), np.full(5, 0.5)
    solve = jax.jit(solve)
    assert_array_equal(solve(*inputs)[1:], [1, -1, 0, 0.5])
    jacobians = jax.jit(jax.jacrev(solve, range(5)))(*inputs)
    for k, jacobian in enumerate(jacobians):
        solve_perturbed = lambda h: solve(*inputs[:k], inputs[k] + h, *inputs[k + 1 :])  # noqa: B023
        expected = [(solve_perturbed(h) - solve_perturbed(0 * h)) / 1e-4 for h in 1e-4 * np.eye(5)]
        assert_allclose(jacobian, np.transpose(expected), atol=1e-6)


def test_batch_gradient_supports_shared_and_batched_args():
    def sum_solutions(scale, t):
        fun = lambda x, scale, t: squared_distance(x, scale * t)
        return lj.minimize_batch(fun, np.zeros((3, 1)), (scale, t), bounds=(None, 5)).x.sum()

    scale_gradient, t_gradient = jax.jit(jax.grad(sum_solutions, (0, 1)))(
        2.0, jnp.array([1.0, 2, 3])
    )
    assert_allclose([scale_gradient, *t_gradient], [3, 2, 2, 0], atol=1e-9)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-6), ("float32", 2e-3)])
def test_ridge_gradient_matches_closed_form_and_is_nan_if_singular(dtype, tolerance):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 150)) * np.geomspace(0.1, 10, 150)
    features[:, -1], targets = features[:, -2], rng.normal(size=300)
    data = features.astype(dtype), targets.astype(dtype)

    @jax.jit
    @jax.grad
    def compute_gradient(penalty):
        loss = lambda w: squared_distance(data[0] @ w, data[1]) + penalty * w @ w / 2
        return jnp.sum(lj.minimize(loss, jnp.zeros(150, dtype)).x ** 2) / 2

    hessian = features.T @ features + 50 * np.eye(150)
    w = np.linalg.solve(hessian, features.T @ targets)
    assert_allclose(
        compute_gradient(np.array(50, dtype)), -w @ np.linalg.solve(hessian, w), rtol=tolerance
    )
    assert np.isnan(compute_gradient(np.array(0, dtype)))


def test_derivative_is_nan_without_isolated_minimum():
    @jax.jit
    @jax.jacfwd
    def compute_derivatives(t, case, maxiter):
        cases = [
            lambda x: (x[0] * x[1] - t) ** 2 + t,
            lambda x: (x[0] + x[1] - t) ** 2 + t,
            lambda x: (x[0] - t) ** 2 + t,
            lambda x: x[0] ** 4 - (t - 2) * x[0] + x[1] ** 2 + t,
            lambda x: (x[0] - t) ** 2 + 30 * (x[1] - x[0] ** 2) ** 2 + t,
        ]
        result = lj.minimize(lambda x: jax.lax.switch(case, cases, x), [1.0, 0.5], maxiter=maxiter)
        return result.x[0], result.fun

    for case in range(4):
        x_derivative, value_derivative = compute_derivatives(2.0, case, 500)
        assert np.isnan(x_derivative)
        assert_allclose(value_derivative, 1, atol=1e-4)
    assert_allclose(compute_derivatives(2.0, 4, 500), 1, atol=1e-6)
    assert np.isnan(compute_derivatives(2.0, 4, 3)).all()


def test_derivative_is_nan_at_high_dimensional_saddle_point():
    saddle = lambda x, t: (
        squared_distance(x, 1) - 2 * (x[0] - x[1]) ** 2 + (x[0] - x[1]) ** 4 - t * x[0]
    )
    # The default stopping test would leave the saddle point.
    solve = lambda t: lj.minimize(saddle, jnp.zeros(101), t, gtol=1e-9).x[0]
    assert_allclose(jax.jit(jax.value_and_grad(solve))(0.0), [1, np.nan])


def test_batch_gradient_ignores_masked_failed_problems():
    def sum_solutions(t, mask):
        # The three curvatures give a regular, a singular and an unbounded problem.
        fun = lambda x, curvature: (x[0] - t) ** 2 + curvature * x[1] ** 2 + t
        result = lj.minimize_batch(fun, np.ones((3, 2)), np.array([1.0, 0, -1]))
        return jnp.sum(jnp.where(mask, result.x[:, 0] + result.fun, 0))

    compute_gradient = jax.jit(jax.grad(sum_solutions))
    assert_allclose([compute_gradient(2.0, mask) for mask in np.eye(3) > 0], [2, np.nan, np.nan])


def test_derivative_supports_complex_variables_and_custom_vjp():
    @jax.custom_vjp
    def square(v):
        return v**2

    square.defvjp(lambda v: (v**2, v), lambda v, g: (2 * v * g,))

    def compute_squared_modulus(t):
        fun = lambda z: square(z.real - t) + square(z.imag - 2 * t)
        return jnp.abs(lj.minimize(fun, 0j).x) ** 2

    assert_allclose(jax.jit(jax.grad(compute_squared_modulus))(3.0), 30, rtol=1e-6)


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("is_dense", [True, False])
def test_float32_trend_derivative_matches_float64(differentiate, is_dense, monkeypatch):
    monkeypatch.setattr(implicit, "_MAX_DENSE_SIZE", 100 if is_dense else 0)
    # Each case has its own shape, because compiled programs do not depend on the patched constant.
    row_count = 100_000 + is_dense

    @jax.jit
    @differentiate
    def compute_derivative(factor, features, targets):
        loss = lambda w: jnp.mean((features @ w - factor * targets) ** 2)
        return lj.minimize(loss, jnp.zeros(2)).x

    for seed in range(4):
        features, targets = make_trend_data(row_count, 1990, seed)
        expected = np.linalg.lstsq(np.float64(features), np.float64(targets))[0]
        with jax.enable_x64(False):
            assert_allclose(compute_derivative(1.0, features, targets), expected, rtol=0.01)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_derivative_differences_callback_gradient(dtype):
    @jax.custom_vjp
    def exp_on_host(x):
        return jax.pure_callback(np.exp, x, x)

    exp_on_host.defvjp(lambda x: 2 * (exp_on_host(x),), lambda y, cotangent: (y * cotangent,))

    def solve(inputs):
        t, upper, weight = inputs
        fun = lambda x: (weight * jnp.sum(exp_on_host(x) - t * x), (t * x[0], 7))
        bounds = None, jnp.stack([jnp.inf, upper])
        result = lj.minimize(fun, np.zeros(2, dtype), bounds=bounds, has_aux=True)
        return jnp.stack([*result.x, result.fun, result.aux[0]])

    log_t, value = np.log(4), np.e - 4 * np.log(4)
    expected = [[1 / 4, 0, 0], [0, 1, 0], [-log_t - 1, np.e - 4, value], [log_t + 1, 0, 0]]
    jacobian = jax.jit(jax.jacrev(solve))(np.array([4, 1, 1], dtype))
    assert_allclose(jacobian, expected, atol=5e-3 if dtype == "float32" else 1e-5)


def test_derivative_does_not_depend_on_tolerance():
    solve = lambda t: lj.minimize(exp_minus_linear, np.log(4) + 0.1, t, gtol=1.0).x
    assert_allclose(jax.jit(jax.grad(solve))(4.0), 0.25, rtol=1e-4)


def test_float32_gradient_keeps_cancellation_over_rows():
    @jax.jit
    @jax.grad
    def compute_gradient(offset, features, targets):
        loss = lambda w: jnp.mean((features @ w - (targets + offset)) ** 2)
        return lj.minimize(loss, jnp.zeros(2)).x[0]

    # The rows' terms have both signs, and their magnitudes add up to several hundred.
    with jax.enable_x64(False):
        gradients = [compute_gradient(0.0, *make_trend_data(2000, 2015, seed)) for seed in range(6)]
    assert_allclose(gradients, 1, rtol=5e-3)


def test_derivative_is_nan_at_high_dimensional_quartic_minimum():
    weights = np.geomspace(1, 100, 119)
    fun = lambda x, t: x[0] ** 4 - t * x[0] + jnp.sum(weights * jnp.cosh(x[1:] - 1))
    solve = lambda t: lj.minimize(fun, jnp.full(120, 0.5), t).x[0]
    assert np.isnan(jax.jit(jax.grad(solve))(0.0))
