"""Features of JAX that a solve must tolerate, and the parts of a jaxpr that the package reads."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import io_callback
from numpy.testing import assert_allclose

import lbfgs_jax as lj
from lbfgs_jax.execution import host
from lbfgs_jax.optax import lbfgs
from lbfgs_jax.problem.tracing import cost, fingerprint, lifting


def sum_cosh(x, center=1.0):
    return jnp.sum(jnp.cosh(x - center))


@pytest.mark.parametrize("activation", [jnp.positive, jax.nn.relu])
def test_while_loop_error_suggests_forward_mode(activation):
    fun = lambda x: lax.while_loop(lambda v: v > 100, lambda v: v / 2, activation(sum_cosh(x)))
    with pytest.raises(ValueError, match=r"jacfwd.*value_and_grad=True"):
        lj.minimize(fun, np.zeros(2))
    result = lj.minimize(lambda x: (fun(x), jax.jacfwd(fun)(x)), np.zeros(2), value_and_grad=True)
    assert_allclose(result.x, 1, atol=1e-6)


def test_minimize_runs_one_solve_per_shard():
    flags = os.environ["XLA_FLAGS"] + " --xla_force_host_platform_device_count=4"
    subprocess.run(
        [sys.executable, "-m", "tests.integration.sharded_solves"],
        check=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"},
    )


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_objective_reads_current_value_of_ref(transform):
    center = jax.new_ref(jnp.ones(2))
    loss = lambda x: sum_cosh(x, jax.jit(lambda: center[...])())
    solve = transform(lambda x0: lj.minimize(loss, x0, gtol=1e-9).x)
    assert_allclose(solve(np.zeros(2)), [1, 1])
    center[0] = 2.0
    assert_allclose(solve(np.zeros(2)), [2, 1])


@pytest.mark.parametrize("write", [jax.ref.set, jax.ref.addupdate])
def test_objective_must_not_write_to_ref(write):
    counter = jax.new_ref(0.0)
    with pytest.raises(TypeError, match=r"writes to a jax\.Ref.*has_aux=True"):
        lj.minimize(lambda x: (write(counter, ..., 1.0), sum_cosh(x))[1], np.zeros(2))


def test_default_method_exports_with_symbolic_row_count():
    loss = lambda x, rows: jnp.sum(lax.map(lambda row: jnp.sum((x - row) ** 2), rows))
    solve = jax.jit(lambda rows: lj.minimize(loss, np.zeros(300), rows, gtol=1e-8).x)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("row_count, 300"), np.float64)
    rows = np.random.default_rng(0).normal(size=(4, 300))
    assert_allclose(jax.export.export(solve)(shape).call(rows), rows.mean(axis=0), atol=1e-8)


def test_healthy_solves_pass_debug_nans():
    x0, large_x0 = np.zeros(2), np.zeros(host.MAX_HOST_SIZE + 1)
    with jax.debug_nans(True):
        assert lj.minimize(sum_cosh, x0).success
        assert lj.minimize(sum_cosh, large_x0, gtol=1e-6).success
        assert lj.minimize_batch(sum_cosh, x0, gtol=1e-6).success.all()
        optimizer, (value, grad) = lbfgs(), jax.value_and_grad(sum_cosh)(x0)
        updates, _ = optimizer.update(
            grad, optimizer.init(x0), x0, value=value, grad=grad, value_fn=sum_cosh
        )
        assert sum_cosh(optax.apply_updates(x0, updates)) < value


def test_solver_steps_pass_debug_nans():
    solver = lj.Solver(sum_cosh)
    with jax.debug_nans(True):
        state = solver.step(solver.init(np.zeros(2)))
        assert state.nfev > 1
        state = solver.tell(state, *jax.value_and_grad(sum_cosh)(solver.ask(state)))
        while not state.done:
            state = solver.step(state)
        assert solver.result(state).success


def call_primitives(matrix):
    """Use each primitive that the package recognizes by name."""
    row, result_type = matrix[0], jax.ShapeDtypeStruct((), matrix.dtype)
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (g,))
    linalg = lax.linalg
    functions = [
        *(linalg.cholesky, linalg.eigh, linalg.lu, linalg.qr, linalg.svd),
        *(lax.cos, lax.erf, lax.exp, lax.expm1, lax.log, lax.log1p, lax.logistic, lax.sin),
        *(lax.tanh, lax.sort, jnp.fft.fft, jax.nn.relu, identity),
        *(jax.jit(lambda x: x + 1), jax.checkpoint(jnp.sin)),
    ]
    return [function(matrix) for function in functions], (
        linalg.triangular_solve(matrix, matrix),
        lax.pow(row, row),
        matrix @ row,
        jnp.convolve(row, row),
        lax.cond(row[0] > 0, jnp.sin, jnp.cos, row),
        lax.map(jnp.sin, row),
        lax.while_loop(lambda x: x < 1, jnp.exp, row[0]),
        jax.pure_callback(np.sum, result_type, row),
        io_callback(np.sum, result_type, row),
        jax.ffi.ffi_call("kernel", result_type)(row),
    )


def test_primitive_names_exist_in_this_version_of_jax():
    jaxpr = jax.make_jaxpr(call_primitives)(np.eye(2))
    names = {equation.primitive.name for equation in fingerprint.iterate_equations(jaxpr)}
    names.add(lifting.closed_call_p.name)
    expected = {
        *cost._FACTORIZATIONS,
        *cost._TRANSCENDENTAL,
        *cost._LOG_LINEAR,
        *cost.UNKNOWN_COST_PRIMITIVES,
        *fingerprint.CUSTOM_DERIVATIVE_PRIMITIVES,
        *lifting._LIFTABLE_PRIMITIVES,
        "dot_general",
        "conv_general_dilated",
    }
    assert expected - names == set()


def test_primitive_parameters_exist_in_this_version_of_jax():
    expected = {
        "cond": {"branches"},
        "conv_general_dilated": {"dimension_numbers"},
        "custom_jvp_call": {"call_jaxpr", "num_consts", "symbolic_zeros"},
        "custom_vjp_call": {"call_jaxpr", "num_consts", "symbolic_zeros", "out_trees"},
        "dot_general": {"dimension_numbers"},
        "jit": set(lifting._PER_OPERAND_JIT_PARAMS),
        "remat2": {"prevent_cse"},
        "scan": {"jaxpr", "ft_in", "length", "reverse", "unroll"},
        "while": {"cond_nconsts", "body_nconsts"},
    }
    equations = jax.make_jaxpr(call_primitives)(np.eye(2))
    actual = {e.primitive.name: set(e.params) for e in fingerprint.iterate_equations(equations)}
    assert {name: params & actual[name] for name, params in expected.items()} == expected
