"""Which leaves of `x0` are optimized, and the options that have the structure of `x0`."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lbfgs_jax as lj
from lbfgs_jax.backend.packing import MAX_PLAIN_LEAF_COUNT
from lbfgs_jax.problem.layout import MIN_SEPARATE_BLOCK_SIZE
from tests.helpers import minimize_without_warnings
from tests.problems import ROSENBROCK_2D_X0, rosenbrock_2d


def squared_distance_to_three(tree):
    return sum(jnp.sum(jnp.abs(leaf - 3) ** 2) for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    "x0", [[0, 0], [0.0, 0], [np.float64(0), 0], np.zeros(2, int), np.zeros(2)], ids=repr
)
def test_x0_accepts_vector_formats(x0):
    result = lj.minimize(lambda x: x @ x - x[0], x0)
    assert result.x.dtype == "float64"
    assert_allclose(result.x, [0.5, 0], atol=1e-9)


@pytest.mark.parametrize(
    "x0", [1, 1.0, (1, 2), (0, 0.5), {"a": 1.0, "b": [2.0, np.ones(2)]}], ids=repr
)
def test_x0_accepts_python_scalars(x0):
    result = lj.minimize(squared_distance_to_three, x0)
    assert jax.tree.structure(result.x) == jax.tree.structure(x0)
    assert_allclose(np.hstack(jax.tree.leaves(result.x)), 3)


def test_minimize_preserves_non_float_leaves():
    key = jax.random.key(0)
    x0 = {"w": jnp.zeros(2), "i": jnp.array([1, 0]), "key": key, "n": 2, "name": "m", "no": None}
    x0["empty"] = jnp.zeros(0)
    fun = lambda p: jnp.sum((p["w"][p["i"]] - jax.random.normal(p["key"], (p["n"],))) ** 2)
    result = lj.minimize(fun, x0)
    assert_allclose(result.x["w"][::-1], jax.random.normal(key, (2,)))
    assert (result.x["key"], result.x["n"], result.x["name"]) == (key, 2, "m")
    assert_array_equal(result.x["i"], [1, 0])
    assert jax.tree.structure(result.jac) == jax.tree.structure(x0)


def test_minimize_preserves_module_dropout_rate():
    linear = eqx.nn.Linear(1, 1, key=jax.random.key(0))
    model = eqx.nn.Sequential([linear, eqx.nn.Dropout(0.25, inference=True)])
    inputs = jnp.linspace(0, 1, 5)[:, None]
    result = lj.minimize(lambda m: jnp.sum((jax.vmap(m)(inputs) - 2 * inputs - 1) ** 2), model)
    assert result.x[1].p == 0.25
    assert_allclose([result.x[0].weight[0], result.x[0].bias], [[2], [1]], rtol=1e-6)


def test_minimize_under_vmap_supports_mixed_dtypes_and_leaf_sizes():
    x0 = {
        "large": jnp.zeros((2, 2, MIN_SEPARATE_BLOCK_SIZE // 4), "float32"),
        "small": [jnp.zeros((2, 3)), jnp.zeros(()), jnp.zeros(2, "float32")],
        "complex": [jnp.ones((2, 1), "complex64") * 1j, jnp.zeros(3, "complex64")],
    }
    x0s = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf + 1]), x0)
    result = jax.vmap(lambda x: lj.minimize(squared_distance_to_three, x))(x0s)
    chex.assert_trees_all_equal_shapes_and_dtypes(result.x, result.jac, x0s)
    chex.assert_trees_all_close(result.x, jax.tree.map(lambda x: x * 0 + 3, x0s), atol=1e-4)


def test_complex_gradient_follows_jax_convention():
    fun = lambda z: jnp.sum(jnp.abs(z - jnp.array([1 + 2j, 1j])) ** 4)
    x0 = jnp.zeros(2, complex)
    for objective, returns_gradient in [(fun, False), (jax.value_and_grad(fun), True)]:
        result = minimize_without_warnings(
            objective, x0, value_and_grad=returns_gradient, maxiter=2
        )
        assert result.fun < fun(x0) / 5
        assert_allclose(result.jac, jax.grad(fun)(result.x))


def test_frozen_accepts_leaf_and_element_masks():
    x0 = {"a": jnp.zeros(3), "b": {"c": jnp.ones(2), "d": 5.0}, "e": jnp.zeros(1)}
    frozen = {"a": [True, False, True], "b": True, "e": False}
    # The gradient of the frozen element a[0] is infinite, and must be ignored.
    result = lj.minimize(
        lambda p: squared_distance_to_three(p) + jnp.sqrt(p["a"][0]), x0, frozen=frozen
    )
    assert_allclose(np.hstack(jax.tree.leaves(result.x)), [0, 3, 0, 1, 1, 5, 3], atol=0, rtol=1e-9)
    assert_allclose(np.hstack(jax.tree.leaves(result.jac)), 0, atol=1e-8)
    assert_array_equal(result.hess_inv.diagonal() > 0, [False, True, False, True])


def test_frozen_accepts_traced_mask_with_preconditioner():
    method = lj.LBFGS(preconditioner=lambda v: v + 0.5 * v[::-1])
    solve = lambda mask: (
        lj.minimize(squared_distance_to_three, jnp.zeros(2), frozen=mask, method=method).x
    )
    masks = jnp.array([[True, False], [False, False], [True, True]])
    assert_allclose(jax.vmap(solve)(masks), [[0, 3], [3, 3], [0, 0]])


def test_x_scale_compensates_for_variable_scaling():
    scales = np.array([2.0**-30, 2.0**20])
    fun = lambda x, scales: rosenbrock_2d(x / scales)
    unscaled, scaled = (
        lj.minimize(fun, ROSENBROCK_2D_X0 * u, u, x_scale=u) for u in (np.ones(2), scales)
    )
    assert scaled.nfev == unscaled.nfev
    assert_allclose(scaled.x / scales, unscaled.x)


def test_maximize_reports_values_with_original_sign():
    fun = lambda x: 5 - rosenbrock_2d(x)
    with pytest.warns(lj.ConvergenceWarning):
        unconverged = lj.maximize(fun, ROSENBROCK_2D_X0, maxiter=3)
    chex.assert_trees_all_close(
        (unconverged.fun, unconverged.jac), jax.value_and_grad(fun)(unconverged.x)
    )
    result = lj.maximize(fun, ROSENBROCK_2D_X0)
    assert_allclose([*result.x, result.fun], [2, 4, 5])
    assert (np.linalg.eigvalsh(result.hess_inv.todense()) < 0).all()


def test_hess_inv_multiplies_pytrees_and_flat_vectors():
    fun = lambda p: rosenbrock_2d(p["a"]) + p["b"] ** 2 + jnp.abs(p["z"] - p["b"] * 1j) ** 2
    result = lj.minimize(fun, {"a": ROSENBROCK_2D_X0, "b": 1.0, "z": 1j})
    dense, flat = result.hess_inv.todense(), np.arange(1.0, 6)
    product = result.hess_inv @ {"a": flat[:2], "b": 3.0, "z": 4 + 5j}
    expected = dense @ flat
    assert_allclose([*product["a"], product["b"], product["z"].real, product["z"].imag], expected)
    assert_allclose(result.hess_inv @ flat, expected)


def test_result_repr_shows_status_and_x():
    report = repr(lj.minimize(rosenbrock_2d, ROSENBROCK_2D_X0, gtol=1e-10))
    assert "status: GTOL" in report
    assert "x: [2. 4.]" in report


def test_float64_x0_without_x64_mode_warns_once():
    with (
        jax.enable_x64(False),
        pytest.warns(UserWarning, match="jax_enable_x64") as warning_records,
    ):
        result = lj.minimize(squared_distance_to_three, {"a": np.zeros(2), "b": np.zeros(1)})
    assert [warning.filename for warning in warning_records] == [__file__]
    assert result.x["a"].dtype == "float32"


@pytest.mark.parametrize(
    "solve",
    [
        lj.minimize,
        lambda fun, x0: lj.Solver(fun).init(x0),
        lambda fun, x0: jax.jit(lambda x0: lj.minimize(fun, x0))(x0),
        lambda fun, x0: lj.minimize_batch(fun, {**x0, "w": jnp.zeros((4, 2))}),
    ],
    ids=["minimize", "Solver", "jit", "minimize_batch"],
)
def test_x0_rejects_integer_used_as_float(solve):
    with pytest.raises(TypeError, match=r"x0\['b'\] is an integer.*0\.0.*frozen\['b'\]"):
        solve(squared_distance_to_three, {"w": jnp.zeros(2), "b": 0})


def test_x0_accepts_frozen_integer():
    x0, frozen = {"w": jnp.zeros(2), "b": 0}, {"w": False, "b": True}
    result = lj.minimize(squared_distance_to_three, x0, frozen=frozen)
    assert result.x["b"] == 0
    assert_allclose(result.x["w"], 3)


@pytest.mark.parametrize(
    "use",
    [
        lambda w, n: w[n],
        lambda w, n: jnp.sum(w[:n]) / n,
        lambda w, n: jnp.sum(jnp.where(jnp.arange(3) < n, w, 0)),
        lambda w, n: jax.lax.fori_loop(0, n, lambda _, total: total + w[0], 0.0),
        lambda w, n: jax.lax.scan(lambda c, i: (c + (i < n) * w[i], None), 0.0, jnp.arange(3))[0],
        lambda w, n: w[0] if n == 2 else w[1],
        lambda w, n: w[0],
    ],
    ids=["index", "size", "mask", "trip count", "mask in scan", "flag", "unused"],
)
def test_x0_accepts_integer_without_derivative(use):
    solver = lj.Solver(lambda p: use(p["w"], p["n"]))
    assert len(solver.build_inputs({"w": jnp.zeros(3), "n": 2}, None).variables) == 1


def test_solver_without_fun_warns_about_integer():
    with pytest.warns(UserWarning, match=r"x0\['b'\] is an integer"):
        lj.Solver().init({"w": jnp.zeros(2), "b": 0})


@pytest.mark.parametrize(
    "leaf",
    [
        pd.Series([0.0, 1.0], index=["a", "b"]),
        pd.Series([0.0, 1.0], dtype="Float64"),
        pd.DataFrame({"a": [0.0, 1.0], "b": [True, False]}),
    ],
    ids=["Series", "nullable", "mixed DataFrame"],
)
def test_x0_accepts_array_likes(leaf):
    expected = np.full(leaf.shape, 3.0)
    assert_allclose(lj.minimize(squared_distance_to_three, leaf).x, expected, strict=True)
    result = lj.minimize(squared_distance_to_three, {"leaf": leaf, "b": 0.0})
    assert_allclose(result.x["leaf"], expected, strict=True)


def test_options_accept_array_likes():
    frame = pd.DataFrame({"lb": [0.0, 0, 4], "ub": [1.0, 5, 5], "frozen": [False, True, False]})
    result = lj.minimize(
        squared_distance_to_three, frame.lb, bounds=frame[["lb", "ub"]], frozen=frame.frozen
    )
    assert_allclose(result.x, [1, 0, 4])


def test_args_accept_array_likes_as_arrays_or_by_label():
    frame = pd.DataFrame({"u": [1.0, 1, 1, 1], "t": [0.0, 1, 2, 4]})
    y = 2 + 3 * frame.t
    result = lj.minimize(lambda w, a, y: jnp.sum((a @ w - y) ** 2), np.zeros(2), (frame, y))
    assert_allclose(result.x, [2, 3], rtol=1e-6)
    result = lj.minimize(lambda w, frame: (w - frame["t"].std()) ** 2, 0.0, frame)
    assert_allclose(result.x, np.std([0, 1, 2, 4], ddof=1))


def test_many_leaves_support_batching_and_differentiation():
    targets = [jnp.arange(1.0 + i % 2) + i for i in range(MAX_PLAIN_LEAF_COUNT + 1)]

    def solve(scale):
        fun = lambda x: sum(jnp.sum((a - scale * b) ** 2) for a, b in zip(x, targets, strict=True))
        return jnp.concatenate(lj.minimize(fun, [0 * target for target in targets]).x)

    jacobians = jax.jit(jax.vmap(jax.jacrev(solve)))(jnp.array([1.0, 2.0]))
    assert_allclose(jacobians, [np.concatenate(targets)] * 2, atol=1e-9)
