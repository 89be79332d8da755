"""Sharded solves. test_devices.py runs this file in a subprocess with four CPU devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import lbfgs_jax as lj
from lbfgs_jax.optax import lbfgs
from tests.checkpoint_cases import FIXTURE_DIRECTORY, load_checkpoint

N = 400
WEIGHTS, TARGET = np.linspace(1, 9, N), np.sin(np.arange(N))


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=str)
def shard(request):
    mesh = jax.make_mesh((4,), ("devices",), axis_types=(request.param,))
    return lambda array: jax.device_put(array, NamedSharding(mesh, PartitionSpec("devices")))


def quadratic(x, weights, target):
    return jnp.sum(weights * (x - target) ** 2) / 2


def is_sharded(array, axis=0):
    return array.sharding.shard_shape(array.shape)[axis] * 4 == array.shape[axis]


def find_collective_shapes(solve, *args):
    """Return the result shape of each collective operation in the compiled `solve`."""
    hlo = jax.jit(solve).lower(*args).compile().as_text()
    return re.findall(r"= (.*) (?:all-reduce|all-gather|all-to-all|collective-permute)\(", hlo)


@pytest.mark.parametrize("gtol", [None, 1e-7])
def test_minimize_preserves_pytree_sharding_with_bounds_and_l1(shard, gtol):
    fun = lambda p, *data: quadratic(p["a"], *data) + quadratic(p["b"], *data) + (p["c"] - 3) ** 2
    x0 = {"a": shard(np.zeros(N)), "b": shard(np.ones(N)), "c": 0.0}
    args = (shard(WEIGHTS), shard(TARGET))
    result = lj.minimize(fun, x0, args, bounds=(-0.5, 2), l1=1, gtol=gtol)
    thresholded = np.sign(TARGET) * np.maximum(abs(TARGET) - 1 / WEIGHTS, 0)
    expected = np.maximum(thresholded, -0.5)
    # The default test bounds the error relative to the norm of x, and gtol bounds each component.
    atol = 1e-6 if gtol else 1e-6 * np.linalg.norm(expected)
    for name in "ab":
        assert_allclose(result.x[name], expected, atol=atol)
        assert is_sharded(result.x[name]) and is_sharded(result.jac[name])
    assert all(is_sharded(buffer, axis=1) for buffer in result.state.iteration.hessian.s[:2])


def test_general_constraints_shard_their_jacobian_like_x(shard):
    constraints = [
        lj.LinearConstraint(np.ones(N), 3, 3),
        lj.NonlinearConstraint(lambda x: jnp.sum(x**2), upper=1e4),
    ]
    args = (shard(WEIGHTS), shard(TARGET))
    result = lj.minimize(
        quadratic, shard(np.zeros(N)), args, bounds=(-9, 9), constraints=constraints
    )
    multiplier = (3 - TARGET.sum()) / np.sum(1 / WEIGHTS)
    assert_allclose(result.x, TARGET + multiplier / WEIGHTS, atol=1e-5)
    assert is_sharded(result.x)
    assert is_sharded(result.state.iteration.current.constraints.jacobian[0], axis=1)


def test_restore_places_a_format_1_state_on_the_mesh(shard):
    x0, solver = (
        shard(np.zeros(N)),
        lj.Solver(quadratic, (shard(WEIGHTS), shard(TARGET)), lj.LBFGS(memory=3)),
    )
    saved = jax.device_get(load_checkpoint(FIXTURE_DIRECTORY / "format_1" / "sharded"))
    state = solver.restore(saved, x0)
    assert state.nit == 4
    assert_array_equal(state.x, saved["line"]["best"]["x"][0])
    assert_array_equal(state.iteration.hessian.y[0], saved["model"]["y"][0])
    assert is_sharded(state.x) and is_sharded(state.iteration.hessian.s[0], axis=1)
    while not state.done:
        state = solver.step(state)
    assert_allclose(state.x, TARGET, atol=1e-6)


def test_collective_count_is_independent_of_history_size(shard):
    def make_solve(memory):
        method = lj.LBFGS(memory)
        return lambda x, *data: lj.minimize(quadratic, x, data, method=method, gtol=1e-8).x

    args = [shard(array) for array in (np.zeros(N), WEIGHTS, TARGET)]
    short_history_shapes, long_history_shapes = (
        find_collective_shapes(make_solve(memory), *args) for memory in (3, 30)
    )
    assert 0 < len(short_history_shapes) == len(long_history_shapes) <= 12
    assert max(map(int, re.findall(r"[\[,](\d+)(?=[\],])", " ".join(long_history_shapes)))) == 30


def test_bfgs_supports_sharded_args(shard):
    features = np.random.default_rng(0).normal(size=(N, 5))
    loss = lambda w, features, targets: jnp.sum((features @ w - targets) ** 2)
    result = lj.minimize(loss, np.zeros(5), (shard(features), shard(TARGET)), method="bfgs")
    assert_allclose(result.x, np.linalg.lstsq(features, TARGET)[0], atol=1e-7)


def test_derivative_supports_small_sharded_problem(shard):
    data = shard(WEIGHTS[:8]), shard(TARGET[:8])
    compute_squared_norm = lambda target: jnp.sum(
        lj.minimize(quadratic, 0 * data[0], (data[0], target)).x ** 2
    )
    assert_allclose(jax.jit(jax.grad(compute_squared_norm))(data[1]), 2 * TARGET[:8], atol=1e-6)


def test_optax_lbfgs_preserves_sharding(shard):
    optimizer, x, data = lbfgs(), shard(np.zeros(N)), (shard(WEIGHTS), shard(TARGET))

    @jax.jit
    def step(x, state, data):
        loss = lambda x: quadratic(x, *data)
        value, grad = jax.value_and_grad(loss)(x)
        updates, state = optimizer.update(grad, state, x, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(x, updates), state

    state = optimizer.init(x)
    for _ in range(30):
        x, state = step(x, state, data)
    assert_allclose(x, TARGET, atol=1e-6)
    assert is_sharded(x) and is_sharded(state.secant.hessian.s[0], axis=1)


def test_sharded_batch_has_no_collectives(shard):
    targets = TARGET.reshape(-1, 2)
    solve = lambda x, t: lj.minimize_batch(quadratic, x, (WEIGHTS[:2], t), in_axes=(None, 0)).x
    args = shard(np.zeros_like(targets)), shard(targets)
    assert find_collective_shapes(solve, *args) == []
    x = jax.jit(solve)(*args)
    assert_allclose(x, targets, atol=1e-6)
    assert is_sharded(x)


@pytest.mark.parametrize("batch_size", [8, 7])
def test_unsharded_batch_is_distributed_over_devices(batch_size):
    result = lj.minimize_batch(quadratic, np.zeros(batch_size), (2.0, TARGET[:batch_size]))
    assert_allclose(result.x, TARGET[:batch_size], atol=1e-6)
    assert len(result.x.devices()) == 4
