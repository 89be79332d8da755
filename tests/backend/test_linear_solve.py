"""Linear systems, below and above the size threshold for LAPACK."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lbfgs_jax as lj
from lbfgs_jax.backend.linear_solve import invert, solve, solve_indefinite
from tests.problems import make_spd_matrix, rosenbrock


@pytest.mark.parametrize("n", [1, 2, 32, 33])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 1e-3)])
def test_solve_matches_numpy_under_diagonal_scaling(n, dtype, tolerance):
    rng = np.random.default_rng(n)
    matrix, rhs, scales = make_spd_matrix(n, 100), rng.normal(size=n), 10 ** rng.uniform(-8, 8, n)
    scaled = (np.outer(scales, scales) * matrix).astype(dtype)

    actual = jax.jit(solve)(scaled, (scales * rhs).astype(dtype))
    assert actual.dtype == dtype
    assert_allclose(scales * actual, np.linalg.solve(matrix, rhs), atol=tolerance)
    inverse = np.outer(scales, scales) * jax.jit(invert)(scaled)
    assert_allclose(inverse, np.linalg.inv(matrix), atol=tolerance)


@pytest.mark.parametrize("n", [3, 33])
@pytest.mark.parametrize("entry", [-1.0, 0.0, np.nan])
def test_solve_returns_nan_unless_positive_definite(n, entry):
    for k in (0, n - 1):
        matrix = np.diag(np.where(np.arange(n) == k, entry, 1))
        assert np.isnan(jax.jit(solve)(matrix, np.ones(n))).all()


def test_small_bounded_solve_lowers_without_custom_call():
    bounded = jax.jit(lambda x: lj.minimize(rosenbrock, x, bounds=(-2, 0.8)).x)
    assert "custom_call" not in bounded.lower(np.zeros(4)).as_text()


@pytest.mark.parametrize("size", [2, 20, 40])
def test_solve_indefinite_pivots_past_a_zero_diagonal(size):
    rng = np.random.default_rng(size)
    matrix, right = rng.normal(size=(size, size)) * (1 - np.eye(size)), rng.normal(size=(size, 3))
    solution = jax.jit(solve_indefinite)(matrix, right)
    assert_allclose(solution, np.linalg.solve(matrix, right), atol=1e-10)
