"""Every entry point reuses executables for new data, and never for different derivative rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import lbfgs_jax as lj
import lbfgs_jax.optax
from tests.problem.test_tracing import create_clipped_objective, create_nested_rule

X0 = np.zeros(3)


def test_solution_derivative_uses_current_custom_vjp():
    for limit in (10.0, 0.1):
        fun = create_clipped_objective(limit)
        derivative = jax.grad(lambda t, fun=fun: lj.minimize(fun, 0.0, t).x)(1.0)
        assert_allclose(derivative, min(limit, 1))


def test_laplace_uses_current_nested_custom_jvp():
    for factor in (1.0, 4.0):
        fun = create_nested_rule(factor)
        fit = lj.laplace(fun, lj.minimize(fun, X0 + 1))
        assert_allclose(fit.standard_errors, factor**-0.5)


def run_optax(fun):
    optimizer, x = lbfgs_jax.optax.lbfgs(), jnp.zeros(3)
    state = optimizer.init(x)
    for _ in range(15):
        value, grad = jax.value_and_grad(fun)(x)
        updates, state = optimizer.update(grad, state, x, value=value, grad=grad, value_fn=fun)
        x = x + updates
    return x


def run_solver(fun):
    solver = lj.Solver(fun)
    state = solver.init(X0)
    while not state.done:
        state = solver.step(state)
    return state.x


def run_laplace(fun):
    lower, upper = lj.laplace(fun, lj.minimize(fun, X0)).interval()
    return (lower + upper) / 2


def run_grad(fun):
    solve = lambda scale: scale * lj.minimize(lambda x: scale * fun(x), X0).x[0]
    return jax.grad(solve)(1.0)


def run_batch(fun):
    return lj.minimize_batch(fun, np.zeros((2, 3))).x


@pytest.mark.parametrize("run", [run_solver, run_batch, run_laplace, run_grad, run_optax])
def test_entry_point_does_not_recompile_for_new_closure_float(run, no_compilation):
    create = lambda t: lambda x: jnp.sum(jnp.logaddexp(x - t, t - x) + jax.nn.relu(x - 9) ** 2)
    run(create(1.0)), run(create(2.0))
    with no_compilation():
        solution = run(create(3.0))
    assert_allclose(solution, 3, rtol=1e-5)


def test_minimize_batch_maps_over_array_likes():
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0], "c": [5.0, 6.0]})
    fun = lambda x, row, shared: jnp.sum((x - row - shared["a"].sum()) ** 2)
    result = lj.minimize_batch(fun, 0 * frame, (frame, frame), in_axes=(0, None))
    assert_allclose(result.x, frame + 3)


def test_minimize_batch_rejects_destroyed_data():
    with jax.enable_x64(False), pytest.raises(ValueError, match=r"args\[0\].*jax_enable_x64"):
        lj.minimize_batch(lambda x, t: (x - t) ** 2, jnp.zeros(4), 1.7e9 + np.arange(4))
