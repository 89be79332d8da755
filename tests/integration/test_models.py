"""Flax and Equinox models in float32, through `minimize` and through `lbfgs_jax.optax`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import lbfgs_jax as lj
from lbfgs_jax.optax import lbfgs, scale_by_lbfgs

X = np.random.default_rng(0).uniform(-1, 1, (32, 2)).astype(np.float32)
Y = np.sin(2 * X[:, :1]) + 0.5 * X[:, 1:]
ORDER = np.array([1, 0], np.int32)
STEP_COUNT = 60
MAX_TRAINED_LOSS = 0.02 * Y.var()

pytestmark = pytest.mark.filterwarnings("ignore::lbfgs_jax.ConvergenceWarning")


@pytest.fixture(autouse=True)
def float32():
    with jax.enable_x64(False):
        yield


def mean_squared_error(prediction):
    return jnp.mean((prediction - Y) ** 2)


def run_steps(step, *carry):
    for _ in range(STEP_COUNT):
        carry = step(*carry)
    return carry


class TestEquinox:
    @pytest.fixture
    def eqx(self):
        return pytest.importorskip("equinox")

    @pytest.fixture
    def model(self, eqx):
        class Net(eqx.Module):
            mlp: eqx.nn.MLP
            dropout: eqx.nn.Dropout
            order: jax.Array
            key: jax.Array

            def __call__(self, x):
                return self.mlp(self.dropout(x[self.order], key=self.key))

        key = jax.random.key(0)
        mlp = eqx.nn.MLP(2, 1, 8, 1, jnp.tanh, key=key)
        return Net(mlp, eqx.nn.Dropout(0.01), jnp.asarray(ORDER), key)

    @staticmethod
    def loss(model):
        return mean_squared_error(jax.vmap(model)(X))

    def assert_trained(self, trained, model):
        assert self.loss(trained) < MAX_TRAINED_LOSS
        assert trained.mlp.activation is jnp.tanh and trained.dropout.p == 0.01
        assert trained.key == model.key
        assert_array_equal(trained.order, ORDER, strict=True)
        assert trained.mlp.layers[0].weight.dtype == np.float32

    def test_minimize_preserves_frozen_leaves(self, eqx, model):
        get_bias = lambda model: model.mlp.layers[0].bias
        frozen = eqx.tree_at(get_bias, jax.tree.map(lambda _: False, model), True)
        trained = lj.minimize(self.loss, model, frozen=frozen, maxiter=STEP_COUNT).x
        self.assert_trained(trained, model)
        assert_array_equal(get_bias(trained), get_bias(model))

    def test_optax_lbfgs_accepts_unfiltered_model(self, eqx, model):
        optimizer = lbfgs()

        @eqx.filter_jit
        def step(model, state):
            value, grad = eqx.filter_value_and_grad(self.loss)(model)
            updates, state = optimizer.update(
                grad, state, model, value=value, grad=grad, value_fn=self.loss
            )
            return eqx.apply_updates(model, updates), state

        initial_state = optimizer.init(eqx.filter(model, eqx.is_array))
        trained, state = run_steps(step, model, initial_state)
        self.assert_trained(trained, model)
        chex.assert_trees_all_equal_structs(state, initial_state, optimizer.init(model))

    def test_scale_by_lbfgs_omits_updates_for_leaves_without_gradient(self, eqx, model):
        optimizer, grad = scale_by_lbfgs(), eqx.filter(model, eqx.is_inexact_array)
        updates, _ = eqx.filter_eval_shape(optimizer.update, grad, optimizer.init(model), model)
        chex.assert_trees_all_equal_structs(updates, grad)


class TestLinen:
    @pytest.fixture(scope="class")
    @classmethod
    def problem(cls):
        class Net(nn.Module):
            @nn.compact
            def __call__(self, x):
                order = self.variable("buffers", "order", lambda: jnp.asarray(ORDER))
                x = nn.Dense(8, name="body")(jnp.take(x, order.value, 1))
                x = nn.BatchNorm(use_running_average=True)(x)
                x = nn.Dropout(1e-4, deterministic=False)(nn.tanh(x))
                return nn.Dense(1, name="head")(x)

        with jax.enable_x64(False):
            key = jax.random.key(0)
            variables = jax.jit(Net().init)(key, X)
        return lambda variables: mean_squared_error(
            Net().apply(variables, X, rngs={"dropout": key})
        ), variables

    def test_minimize_preserves_frozen_collections(self, problem):
        loss, variables = problem
        frozen = {name: name != "params" for name in variables}
        result = lj.minimize(loss, variables, frozen=frozen, maxiter=STEP_COUNT)
        assert result.fun < MAX_TRAINED_LOSS
        for name in ("buffers", "batch_stats"):
            chex.assert_trees_all_equal(result.x[name], variables[name], strict=True)

    def test_optax_partition_combines_lbfgs_adam_and_frozen_params(self, problem):
        full_loss, variables = problem
        loss = lambda params: full_loss({**variables, "params": params})
        optimizer = optax.partition(
            {"lbfgs": lbfgs(), "adam": optax.adam(1e-3), "frozen": optax.set_to_zero()},
            {"body": "lbfgs", "head": "adam", "BatchNorm_0": "frozen"},
        )

        @jax.jit
        def step(params, state):
            value, grad = jax.value_and_grad(loss)(params)
            updates, state = optimizer.update(
                grad, state, params, value=value, grad=grad, value_fn=loss, full_params=params
            )
            return optax.apply_updates(params, updates), state

        initial_params = variables["params"]
        params, _ = run_steps(step, initial_params, optimizer.init(initial_params))
        assert jax.jit(loss)(params) < MAX_TRAINED_LOSS
        assert np.all(params["head"]["kernel"] != initial_params["head"]["kernel"])
        chex.assert_trees_all_equal(params["BatchNorm_0"], initial_params["BatchNorm_0"])


class TestNNX:
    @pytest.fixture
    def model(self):
        class Net(nnx.Module):
            def __init__(self, rngs):
                self.order = nnx.Variable(jnp.asarray(ORDER))
                self.body, self.head = nnx.Linear(2, 8, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)
                self.norm = nnx.BatchNorm(8, rngs=rngs)
                self.dropout, self.activation = nnx.Dropout(1e-4, rngs=rngs), nnx.tanh

            def __call__(self, x):
                x = self.norm(self.body(jnp.take(x, self.order[...], 1)))
                return self.head(self.dropout(self.activation(x)))

        return Net(nnx.Rngs(0))

    def test_minimize_accepts_module(self, model):
        result = lj.minimize(lambda model: mean_squared_error(model(X)), model, maxiter=STEP_COUNT)
        trained = result.x
        assert result.fun < MAX_TRAINED_LOSS
        assert trained.dropout.rngs.count[...] == model.dropout.rngs.count[...]
        assert_array_equal(trained.order[...], ORDER, strict=True)
        assert_array_equal(trained.norm.mean[...], 0)
        assert_allclose(mean_squared_error(trained(X)), result.fun, rtol=1e-3)

    def test_optimizer_preserves_frozen_params(self, model):
        trainable = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("norm")))
        optimizer = nnx.Optimizer(model, lbfgs(), wrt=trainable)
        loss = lambda model: mean_squared_error(model(X))

        @nnx.jit
        def step(model, optimizer):
            graph, _, other_state = nnx.split(nnx.clone(model), trainable, ...)
            value_fn = lambda params: loss(nnx.merge(graph, params, other_state, copy=True))
            value, grad = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, trainable))(model)
            optimizer.update(model, grad, value=value, grad=grad, value_fn=value_fn)
            return value

        values = [step(model, optimizer) for _ in range(STEP_COUNT)]
        assert values[-1] < MAX_TRAINED_LOSS
        assert optimizer.opt_state.secant.hessian.count[...] > STEP_COUNT / 2
        assert model.dropout.rngs.count[...] == STEP_COUNT
        assert_array_equal(model.norm.scale[...], 1)
        assert_array_equal(model.order[...], ORDER, strict=True)
