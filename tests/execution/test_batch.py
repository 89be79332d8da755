"""`minimize_batch` and `vmap`, compared with individual solves."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lbfgs_jax as lj
from lbfgs_jax import Status
from lbfgs_jax.execution.batch import schedules
from tests.helpers import minimize_without_warnings

RNG = np.random.default_rng(0)
X0S, CENTERS = RNG.normal(size=(11, 2)), RNG.normal(size=11)


def shifted_rosenbrock(x, center):
    return (x[0] - center) ** 2 + 30 * (x[1] - x[0] ** 2) ** 2


def squared_distance(x, target):
    return jnp.sum((x - target) ** 2) / 2


def test_minimize_batch_matches_individual_solves_despite_failure():
    centers = np.where(np.arange(11) == 4, np.nan, CENTERS)
    with pytest.warns(lj.ConvergenceWarning, match="1 of 11 solves failed.*index 4.*NON_FINITE"):
        batch = lj.minimize_batch(shifted_rosenbrock, X0S, centers)
    jitted = jax.jit(lambda *a: lj.minimize_batch(shifted_rosenbrock, *a))(X0S, centers)
    for result in (batch, jitted):
        for index, (x0, center) in enumerate(zip(X0S, centers, strict=True)):
            expected = minimize_without_warnings(shifted_rosenbrock, x0, center)
            assert (result.status[index], result.nfev[index]) == (expected.status, expected.nfev)
            assert_allclose(result.x[index], expected.x, atol=1e-12)
    assert repr(batch) == "Result of 11 solves: 10 CONVERGED, 1 NON_FINITE"


def test_minimize_batch_does_not_recompile_for_new_data(no_compilation):
    lj.minimize_batch(shifted_rosenbrock, X0S, CENTERS)
    with no_compilation():
        result = lj.minimize_batch(lambda x, c: shifted_rosenbrock(x, c), X0S, CENTERS + 1)
    assert_allclose(result.x[:, 0], CENTERS + 1, atol=1e-6)


@pytest.mark.parametrize("batch_size", [0, 1])
def test_minimize_batch_supports_sizes_zero_and_one(batch_size):
    result = lj.minimize_batch(
        shifted_rosenbrock, X0S[:batch_size], CENTERS[:batch_size], gtol=1e-8
    )
    assert (result.x.shape, result.success.sum()) == ((batch_size, 2), batch_size)


def test_minimize_batch_supports_per_problem_bounds_and_l1():
    targets, upper, weights = RNG.normal(size=(5, 3)), RNG.random((5, 3)), RNG.random(5)
    upper[2, 1] = -5
    with pytest.warns(lj.ConvergenceWarning, match="index 2, with INVALID_INPUT"):
        result = lj.minimize_batch(
            *(squared_distance, np.zeros((5, 3)), targets.T),
            in_axes=1,
            bounds=(np.full(3, -0.4), upper),
            l1=weights,
        )
    thresholded = np.sign(targets) * np.maximum(abs(targets) - weights[:, None], 0)
    is_valid = np.arange(5) != 2
    assert_array_equal(result.success, is_valid)
    assert_allclose(result.x[is_valid], np.clip(thresholded, -0.4, upper)[is_valid], atol=1e-9)


def test_vectorized_schedule_shares_matrix_and_refills_lanes(monkeypatch):
    monkeypatch.setattr(schedules, "_CPU_LANE_COUNT", 5)
    features, values = RNG.normal(size=(2**13, 8)), RNG.normal(size=(8, 37))
    penalties = np.append(np.nan, np.geomspace(1, 1e4, 36))

    def loss(p, features, values, penalty, activation):
        predictions = activation(features @ p["w"])
        regularizer = penalty * p["w"] @ p["w"] / 2
        return jnp.sum(predictions**2 / 2) - p["w"] @ values + regularizer, predictions[0]

    def solve(features):
        args, axes = (features, values, penalties, jnp.negative), (None, 1, 0, 0)
        return lj.minimize_batch(loss, {"w": jnp.zeros((37, 8))}, args, in_axes=axes, has_aux=True)

    compiled = jax.jit(solve).lower(features).compile()
    # The 5 lanes share one matrix product.
    assert "8192,5]" in compiled.as_text() or "[5,8192]" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * features.nbytes
    result = compiled(features)
    hessians = features.T @ features + penalties[1:, None, None] * np.eye(8)
    expected = np.linalg.solve(hessians, values.T[1:, :, None])[..., 0]
    assert_array_equal(result.status, [Status.NON_FINITE] + 36 * [Status.CONVERGED])
    assert_allclose(result.x["w"][1:], expected, atol=1e-9)
    assert_allclose(result.aux[1:], -expected @ features[0], atol=1e-8)


def test_minimize_batch_warm_start_reduces_evaluation_count():
    first = lj.minimize_batch(shifted_rosenbrock, X0S, CENTERS)
    second = lj.minimize_batch(shifted_rosenbrock, first.x, CENTERS + 1e-3, warm_start=first)
    assert_allclose(second.x[:, 0], CENTERS + 1e-3, atol=1e-6)
    assert np.all(second.nfev < first.nfev)


def test_minimize_supports_nested_vmap_over_closure():
    solve = lambda a, b: lj.minimize(lambda x: squared_distance(x, a * b), 0.0, gtol=1e-9).x
    a, b = np.arange(3.0), np.arange(4.0)
    assert_allclose(jax.vmap(jax.vmap(solve, (None, 0)), (0, None))(a, b), np.outer(a, b))


def test_minimize_batch_uses_bounded_temp_memory_per_problem():
    def measure_temp_bytes(batch_size):
        solve = jax.jit(lambda x, c: lj.minimize_batch(shifted_rosenbrock, x, c, gtol=1e-6).x)
        analysis = (
            solve.lower(np.zeros((batch_size, 2)), np.zeros(batch_size)).compile().memory_analysis()
        )
        return analysis.temp_size_in_bytes

    assert measure_temp_bytes(100_000) < 100_000 * 40  # One copy of x and one index.


@pytest.mark.parametrize(
    ("message", "x0s", "args", "options"),
    [
        (r"args\[0\] has shape \(4,\).*None in in_axes", X0S, CENTERS[:4], {}),
        (r"x0s\['a'\]: \(3,\), x0s\['b'\]: \(4,\)", {"a": np.ones(3), "b": np.ones(4)}, (), {}),
        ("leading batch axis", 1.0, (), {}),
        ("entry for each of the 1 args", X0S, CENTERS, {"in_axes": (0, 0)}),
        (r"bounds.upper has shape \(4, 2\)", X0S, CENTERS, {"bounds": (0, X0S[:4])}),
        ("one number per problem, or", X0S[:2], CENTERS[:2], {"l1": np.ones(2)}),
    ],
)
def test_minimize_batch_rejects_mismatched_axes(message, x0s, args, options):
    with pytest.raises(ValueError, match=message):
        lj.minimize_batch(shifted_rosenbrock, x0s, args, **options)


def test_step_loop_supports_vmap():
    def solve(x0, center):
        solver = lj.Solver(shifted_rosenbrock, center, gtol=1e-9)
        return jax.lax.fori_loop(0, 80, lambda _, state: solver.step(state), solver.init(x0)).x

    chex.assert_trees_all_close(jax.vmap(solve)(X0S, CENTERS)[:, 0], CENTERS, atol=1e-7)


def test_minimize_batch_broadcasts_bounds_against_x0s():
    fun, limits = lambda x: jnp.sum((x - 1) ** 2), np.array([0.1, 0.2, 0.3])
    solve = lambda n, upper: lj.minimize_batch(fun, np.zeros((3, n)), bounds=(None, upper)).x
    for upper in (limits, limits[None], limits[:, None]):
        assert_allclose(solve(3, upper), np.broadcast_to(upper, (3, 3)))
    with pytest.raises(ValueError, match=r"upper\[:, None\] for one number per problem"):
        solve(2, limits)
