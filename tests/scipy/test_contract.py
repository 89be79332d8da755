"""The details of SciPy's contract that its own test suite and its callers rely on."""

import decimal
import fractions
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import OptimizeWarning, minimize, rosen, rosen_der, rosen_hess
from scipy.special import softmax

from lbfgs_jax import Status
from lbfgs_jax.scipy import bfgs, lbfgsb
from lbfgs_jax.scipy.statuses import get_message

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult


def test_fractional_budgets_are_rounded_as_in_scipy(method):
    options = {"maxiter": 3.1}
    expected = minimize(rosen, [0, 0], jac=rosen_der, method="BFGS", options=options)
    assert (
        minimize(rosen, [0, 0], jac=rosen_der, method=method, options=options).nit == expected.nit
    )
    assert minimize(rosen, [0, 0], jac=rosen_der, method=method, options={"maxfun": 5.5}).nfev == 5


@pytest.mark.parametrize("maxfun", [None, 40])
def test_workers_give_the_serial_result(method, maxfun):
    expected = minimize(rosen, [0, 0, 0], method=method, options={"maxfun": maxfun})
    batch_sizes = []

    def map_in_threads(function, points):
        batch_sizes.append(len(points := list(points)))
        return pool.map(function, points)

    with ThreadPoolExecutor(2) as pool:
        options = {"maxfun": maxfun, "workers": map_in_threads}
        result = minimize(rosen, [0, 0, 0], method=method, options=options)
    assert_array_equal(result.x, expected.x)
    assert result.nfev == expected.nfev == (maxfun or expected.nfev)
    assert max(batch_sizes) == 3


def test_workers_accepts_process_count():
    result = minimize(rosen, [0, 0], method=lbfgsb, options={"workers": 2})
    assert_array_equal(result.x, minimize(rosen, [0, 0], method=lbfgsb).x)
    with pytest.raises(ValueError, match="workers must be an integer of at least 1"):
        minimize(rosen, [0, 0], method=lbfgsb, options={"workers": 0})


@pytest.mark.parametrize(
    "convert", [fractions.Fraction, decimal.Decimal, lambda value: np.array([value], object)]
)
def test_objective_may_return_object_scalar(convert):
    result = minimize(lambda x: convert(float(rosen(x))), [0, 0], jac=rosen_der, method=lbfgsb)
    assert_allclose(result.x, 1, atol=1e-6)


@pytest.mark.parametrize("value", [None, "1", np.array([1j], object)])
def test_objective_rejects_object_that_is_not_real(value):
    with pytest.raises(ValueError, match="one real number"):
        minimize(lambda x: value, [0, 0], method=lbfgsb)


def test_callback_annotations_are_not_evaluated(method):
    def stop(intermediate_result: OptimizeResult):
        assert intermediate_result.fun == rosen(intermediate_result.x)
        raise StopIteration

    result = minimize(rosen, [0, 0], method=method, callback=stop)
    assert result.status == 99
    assert result.message.startswith("`callback` raised `StopIteration`")


def test_messages_give_no_advice_that_needs_jax():
    statuses = set(Status) - {Status.INTERRUPTED}  # The adapter leaves Ctrl-C to Python.
    for status in statuses:
        assert not any(word in get_message(status) for word in ("warm_start", "jax.")), status


def test_failure_warns_only_under_disp_and_hess_never_warns(method):
    solve = lambda **options: minimize(
        rosen, [0, 0], jac=rosen_der, hess=rosen_hess, method=method, options=options
    )
    with pytest.warns(OptimizeWarning, match="Maximum number of iterations"):
        solve(maxiter=2, disp=True)
    with warnings.catch_warnings(action="error"):
        assert solve(disp=True).success
        assert solve(maxiter=2).status == 1


def test_bfgs_rejects_indefinite_initial_matrix():
    with pytest.raises(ValueError, match="'hess_inv0' matrix isn't positive definite"):
        minimize(rosen, [0, 0], method=bfgs, options={"hess_inv0": np.diag([1, -1])})


def test_equal_bounds_take_one_call(method):
    result = minimize(rosen, [0, 0], method=method, bounds=[(2, 2), (3, 3)])
    assert (result.success, result.nfev, result.fun) == (True, 1, 101)


def test_stopping_test_does_not_warn_of_overflow_along_flat_direction(method):
    counts = np.array([1.0, 2.0, 5.0]) / 8
    fun = lambda x: np.log(np.sum(np.exp(x))) - counts @ x
    with warnings.catch_warnings(action="error"):
        result = minimize(fun, np.zeros(3), method=method)
    assert_allclose(softmax(result.x), counts, atol=1e-6)
