"""`Solver`: `step`, `ask` and `tell`, `refresh`, and their use under JAX transformations."""

import copy
import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lbfgs_jax as lj
from lbfgs_jax.optax import lbfgs
from tests.helpers import collect_states, record_evaluations
from tests.problems import PROBLEMS, ROSENBROCK_2D_X0, rosenbrock_2d


def squared_distance(x, target):
    return jnp.sum(jnp.arange(1, 4) * (x - target) ** 2)


def run_optax_lbfgs(fun, x0, step_count):
    """Return each iterate, and the number of calls to `fun` made up to it."""
    optimizer, calls = lbfgs(), []

    def counted_fun(x):
        jax.debug.callback(lambda: calls.append(None))
        return fun(x)

    @jax.jit
    def step(x, state):
        value, grad = optax.value_and_grad_from_state(counted_fun)(x, state=state)
        updates, state = optimizer.update(
            grad, state, x, value=value, grad=grad, value_fn=counted_fun
        )
        return optax.apply_updates(x, updates), state

    x, state, iterates, evaluation_counts = x0, optimizer.init(x0), [], []
    for _ in range(step_count):
        x, state = jax.block_until_ready(step(x, state))
        jax.effects_barrier()
        iterates.append(x)
        evaluation_counts.append(len(calls))
    return iterates, evaluation_counts


def test_entry_points_produce_same_iterates():
    minimize_result = lj.minimize(rosenbrock_2d, ROSENBROCK_2D_X0, method="lbfgs", gtol=1e-8)
    states = collect_states(lj.Solver(rosenbrock_2d, gtol=1e-8), ROSENBROCK_2D_X0)
    ask_tell_result, points, _ = record_evaluations(rosenbrock_2d, ROSENBROCK_2D_X0, gtol=1e-8)
    assert [state.nit for state in states] == list(range(minimize_result.nit + 1))
    assert minimize_result.nfev == states[-1].nfev == ask_tell_result.nfev == len(points)
    assert_allclose(
        [states[-1].x, ask_tell_result.x], [minimize_result.x, minimize_result.x], atol=1e-9
    )

    iterates, evaluation_counts = run_optax_lbfgs(rosenbrock_2d, ROSENBROCK_2D_X0, len(states) - 1)
    assert_allclose(iterates, [state.x for state in states[1:]], rtol=0, atol=1e-9)
    assert evaluation_counts == [state.nfev for state in states[1:]]


def test_terminated_state_is_unchanged_and_immutable():
    solver = lj.Solver(rosenbrock_2d)
    final_state = collect_states(solver, ROSENBROCK_2D_X0)[-1]
    chex.assert_trees_all_equal(solver.step(final_state), final_state)
    chex.assert_trees_all_equal(solver.tell(final_state, 0.0, jnp.ones(2)), final_state)
    assert_array_equal(solver.ask(final_state), final_state.x)
    with pytest.raises(dataclasses.FrozenInstanceError):
        final_state.status = 3


def test_ask_tell_supports_numpy_objective():
    solver = lj.Solver(maximize=True)
    state = solver.init([0, 0])
    while not state.done:
        x = np.asarray(solver.ask(state))
        state = solver.tell(state, 3 - float(np.sum((x - 2) ** 2)), list(-2 * (x - 2)))
    assert_allclose([*state.x, state.fun], [2, 2, 3])


def test_ask_tell_interleaves_with_step_and_preserves_aux():
    fun = lambda x: (rosenbrock_2d(x), {"twice": 2 * x, "label": "kept"})
    solver = lj.Solver(fun, has_aux=True)
    state = solver.init(ROSENBROCK_2D_X0)
    while not state.done:
        x = solver.ask(state)
        state = solver.tell(state, rosenbrock_2d(x), jax.grad(rosenbrock_2d)(x), aux=fun(x)[1])
        assert_array_equal(state.aux["twice"], 2 * state.x)
        state = solver.step(state)
    assert_allclose(state.x, [2, 4], atol=1e-6)
    assert state.aux["label"] == "kept"


