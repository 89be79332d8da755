"""A result or a state continues in another call, with another method or a larger budget."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lbfgs_jax as lj
from tests.checkpoint_cases import load_checkpoint, save_checkpoint
from tests.problems import ROSENBROCK_2D_X0, rosenbrock_2d

pytestmark = pytest.mark.filterwarnings("ignore::lbfgs_jax.ConvergenceWarning")

SIZE = 8
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(SIZE, SIZE)))[0]
HESSIAN = ROTATION * np.geomspace(1, 1e4, SIZE) @ ROTATION.T
METHODS = {
    "auto": "auto",
    "bfgs": "bfgs",
    "cholesky": lj.BFGS(form="cholesky"),
    "lbfgs": "lbfgs",
    "long history": lj.LBFGS(30),
}


def quadratic(x, center=1.0):
    return (x - center) @ HESSIAN @ (x - center) / 2


def run_to_end(solver, state):
    while not state.done:
        state = solver.step(state)
    return state


@pytest.mark.parametrize("target", METHODS)
@pytest.mark.parametrize("source", METHODS)
def test_warm_start_converts_matrix_between_methods(source, target):
    first = lj.minimize(quadratic, np.zeros(SIZE), method=METHODS[source], maxiter=15)
    converted = lj.minimize(quadratic, first.x, method=METHODS[target], warm_start=first, maxiter=0)
    assert_allclose(converted.hess_inv.todense(), first.hess_inv.todense(), atol=1e-9)


@pytest.mark.parametrize(("source", "target"), [("auto", "long history"), ("long history", "bfgs")])
def test_converted_warm_start_saves_evaluations_under_jit(source, target):
    first = lj.minimize(quadratic, np.zeros(SIZE), method=METHODS[source], gtol=1e-9)
    solve = lambda warm_start: lj.minimize(
        quadratic, first.x, 2.0, method=METHODS[target], gtol=1e-6, warm_start=warm_start
    )
    warm, cold = jax.jit(solve)(first), solve(None)
    assert_allclose(warm.x, 2, atol=1e-5)
    assert warm.nfev < cold.nfev / 2


def test_conversion_to_short_history_keeps_frozen_variables_uncoupled():
    options = {"frozen": np.arange(SIZE) == 2, "gtol": 1e-9}
    first = lj.minimize(quadratic, np.zeros(SIZE), **options)
    converted = lj.minimize(quadratic, first.x, method=lj.LBFGS(3), warm_start=first, **options)
    history = converted.state.iteration.hessian
    assert history.count == 3
    assert not np.any(history.s[0][:, 2])
    assert_allclose(first.hess_inv @ history.y[0].T, history.s[0].T, atol=1e-12)


def test_default_solver_continues_default_result(tmp_path):
    result = lj.minimize(rosenbrock_2d, ROSENBROCK_2D_X0, maxiter=5)
    save_checkpoint(tmp_path / "state", result.state)
    solver = lj.Solver(rosenbrock_2d)
    states = (
        solver.init(result.x, warm_start=result),
        solver.refresh(result.state),
        solver.restore(load_checkpoint(tmp_path / "state"), ROSENBROCK_2D_X0),
    )
    for state in states:
        assert_allclose(solver.result(state).hess_inv.todense(), result.hess_inv.todense())
        assert_allclose(run_to_end(solver, state).x, [2, 4], atol=1e-6)


def test_default_result_warm_starts_bounded_solve_of_another_method():
    fun = lambda x: jnp.sum(jnp.linspace(1, 9, 50) * (x - 2) ** 2)
    first = lj.minimize(fun, np.zeros(50))
    bounded = lj.minimize(fun, first.x, bounds=(0, np.linspace(1, 3, 50)), warm_start=first)
    assert bounded.success and bounded.state.method != first.state.method
    assert_allclose(bounded.x, np.minimum(2, np.linspace(1, 3, 50)), atol=1e-6)


@pytest.mark.parametrize("budget", ["maxiter", "maxfun"])
def test_larger_budget_resumes_state(budget):
    short, long = (
        lj.Solver(rosenbrock_2d, gtol=1e-8, trace=True, **{budget: limit}) for limit in (5, 200)
    )
    spent = run_to_end(short, short.init(ROSENBROCK_2D_X0))
    assert spent.status == lj.Status[budget.upper()]
    assert short.restore(spent, ROSENBROCK_2D_X0).done and short.step(spent).nfev == spent.nfev
    assert long.step(spent).nit == spent.nit + 1
    assert np.any(long.ask(spent) != spent.x)

    resumed = long.result(run_to_end(long, long.restore(spent, ROSENBROCK_2D_X0)))
    assert resumed.success and len(resumed.trace.fun) == resumed.nit + 1
    if budget == "maxiter":
        chex.assert_trees_all_equal(resumed.state, run_to_end(long, long.init(ROSENBROCK_2D_X0)))


def test_value_may_be_an_array_of_one_element():
    result = lj.minimize(lambda x: (x - 3) ** 2, np.zeros(1))
    assert result.fun.shape == ()
    assert_allclose(result.x, [3])
