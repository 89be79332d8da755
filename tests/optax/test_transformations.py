"""`lbfgs_jax.optax`, compared and combined with optax's transformations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lbfgs_jax as lj
from lbfgs_jax.optax import bfgs, lbfgs, lbfgsb, owlqn, scale_by_lbfgs
from tests.problems import PROBLEMS, ROSENBROCK_2D_X0, rosenbrock_2d

OPTAX_ZOOM = optax.scale_by_zoom_linesearch(20, initial_guess_strategy="one")


def train(optimizer, fun, params, step_count, postprocess=lambda p: p, from_state=True, **extra):
    def step(carry, _):
        params, state = carry
        if from_state:
            value, grad = optax.value_and_grad_from_state(fun)(params, state=state, **extra)
        else:
            value, grad = jax.value_and_grad(fun)(params)
        updates, state = optimizer.update(
            optax.tree.conj(grad), state, params, value=value, grad=grad, value_fn=fun, **extra
        )
        return (postprocess(optax.apply_updates(params, updates)), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), length=step_count)[0]


@pytest.mark.parametrize(
    "optimizer",
    [
        lbfgs(),
        lbfgs(scale_init_precond=False),
        lbfgs(learning_rate=optax.linear_schedule(0.1, 1, 10)),
        lbfgs(linesearch=lj.Backtracking()),
        lbfgs(linesearch=OPTAX_ZOOM),
        lbfgs(linesearch=optax.scale_by_backtracking_linesearch(30, store_grad=True)),
        optax.chain(optax.zero_nans(), lbfgs()),
    ],
    ids=["default", "identity", "schedule", "armijo", "optax zoom", "optax armijo", "chain"],
)
def test_lbfgs_converges_in_standard_optax_loop(optimizer):
    assert_allclose(train(optimizer, rosenbrock_2d, ROSENBROCK_2D_X0, 100)[0], [2, 4], atol=1e-6)


def test_lbfgs_state_supports_optax_tree_get():
    fun = lambda p, shift: rosenbrock_2d(p["x"] - shift)
    x0, optimizer = {"x": jnp.zeros(2)}, lbfgs()
    assert optax.tree.get(optimizer.init(x0), "value") == np.inf
    params, state = train(optimizer, fun, x0, 3, shift=1.0)
    stored = optax.tree.get(state, "value"), optax.tree.get(state, "grad")
    chex.assert_trees_all_close(stored, jax.value_and_grad(fun)(params, 1.0))
    assert optax.tree.get(state, "count") == 3
    assert optax.tree.get(state, "learning_rate") > 0
    assert optax.tree.get(state, "num_linesearch_steps") >= 1


@pytest.mark.parametrize("scale", [True, False])
def test_lbfgs_matches_optax_with_fixed_step_size(scale):
    problem = PROBLEMS["logistic"]
    actual, expected = (
        train(constructor(0.5, 3, scale, None), problem.fun, problem.x0, 9, from_state=False)[0]
        for constructor in (lbfgs, optax.lbfgs)
    )
    assert_allclose(actual, expected, rtol=1e-9)


def test_lbfgs_supports_projection_between_steps():
    fun = lambda x: jnp.sum(jnp.arange(1, 4) * (x - jnp.array([1, -1, 2])) ** 2)
    params, _ = train(
        lbfgs(), fun, jnp.ones(3), 30, optax.projections.projection_non_negative, False
    )
    assert_allclose(params, [1, 0, 2], atol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("x0", [[4.0, -2.0], [1.0, 1.0]])
def test_lbfgs_stays_finite_after_convergence(x0, dtype):
    params, state = train(lbfgs(), lambda x: jnp.sum((x - 1) ** 2), jnp.array(x0, dtype), 200)
    assert params.dtype == dtype
    assert_allclose(params.astype(float), 1)
    assert not any(jnp.isnan(leaf).any() for leaf in jax.tree.leaves(state))


def test_lbfgs_accepts_conjugated_complex_gradients():
    target = jnp.array([1 + 2j, -1j])
    fun = lambda z: jnp.sum(jnp.array([1, 5]) * jnp.abs(z - target) ** 2)
    assert_allclose(train(lbfgs(), fun, jnp.zeros(2, complex), 15)[0], target, atol=1e-8)


def test_eager_update_compiles_once(no_compilation):
    optimizer, params, value_and_grad = (
        lbfgs(),
        jnp.array(ROSENBROCK_2D_X0),
        jax.jit(jax.value_and_grad(rosenbrock_2d)),
    )

    def step(params, state):
        value, grad = value_and_grad(params)
        new_closure = lambda p: rosenbrock_2d(p)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=new_closure
        )
        return optax.apply_updates(params, updates), state

    params, state = step(params, optimizer.init(params))
    with no_compilation():
        for _ in range(60):
            params, state = step(params, state)
    assert_allclose(params, [2, 4], atol=1e-6)


def test_update_without_required_arguments_raises_usage_error():
    x = jnp.zeros(2)
    with pytest.raises(TypeError, match=r"value=value, grad=grad, value_fn=loss"):
        lbfgs().update(x, lbfgs().init(x), x)
    with pytest.raises(TypeError, match=r"update\(grads, state, params\)"):
        scale_by_lbfgs().update(x, scale_by_lbfgs().init(x))


@pytest.mark.parametrize("optimizer", [bfgs(), bfgs(linesearch=OPTAX_ZOOM)])
def test_bfgs_solves_rosenbrock(optimizer):
    assert_allclose(train(optimizer, rosenbrock_2d, ROSENBROCK_2D_X0, 60)[0], [2, 4], atol=1e-6)


def test_lbfgsb_state_supports_donation():
    state = jax.jit(lambda state: state, donate_argnums=0)(lbfgsb((0, 1)).init(jnp.zeros(2)))
    assert state.count == 0


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_lbfgsb_iterates_are_feasible(dtype):
    fun = lambda x: (x[0] - 0.1) ** 1.5 + x[0] + (x[1] - x[0]) ** 2
    lower = np.array([0.1, -1], dtype)
    optimizer = lbfgsb((lower, 1))
    x0s = np.random.default_rng(0).uniform(0.1, 1.5, (50, 2)).astype(dtype)
    # The objective is NaN outside the bounds, so an infeasible iterate would make params NaN.
    propagate_nan = lambda x: x + 0 * fun(x)
    params = jax.vmap(lambda x: train(optimizer, fun, x, 25, propagate_nan)[0])(x0s)
    assert_array_equal(params[:, 0], lower[0])
    assert_allclose(params[:, 1], 0.1, atol=1e-3 if dtype == "float32" else 1e-7)


def test_owlqn_reaches_exact_zeros_and_stores_smooth_loss():
    fun = lambda x: 0.5 * jnp.sum((x - jnp.array([3, -0.5, -2])) ** 2)
    params, state = train(owlqn(1.0, bounds=(-0.5, None)), fun, jnp.array([-1.0, 1, 0]), 20)
    assert_allclose(params[0], 2)
    assert_array_equal(params[1:], [0, -0.5])
    assert_allclose(optax.tree.get(state, "value"), fun(params))


def test_lbfgsb_rejects_unsupported_line_search():
    with pytest.raises(TypeError, match="With bounds or l1, linesearch must be"):
        lbfgsb((0, 1), linesearch=None)


def coupled_loss(p):
    return rosenbrock_2d(p["x"] - p["shift"]) + jnp.sum(p["shift"] ** 2)


COUPLED_X0 = {"x": np.zeros(2), "shift": np.ones(2)}
ONLY_X = {"x": True, "shift": False}
ONLY_SHIFT = {"x": False, "shift": True}


def train_masked(optimizer, step_count):
    def step(carry, _):
        params, state = carry
        value, grad = jax.value_and_grad(coupled_loss)(params)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=coupled_loss, full_params=params
        )
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (COUPLED_X0, optimizer.init(COUPLED_X0)), length=step_count)[0][0]


@pytest.mark.parametrize(
    "inner",
    [lbfgs(), lbfgs(linesearch=OPTAX_ZOOM), lbfgsb(({"x": 0, "shift": 7}, None))],
    ids=["default", "optax zoom", "bounds"],
)
def test_masked_optimizer_updates_only_selected_leaves(inner):
    params = train_masked(optax.chain(optax.masked(inner, ONLY_X), optax.freeze(ONLY_SHIFT)), 60)
    assert_allclose(params["x"], [3, 5], atol=1e-6)
    assert_array_equal(params["shift"], 1)


@pytest.mark.parametrize("inner", [lbfgs(), lbfgs(linesearch=OPTAX_ZOOM)])
def test_masked_optimizer_without_full_params_raises_usage_error(inner):
    with pytest.raises(TypeError, match="full_params=params"):
        train(optax.masked(inner, ONLY_X), coupled_loss, COUPLED_X0, 1, from_state=False)


def test_masked_optimizer_needs_no_full_params_if_loss_omits_masked_leaves():
    fun = lambda p: coupled_loss({**COUPLED_X0, "x": p["x"]})
    params, _ = train(optax.masked(lbfgs(), ONLY_X), fun, COUPLED_X0, 60, from_state=False)
    assert_allclose(params["x"], [3, 5], atol=1e-6)


def test_lbfgs_supports_preceding_freeze_in_chain():
    params, _ = train(optax.chain(optax.freeze(ONLY_SHIFT), lbfgs()), coupled_loss, COUPLED_X0, 60)
    assert_allclose(params["x"], [3, 5], atol=1e-6)
    assert_array_equal(params["shift"], 1)


@pytest.mark.parametrize(
    ("constructor", "options"),
    [
        (lbfgs, {"learning_rate": 0.5}),
        (lbfgs, {"learning_rate": 1e-3, "linesearch": None}),
        (owlqn, {"l1": 0.1}),
    ],
    ids=["search", "fixed step", "l1"],
)
def test_inject_hyperparams_preserves_iterates(constructor, options):
    injected, expected = (
        train(
            factory(memory_size=3, **options), rosenbrock_2d, ROSENBROCK_2D_X0, 8, from_state=False
        )[0]
        for factory in (optax.inject_hyperparams(constructor), constructor)
    )
    assert_allclose(injected, expected, rtol=1e-9)


def test_inject_hyperparams_traces_init_with_default_memory_size():
    state = jax.eval_shape(optax.inject_hyperparams(lbfgs)(0.5).init, ROSENBROCK_2D_X0)
    assert len(state.inner_state.secant.hessian.s[0]) == 10


def test_lbfgs_rejects_traced_or_zero_memory_size():
    with pytest.raises(TypeError, match="static_args"):
        jax.jit(lambda size: lbfgs(memory_size=size).init(ROSENBROCK_2D_X0))(3)
    with pytest.raises(ValueError, match="memory_size must be an integer"):
        lbfgs(memory_size=0)


def test_lbfgs_follows_adam_with_conditional_transform():
    optimizer = optax.chain(
        optax.conditionally_transform(optax.adam(0.1), lambda step: step < 20),
        optax.conditionally_transform(lbfgs(), lambda step: step >= 20),
    )
    params, state = train(optimizer, rosenbrock_2d, ROSENBROCK_2D_X0, 80)
    assert_allclose(params, [2, 4], atol=1e-6)
    assert state[1].inner_state.count == 60


@pytest.mark.parametrize(
    ("dtype", "loss_dtype"),
    [("float32", "float64"), ("float64", "float32"), ("bfloat16", "float32")],
)
def test_lbfgs_supports_loss_dtype_different_from_params(dtype, loss_dtype):
    fun = lambda x: jnp.sum(np.array([1, 9], loss_dtype) * (x.astype(loss_dtype) - 1) ** 2)
    x0 = jnp.array([4, -2], dtype)
    for optimizer, from_state in ((lbfgs(), False), (lbfgs(value_dtype=loss_dtype), True)):
        params, _ = train(optimizer, fun, x0, 20, from_state=from_state)
        assert params.dtype == dtype
        assert_allclose(params.astype(float), 1, atol=1e-5)


def test_update_accepts_conjugate_as_grad_argument():
    fun = lambda z: jnp.sum(jnp.abs(z - 1j) ** 2)
    optimizer, z = lbfgs(), jnp.zeros(2, complex)
    value, grad = jax.value_and_grad(fun)(z)
    updates, _ = optimizer.update(
        grad.conj(), optimizer.init(z), z, value=value, grad=grad.conj(), value_fn=fun
    )
    assert fun(z + updates) < value


@pytest.mark.parametrize("optimizer", [lbfgs(), bfgs()], ids=["lbfgs", "bfgs"])
def test_optimizer_under_vmap_matches_individual_runs(optimizer):
    run = jax.jit(lambda x: train(optimizer, rosenbrock_2d, x, 6)[0])
    x0s = jnp.array([[-1.0, 1.0], [2.0, 4.0], [3.0, 0.0]])
    assert_allclose(jax.vmap(run)(x0s), [run(x) for x in x0s], rtol=1e-7)
