"""The bounded step from products with H, alone and inside adaptive L-BFGS."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lbfgs_jax as lj
from lbfgs_jax.backend import host
from lbfgs_jax.core.feasible_set import dual_step
from lbfgs_jax.methods import AdaptiveLBFGS

SIZE = 40
METHOD = AdaptiveLBFGS(group_count=2, group_size=SIZE, onset_count=32)
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(SIZE, SIZE)))[0]
HESSIAN = ROTATION * np.geomspace(1, 1e4, SIZE) @ ROTATION.T
UPPER = np.where(np.arange(SIZE) % 10 == 0, 0.5, 9.0)


def quadratic(x):
    return (x - 1) @ HESSIAN @ (x - 1) / 2


def test_dual_step_minimizes_model_over_inactive_variables(monkeypatch):
    monkeypatch.setattr(dual_step, "_TARGET_LOSS", 1e-20)
    is_free, inverse = np.arange(SIZE) >= 3, np.linalg.inv(HESSIAN)
    negative_gradient, max_step = is_free * np.cos(np.arange(SIZE)), is_free * 1e3
    with host.use_numpy():
        (step,), (hessian_step,), is_acceptable = dual_step.compute_dual_step(
            lambda v: (inverse @ v[0],),
            *((v,) for v in (np.diag(inverse), negative_gradient, -max_step, max_step)),
        )
    assert is_acceptable and not np.any(step[:3])
    assert_allclose(step[3:], np.linalg.solve(HESSIAN[3:, 3:], negative_gradient[3:]), atol=1e-9)
    assert_allclose(hessian_step, HESSIAN @ step, atol=1e-6)


@pytest.mark.parametrize("options", [{"bounds": (-9, UPPER)}, {"l1": 5.0}], ids=["bounds", "l1"])
def test_constrained_solve_takes_about_the_evaluations_of_an_unconstrained_one(options):
    solve = lambda **options: lj.minimize(quadratic, np.zeros(SIZE), gtol=1e-6, **options)
    result = solve(method=METHOD, **options)
    assert_allclose(result.x, solve(method="bfgs", **options).x, atol=1e-5)
    assert result.nfev < 1.5 * solve(method=METHOD).nfev
    assert result.nfev < solve(method="lbfgs", **options).nfev / 2


def test_solve_converges_if_the_dual_step_always_gives_up(monkeypatch):
    monkeypatch.setattr(dual_step, "_MAX_PRODUCT_COUNT", 0)
    monkeypatch.setattr("lbfgs_jax.execution.host.MAX_HOST_NFEV", 10**6)
    result = lj.minimize(quadratic, np.zeros(SIZE), method=METHOD, bounds=(-9, UPPER), gtol=1e-3)
    assert result.success and result.nfev < 600


def test_compiled_bounded_solve_equals_that_on_the_host():
    fun = lambda x: quadratic(x) + jnp.sum(x**4)
    solve = lambda x0: lj.minimize(fun, x0, method=METHOD, bounds=(0, UPPER), gtol=1e-7).x
    chex.assert_trees_all_close(jax.jit(solve)(np.zeros(SIZE)), solve(np.zeros(SIZE)), atol=1e-6)
