"""The accelerator executor, run on the default device against the CPU executor."""

import functools
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params
from numpy.testing import assert_allclose

import lbfgs_jax as lj
import lbfgs_jax.optax
from lbfgs_jax.backend import platform
from lbfgs_jax.problem import executable_cache

SIZE = 4
LBFGS = lj.LBFGS(memory=3)
CENTER = np.arange(1.0, SIZE + 1) / 8


def compute_quadratic(x):
    return jnp.sum(jnp.arange(1, SIZE + 1) ** 2 * (x - CENTER) ** 2) + jnp.sum(x - CENTER) ** 2


# Each entry is (objective, x0). One program switches between them, because compilation dominates.
FAULTS = {
    "smooth": (lambda x: compute_quadratic(x) + jnp.sum(jnp.cosh(x)), -0.5),
    "minimum beyond the bounds": (lambda x: compute_quadratic(x - jnp.array([2, -3, 0, 1])), 0.0),
    "saddle at x0": (lambda x: jnp.sum((4 * x**2 - 1) ** 2), 0.0),
    "trial outside the domain": (lambda x: jnp.sum(50 * x - jnp.log(x)), 0.7),
    "NaN at x0": (lambda x: jnp.sum(jnp.log(x)), -0.5),
    "unbounded": (lambda x: -jnp.sum(x**3), 0.5),
    "large constant": (lambda x: 1e12 + compute_quadratic(x), 0.0),
    "tiny scale": (lambda x: 1e-30 * compute_quadratic(x), 0.0),
    "large first gradient": (lambda x: jnp.sum(jnp.cosh(30 * (x - CENTER))), -0.5),
    "negated gradient": (lambda x: 2 * lax.stop_gradient(x @ x) - x @ x, 0.5),
}
OPTIONS = {
    "lbfgs": {"method": LBFGS},
    "lbfgs, bounds, l1": {"method": LBFGS, "bounds": (-1, 1), "l1": 1e-3, "gtol": 1e-7},
    "float32 history": {"method": lj.LBFGS(memory=3, history_dtype="float32"), "gtol": 1e-7},
    "auto, trace": {"gtol": 1e-7, "trace": True, "maxiter": 200},
    "sr1": {"method": "sr1", "gtol": 1e-7},
}


def compute_fault(x, index):
    return lax.switch(index, [fun for fun, _ in FAULTS.values()], x)


def trace_with_executor(is_accelerator, function, *args):
    """Solvers are traced again, since a cached trace belongs to the other executor."""
    dispatch = platform.trace_for_accelerator if is_accelerator else lambda run: run()
    executable_cache._get_jitted_functions.cache_clear()
    with mock.patch.object(platform, "_dispatch", dispatch):
        traced = jax.jit(lambda *args: function(*args)).trace(*args)
    executable_cache._get_jitted_functions.cache_clear()
    return traced


def compile_both(function, *args):
    return [trace_with_executor(flag, function, *args).lower().compile() for flag in (True, False)]


