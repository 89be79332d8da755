"""Adaptive L-BFGS against a dense recursion, in each executor, and as the choice of `"auto"`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lbfgs_jax as lj
from lbfgs_jax.backend import host
from lbfgs_jax.backend.platform import trace_for_accelerator
from lbfgs_jax.core.hessian.adaptive_lbfgs import AdaptiveLimitedMemoryBFGS
from lbfgs_jax.core.hessian.secant_pair import SecantPair
from lbfgs_jax.methods import AdaptiveLBFGS
from lbfgs_jax.problem.method_selection import select_method

pytestmark = pytest.mark.filterwarnings("ignore::lbfgs_jax.ConvergenceWarning")

SMALL_METHOD = AdaptiveLBFGS(group_count=3, group_size=4, onset_count=6)
INPUTS = np.linspace(-1, 1, 200)


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def network_loss(weights):
    slopes, offsets, amplitudes = weights
    predictions = jnp.tanh(INPUTS[:, None] * slopes + offsets) @ amplitudes
    return jnp.mean((predictions - np.sin(8 * INPUTS)) ** 2)


@pytest.mark.parametrize(
    ("onset_count", "pair_count", "first_used"),
    [(6, 3, 0), (6, 11, 0), (6, 12, 0), (6, 13, 4), (6, 30, 20), (500, 11, 4)],
)
def test_product_equals_dense_recursion_over_used_pairs(onset_count, pair_count, first_used):
    rng, hessian = np.random.default_rng(0), AdaptiveLimitedMemoryBFGS(3, 4, onset_count)
    split, identity, pairs, growth = lambda v: (v[:3], v[3:].reshape(2, 2)), np.eye(7), [], [1]
    with host.use_numpy():
        state = hessian.init_state(split(rng.uniform(1, 2, 7)))
        for _ in range(pair_count):
            s = rng.normal(size=7)
            y = s * rng.uniform(0.5, 2, 7)
            sbs = s @ y * rng.uniform(0.3, 2)
            state = hessian.update(state, SecantPair(split(s), split(y), s @ y, sbs, split(y)))
            pairs.append((s, y))
            growth.append(state.initial_weight)
        products = [hessian.apply_inverse(state, split(v)) for v in identity]
        dense = hessian.compute_inverse(state)
        inverse_diagonal = hessian.compute_exact_inverse_diagonal(state)

    flatten = lambda blocks: np.concatenate(blocks, axis=None)
    expected = growth[first_used] * np.diag(flatten(state.diagonal))
    for index, (s, y) in list(enumerate(pairs))[first_used:]:
        v, tau = identity - np.outer(y, s) / (s @ y), growth[index + 1] / growth[index]
        expected = tau * v.T @ expected @ v + np.outer(s, s) / (s @ y)
    expected *= state.step_factor
    assert (growth[-1] > 1) == (pair_count > onset_count)
    assert_allclose(list(map(flatten, products)), expected, atol=1e-5)
    assert_allclose(dense, expected, atol=1e-5)
    assert_allclose(flatten(inverse_diagonal), np.diag(expected), atol=1e-5)


def test_executors_take_the_same_steps():
    def solve(x0):
        result = lj.minimize(rosenbrock, x0, method=SMALL_METHOD, gtol=0, maxiter=16)
        return result.x, result.nfev

    x0 = np.linspace(-1, 0.5, 20)
    expected = solve(x0)
    for run in (solve, lambda x0: trace_for_accelerator(lambda: solve(x0))):
        chex.assert_trees_all_close(jax.jit(run)(x0), expected, atol=1e-4)


@pytest.mark.parametrize(("x_unit", "f_unit"), [(1e-60, 1e50), (1e60, 1e-50)])
def test_float32_history_supports_float64_magnitudes(x_unit, f_unit):
    fun = lambda x: f_unit * rosenbrock(x / x_unit)
    result = lj.minimize(fun, np.full(6, 0.5 * x_unit), method=SMALL_METHOD)
    assert result.success
    assert_allclose(result.x / x_unit, 1, atol=1e-5)


def test_auto_fits_network_far_better_than_fixed_history():
    x0 = np.random.default_rng(0).normal(size=(3, 40))
    auto, fixed = (
        lj.minimize(network_loss, x0, method=method, gtol=0, maxfun=300)
        for method in ("auto", lj.LBFGS(40))
    )
    assert isinstance(auto.state.method, AdaptiveLBFGS)
    assert auto.fun < fixed.fun / 10


def test_state_restores_and_converts():
    first = lj.minimize(rosenbrock, np.zeros(6), method=SMALL_METHOD, maxiter=15)
    restored = lj.Solver(rosenbrock, maxiter=15).restore(first.state, np.zeros(6))
    chex.assert_trees_all_equal(restored, first.state)
    result = first
    for method in ("bfgs", SMALL_METHOD, "lbfgs"):
        result = lj.minimize(rosenbrock, first.x, method=method, warm_start=result, maxiter=0)
        assert_allclose(result.hess_inv.todense(), first.hess_inv.todense(), atol=1e-6)


@pytest.mark.parametrize("cost", [1e6, 1e7, 1e10, None])
@pytest.mark.parametrize("size", [101, 1000, 8000, 30_000, 100_000])
def test_selected_history_respects_memory_limit(size, cost):
    method = select_method(size, cost, is_constrained=False)
    if isinstance(method, AdaptiveLBFGS):
        limit = 16 * 2**20 if cost in (1e6, 1e7) else 64 * 2**20
        assert 8 * size * method.group_count * method.group_size <= limit
    else:
        assert size > 8192


@pytest.mark.parametrize(("batch_size", "expected"), [(2, AdaptiveLBFGS), (1000, lj.LBFGS)])
def test_large_batch_keeps_short_history(batch_size, expected):
    fun = lambda x, matrix: jnp.sum(jnp.cosh(matrix @ x))
    solve = lambda x0s, matrix: lj.minimize_batch(fun, x0s, matrix, in_axes=None)
    shapes = (
        jax.ShapeDtypeStruct((row_count, 2000), np.float64) for row_count in (batch_size, 4000)
    )
    assert type(jax.eval_shape(solve, *shapes).state.method) is expected


def test_warm_start_that_adds_bounds_keeps_adaptive_history():
    matrix = np.random.default_rng(0).normal(size=(400, 120))
    fun = lambda x: jnp.sum((matrix @ x - 1) ** 2)
    free = lj.minimize(fun, np.zeros(120))
    inputs = lj.Solver(fun, bounds=(-9, 9)).build_inputs(free.x, free)
    assert (
        isinstance(free.state.method, AdaptiveLBFGS) and inputs.options.method == free.state.method
    )


def test_objective_of_unknown_cost_counts_as_expensive():
    def evaluate_on_host(x):
        return jax.pure_callback(lambda x: (np.sum(x**2), 2 * x), (x[0], x), x)

    def evaluate_traced(x):
        return jnp.sum(x**2), 2 * x

    methods = [
        lj.minimize(fun, np.ones(200), value_and_grad=True).state.method
        for fun in (evaluate_on_host, evaluate_traced)
    ]
    assert list(map(type, methods)) == [AdaptiveLBFGS, lj.LBFGS]
