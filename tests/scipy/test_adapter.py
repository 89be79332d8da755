"""`lbfgs_jax.scipy`, called through `scipy.optimize` and compared with SciPy's methods."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import Bounds, OptimizeWarning, basinhopping, minimize, rosen, rosen_der

import lbfgs_jax as lj
from lbfgs_jax.backend import xp
from lbfgs_jax.scipy import bfgs, compiled_ask_tell, lbfgsb
from tests.problems import rosenbrock_2d
from tests.scipy.helpers import record_calls

X0 = [-1.2, 1]
GRADIENTS = {
    "callable": (rosen, rosen_der),
    "joint": (lambda x: (rosen(x), rosen_der(x)), True),
    "finite differences": (rosen, None),
}


@pytest.mark.parametrize(("fun", "jac"), GRADIENTS.values(), ids=GRADIENTS)
def test_adapter_accepts_each_jac_format(method, fun, jac):
    fun, points = record_calls(fun)
    result = minimize(fun, X0, jac=jac, method=method)
    assert (result.success, result.status, result.nfev) == (True, 0, len(points))
    assert_allclose(result.x, 1, atol=1e-6)
    assert result.fun == rosen(result.x)
    assert set(result) == set(minimize(rosen, X0, method="L-BFGS-B"))


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        (((0.1, 0.3), (0.2, None)), [0.3, 1]),
        ([[0.1, 0.3], [0.2, 0.7]], [0.3, 0.7]),
        (np.array([[0.1, 0.3], [None, 0.7]]), [0.3, 0.7]),
        ([(np.array([0.1]), np.array(0.3)), (None, np.array([0.7]))], [0.3, 0.7]),
        ({"a": (0.1, 0.3), "b": (None, 0.7)}.values(), [0.3, 0.7]),
        ([(0.1, 0.3)], [0.3, 0.3]),
        (Bounds(0.1, 0.3), [0.3, 0.3]),
        (Bounds([None, 0.1], [0.3, None]), [0.3, 1]),
        ([(None, None), (-np.inf, np.inf)], [1, 1]),
        ([], [1, 1]),
    ],
)
def test_adapter_reads_every_sequence_of_bounds_as_pairs(bounds, expected):
    fun = lambda x: (np.sum((x - 1) ** 2), 2 * (x - 1))
    result = minimize(fun, [0, 0], jac=True, bounds=bounds, method=lbfgsb)
    assert_allclose(result.x, expected, rtol=1e-12)


@pytest.mark.parametrize(("scale", "constant"), [(1e-14, 0), (1e12, 0), (1, 1e4)])
def test_default_termination_is_scale_and_shift_invariant(scale, constant):
    result = minimize(lambda x: constant + scale * rosenbrock_2d(x), [-1.5, 0.5], method=lbfgsb)
    assert result.success
    assert_allclose(result.x, [2, 4], atol=1e-4)


def test_adapter_respects_limits_and_tolerances(method):
    solve = lambda **options: minimize(rosen, X0, method=method, options=options)
    result = solve(maxiter=3)
    assert (result.status, result.nit, result.success) == (1, 3, False)
    for maxfun in range(20, 24):
        result = solve(maxfun=maxfun)
        assert (result.status, result.nfev, result.fun) == (1, maxfun, rosen(result.x))
    assert np.abs(solve(gtol=1e-2).jac).max() <= 1e-2
    assert minimize(rosen, X0, method=method, tol=1e-3).nfev < solve().nfev


def test_adapter_reports_status_2_for_incorrect_gradient(method):
    result = minimize(lambda x: (x @ x, -2 * x), [1, 2], jac=True, method=method)
    assert (result.status, result.success) == (2, False)


def test_adapter_supports_both_callback_signatures(method):
    iterates = []
    result = minimize(rosen, X0, jac=rosen_der, method=method, callback=iterates.append)
    assert len(iterates) == result.nit
    assert_array_equal(iterates[-1], result.x)

    def stop_below_one(intermediate_result):
        if intermediate_result.fun < 1:
            raise StopIteration

    result = minimize(rosen, X0, jac=rosen_der, method=method, callback=stop_below_one)
    assert (result.status, result.success) == (99, False)
    assert 0.1 < result.fun < 1


def test_hess_inv_has_scipy_types():
    fun = lambda x: x[0] ** 2 + 5 * (x[1] - 1) ** 2
    dense = minimize(fun, [3, 3], method=bfgs, tol=1e-6).hess_inv
    assert_allclose(dense, np.diag([0.5, 0.1]), atol=0.1)
    operator = minimize(fun, [3, 3], method=lbfgsb, tol=1e-6).hess_inv
    assert_allclose(operator.matvec([1, 2]), operator.todense() @ [1, 2])


def test_adapter_uses_float64_without_x64_mode():
    with jax.enable_x64(False):
        result = minimize(rosen, X0, jac=rosen_der, method=lbfgsb, options={"gtol": 1e-11})
        assert not jax.config.jax_enable_x64
        assert result.hess_inv.todense().dtype == result.x.dtype == "float64"
    assert_allclose(result.x, 1, atol=1e-10)


def test_adapter_accepts_objective_that_mutates_x_and_returns_array():
    def fun(x, center):
        x -= center
        return np.array([x @ x])

    assert_allclose(minimize(fun, [0, 0], args=2.0, method=lbfgsb).x, 2, atol=1e-6)


def test_adapter_works_with_basinhopping():
    fun = lambda x: np.sum(x**2 - 3 * np.cos(2 * np.pi * x))
    options = {"method": lbfgsb}
    result = basinhopping(fun, [2.0, -2.0], 40, stepsize=1, minimizer_kwargs=options, rng=0)
    assert_allclose(result.x, 0, atol=1e-6)


def test_adapter_reports_unsupported_and_invalid_arguments(method):
    with pytest.raises(ValueError, match='"eq" or "ineq"'):
        minimize(rosen, X0, method=method, constraints={"type": "le", "fun": sum})
    with pytest.raises(ValueError, match=r"bounds on x\[1\] are \(3.0, 2.0\)"):
        minimize(rosen, X0, method=method, bounds=[(0, 1), (3, 2)])
    with pytest.raises(ValueError, match="each of the 2 variables"):
        minimize(rosen, X0, method=method, bounds=[(0, 1)] * 3)
    with pytest.raises(ValueError, match="pass jac=True"):
        minimize(GRADIENTS["joint"][0], X0, method=method)
    with pytest.warns(OptimizeWarning, match="Unknown solver options: maxitr"):
        minimize(rosen, X0, method=method, options={"maxitr": 3})


@jax.enable_x64(True)
def test_minimize_suggests_adapter_for_numpy_objective():
    fun = lambda x: (float(np.sum((np.asarray(x) - 2) ** 2)), 2 * (np.asarray(x) - 2))
    with pytest.raises(TypeError, match=r"lbfgs_jax\.scipy\.lbfgsb"):
        lj.minimize(fun, np.zeros(2), value_and_grad=True)
    assert_allclose(minimize(fun, np.zeros(2), jac=True, method=lbfgsb).x, 2)


@pytest.fixture(params=["host", "compiled"])
def executor(request, monkeypatch):
    """Keep a solve on the host, or move it to the compiled step after three evaluations."""
    compiled_ask_tell._get_cached_program.cache_clear()
    if request.param == "compiled":
        monkeypatch.setattr(compiled_ask_tell, "MAX_HOST_WORK", 3 * 2**19)


def test_adapter_calls_functions_under_callers_jax_settings(executor):
    settings = set()

    def record_settings(*_):
        settings.add(
            (jax.config.jax_enable_x64, np.geterr()["over"], isinstance(xp.zeros(1), jax.Array))
        )

    def compute_loss(x):
        record_settings()
        target = jax.random.normal(jax.random.key(0), (2,))
        # In 64-bit mode the draw changes, and the carry's dtype differs from its initial one.
        add_square = lambda total, residual: (total + residual**2, None)
        return jax.lax.scan(add_square, jnp.float32(0), jnp.asarray(x) - target)[0]

    gradient = jax.jit(jax.grad(compute_loss))
    with np.errstate(over="raise"):
        result = minimize(
            lambda x: (record_settings(), jax.jit(compute_loss)(x))[1],
            [3, 3],
            jac=lambda x: (record_settings(), gradient(x))[1],
            method=lbfgsb,
            callback=record_settings,
        )
        minimize(lambda x: (record_settings(), x @ x)[1], [3, 3], method=lbfgsb)
    assert result.success
    assert_allclose(result.x, jax.random.normal(jax.random.key(0), (2,)), atol=1e-5)
    assert settings == {(False, "raise", True)}


def test_adapter_does_not_compile_small_solves(method, no_compilation):
    compiled_ask_tell._get_cached_program.cache_clear()
    options = {"hess_inv0": np.eye(7)} if method is bfgs else {}
    with no_compilation():
        for jac, bounds in [(rosen_der, None), (None, Bounds(-2, 0.9))]:
            result = minimize(
                rosen, np.zeros(7), jac=jac, bounds=bounds, method=method, options=options
            )
            assert result.success
            assert np.linalg.eigvalsh(result.hess_inv @ np.eye(7)).min() > 0


def test_compiled_step_continues_host_solve(method, monkeypatch, no_compilation):
    def solve():
        options = {"return_all": True}
        bounds = Bounds(-2, [0.7, 2])
        return minimize(rosen, X0, jac=rosen_der, bounds=bounds, method=method, options=options)

    compiled_ask_tell._get_cached_program.cache_clear()
    with no_compilation():
        expected = solve()
    compiled_ask_tell._get_cached_program.cache_clear()
    monkeypatch.setattr(compiled_ask_tell, "MAX_HOST_WORK", 5 * 2**19)
    calls, compiled_tell = [], compiled_ask_tell._tell
    monkeypatch.setattr(compiled_ask_tell, "_tell", lambda *a: calls.append(1) or compiled_tell(*a))
    results = [solve()]
    assert len(calls) == expected.nfev - 5
    with no_compilation():
        results.append(solve())
    for result in results:
        assert (result.success, result.nfev, result.x[0]) == (True, expected.nfev, 0.7)
        assert_allclose(result.allvecs, expected.allvecs, atol=1e-8)
        assert_allclose(result.hess_inv @ np.eye(2), expected.hess_inv @ np.eye(2), rtol=1e-3)


def test_adapter_copies_gradient_buffer_that_caller_reuses():
    buffer = np.zeros(2)

    def write_gradient(x):
        buffer[:] = rosen_der(x)
        return buffer

    assert_allclose(minimize(rosen, X0, jac=write_gradient, method=lbfgsb).x, 1, atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_adapter_converges_for_float32_model_with_float64_outputs(method, seed):
    rng = np.random.default_rng(seed)
    features = np.float32(rng.normal(1, 1, (500, 8)))
    targets = np.float32(features @ rng.normal(size=8) + rng.normal(size=500))

    def compute_loss(weights):
        residuals = features @ np.float32(weights) - targets
        return float(np.mean(residuals**2) / 2), np.float64(residuals @ features / 500)

    result = minimize(compute_loss, np.zeros(8), jac=True, method=method)
    assert result.success
    assert result.nfev <= 3 * minimize(compute_loss, np.zeros(8), jac=True, method="L-BFGS-B").nfev
    assert_allclose(result.x, np.linalg.lstsq(np.float64(features), targets)[0], atol=1e-4)


@pytest.mark.parametrize("jac", [rosen_der, None])
@pytest.mark.parametrize("tol", [None, 1e-9])
@pytest.mark.parametrize("x0", [X0, [0, 0], [1.3, 0.7, 0.8, 1.9, 1.2]])
def test_lbfgsb_ends_promptly_when_maxls_prevents_progress(x0, tol, jac):
    result = minimize(rosen, x0, jac=jac, method=lbfgsb, tol=tol, options={"maxls": 1})
    assert result.njev < 100
    assert result.success == (result.fun < 1e-8)
    assert result.success or "raise maxls=1" in result.message


@pytest.mark.parametrize("jac", [True, None])
@pytest.mark.parametrize("size", [2, 4])
def test_bfgs_hess_inv_is_accurate_for_quadratics(size, jac):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        factor, center = rng.normal(size=(size + 2, size)), rng.normal(size=size)
        hessian = factor.T @ factor if seed % 3 else np.diag(rng.integers(1, 20, size))

        def compute_loss(x, hessian=hessian, center=center, minimum=seed % 2):
            gradient = hessian @ (x - center)
            value = minimum + (x - center) @ gradient / 2
            return (value, gradient) if jac else value

        result = minimize(compute_loss, np.full(size, 3), jac=jac, method=bfgs)
        assert_allclose(result.hess_inv @ hessian, np.eye(size), atol=0.01)
