"""`Operator.sqrt_matvec`, compared with the dense NumPy recursion."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lbfgs_jax as lj
from tests.helpers import compute_bfgs_inverse
from tests.problems import make_spd_matrix

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("size", [3, 20])
def test_sqrt_matvec_factors_limited_memory_matrix(size):
    scales = np.geomspace(1e-6, 1e6, size)
    s = RNG.normal(size=(4, size))
    s[1] = s[0]  # The history is rank-deficient.
    s, y = s * scales, s @ make_spd_matrix(size, 100) / scales
    expected = compute_bfgs_inverse(np.diag(scales**2), zip(s, y, strict=True))
    expected /= np.outer(scales, scales)
    hessian = lj.compact_hessian(s, y, scales**2)
    root = hessian.inverse().sqrt_matvec(np.eye(size)) / scales[:, None]
    assert_allclose(root @ root.T, expected, atol=1e-11)
    root = hessian.sqrt_matvec(np.eye(size)) * scales[:, None]
    assert_allclose(root @ root.T @ expected, np.eye(size), atol=1e-10)


@pytest.mark.parametrize("method", ["auto", "lbfgs", "bfgs"])
def test_sqrt_matvec_supports_pytree_frozen_and_maximize(method):
    matrix = make_spd_matrix(5, 30)
    flatten = lambda p: jnp.append(p["a"], p["b"])
    x0, frozen = {"a": np.arange(1.0, 5), "b": 1.0}, {"a": np.arange(4) == 1, "b": False}
    fun = lambda p: -flatten(p) @ matrix @ flatten(p)
    hess_inv = lj.maximize(fun, x0, method=method, frozen=frozen).hess_inv
    root = jax.vmap(flatten)(
        jax.vmap(hess_inv.sqrt_matvec)({"a": np.eye(5)[:, :4], "b": np.eye(5)[:, 4]})
    ).T
    assert_allclose(root @ root.T, -hess_inv.todense(), atol=1e-10)
    assert_array_equal(root[1], 0)


def test_sqrt_matvec_forms_no_dense_matrix():
    s = jax.ShapeDtypeStruct((5, 100_003), np.float32)
    jaxpr = jax.make_jaxpr(lambda s: lj.compact_hessian(s, s).inverse().sqrt_matvec(s[0]))(s)
    assert re.search(r"\[10,100003\]", str(jaxpr))
    assert "100003,100003" not in str(jaxpr)


def test_sqrt_matvec_is_nan_for_indefinite_matrix():
    solver = lj.Solver(jnp.sum, method=lj.SR1(hess0=np.diag([1.0, -1.0])))
    assert np.isnan(solver.result(solver.init(np.ones(2))).hess.sqrt_matvec(np.ones(2))).all()


def test_sqrt_matvec_factors_default_approximation_of_long_solve():
    curvatures = np.geomspace(1, 1e3, 400)
    fun = lambda x: jnp.sum(curvatures * x**2) + jnp.sum(jnp.diff(x) ** 2) * 1e4
    hess_inv = lj.minimize(fun, RNG.normal(size=400), gtol=1e-6).hess_inv
    root, expected = hess_inv.sqrt_matvec(np.eye(400)), hess_inv.todense()
    assert_allclose(root @ root.T, expected, atol=1e-6 * np.max(expected))