def test_refresh_preserves_hessian_and_resets_status():
    old_solver, new_solver = (
        lj.Solver(squared_distance, target, gtol=1e-9, maxiter=12) for target in (1.0, 2.0)
    )
    final_state = collect_states(old_solver, jnp.zeros(3))[-1]
    state = new_solver.refresh(final_state)
    assert not state.done
    assert (state.nit, state.nfev) == (final_state.nit, final_state.nfev + 1)
    assert_allclose(state.fun, squared_distance(final_state.x, 2.0))
    assert_allclose(
        new_solver.result(state).hess_inv.todense(),
        old_solver.result(final_state).hess_inv.todense(),
    )
    while not state.done:
        state = new_solver.step(state)
    assert_allclose(state.x, 2)


def test_warm_start_reduces_evaluation_count():
    problem = PROBLEMS["ill-conditioned quadratic"]
    first = lj.minimize(problem.fun, problem.x0, gtol=1e-12)
    shifted = lambda x: problem.fun(x - 0.1)
    cold, warm = (lj.minimize(shifted, first.x, gtol=1e-12, warm_start=w) for w in (None, first))
    assert warm.nfev < cold.nfev / 2
    assert_allclose(warm.x, problem.solution + 0.1, atol=1e-3)


def test_solver_does_not_recompile_for_new_args_or_tolerances(no_compilation):
    step = jax.jit(lambda solver, state: solver.step(solver.refresh(state)))
    state = lj.Solver(squared_distance, 0.0, gtol=1.0).init(jnp.zeros(3))
    state = step(lj.Solver(squared_distance, 1.0, gtol=1e-3), state)
    with no_compilation():
        for _ in range(20):
            state = step(lj.Solver(squared_distance, 5.0, gtol=1e-9), state)
    assert_allclose(state.x, 5, atol=1e-6)


def test_step_supports_vmap():
    solver = lj.Solver(rosenbrock_2d, gtol=1e-9)
    state = jax.vmap(solver.init)(jnp.array([[-1.5, 0.5], [2, 4], [0, 0]]))
    step = jax.jit(jax.vmap(solver.step))
    while not state.done.all():
        state = step(state)
    assert_allclose(state.x, [[2, 4]] * 3, atol=1e-6)
    assert state.nit[1] == 0


def test_step_supports_state_donation():
    solver = lj.Solver(rosenbrock_2d)
    step, state = jax.jit(solver.step, donate_argnums=0), solver.init(ROSENBROCK_2D_X0)
    while not state.done:
        state = step(state)
    assert_allclose(state.x, [2, 4], atol=1e-6)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_callback_receives_each_iterate_and_can_stop_solve(transform):
    iterates = []

    def record_iterate(iterate):
        iterates.append((iterate.nit, float(iterate.fun - rosenbrock_2d(np.asarray(iterate.x)))))
        if iterate.nit == 4:
            raise StopIteration
        return 17  # A non-boolean return value does not stop the solve.

    result = transform(lambda x: lj.minimize(rosenbrock_2d, x, callback=record_iterate))(
        ROSENBROCK_2D_X0
    )
    assert (result.status, result.nit) == (lj.Status.CALLBACK, 4)
    assert_allclose(iterates, [(k, 0) for k in range(1, 5)], atol=1e-12)


def test_callback_under_vmap_stops_only_its_problem():
    solve = lambda t: lj.minimize(
        squared_distance, jnp.zeros(3), t, callback=lambda it: it.x[0] < 0
    )
    result = jax.vmap(solve)(jnp.array([-1.0, 1.0]))
    assert_array_equal(result.status, [lj.Status.CALLBACK, lj.Status.CONVERGED])


def test_minimize_supports_strict_promotion_and_leak_checking():
    fun = lambda p: rosenbrock_2d(p["a"]) + jnp.sum(p["b"].astype("float32") ** 2)
    x0 = {"a": jnp.zeros(2, "float32"), "b": jnp.ones(3, "bfloat16")}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        with jax.checking_leaks():
            result = jax.jit(lambda p: lj.minimize(fun, p, gtol=1e-3))(x0)
        assert result.hess_inv.todense().shape == (5, 5)
    assert_allclose(result.x["a"], [2, 4], atol=1e-2)


