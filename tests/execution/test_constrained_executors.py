"""General constraints through `jit`, batches, `Solver` and checkpoints."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import lbfgs_jax as lj
from benchmarks.emulation import use_accelerator_executor
from lbfgs_jax import LinearConstraint, NonlinearConstraint, Status
from tests.helpers import record_evaluations
from tests.problems import HS71_SOLUTION, HS71_X0, build_hs71_options, hs71, solve_hs71

squared_norm = lambda x: jnp.sum(x**2)


def test_jitted_solve_agrees_with_host_and_reports_traced_crossed_limits():
    result = jax.jit(solve_hs71)(25.0, 40.0)
    expected = solve_hs71()
    assert result.nit == expected.nit
    np.testing.assert_allclose(result.x, expected.x, rtol=1e-7)
    assert jax.jit(solve_hs71)(np.nan, 40.0).status == Status.INVALID_INPUT


def test_accelerator_executor_reaches_same_solution():
    with use_accelerator_executor():
        result = jax.jit(lambda product: solve_hs71(product, method="lbfgs"))(25.0)
    np.testing.assert_allclose(result.x, HS71_SOLUTION, rtol=1e-6)


def test_many_variables_match_projection_onto_simplex():
    y = np.random.default_rng(0).normal(size=70_000)
    descending = np.sort(y)[::-1]
    threshold = np.max((np.cumsum(descending) - 500) / np.arange(1, y.size + 1))
    budget = LinearConstraint(np.ones(y.size), 500, 500)
    result = lj.minimize(
        lambda x: squared_norm(x - y) / 2, np.ones(y.size), bounds=(0, None), constraints=budget
    )
    np.testing.assert_allclose(result.x, np.maximum(y - threshold, 0), atol=1e-4)
    np.testing.assert_allclose(result.multipliers, -threshold, rtol=1e-6)
    assert max(map(np.size, jax.tree.leaves(result))) <= 20 * y.size


def test_batch_maps_limits_matrices_and_arguments():
    rng = np.random.default_rng(0)
    normals, levels, radii = (
        rng.normal(size=(5, 1, 3)),
        rng.uniform(1, 2, 5),
        np.array([9.0, 9, 9, 0.01, 9]),
    )
    constraints = [
        LinearConstraint(normals, levels, levels),
        NonlinearConstraint(lambda x, radius: squared_norm(x) - radius**2, upper=0, args=(radii,)),
    ]
    with pytest.warns(lj.ConvergenceWarning, match="index 3, with INFEASIBLE"):
        result = lj.minimize_batch(
            squared_norm, np.zeros((5, 3)), constraints=constraints, progress=True
        )
    is_feasible, squares = radii > 1, np.sum(normals**2, axis=2)
    np.testing.assert_array_equal(result.success, is_feasible)
    np.testing.assert_array_equal(result.constraint_violation < 1e-10, is_feasible)
    np.testing.assert_allclose(
        result.x[is_feasible], (normals[:, 0] * levels[:, None] / squares)[is_feasible]
    )
    np.testing.assert_allclose(result[1].multipliers[0], 2 * levels[1] / squares[1])


@pytest.mark.parametrize(
    "constraint",
    [
        LinearConstraint(np.eye(3), 0),
        LinearConstraint(np.eye(3)[None], np.zeros(3)),
        NonlinearConstraint(lambda x, a: a * x, 0, args=(np.ones(3),)),
    ],
)
def test_batch_refuses_ambiguous_shapes(constraint):
    with pytest.raises(ValueError, match=r"ambiguous|both the number of problems"):
        lj.minimize_batch(squared_norm, np.ones((3, 3)), constraints=constraint)


def test_ask_and_tell_evaluate_only_within_bounds():
    result, points, _ = record_evaluations(hs71, HS71_X0 + 9, **build_hs71_options())
    assert result.success and points.min() == 1 and points.max() == 5


def test_checkpoint_resumes_with_same_steps(tmp_path):
    solver = lj.Solver(hs71, **build_hs71_options())
    state = solver.step(solver.step(solver.init(HS71_X0)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = solver.restore(checkpointer.restore(tmp_path / "state"), HS71_X0)
    while not state.done:
        state, restored = solver.step(state), solver.step(restored)
        np.testing.assert_array_equal(restored.x, state.x)
    np.testing.assert_allclose(solver.result(state).x, HS71_SOLUTION, rtol=1e-6)
    with pytest.raises(ValueError, match="refresh"):
        lj.Solver(hs71, bounds=(1, 5)).step(state)


def test_warm_start_crosses_between_constrained_and_unconstrained_solves():
    fun = lambda x: jnp.sum(jnp.array([1, 10, 100]) * (x - 1) ** 2)
    free = lj.minimize(fun, np.zeros(3), method="lbfgs")
    constrained = lj.minimize(
        fun, free.x, constraints=LinearConstraint([1, 1, 1], 0, 0), warm_start=free
    )
    np.testing.assert_allclose(constrained.x, 1 - 3 / 1.11 * np.array([1, 0.1, 0.01]), rtol=1e-6)
    np.testing.assert_allclose(
        lj.minimize(fun, constrained.x, warm_start=constrained).x, 1, rtol=1e-6
    )
