"""`online_lbfgs` and `online_bfgs`."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lbfgs_jax.optax import online_bfgs, online_lbfgs
from tests.helpers import compute_bfgs_inverse

parametrize_factory = pytest.mark.parametrize("factory", [online_lbfgs, online_bfgs])
CURVATURES, X0 = np.array([1.0, 10.0]), np.array([5.0, -5.0])
CENTERS = np.tile([[0.0, 0.0], [2.0, 2.0]], (1000, 1))


def quadratic(x, batch):
    return jnp.sum(CURVATURES.astype(x.dtype) * (x - batch) ** 2) / 2


def least_squares(w, batch):
    return ((batch[:, :-1] @ w - batch[:, -1]) ** 2).mean() / 2


def make_regression_data(n, step_count, batch_size, condition, dtype=float):
    """Return batches of feature rows, each row with its target in the last column."""
    rng = np.random.default_rng(0)
    whitened = rng.normal(size=(step_count, batch_size, n))
    features = (
        whitened * np.geomspace(1, condition**-0.5, n) @ np.linalg.qr(rng.normal(size=(n, n)))[0]
    )
    targets = whitened @ rng.normal(size=n) + rng.normal(size=(step_count, batch_size))
    return np.concatenate([features, targets[..., None]], axis=-1).astype(dtype)


def step(optimizer, loss, params, state, batch):
    grads = jax.grad(loss)(params, batch)
    updates, state = optimizer.update(
        optax.tree.conj(grads), state, params, value_fn=loss, batch=batch
    )
    return optax.apply_updates(params, updates), state


@functools.partial(jax.jit, static_argnums=(0, 1))
def train(optimizer, loss, params, batches, state=None):
    """Return the parameters and the optimizer state after each step."""
    body = lambda carry, batch: (step(optimizer, loss, *carry, batch),) * 2
    return jax.lax.scan(body, (params, state or optimizer.init(params)), batches)[1]


@pytest.mark.parametrize("min_curvature", [None, 0.05])
@parametrize_factory
def test_online_update_matches_published_recursion(factory, min_curvature):
    batches, rate, damping, weight = make_regression_data(4, 12, 30, 3), 0.2, 0.1, 0.03
    options = {"self_scaling": False} if factory is online_bfgs else {"scaling": "scalar"}
    options |= {"memory_size": 3} if factory is online_lbfgs else {}
    options |= {"smoothing": 0, "horizon": 1, "damping": damping, "gradient_weight": weight}
    path, _ = train(
        factory(rate, min_curvature=min_curvature, **options), least_squares, np.zeros(4), batches
    )
    path, pairs, identity, delta = np.r_[np.zeros((1, 4)), path], [], np.eye(4), min_curvature or 0
    for k in range(1, len(batches)):
        features, targets, s = batches[k, :, :-1], batches[k, :, -1], path[k] - path[k - 1]
        y = features.T @ features @ s / 30 + (damping - delta) * s
        pairs.append((s, y))
        if factory is online_lbfgs or k == 1:
            inverse = compute_bfgs_inverse(s @ y / (y @ y) * identity, pairs[-3:])
        else:
            inverse = compute_bfgs_inverse(inverse, pairs[-1:])
        inverse = np.linalg.inv(np.linalg.inv(inverse) + delta * identity)
        gradient = features.T @ (features @ path[k] - targets) / 30
        expected = -rate * (inverse + weight * identity) @ gradient
        assert_allclose(path[k + 1] - path[k], expected, atol=1e-4 * np.linalg.norm(expected))


def test_online_bfgs_converges_on_alternating_batches_with_decaying_rate():
    path, states = train(online_bfgs(lambda k: 1 / (k + 1)), quadratic, X0, CENTERS)
    assert_allclose(path[-1], [1, 1], atol=0.05)
    assert_allclose(states.learning_rate, 1 / np.arange(1, 2001), rtol=1e-6)
    # With exact secant pairs, the averaged gradient equals the gradient of the mean loss.
    assert_allclose(states.secant.gradient[0][-1], CURVATURES * (path[-2] - 1), atol=1e-2)


def test_secant_pair_uses_gradients_of_one_batch():
    optimizer = online_lbfgs(lambda k: 5 / (k + 10), memory_size=1, smoothing=0, horizon=1)
    path, states = train(optimizer, quadratic, X0, CENTERS)
    history = states.secant.hessian
    assert history.count[-1] == 1999
    assert_allclose(history.y[0], CURVATURES * history.s[0], rtol=1e-6, atol=1e-9)
    assert_allclose(path[-1], [1, 1], atol=0.05)


@parametrize_factory
def test_online_defaults_solve_ill_conditioned_regression_at_any_scale(factory):
    batches, x0 = make_regression_data(12, 300, 32, 1e4, np.float32), np.zeros(12, np.float32)
    rows = batches.reshape(-1, 13)
    min_loss = least_squares(np.linalg.lstsq(rows[:, :-1], rows[:, -1])[0], rows)

    def solve(scale):
        return train(factory(), lambda w, batch: scale * least_squares(w, batch), x0, batches)[0][
            -1
        ]

    solutions = np.array(jax.lax.map(solve, np.float32([1, 2.0**-70, 2.0**70])))
    assert solutions.dtype == np.float32
    assert all(least_squares(w, rows) < 1.01 * min_loss for w in solutions)
    assert_allclose(solutions[1:], solutions[[0, 0]], atol=1e-2 * abs(solutions[0]).max())


@parametrize_factory
def test_online_update_skips_and_counts_non_finite_batch(factory):
    batches, non_finite_indices = make_regression_data(3, 12, 8, 10), [0, 5, 6]
    batches[non_finite_indices, 0, 0] = [np.nan, np.inf, np.nan]
    run = jax.jit(lambda batches: train(factory(), least_squares, np.ones(3), batches))
    path, states = jax.device_get(run(batches))
    assert (states.count[-1], states.skipped[-1]) == (9, 3)
    select_step = lambda k, tree: jax.tree.map(lambda leaf: leaf[k], tree)
    outputs = path, states._replace(skipped=None)
    chex.assert_trees_all_equal(select_step(4, outputs), select_step(6, outputs))
    reordered = np.r_[np.delete(batches, non_finite_indices, axis=0), batches[non_finite_indices]]
    assert_array_equal(path[-1], run(reordered)[0][-1])


def test_online_update_skips_batch_with_non_finite_value():
    optimizer, loss = online_bfgs(), lambda x, shift: jnp.sum(x**2) + shift
    state = optimizer.init(X0)
    for value, shift in [(np.nan, 0.0), (1.0, np.nan)]:
        updates, state = optimizer.update(
            2 * X0, state, X0, value=value, value_fn=loss, shift=shift
        )
        assert_array_equal(updates, 0)
    assert (state.count, state.skipped) == (0, 2)


@parametrize_factory
def test_online_update_without_value_fn_raises_usage_error(factory):
    optimizer = factory()
    for params in [(), (X0,)]:
        with pytest.raises(TypeError, match=r"update\(grads, state, params, value_fn=loss"):
            optimizer.update(X0, optimizer.init(X0), *params)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("learning_rate", -1),
        ("learning_rate", "fast"),
        ("memory_size", 0),
        ("smoothing", 1),
        ("horizon", 0.5),
        ("damping", np.nan),
        ("min_curvature", True),
        ("gradient_weight", [0.1, 0.2]),
        ("scaling", "none"),
    ],
)
def test_online_lbfgs_rejects_invalid_option(name, value):
    with pytest.raises(ValueError, match=name):
        online_lbfgs(**{name: value})


def test_default_learning_rate_decays_only_with_noise():
    def compute_learning_rates(noise):
        batches = noise * np.random.default_rng(0).normal(size=(600, 2))
        return np.array(train(optimizer, quadratic, X0, batches)[1].learning_rate)[[100, -1]]

    optimizer = online_bfgs()
    assert compute_learning_rates(0)[0] > 0.3
    assert compute_learning_rates(1)[1] < 0.15


def test_eager_update_does_not_recompile_and_ignores_fixed_leaves(no_compilation):
    optimizer, params = (
        online_lbfgs(),
        {"w": jnp.asarray(X0), "order": jnp.arange(2), "act": jnp.sinh},
    )
    state, gradient = optimizer.init(params), jax.jit(jax.grad(quadratic))

    def apply_update(state, center):
        loss = lambda p: quadratic(p["w"][p["order"]], center)
        grads = {"w": gradient(params["w"], center), "order": None, "act": None}
        updates, state = optimizer.update(grads, state, params, value_fn=loss, unrelated_argument=1)
        params["w"] += updates["w"]
        return state

    state = apply_update(apply_update(state, CENTERS[0]), CENTERS[1])
    with no_compilation():
        for center in CENTERS[:38]:
            state = apply_update(state, center)
    assert_allclose(params["w"], [1, 1], atol=0.1)


def test_online_lbfgs_preserves_mixed_dtypes_and_stays_at_minimum():
    x0 = {"half": jnp.zeros(2, jnp.bfloat16) + 4, "z": jnp.zeros(2, jnp.complex64)}

    def loss(p, batch):
        residual = p["z"] - jnp.array([1, 1j], jnp.complex64)
        return (
            jnp.sum((p["half"].astype(jnp.float32) - 1.5) ** 2) + jnp.vdot(residual, residual).real
        )

    path, states = train(online_lbfgs(), loss, x0, np.zeros(400))
    chex.assert_trees_all_equal_dtypes(path, x0)
    chex.assert_tree_all_finite(states)
    assert_allclose(path["half"][-1].astype(float), 1.5, atol=0.05)
    assert_allclose(path["z"][-1], [1, 1j], atol=0.05)


def test_online_lbfgs_supports_injected_warmup_schedule():
    schedule = optax.linear_schedule(0, 0.3, 5)
    optimizer = optax.inject_hyperparams(online_lbfgs)(schedule, damping=0.1)
    path, states = train(optimizer, quadratic, X0, CENTERS[:200], optimizer.init(X0))
    assert_array_equal(path[0], X0)
    assert_allclose(path[-1], [1, 1], atol=0.05)
    assert_allclose(states.inner_state.learning_rate[-1], 0.3)


def test_secant_pair_uses_untransformed_gradient_in_chain():
    optimizer = optax.chain(optax.clip(1.0), online_lbfgs(memory_size=1, smoothing=0))

    def body(carry, batch):
        x, state = carry
        grad = jax.grad(quadratic)(x, batch)
        updates, state = optimizer.update(
            grad, state, x, grad=grad, value_fn=quadratic, batch=batch
        )
        return (x + updates, state), state[1].secant.hessian

    history = jax.lax.scan(body, (X0, optimizer.init(X0)), CENTERS[:9])[1]
    assert history.count[-1] == 8
    assert_allclose(history.y[0], CURVATURES * history.s[0], rtol=1e-6)


def test_online_bfgs_handles_flat_and_concave_regions():
    """Start near a maximum, at a stationary point, and on a linear region next to zero loss."""

    def solve(x0, is_double_well):
        def loss(x, batch):
            return jnp.sum(jnp.where(is_double_well, x**4 / 4 - x**2 / 2, jnp.maximum(10 - x, 0)))

        return train(online_bfgs(), loss, x0[None], np.zeros(500))[0][-1, 0]

    double_well, stationary, plateau = jax.vmap(solve)(
        np.array([0.1, 0, 1]), np.array([True, True, False])
    )
    assert_allclose([double_well, stationary], [1, 0], atol=1e-6)
    assert 10 <= plateau < 1e3
