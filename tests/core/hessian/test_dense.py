"""Dense Hessian updates and the trust region, compared with NumPy reference recursions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import lbfgs_jax as lj
from lbfgs_jax import Status
from tests.helpers import (
    collect_states,
    compute_bfgs_inverse,
    compute_secant_pairs,
    minimize_without_warnings,
    record_evaluations,
)
from tests.problems import ROSENBROCK_2D_X0, make_spd_matrix, rosenbrock, rosenbrock_2d

X0 = np.linspace(-1.2, 1.0, 4)
MATRIX = make_spd_matrix(4, 100)
IDENTITY = np.eye(4)

METHODS = {
    "bfgs": lj.BFGS(),
    "diagonal": lj.BFGS(scaling="diagonal"),
    "cholesky": lj.BFGS(form="cholesky"),
    "broyden": lj.Broyden(),
    "dfp": lj.DFP(),
    "sr1": lj.SR1(),
}


@functools.cache
def collect_pairs_and_results(method):
    """Return the first 8 secant pairs of a solve, and the result after each pair."""
    solver = lj.Solver(method=method)
    value_and_grad, states = jax.jit(jax.value_and_grad(rosenbrock)), [solver.init(X0)]
    while states[-1].nit < 8:
        states.append(solver.tell(states[-1], *value_and_grad(solver.ask(states[-1]))))
    states = [next(state for state in states[1:] if state.nit == k) for k in range(9)]
    return compute_secant_pairs(states), [solver.result(state) for state in states[1:]]


def assert_matches(operator, matrix):
    assert_allclose(operator.todense(), matrix, atol=1e-8 * abs(matrix).max())


def compute_initial_inverse(s, y):
    return IDENTITY * (s @ y) / (y @ y)


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_dense_update_satisfies_secant_equation(method):
    pairs, results = collect_pairs_and_results(method)
    # After the initial rescaling, SR1 skips the update for the first pair.
    for (s, y), result in list(zip(pairs, results, strict=True))[method == lj.SR1() :]:
        b, h = result.hess.todense(), result.hess_inv.todense()
        assert_allclose(b @ s, y, atol=1e-8 * abs(y).max())
        assert_allclose(h @ y, s, atol=1e-8 * abs(s).max())
        assert_allclose(b @ h, IDENTITY, atol=1e-8)
        assert_allclose(b, b.T, atol=1e-10 * abs(b).max())


@pytest.mark.parametrize("name", ["bfgs", "cholesky"])
def test_bfgs_matches_self_scaled_recursion(name):
    pairs, results = collect_pairs_and_results(METHODS[name])
    h, factors = compute_initial_inverse(*pairs[0]), []
    for (s, y), result in zip(pairs, results, strict=True):
        factors.append(max(1, s @ np.linalg.solve(h, s) / (s @ y)) if factors else 1)
        h = compute_bfgs_inverse(factors[-1] * h, [(s, y)])
        assert_matches(result.hess_inv, h)
    assert max(factors) > 1.1


def test_diagonal_scaling_applies_to_all_pairs():
    pairs, results = collect_pairs_and_results(lj.BFGS(scaling="diagonal", self_scaling=False))
    _, lbfgs_results = collect_pairs_and_results(lj.LBFGS(memory=20))
    for k, result in enumerate(results):
        diagonal = result.state.iteration.hessian.matrix.diagonal
        assert_allclose(diagonal, lbfgs_results[k].state.iteration.hessian.diagonal[0], rtol=1e-8)
        h = compute_bfgs_inverse(np.diag(diagonal), pairs[: k + 1])
        assert_matches(result.hess_inv, h)
        assert_allclose(result.hess_inv.diagonal(), np.diag(h), rtol=1e-8)
    assert max(diagonal) > 1.5 * min(diagonal)


def test_diagonal_scaling_reduces_evaluations_on_badly_scaled_problem():
    scales, matrix = np.geomspace(1e-2, 1e2, 20), make_spd_matrix(20, 100)
    fun = lambda x, scales: (x * scales - 1) @ matrix @ (x * scales - 1)
    # Rounding moves a single count by 5%, and differs between processors.
    variants, x0s = scales * (1 + 1e-9 * np.arange(32))[:, None], np.zeros((32, 20))
    auto_result, bfgs_result = (
        lj.minimize_batch(fun, x0s, variants, method=m) for m in ("auto", "bfgs")
    )
    assert_allclose(auto_result.x * variants, 1, atol=1e-5)
    assert 1.5 * auto_result.nfev.mean() < bfgs_result.nfev.mean()


def test_warm_start_handles_rescaled_objective():
    matrix = make_spd_matrix(20, 1e3)
    fun = lambda x, center, factor: factor * (x - center) @ matrix @ (x - center)
    cold = lj.minimize(fun, np.zeros(20), (np.ones(20), 1.0))
    warm = lj.minimize(fun, cold.x, (np.arange(20.0), 1e-4), warm_start=cold)
    assert_allclose(warm.x, np.arange(20), atol=1e-4)
    assert warm.nfev < cold.nfev


def test_diagonal_scaling_stays_finite_at_vanishing_curvature():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(200, 20))
    separable = features * np.sign(features @ rng.normal(size=20))[:, None]
    result = minimize_without_warnings(
        lambda x: jnp.sum(jnp.logaddexp(0, -separable @ x)), np.zeros(20)
    )
    assert np.isfinite(result.state.iteration.hessian.matrix.diagonal).all()


def test_diagonal_scaling_rejects_cholesky_form():
    with pytest.raises(ValueError, match="cannot be combined with form="):
        lj.BFGS(scaling="diagonal", form="cholesky")


def test_dfp_equals_bfgs_with_s_and_y_exchanged():
    pairs, results = collect_pairs_and_results(lj.DFP(self_scaling=False))
    b = compute_bfgs_inverse(
        np.linalg.inv(compute_initial_inverse(*pairs[0])), [(y, s) for s, y in pairs]
    )
    assert_matches(results[-1].hess, b)


def test_sr1_matches_reference_recursion():
    pairs, results = collect_pairs_and_results(lj.SR1())
    b = np.array(results[0].hess.todense())
    for s, y in pairs[1:]:
        r = y - b @ s
        b += np.outer(r, r) / (r @ s)
    assert_matches(results[-1].hess, b)


@pytest.mark.parametrize(
    "method",
    [
        lj.BFGS(self_scaling=False, hess_inv0=IDENTITY),
        lj.BFGS(self_scaling=False, form="cholesky", hess0=IDENTITY),
        lj.BFGS(self_scaling=False, scaling="diagonal", hess0=IDENTITY),
    ],
    ids=["inverse", "cholesky", "diagonal"],
)
def test_bfgs_matches_lbfgs_with_full_history(method):
    lbfgs = lj.LBFGS(memory=20, scaling="none")
    dense_run, lbfgs_run = (
        record_evaluations(rosenbrock, X0, method=m, maxiter=12) for m in (method, lbfgs)
    )
    assert_allclose(dense_run[1], lbfgs_run[1], atol=1e-8)


@pytest.mark.parametrize("method_class", [lj.BFGS, lj.DFP])
def test_exact_line_search_solves_quadratic_in_n_iterations(method_class):
    method = method_class(self_scaling=False, line_search=lj.Exact())
    result, _, _ = record_evaluations(lambda x: x @ MATRIX @ x / 2, X0, method=method, gtol=1e-10)
    assert (result.status, result.nit) == (Status.GTOL, 4)
    assert_matches(result.hess, MATRIX)


@pytest.mark.parametrize(
    "method",
    [
        lj.BFGS(self_scaling=False, hess_inv0=np.linalg.inv(MATRIX)),
        lj.BFGS(self_scaling=False, form="cholesky", hess0=MATRIX),
        lj.SR1(hess0=MATRIX),
    ],
    ids=["inverse", "cholesky", "sr1"],
)
def test_exact_initial_hessian_gives_newton_step(method):
    solver, error = lj.Solver(method=method), np.array([0.1, -0.2, 0.3, 0.1])
    state = solver.tell(solver.init(X0), error @ MATRIX @ error / 2, MATRIX @ error)
    assert_allclose(solver.ask(state), X0 - error)


@pytest.mark.parametrize(
    ("method_class", "options", "message"),
    [
        (lj.BFGS, {"hess0": np.eye(3)}, r"hess0 must have shape \(4, 4\)"),
        (lj.SR1, {"hess0": np.ones(4)}, "jnp.diag"),
        (lj.BFGS, {"hess0": -MATRIX}, "hess0 must be positive definite"),
        (lj.DFP, {"hess_inv0": 0 * MATRIX}, "hess_inv0 must be positive definite"),
        (lj.SR1, {"hess0": np.triu(MATRIX)}, "symmetric"),
        (lj.Broyden, {"hess0": np.nan * MATRIX}, "finite"),
        (lj.BFGS, {"hess0": MATRIX, "hess_inv0": MATRIX}, "not both"),
    ],
)
def test_dense_method_rejects_invalid_initial_hessian(method_class, options, message):
    with pytest.raises(ValueError, match=message):
        lj.minimize(rosenbrock, X0, method=method_class(**options))


def test_traced_indefinite_initial_hessian_reports_invalid_input():
    solve = lambda b: lj.minimize(rosenbrock, X0, method=lj.BFGS(form="cholesky", hess0=b))
    result = jax.vmap(solve)(np.stack([MATRIX, MATRIX - 0.1 * IDENTITY]))
    assert_array_equal(result.status, [Status.CONVERGED, Status.INVALID_INPUT])
    assert_allclose(result.x, [np.ones(4), X0], atol=1e-6)


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_dense_method_rejects_matrix_exceeding_memory(method):
    with pytest.raises(MemoryError, match=r'1,000,000 variables needs .* GiB.*"lbfgs"'):
        lj.minimize(jnp.sum, np.zeros(10**6), method=method)


def test_sr1_escapes_saddle_point_with_indefinite_hessian():
    fun = lambda x: jnp.sum(x[:2] ** 2) + jnp.sum((x[2:] ** 2 - 1) ** 2)
    method = lj.SR1(hess0=np.diag([2.0, 2.0, -4.0, -4.0]))
    result, _, values = record_evaluations(fun, np.array([1, -1, 1e-6, -1e-6]), method=method)
    assert result.success
    assert_allclose(result.x, [0, 0, 1, -1], atol=1e-6)
    assert len(values) < 60


TRUST_REGION_METHODS = {"sr1": lj.SR1(), "bfgs": lj.BFGS(line_search=lj.TrustRegion())}
SCALES = np.float32([1e-7, 1e7])


def huber(r):
    return jnp.sum(jnp.where(abs(r) < 1, r**2 / 2, abs(r) - 0.5))


@pytest.mark.parametrize("method", TRUST_REGION_METHODS.values(), ids=TRUST_REGION_METHODS)
@pytest.mark.parametrize(
    ("fun", "x0", "solution", "maxfun"),
    [
        (lambda x: jnp.sum((x - 1) ** 2), [1e-20, 1e-25], [1, 1], 100),
        (lambda x: jnp.sum((x - 1e12) ** 2), [0, 0], [1e12, 1e12], 30),
        (lambda x: huber(x - 1e5), [0, 7], [1e5, 1e5], 100),
        (lambda x: rosenbrock_2d(SCALES * x), ROSENBROCK_2D_X0 / SCALES, [2, 4] / SCALES, 200),
    ],
    ids=["small x0", "distant minimum", "zero curvature", "badly scaled"],
)
def test_trust_region_adapts_to_problem_scale(method, fun, x0, solution, maxfun):
    result, _, _ = record_evaluations(fun, np.float32(x0), method=method, maxfun=maxfun)
    assert result.success
    assert_allclose(result.x, solution, rtol=1e-4)


@pytest.mark.parametrize("method", TRUST_REGION_METHODS.values(), ids=TRUST_REGION_METHODS)
def test_trust_region_solves_rosenbrock_from_distant_x0(method):
    result, _, _ = record_evaluations(
        rosenbrock_2d, np.array([-150.0, 5000]), method=method, maxfun=800
    )
    assert result.success
    assert_allclose(result.x, [2, 4], rtol=1e-6)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.sampled_from(list(METHODS)), st.integers(0, 2**31), st.floats(-30, 30))
def test_dense_method_solves_convex_quadratic(name, seed, exponent):
    matrix = 10**exponent * make_spd_matrix(4, 1e4, seed)
    solution = np.random.default_rng(seed).normal(size=4)
    solver = lj.Solver(method=METHODS[name])
    state = solver.init(X0)
    while not state.done:
        error = np.asarray(solver.ask(state)) - solution
        state = solver.tell(state, error @ matrix @ error / 2, matrix @ error)
    assert state.status == Status.CONVERGED
    assert_allclose(state.x, solution, atol=1e-5)


@pytest.mark.parametrize(
    "method",
    [lj.Broyden(), lj.BFGS(form="cholesky", line_search=lj.TrustRegion())],
    ids=["broyden", "cholesky in a trust region"],
)
def test_step_supports_float32_pytree(method):
    fun = lambda p: rosenbrock(jnp.append(p["a"], p["b"]))
    x0 = {"a": jnp.float32(-1.2), "b": jnp.zeros((3, 1), "float32")}
    final_state = collect_states(lj.Solver(fun, method=method), x0)[-1]
    assert final_state.status == Status.CONVERGED
    assert final_state.x["b"].dtype == final_state.iteration.hessian.matrix.dtype == "float32"
    assert_allclose(np.append(final_state.x["a"], final_state.x["b"]), 1, atol=1e-4)