def test_state_from_python_loop_equals_state_from_jitted_loop():
    solver = lj.Solver(lambda x: (jnp.sum(jnp.cosh(x - jnp.arange(3))), 2 * x), has_aux=True)
    state = expected = solver.init(jnp.zeros(3))
    jitted_step = jax.jit(solver.step)
    for _ in range(3):
        state, expected = solver.step(state), jitted_step(expected)
        chex.assert_trees_all_close(
            (state.x, state.fun, state.nit, state.done),
            (expected.x, expected.fun, expected.nit, expected.done),
        )
    chex.assert_trees_all_equal_shapes_and_dtypes(state, expected)
    chex.assert_trees_all_close(copy.deepcopy(state), expected, rtol=1e-9, atol=1e-12)


def test_state_from_python_loop_stays_concrete_when_jit_closes_over_it():
    solver = lj.Solver(lambda x: jnp.sum(jnp.cosh(x - jnp.arange(3))), gtol=1e-9)
    state = solver.step(solver.init(jnp.zeros(3)))
    x, gradient = jax.jit(lambda: (solver.step(state).x, state.jac))()
    assert_allclose(state.jac, gradient)
    assert_allclose(solver.step(state).x, x)


def test_state_from_python_loop_shares_no_buffer_and_ignores_the_context_of_its_first_read():
    fun = lambda params, center: jnp.sum(jnp.cosh(params["x"] - center * jnp.arange(3)))
    build_solver = lambda center: lj.Solver(fun, (center,), gtol=1e-9)
    solver = build_solver(1.0)
    first = solver.step(solver.init({"x": jnp.zeros(3), "flags": jnp.ones(2, bool)}))
    for leaf in jax.tree.leaves(solver.step(first)):
        leaf.delete()
    second = solver.step(first)

    mesh, spec = jax.make_mesh((1,), ("devices",)), jax.P()
    with jax.enable_x64(False):
        jax.shard_map(lambda: second.nfev, mesh=mesh, in_specs=(), out_specs=spec)()
    assert int(second.nfev) >= 3 and second.jac["x"].dtype == np.float64

    state, _ = jax.jvp(lambda center: build_solver(center).step(first), (1.0,), (1.0,))
    assert_allclose(state.jac["x"], second.jac["x"])


def test_python_loop_transfers_no_scalar_and_compiles_once_for_new_scalars(no_compilation):
    def run_loop(target, gtol):
        solver = lj.Solver(squared_distance, (target,), gtol=gtol)
        state = solver.step(solver.init(jnp.zeros(3)))
        with jax.transfer_guard_host_to_device("disallow"):
            while not state.done:
                state = solver.step(state)
        return np.asarray(state.x)

    assert_allclose(run_loop(2.0, 1e-9), 2)
    with no_compilation():
        assert_allclose(run_loop(3.0, 1e-8), 3)


def test_step_reads_a_numpy_argument_on_each_call():
    target = np.ones(3, np.float32)[::-1]  # JAX must copy an array with these strides.
    solver = lj.Solver(lambda x, t: (jnp.sum(jnp.cosh(x - 3)), t), (target,), has_aux=True)
    state = solver.step(solver.init(jnp.zeros(3)))
    assert_array_equal(state.aux, 1)
    target[:] = 2
    assert_array_equal(solver.step(state).aux, 2)


@pytest.mark.parametrize("context", ["jit", "mesh", "shard_map"])
def test_step_ignores_the_context_of_an_earlier_step(context):
    build_solver = lambda: lj.Solver(lambda x, c: jnp.sum(jnp.cosh(x - c)), (2.0,), gtol=1e-9)
    solver, other = build_solver(), build_solver()
    state = other.step(solver.init(jnp.zeros(3)))
    mesh = jax.make_mesh((1,), ("devices",), (jax.sharding.AxisType.Auto,))
    run_step = lambda: solver.step(state).x
    match context:
        case "jit":
            jax.jit(run_step)()
        case "mesh":
            with jax.set_mesh(mesh):
                run_step()
        case "shard_map":
            jax.shard_map(run_step, mesh=mesh, in_specs=(), out_specs=jax.P())()
    x, expected = run_step(), other.step(state).x
    assert_array_equal(x, expected)
    assert x.sharding == expected.sharding
