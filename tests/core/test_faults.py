"""Failure modes reported for other quasi-Newton libraries, tested on every method.

Compilation dominates the run time, so most cases use `ask` and `tell` with two float64 variables
and share one executable per method. Cases that compile separately use `representative_method`.
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lbfgs_jax as lj
from lbfgs_jax import Status
from tests.helpers import minimize_without_warnings, record_evaluations
from tests.problems import ROSENBROCK_2D_X0, rosenbrock_2d

METHODS = {
    "lbfgs": "lbfgs",
    "backtracking": lj.LBFGS(scaling="scalar", line_search=lj.Backtracking()),
    "auto": "auto",
    "bfgs": "bfgs",
    "cholesky": lj.BFGS(form="cholesky"),
    "broyden": "broyden",
    "dfp": "dfp",
    "sr1": "sr1",
    "trust region": lj.LBFGS(line_search=lj.TrustRegion()),
}


@pytest.fixture(params=METHODS.values(), ids=METHODS)
def method(request):
    return request.param


@pytest.fixture(params=["lbfgs", "auto", "sr1"])
def representative_method(request):
    """One method per category: limited-memory, dense and trust-region."""
    return request.param


def run_ask_tell(fun, x0, *args, **options):
    result, _, _ = record_evaluations(lambda x: fun(x, *args), np.array(x0), maxfun=3000, **options)
    return result


def solve_successfully(fun, x0, *args, **options):
    result = run_ask_tell(fun, x0, *args, **options)
    assert result.success, result
    return result


def test_solver_recovers_from_trial_outside_domain(method):
    result = solve_successfully(
        lambda x: x[0] - 0.01 * jnp.log(x[0]), [0.5, 0.0], method=method, gtol=1e-9
    )
    assert_allclose(result.x, [0.01, 0], atol=1e-9)
    assert_allclose(result.fun, 0.0560517018599)


@pytest.mark.parametrize(
    ("fun", "x0"),
    [
        (lambda x: jnp.sum(x**2) + jnp.nan, [2.0, -1.0]),
        (lambda x: jnp.sqrt(jnp.sum(x**2)) + (x[0] - 3) ** 2, [0.0, 0.0]),
        (lambda x: jnp.sum(jnp.exp(-x)), [np.inf, 1.0]),
    ],
    ids=["value", "gradient", "x0"],
)
def test_solver_reports_non_finite_x0_value_or_gradient(method, fun, x0):
    result = run_ask_tell(fun, x0, method=method)
    assert (result.status, result.nit, result.nfev) == (Status.NON_FINITE, 0, 1)
    assert_array_equal(result.x, x0)


def test_solver_returns_finite_point_for_unbounded_objective(method):
    fun = lambda x, a, b: -x[0] + a * x[1] ** 2 - b * x[0] ** 2
    for args in [(1.0, 0.0), (0.0, 0.0), (1.0, 1.0)]:
        result = run_ask_tell(fun, [0.0, 1.0], *args, method=method)
        assert result.status == Status.UNBOUNDED
        assert np.isfinite([*result.x, result.fun]).all()


def test_minimize_reports_logarithmically_unbounded_objective():
    assert (
        minimize_without_warnings(lambda x: -jnp.log(x), 1.0, method="lbfgs").status
        == Status.UNBOUNDED
    )


def test_solver_is_invariant_to_objective_scale(method):
    fun = lambda x, scale: scale * rosenbrock_2d(x)
    unscaled, *scaled_results = (
        solve_successfully(fun, ROSENBROCK_2D_X0, scale, method=method, gtol=1e-9 * scale)
        for scale in (1.0, 1e-14, 1e12, 1e-200, 1e200)
    )
    for result in scaled_results:
        assert_allclose(result.x, [2, 4], atol=1e-6)
        assert abs(result.nit - unscaled.nit) <= 0.15 * unscaled.nit


def test_solver_handles_negative_curvature(method):
    result = solve_successfully(
        lambda x: x[0] ** 4 / 4 - x[0] ** 2 / 2, [0.1, 0.0], method=method, gtol=1e-9
    )
    assert_allclose(abs(result.x), [1, 0], atol=1e-6)


def test_solver_converges_with_large_constant_offset(method):
    result = solve_successfully(
        lambda x: 1e9 + rosenbrock_2d(x), ROSENBROCK_2D_X0, method=method, gtol=1e-6
    )
    assert result.status == Status.GTOL
    assert_allclose(result.x, [2, 4], atol=1e-4)


def test_solver_converges_from_large_initial_gradient(method):
    fun = lambda x: jnp.exp(x[0]) - 4 * x[0] + (x[1] - 1) ** 2
    assert_allclose(
        solve_successfully(fun, [30.0, 0.0], method=method).x, [np.log(4), 1], atol=1e-6
    )


def test_solver_reports_success_at_minimum_with_zero_gtol(method):
    fun = lambda x: jnp.sum(jnp.cosh(x - 1)) - 7
    result = solve_successfully(fun, [3.0, -2.0], method=method, gtol=0, ftol=1e-10)
    assert_allclose(result.x, 1, atol=1e-4)
    assert_allclose(result.fun, -5, atol=1e-8)


def test_minimize_reports_success_at_float32_resolution(representative_method):
    fun = lambda x: 100 + jnp.sum(jnp.arange(1, 6) * (x - 0.3) ** 2)
    assert_allclose(
        lj.minimize(fun, jnp.zeros(5, "float32"), method=representative_method).x, 0.3, atol=1e-5
    )


def test_solver_returns_best_point_at_maxfun(method):
    for maxfun in range(1, 16):
        result, _, values = record_evaluations(
            rosenbrock_2d, ROSENBROCK_2D_X0, method=method, maxfun=maxfun
        )
        assert (result.status, result.nfev, len(values)) == (Status.MAXFUN, maxfun, maxfun)
        assert result.fun == values.min()
        chex.assert_trees_all_close(
            (result.fun, result.jac), jax.value_and_grad(rosenbrock_2d)(result.x), rtol=1e-10
        )


def test_minimize_reports_maxiter_under_jit(representative_method):
    result = jax.jit(
        lambda x: lj.minimize(rosenbrock_2d, x, method=representative_method, maxiter=3)
    )(ROSENBROCK_2D_X0)
    assert (result.nit, result.status, result.success) == (3, Status.MAXITER, False)


def test_solver_returns_best_point_after_failed_line_search(method):
    result = run_ask_tell(lambda x: jnp.abs(x[0] - 0.3), [2.0, 0.0], method=method)
    assert result.fun == abs(result.x[0] - 0.3) < 1e-6


def test_solver_reports_no_false_success_at_nondifferentiable_point(method):
    fun = lambda x: 10 * jnp.abs(x[0] - x[1] ** 2) + (x[1] - 3) ** 2
    result = run_ask_tell(fun, [1.0, -1.0], method=method)
    assert not result.success or np.allclose(result.x, [9, 3], atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_step_preserves_state_dtypes(representative_method, dtype):
    solver = lj.Solver(lambda x: jnp.sum((x - 1.5) ** 2), method=representative_method)
    initial_state = solver.init(jnp.zeros(3, dtype))
    final_state, _ = jax.lax.scan(
        lambda state, _: (solver.step(state), None), initial_state, length=10
    )
    assert jax.tree.leaves(jax.tree.map(jax.typeof, initial_state)) == jax.tree.leaves(
        jax.tree.map(jax.typeof, final_state)
    )
    assert final_state.x.dtype == final_state.jac.dtype == dtype
    assert_allclose(final_state.x.astype(float), 1.5, rtol=float(jnp.finfo(dtype).eps))
    assert final_state.status == Status.CONVERGED


def test_minimize_supports_float64_value_with_float32_variables(representative_method):
    fun = lambda x: jnp.sum((x.astype(jnp.float64) - 1.5) ** 2)
    result = lj.minimize(fun, jnp.zeros(3, "float32"), method=representative_method)
    assert result.x.dtype == "float32"
    assert_allclose(result.x, 1.5)


def test_minimize_supports_complex_variables(representative_method):
    fun = lambda z: jnp.sum(jnp.abs(z - jnp.array([1, 1j])) ** 2)
    result = lj.minimize(fun, jnp.zeros(2, complex), method=representative_method, gtol=1e-9)
    assert_allclose(result.x, [1, 1j], atol=1e-9)
    assert result.fun.dtype == "float64"


def test_minimize_under_vmap_solves_problems_independently(representative_method, capfd):
    fun = lambda x, a: (x[0] - a) ** 2 + 30 * (x[1] - x[0] ** 2) ** 2
    solve = lambda a: lj.minimize(fun, jnp.zeros(2), a, method=representative_method, gtol=1e-9)
    result = jax.vmap(solve)(jnp.array([0, 2, np.nan]))
    assert_array_equal(result.status, [Status.GTOL, Status.GTOL, Status.NON_FINITE])
    assert_array_equal(result.nit[::2], 0)
    assert_allclose(result.x, [[0, 0], [2, 4], [0, 0]], atol=1e-6)
    assert "NaN" in result.message[2]
    assert capfd.readouterr() == ("", "")


def test_minimize_supports_model_pytree_with_args_and_aux(representative_method):
    fun = lambda p, t: (jnp.sum((p["act"](p["w"]) - t) ** 2) + (p["b"] + 1) ** 2, p["b"])
    x0 = {"w": jnp.zeros((2, 2)), "b": jnp.array(0.0), "act": jnp.sinh}
    result = lj.minimize(fun, x0, 0.75, method=representative_method, has_aux=True, gtol=1e-9)
    assert_allclose(result.x["w"], np.log(2), atol=1e-6)
    assert result.aux == result.x["b"] == pytest.approx(-1)
    assert result.x["act"] is jnp.sinh


def test_solver_reports_line_search_failure_for_negated_gradient(method):
    fun = lambda x: 2 * jax.lax.stop_gradient(x @ x) - x @ x
    result = run_ask_tell(fun, [1.0, 2.0], method=method)
    assert result.status == Status.LINE_SEARCH_FAILED
    assert_allclose([*result.x, result.fun], [1, 2, 5], rtol=1e-12)
    assert result.nfev < 200


def test_minimize_reports_line_search_failure_for_negated_user_gradient(representative_method):
    fun = lambda x: (jnp.sum(x**2), -2 * x)
    result = minimize_without_warnings(
        fun, [1.0, 2.0], method=representative_method, value_and_grad=True
    )
    assert result.status == Status.LINE_SEARCH_FAILED
    assert_allclose([*result.x, result.fun], [1, 2, 5], rtol=1e-12)
    assert result.nfev < 200
