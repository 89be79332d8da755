"""Solves with known solutions. test_default_optimization.py runs this module in a subprocess."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.testing import assert_allclose, assert_array_equal

import lbfgs_jax as lj
from lbfgs_jax.optax import lbfgs
from tests.problems import PROBLEMS, ROSENBROCK_2D_X0, rosenbrock_2d


def check_auto_method():
    problem = PROBLEMS["rosenbrock"]
    result = lj.minimize(problem.fun, problem.x0)
    assert result.status == lj.Status.CONVERGED, result
    assert_allclose(result.x, problem.solution, atol=1e-6)


def check_lbfgs_float32():
    problem = PROBLEMS["logistic"]
    result = lj.minimize(problem.fun, problem.x0.astype("float32"), method="lbfgs")
    assert result.status == lj.Status.CONVERGED, result
    assert result.x.dtype == "float32"
    assert_allclose(result.x, problem.solution, atol=1e-4)


def check_bounds_with_l1():
    """The objective is separable, so the solution is the soft-thresholded target, clipped."""
    curvatures, target = np.linspace(1, 9, 40), np.sin(np.arange(40))
    fun = lambda x: jnp.sum(curvatures * (x - target) ** 2) / 2
    result = lj.minimize(fun, np.full(40, 0.3), method="lbfgs", bounds=(-0.5, 0.7), l1=1)
    expected = np.clip(np.sign(target) * np.maximum(abs(target) - 1 / curvatures, 0), -0.5, 0.7)
    assert result.status == lj.Status.CONVERGED, result
    assert_allclose(result.x, expected, atol=1e-6)
    for exact_value in (-0.5, 0, 0.7):
        assert np.any(expected == exact_value)
        assert_array_equal(result.x == exact_value, expected == exact_value)


def check_optax_lbfgs():
    optimizer = lbfgs()

    def step(_, carry):
        x, state = carry
        value, grad = optax.value_and_grad_from_state(rosenbrock_2d)(x, state=state)
        updates, state = optimizer.update(
            grad, state, x, value=value, grad=grad, value_fn=rosenbrock_2d
        )
        return optax.apply_updates(x, updates), state

    solve = jax.jit(lambda x0: jax.lax.fori_loop(0, 60, step, (x0, optimizer.init(x0)))[0])
    assert_allclose(solve(ROSENBROCK_2D_X0), [2, 4], atol=1e-6)


def check_minimize_batch():
    fun = lambda x, center: (x[0] - center) ** 2 + 30 * (x[1] - x[0] ** 2) ** 2
    centers = np.linspace(-2, 2, 50)
    result = lj.minimize_batch(fun, np.zeros((50, 2)), centers)
    assert_array_equal(result.status, lj.Status.CONVERGED)
    assert_allclose(result.x, np.column_stack([centers, centers**2]), atol=1e-6)


CHECKS = (
    check_auto_method,
    check_lbfgs_float32,
    check_bounds_with_l1,
    check_optax_lbfgs,
    check_minimize_batch,
)

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("error", lj.ConvergenceWarning)
    for check in CHECKS:
        check()
        print(check.__name__)
