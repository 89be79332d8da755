"""Termination on objectives that are noisier than their dtype."""

import functools
from typing import NamedTuple

import diffrax
import jax
import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
from numpy.testing import assert_allclose

import lbfgs_jax as lj
from benchmarks.families import build_case, dynamics, solve_case
from tests.helpers import minimize_without_warnings


@jax.jit
@jax.value_and_grad
def evaluate_ode_loss(x, times, observations, rtol):
    """`rtol` is traced, so that all cases share one executable."""
    adjoint = diffrax.RecursiveCheckpointAdjoint()
    return dynamics.build_lotka_volterra_loss(rtol, adjoint)(x, times, observations)


def compute_accurate_loss(x, times, observations):
    populations = scipy.integrate.odeint(
        dynamics.compute_growth_rates,
        dynamics.INITIAL_POPULATIONS,
        times,
        (np.asarray(x),),
        tfirst=True,
        rtol=1e-11,
        atol=1e-11,
    )
    return np.mean((populations - observations) ** 2)


class OdeFit(NamedTuple):
    """The inputs of a fit, SciPy's evaluation count, and its loss plus the integration error."""

    x0: np.ndarray
    args: tuple
    scipy_nfev: int
    max_loss: float

    def solve(self, **options):
        return minimize_without_warnings(
            evaluate_ode_loss, self.x0, self.args, value_and_grad=True, bounds=(0, None), **options
        )


@functools.cache
def build_ode_fit(rtol, seed):
    x0, data, *_ = dynamics.generate_lotka_volterra(np.random.default_rng(seed))
    args = (*data, np.float64(rtol))
    expected = scipy.optimize.minimize(
        evaluate_ode_loss, x0, args, method="L-BFGS-B", jac=True, bounds=[(0, None)] * 4
    )
    points = expected.x * np.random.default_rng(0).uniform(0.999, 1.001, (8, 4))
    noise = max(
        abs(evaluate_ode_loss(x, *args)[0] - compute_accurate_loss(x, *data)) for x in points
    )
    return OdeFit(x0, args, expected.nfev, compute_accurate_loss(expected.x, *data) + noise)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rtol", [1e-3, 1e-5])
def test_minimize_stops_at_noise_floor_of_adaptive_integrator(rtol, seed):
    fit = build_ode_fit(rtol, seed)
    result = fit.solve()
    assert result.status == lj.Status.CONVERGED
    assert result.nfev <= 3 * fit.scipy_nfev
    assert compute_accurate_loss(result.x, *fit.args[:2]) <= fit.max_loss


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rtol", [1e-3, 1e-5])
def test_minimize_stalls_at_noise_floor_with_unreachable_gtol(rtol, seed):
    fit = build_ode_fit(rtol, seed)
    result = fit.solve(gtol=0)
    assert result.status == lj.Status.STALLED
    assert result.nfev <= 400
    assert compute_accurate_loss(result.x, *fit.args[:2]) <= fit.max_loss


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_minimize_converges_where_power_amplifies_rounding_error(dtype, seed):
    """Seed 0 has a growth factor of 2, and so the solution 0.069515."""
    case = build_case("compound_interest", seed, dtype)
    result = solve_case(case)
    assert result.status == lj.Status.CONVERGED
    # 1 + x / 12 resolves x to 12 times machine epsilon.
    expected, resolution = 12 * (float(case.args[0]) ** (1 / 120) - 1), 12 * np.finfo(dtype).eps
    assert_allclose(result.x, expected, rtol=1e-6, atol=2 * resolution)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-6)])
def test_minimize_converges_where_gradient_is_nan_at_minimum(dtype, tolerance, seed):
    case = build_case("squared_norm", seed, dtype)
    result = solve_case(case)
    assert result.status == lj.Status.CONVERGED
    assert_allclose(result.x, case.args[0], atol=tolerance)
