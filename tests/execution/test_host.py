"""The host executor, against the compiled one."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lbfgs_jax as lj
from lbfgs_jax.execution import host

X0 = {"a": np.array([-1.2, 1.0, 0.5]), "b": np.array([[0.3, -0.4]])}
OPTIONS = {
    "auto": {},
    "lbfgs, bounds": {"method": "lbfgs", "bounds": (-2, 0.8)},
    "auto, l1, frozen": {"l1": 0.1, "frozen": {"a": [False, True, False], "b": False}},
    "backtracking": {"method": lj.LBFGS(line_search=lj.Backtracking()), "ftol": 1e-14},
    "bfgs": {"method": lj.BFGS(hess_inv0=np.diag(np.arange(1.0, 6)) / 100), "gtol": 1e-9},
    "cholesky": {"method": lj.BFGS(form="cholesky"), "gtol": 1e-9},
    "broyden, trace": {"method": "broyden", "gtol": 1e-9, "trace": True, "maxiter": 99},
    "dfp": {"method": "dfp", "gtol": 1e-9},
    "sr1": {"method": "sr1", "gtol": 1e-9},
    "trust region": {"method": lj.LBFGS(line_search=lj.TrustRegion()), "gtol": 1e-9},
}


def compute_loss(params, shift=1.0):
    x = jnp.concatenate([params["a"], params["b"].ravel()])
    return jnp.sum(jnp.cosh(x - shift)) + 3 * jnp.sum((x[1:] - x[:-1] / 2) ** 2)


@pytest.fixture(autouse=True)
def reset_work_counters():
    host._get_work_counter.cache_clear()


@pytest.mark.parametrize("name", OPTIONS)
def test_host_and_compiled_executors_agree_to_rounding(name):
    solve = lambda x0: lj.minimize(compute_loss, x0, **OPTIONS[name])
    on_host, compiled = solve(X0), jax.jit(solve)(X0)
    assert (on_host.status, on_host.nfev) == (compiled.status, compiled.nfev)
    chex.assert_trees_all_close(on_host.x, compiled.x, atol=1e-9)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
@pytest.mark.parametrize("name", ["auto", "lbfgs, bounds", "cholesky", "sr1", "trust region"])
def test_host_state_has_the_types_of_the_compiled_state(name, dtype):
    options = OPTIONS[name] | {"gtol": None} | ({"bounds": None} if dtype == "complex64" else {})
    x0 = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), X0)
    fun = lambda params: (
        compute_loss(jax.tree.map(jnp.real, params)) + jnp.sum(params["a"].imag ** 2)
    )
    solve = lambda: lj.minimize(fun, x0, **options).state
    chex.assert_trees_all_equal_shapes_and_dtypes(solve(), jax.eval_shape(solve))


def test_first_call_compiles_only_the_objective(no_compilation):
    lj.minimize(compute_loss, X0, 0.5, gtol=np.inf)
    with no_compilation():
        for options in OPTIONS.values():
            result = lj.minimize(compute_loss, X0, 0.5, **options | {"frozen": None})
            assert result.success and "message" in repr(result)
            assert isinstance(result.jac["a"], jax.Array)


def test_solve_moves_to_the_compiled_executor_by_evaluation_count(monkeypatch):
    expected = lj.minimize(compute_loss, X0)
    host._get_work_counter.cache_clear()
    monkeypatch.setattr(host, "MAX_HOST_NFEV", 5)
    host_counts, run_loop = [], host.HostSolve.run_loop

    def record_loop(*args):
        state = run_loop(*args)
        host_counts.append(int(state.nfev))
        return state

    monkeypatch.setattr(host.HostSolve, "run_loop", record_loop)
    for _ in range(2):
        result = lj.minimize(compute_loss, X0)
        assert result.nfev == expected.nfev > 10
        assert_allclose(result.x["a"], expected.x["a"], atol=1e-9)
    assert len(host_counts) == 1 and 5 <= host_counts[0] < 10


def test_aux_may_hold_a_prng_key():
    key = jax.random.key(1)
    result = lj.minimize(lambda x: ((x - 1) ** 2, key), 0.0, has_aux=True, gtol=1e-6)
    assert result.success and result.aux == key


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_executors_agree_from_a_saddle_and_after_a_warm_start(dtype):
    fun = lambda x, center: jnp.sum((x**2 - center) ** 2) + jnp.sum(jnp.diff(x**2) ** 2)

    def solve(x0):
        first = lj.minimize(fun, x0, 1.0)
        return abs(first.x), abs(lj.minimize(fun, first.x, 4.0, warm_start=first).x)

    for first_x, second_x in solve(np.zeros(3, dtype)), jax.jit(solve)(np.zeros(3, dtype)):
        np.testing.assert_allclose([first_x, second_x / 2], 1, rtol=1e-4)
