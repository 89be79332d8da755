"""The L-BFGS two-loop recursion, compared with the dense BFGS recursion."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lbfgs_jax as lj
from lbfgs_jax.optax import scale_by_lbfgs
from tests.helpers import (
    collect_states,
    compute_bfgs_inverse,
    compute_secant_pairs,
    minimize_without_warnings,
)
from tests.problems import PROBLEMS, make_spd_matrix, rosenbrock

X0 = np.linspace(-1.2, 1.0, 8)
PRECONDITIONER = make_spd_matrix(8, 10)


def compute_initial_inverse(scaling, pairs, first_gradient):
    s, y = pairs[-1]
    if scaling == "none":
        return np.eye(8)
    if scaling != "diagonal":
        matrix = PRECONDITIONER if scaling == "preconditioned" else np.eye(8)
        return matrix * (s @ y) / (y @ matrix @ y)
    diagonal = np.ones(8)
    for s, y in pairs:  # Derived from the diagonal of the BFGS update of a rescaled diagonal B.
        b = np.diag(y @ (diagonal * y) / (s @ y) / diagonal)
        updated = b + np.outer(y, y) / (s @ y) - np.outer(b @ s, b @ s) / (s @ b @ s)
        relative_decrease = 1 - np.diag(updated) / np.diag(b)
        diagonal = np.exp(8 * np.arctanh(relative_decrease / 2)) / np.diag(b)
    return np.diag(diagonal)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 2e-3)])
@pytest.mark.parametrize("scaling", ["scalar", "diagonal", "none", "preconditioned"])
def test_lbfgs_direction_matches_dense_recursion_after_history_wraps(scaling, dtype, tolerance):
    options = {"scaling": scaling}
    if scaling == "preconditioned":
        options = {"preconditioner": lambda v: PRECONDITIONER @ v}
    solver = lj.Solver(rosenbrock, method=lj.LBFGS(memory=3, **options), maxiter=12)
    states = collect_states(solver, X0.astype(dtype))
    for k in range(1, 12):
        pairs = compute_secant_pairs(states[: k + 1])
        h = compute_bfgs_inverse(compute_initial_inverse(scaling, pairs, states[0].jac), pairs[-3:])
        expected = -h @ states[k].jac
        direction = solver.ask(states[k]) - states[k].x
        assert_allclose(direction, expected, atol=tolerance * abs(expected).max())
        if k in (2, 11):
            hess_inv = solver.result(states[k]).hess_inv
            assert_allclose(hess_inv.todense(), h, atol=tolerance * abs(h).max())
            assert_allclose(hess_inv.diagonal(), np.diag(h), atol=tolerance * abs(h).max())


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32 - 1), st.integers(2, 12), st.floats(-30, 30))
def test_scale_by_lbfgs_matches_dense_recursion(seed, point_count, exponent):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(point_count, 8))
    gradients = 10**exponent * points @ make_spd_matrix(8, 100, seed)
    optimizer = scale_by_lbfgs(memory_size=4)
    state = optimizer.init(points[0])
    for x, g in zip(points, gradients, strict=True):
        product, state = optimizer.update(g, state, x)
    pairs = list(zip(np.diff(points, axis=0), np.diff(gradients, axis=0), strict=True))
    expected = (
        compute_bfgs_inverse(compute_initial_inverse("scalar", pairs, None), pairs[-4:])
        @ gradients[-1]
    )
    assert_allclose(product, expected, atol=1e-9 * abs(expected).max())


def test_damping_matches_powell_formula():
    fun = lambda x: jnp.sum(x**4 / 4 - x**2 / 2) + 0.1 * x[0] * x[1]
    method = lj.LBFGS(scaling="none", line_search=lj.Backtracking())
    solver = lj.Solver(fun, method=method, maxiter=5)
    states, h, damped_count = collect_states(solver, np.array([0.01, 0.03, -0.02])), np.eye(3), 0
    for s, y in compute_secant_pairs(states):
        bs = np.linalg.solve(h, s)
        theta = min(1, 0.8 * (s @ bs) / (s @ bs - s @ y)) if s @ y < s @ bs else 1
        damped_count += theta < 1
        h = compute_bfgs_inverse(h, [(s, theta * y + (1 - theta) * bs)])
    assert damped_count >= 2
    assert_allclose(solver.result(states[-1]).hess_inv.todense(), h, rtol=1e-8)


def test_lbfgs_without_damping_skips_negative_curvature_pairs():
    method = lj.LBFGS(scaling="none", line_search=lj.Backtracking(), damping=False)
    result = minimize_without_warnings(
        lambda x: jnp.sum(x**4 / 4 - x**2 / 2), [0.01], method=method, maxiter=2
    )
    assert result.hess_inv.todense() == 1


def test_exact_preconditioner_converges_in_one_step():
    matrix = make_spd_matrix(8, 1e6)
    method = lj.LBFGS(preconditioner=lambda v: jnp.linalg.solve(matrix, v))
    assert lj.minimize(lambda x: x @ matrix @ x / 2, X0, method=method, gtol=1e-9).nfev == 2


@pytest.mark.parametrize("scale", [1.0, 1e-50, 1e50])
def test_float32_history_reaches_float64_accuracy(scale):
    problem = PROBLEMS["quadratic"]
    fun = lambda x, scale: scale * problem.fun(x)
    float64_result, float32_result = (
        lj.minimize(fun, problem.x0, scale, method=lj.LBFGS(history_dtype=d), gtol=1e-14 * scale)
        for d in ("float64", "float32")
    )
    assert_allclose(float32_result.x, problem.solution, atol=1e-10)
    assert float32_result.nfev < 1.25 * float64_result.nfev


# The verification of the default termination has vectors of its own.
@pytest.mark.parametrize(("gtol", "vector_count"), [(1e-6, 12), (None, 21)])
@pytest.mark.parametrize("entry_point", ["minimize", "step"])
def test_history_buffer_is_updated_in_place(entry_point, gtol, vector_count):
    n, method = 50_000, lj.LBFGS(memory=30, history_dtype="float64")

    def solve(x0):
        if entry_point == "minimize":
            return lj.minimize(rosenbrock, x0, method=method, gtol=gtol).x
        solver = lj.Solver(rosenbrock, method=method, gtol=gtol)
        return jax.lax.while_loop(lambda state: ~state.done, solver.step, solver.init(x0)).x

    compiled = jax.jit(solve).lower(jnp.zeros(n)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < (2 * 30 + vector_count) * 8 * n
    loop_hlo = compiled.as_text().split("\nENTRY")[0]
    assert re.search(rf"f64\[30,{n}\]\S* dynamic-update-slice\(", loop_hlo)
    assert not re.search(rf"f64\[30,{n}\]\S* copy\(", loop_hlo)