def find_equations(jaxpr, *names):
    """Yield the outermost equations whose primitive has one of `names`."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in names:
            yield equation
        else:
            for inner in jaxprs_in_params(equation.params):
                yield from find_equations(inner, *names)


def get_loop_bodies(jaxpr):
    return [equation.params["body_jaxpr"].jaxpr for equation in find_equations(jaxpr, "while")]


@pytest.mark.parametrize("name", OPTIONS)
def test_executors_agree_on_faults(name):
    solve = lambda x0, index: lj.minimize(compute_fault, x0, (index,), **OPTIONS[name])
    executables = compile_both(solve, np.zeros(SIZE), np.int32(0))
    for index, (fault, (_, x0)) in enumerate(FAULTS.items()):
        actual, expected = (run(np.full(SIZE, x0), np.int32(index)) for run in executables)
        assert actual.status == expected.status, fault
        if expected.success:
            assert_allclose(actual.x, expected.x, atol=1e-6, err_msg=fault)
        if fault in ("smooth", "minimum beyond the bounds"):
            assert actual.success and actual.nfev == expected.nfev, fault
            chex.assert_trees_all_close(actual.trace, expected.trace, atol=1e-9)


def test_executors_agree_after_each_step():
    solver = lj.Solver(FAULTS["minimum beyond the bounds"][0], (), LBFGS, bounds=(-1, 1), gtol=1e-7)
    actual = expected = solver.init(np.zeros(SIZE))
    step, step_on_cpu = compile_both(solver.step, expected)
    while not expected.done:
        actual, expected = step(actual), step_on_cpu(expected)
        assert (actual.nit, actual.nfev, actual.status) == (
            expected.nit,
            expected.nfev,
            expected.status,
        )
        assert_allclose(actual.x, expected.x, atol=1e-9)


def test_executors_agree_on_a_batch_that_is_split_into_groups(monkeypatch):
    monkeypatch.setattr("lbfgs_jax.execution.batch.schedules._MAX_ACCELERATOR_BYTES", 3000)
    x0s = np.random.default_rng(0).uniform(-2, 2, (7, SIZE))
    solve = functools.partial(lj.minimize_batch, FAULTS["smooth"][0], method=LBFGS, gtol=1e-7)
    actual, expected = (run(x0s) for run in compile_both(solve, x0s))
    assert np.all(actual.success) and np.array_equal(actual.nfev, expected.nfev)
    assert_allclose(actual.x, expected.x, atol=1e-9)


def update_with_optax(x, state):
    value, grad = jax.value_and_grad(compute_quadratic)(x)
    optimizer = lbfgs_jax.optax.lbfgs(memory_size=3)
    step, state = optimizer.update(
        grad, state, x, value=value, grad=grad, value_fn=compute_quadratic
    )
    return x + step, state


def test_executors_agree_after_each_optax_update():
    actual = expected = np.zeros(SIZE), lbfgs_jax.optax.lbfgs(memory_size=3).init(np.zeros(SIZE))
    update, update_on_cpu = compile_both(update_with_optax, *expected)
    for _ in range(8):
        actual, expected = update(*actual), update_on_cpu(*expected)
        assert_allclose(actual[0], expected[0], atol=1e-9)


def test_optax_update_has_no_loop_but_its_search():
    state = lbfgs_jax.optax.lbfgs(memory_size=3).init(np.zeros(SIZE))
    jaxpr = trace_with_executor(True, update_with_optax, np.zeros(SIZE), state).jaxpr.jaxpr
    (search,) = get_loop_bodies(jaxpr)
    assert not get_loop_bodies(search)


@pytest.mark.parametrize("options", [{}, {"bounds": (-1, 1)}, {"l1": 0.1}])
@pytest.mark.parametrize("method", [LBFGS, "auto"])
def test_hot_loop_has_no_inner_loop_and_no_select_between_histories(method, options):
    solve = lambda x0: lj.minimize(lambda x: jnp.sum(jnp.cosh(x)), x0, method=method, **options).x
    (outer,) = get_loop_bodies(trace_with_executor(True, solve, np.ones(7)).jaxpr.jaxpr)
    hot = get_loop_bodies(outer)[0]
    assert list(find_equations(hot, "cosh")) and not get_loop_bodies(hot)
    # A `cond` on the platform is resolved by the compiler.
    assert all(cond.params.get("branches_platforms") for cond in find_equations(hot, "cond"))
    shapes = {select.outvars[0].aval.shape for select in find_equations(hot, "select_n")}
    assert (7,) in shapes and (LBFGS.memory, 7) not in shapes


def test_compiler_chooses_the_executor_by_platform_if_there_is_an_accelerator():
    solve = lambda x0: lj.minimize(compute_quadratic, x0, method=LBFGS, gtol=1e-7).x
    executable_cache._get_jitted_functions.cache_clear()
    with mock.patch("jax.default_backend", lambda: "gpu"):
        traced = jax.jit(solve).trace(np.zeros(SIZE))
    executable_cache._get_jitted_functions.cache_clear()
    count_loops = lambda name: (
        traced.lower(lowering_platforms=(name,)).as_text().count("stablehlo.while")
    )
    assert count_loops("cuda") < count_loops("cpu")
