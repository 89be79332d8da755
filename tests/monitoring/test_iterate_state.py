"""`iterate.state`: a checkpoint of a running `minimize`."""

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lbfgs_jax as lj
from tests.checkpoint_cases import load_checkpoint, save_checkpoint
from tests.problems import rosenbrock

X0 = np.linspace(-1.2, 0.5, 6)


def test_killed_solve_resumes_from_orbax_checkpoint(tmp_path):
    def save_and_fail(iterate):
        if iterate.nit == 25:
            save_checkpoint(tmp_path / "state", iterate.state)
            raise SystemExit

    with pytest.raises(SystemExit):
        lj.minimize(rosenbrock, X0, callback=save_and_fail)
    uninterrupted = lj.minimize(rosenbrock, X0)

    solver = lj.Solver(rosenbrock, method="auto")
    state = solver.restore(load_checkpoint(tmp_path / "state"), X0)
    assert (state.nit, state.status) == (25, lj.Status.RUNNING)
    resumed = lj.minimize(rosenbrock, state.x, warm_start=state)
    assert_allclose(resumed.x, uninterrupted.x, atol=1e-6)
    assert resumed.nit < uninterrupted.nit
    while not state.done:
        state = solver.step(state)
    assert state.nit == uninterrupted.nit
    assert_allclose(state.x, uninterrupted.x, atol=1e-9)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_iterate_state_stays_valid_after_solve(transform):
    iterates = []
    solve = lambda x0: lj.minimize(rosenbrock, x0, gtol=1e-6, callback=iterates.append)
    result = jax.block_until_ready(transform(solve)(X0))
    for iterate in iterates[::10]:
        assert_array_equal(iterate.state.x, iterate.x)
        assert iterate.state.nfev == iterate.nfev
    chex.assert_trees_all_equal(iterates[-1].state, result.state)
