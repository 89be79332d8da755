"""L-BFGS-B and BFGS-B: the search direction, the solution, and feasibility of every evaluation."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import lbfgs_jax as lj
from lbfgs_jax import Status
from lbfgs_jax.core.feasible_set.cauchy_point import compute_cauchy_step
from tests.helpers import (
    collect_states,
    compute_bfgs_inverse,
    compute_secant_pairs,
    record_evaluations,
)
from tests.problems import rosenbrock

# Each shape and dtype requires a compilation, so most problems have 3 or N variables.
N = 12
INF = np.inf
TARGET = np.array([1.0, 2.0, 3.0])

parametrize_dtype = pytest.mark.parametrize("dtype", ["float64", "float32"])


@pytest.fixture(params=["lbfgs", lj.BFGS(scaling="diagonal")], ids=["lbfgs", "bfgs"])
def method(request):
    return request.param


def squared_distance(x):
    return jnp.sum((x - TARGET.astype(x.dtype)) ** 2)


def least_squares(x, a, b):
    return 0.5 * jnp.sum((a @ x - b) ** 2)


def make_regression_data(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(2 * N, N)), 3 * rng.normal(size=2 * N)


def make_random_bounds(rng, size):
    """Return bounds in which each variable has two, one or no finite bounds, or lower == upper."""
    lower = rng.normal(size=size) - 0.5
    upper = lower + rng.exponential(size=size) * (rng.random(size) > 0.15)
    lower[rng.random(size) < 0.25], upper[rng.random(size) < 0.25] = -INF, INF
    return lower, upper


def solve_within_bounds(fun, x0, lower, upper, dtype="float64", **options):
    """Solve, and assert success and that every evaluated point satisfies the unrounded bounds."""
    lower, upper = (np.broadcast_to(np.array(bound, float), 3) for bound in (lower, upper))
    result, points, _ = record_evaluations(
        fun, np.array(x0, dtype), bounds=(lower, upper), **options
    )
    assert np.all((lower <= points.astype(float)) & (points.astype(float) <= upper))
    assert result.success, result
    return result


@parametrize_dtype
def test_bounded_solve_handles_infinite_objective_on_bound(method, dtype):
    fun = lambda x: jnp.sum(x - 0.01 * jnp.log(x))
    result = solve_within_bounds(fun, [0.5, 0.5, 0.5], 0, 10, dtype, method=method)
    assert_allclose(result.x, 0.01, rtol=1e-4)
    assert_allclose(result.fun, 3 * 0.0560517018599, rtol=1e-6)


@parametrize_dtype
def test_bounded_solve_handles_nan_objective_outside_bounds(method, dtype):
    fun = lambda x: (x[0] - 0.1) ** 1.5 + x[0] + (x[1] - x[0]) ** 2
    result = solve_within_bounds(fun, [0.7, 0.9, 0], [0.1, -1, -1], 1, dtype, method=method)
    assert result.x[0] == np.array(0.1, dtype)
    assert_allclose([result.x[1], result.fun], 0.1, atol=1e-6 if dtype == "float64" else 1e-3)


def test_bounded_solve_takes_no_step_from_optimal_x0(method):
    result = solve_within_bounds(lambda x: 2 * x[1], [0.3, -2, 0], -2, 5, method=method)
    assert (result.nit, result.fun) == (0, -4)
    # The two variables with zero gradient are probed, because x0 could be a saddle point.
    assert result.nfev <= 4
    assert_array_equal(result.x, [0.3, -2, 0])


def test_bounded_solve_makes_one_evaluation_if_every_bound_is_active(method):
    result = solve_within_bounds(jnp.sum, [-2.0, -2, -2], -2, 5, method=method)
    assert (result.nit, result.nfev, result.fun) == (0, 1, -6)


def test_bounded_solve_clips_x0_and_keeps_fixed_variable(method):
    result = solve_within_bounds(
        squared_distance, [0, 0, 9], [-INF, 5, 0], [INF, 5, 2.5], method=method
    )
    assert_array_equal(result.x[1:], [5, 2.5])
    assert_allclose([result.x[0], result.fun], [1, 9.25], atol=1e-6)


def test_bounded_solve_takes_no_step_if_all_bounds_are_equal(method):
    result = solve_within_bounds(squared_distance, [0, 0, 9], 0, 0, method=method)
    assert (result.nit, result.fun) == (0, 14)


@parametrize_dtype
@pytest.mark.parametrize("width", [1e20, "max", 1e300, INF])
def test_bounded_solve_is_unaffected_by_large_bounds(method, dtype, width):
    width = np.finfo(dtype).max if width == "max" else width
    result = solve_within_bounds(squared_distance, [5, -5, 0], -width, width, dtype, method=method)
    assert_allclose(result.x, TARGET, rtol=1e-5)
    assert result.nfev < 30


@parametrize_dtype
@pytest.mark.parametrize("eps_count", [1, 1000])
def test_bounded_solve_reaches_opposite_bound_of_narrow_interval(method, dtype, eps_count):
    lower = np.array([0.5, 2.5, -10])
    upper = np.array([0.5, 2.5, 10]) * (1 + eps_count * float(np.finfo(dtype).eps))
    upper = upper.astype(dtype)
    result = solve_within_bounds(squared_distance, [0, 9, 0], lower, upper, dtype, method=method)
    assert_array_equal(result.x[:2], [upper[0], lower[1]])
    assert_allclose(result.x[2], 3, rtol=1e-5)


@parametrize_dtype
def test_bounded_solve_reaches_exact_vertex_for_linear_objective(method, dtype):
    fun = lambda x: x[0] - 3 * x[1] + 0.01 * x[2]
    result = solve_within_bounds(fun, [0.3, 0.1, 0.7], -1e6, 1e4, dtype, method=method)
    assert_array_equal(result.x, [-1e6, 1e4, -1e6])


def test_bounds_are_rounded_inward_to_float32(method):
    # The nearest float32 values are greater than 0.1 and less than 2.1, so both are infeasible.
    result = solve_within_bounds(
        squared_distance, [0, 5, 0], [0, 2.1, 0], [0.1, 9, 9], "float32", method=method
    )
    assert result.x[0] == np.nextafter(np.float32(0.1), np.float32(0))
    assert result.x[1] == np.nextafter(np.float32(2.1), np.float32(9))


@parametrize_dtype
def test_bounded_solve_evaluates_only_feasible_points(method, dtype):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        lower, upper = make_random_bounds(rng, 3)
        x0 = 2 * rng.normal(size=3)
        solve_within_bounds(rosenbrock, x0, lower, upper + 1e-3, dtype, method=method)


def test_bounded_solve_reports_unbounded_objective(method):
    bounds = (np.zeros(3), np.full(3, INF))
    result, _, _ = record_evaluations(
        lambda x: x[0] - x[1], np.ones(3), bounds=bounds, method=method
    )
    assert result.status == Status.UNBOUNDED


def test_bounded_solve_matches_scipy_solution_and_active_set(method):
    def solve(a, b, lower, upper):
        result = lj.minimize(
            least_squares, np.ones(N), (a, b), bounds=(lower, upper), method=method
        )
        return np.asarray(result.x)

    for seed in range(8):
        a, b = make_regression_data(seed)
        x, expected = solve(a, b, np.zeros(N), np.full(N, INF)), scipy.optimize.nnls(a, b)[0]
        assert_allclose(x, expected, atol=1e-6)
        assert_array_equal(x == 0, expected == 0)

        lower, upper = make_random_bounds(np.random.default_rng(seed), N)
        upper += 0.1  # lsq_linear rejects lower == upper.
        x = solve(a, b, lower, upper)
        expected = scipy.optimize.lsq_linear(a, b, (lower, upper), method="bvls", tol=1e-14)
        assert_allclose(x, expected.x, atol=1e-6)
        assert_array_equal(1 * (x == upper) - (x == lower), expected.active_mask)


def test_bounded_solve_does_not_recompile_for_new_bounds(no_compilation):
    def solve(upper):
        bounds = (np.zeros(N), np.full(N, upper))
        return lj.minimize(
            least_squares, np.ones(N), make_regression_data(0), bounds=bounds, method="lbfgs"
        ).x

    solve(1.0)
    with no_compilation():
        solutions = [solve(upper) for upper in (0.1, 0.0, INF)]
    assert [np.asarray(x).max() for x in solutions[:2]] == [0.1, 0]


def test_bounded_step_is_feasible_and_monotonic():
    (a, b), bounds = make_regression_data(0), (np.zeros(N), np.full(N, INF))
    states = collect_states(
        lj.Solver(least_squares, (a, b), "lbfgs", bounds=bounds, gtol=1e-6), np.ones(N)
    )
    assert np.min([state.x for state in states]) == 0
    assert np.all(np.diff([state.fun for state in states]) < 1e-12)
    assert states[-1].status == Status.GTOL
    assert_allclose(states[-1].x, scipy.optimize.nnls(a, b)[0], atol=1e-6)


def test_bounded_solve_under_vmap_reports_status_per_problem(method):
    rng = np.random.default_rng(0)
    (lower, upper), x0 = make_random_bounds(rng, (43, N)), rng.normal(size=(43, N))
    lower[:3, 0], upper[:3, 0] = [1, np.nan, INF], [0, 1, INF]
    solve = lambda x0, *bounds: lj.minimize(rosenbrock, x0, bounds=bounds, method=method)
    result = jax.vmap(solve)(x0, lower, upper)
    assert_array_equal(result.status, [Status.INVALID_INPUT] * 3 + [Status.CONVERGED] * 40)

    x, lower, upper = np.asarray(result.x)[3:], lower[3:], upper[3:]
    gradient = np.asarray(jax.jit(jax.vmap(jax.grad(rosenbrock)))(x))
    assert np.all((lower <= x) & (x <= upper))
    assert np.all(gradient[x > lower] < 1e-4)
    assert np.all(gradient[x < upper] > -1e-4)


def test_maximize_supports_pytree_bounds_with_frozen_variable():
    fun = lambda p: -squared_distance(p["w"]) - (p["b"] + 1) ** 2
    x0 = {"w": np.array([0.0, 0.0, 7.0]), "b": 4.0}
    options = {"frozen": {"w": np.array([False, False, True]), "b": False}, "method": "lbfgs"}
    result = lj.maximize(fun, x0, bounds=({"w": None, "b": 0}, {"w": 1.5, "b": None}), **options)
    assert_allclose(result.x["w"], [1, 1.5, 7], atol=1e-6)
    assert result.x["b"] == 0
    assert_allclose([result.fun, result.jac["b"]], [-17.25, -2])


@pytest.mark.parametrize("option", [{"bounds": (0, 1)}, {"l1": 0.1}], ids=["bounds", "l1"])
@pytest.mark.parametrize(
    "unsupported_method",
    ["sr1", lj.BFGS(line_search=lj.TrustRegion()), lj.LBFGS(preconditioner=lambda v: v)],
    ids=["sr1", "trust region", "preconditioner"],
)
def test_unsupported_method_rejects_bounds_and_l1(unsupported_method, option):
    with pytest.raises(ValueError, match="do not support bounds or l1"):
        lj.minimize(squared_distance, np.zeros(3), method=unsupported_method, **option)


@pytest.fixture(scope="module", params=[lj.LBFGS(memory=3), lj.BFGS()], ids=["lbfgs", "bfgs"])
def quadratic_model(request):
    """A `Quadratic` after 7 secant pairs, and its Hessian B from the dense BFGS recursion."""
    a, b = make_regression_data(0)
    method = request.param
    if isinstance(method, lj.BFGS):
        method = lj.BFGS(self_scaling=False, hess_inv0=np.eye(N))
    solver = lj.Solver(least_squares, (a * np.geomspace(0.3, 3, N), b), method, maxiter=7)
    states = collect_states(solver, np.ones(N))
    approximation = solver.result(states[-1]).options.build_algorithm().hessian
    quadratic, pairs = (
        jax.jit(approximation.build_quadratic_model)(states[-1].iteration.hessian),
        compute_secant_pairs(states),
    )
    if isinstance(method, lj.BFGS):
        return quadratic, np.linalg.inv(compute_bfgs_inverse(np.eye(N), pairs))
    return quadratic, np.linalg.inv(compute_bfgs_inverse(np.diag(quadratic.metric[0]), pairs[-3:]))


def find_path_minimizers(hessian, gradient, direction, lower_offset, upper_offset):
    """Yield each local minimizer of the quadratic on the projected path clip(t·direction)."""
    breakpoints = np.where(direction > 0, upper_offset, lower_offset) / direction
    times, is_descending = np.unique(np.r_[0, breakpoints, INF]), True
    for t_start, t_end in itertools.pairwise(times):
        z, v = (
            np.clip(t_start * direction, lower_offset, upper_offset),
            np.where(breakpoints > t_start, direction, 0),
        )
        slope = (gradient + hessian @ z) @ v
        if slope >= 0:
            if is_descending:
                yield z, breakpoints > t_start
            is_descending = False
            continue
        step_size = -slope / (v @ hessian @ v)
        is_descending = t_start + step_size >= t_end
        if not is_descending:
            yield z + step_size * v, breakpoints > t_start
    if is_descending:
        yield np.clip(times[-2] * direction, lower_offset, upper_offset), np.zeros(N, bool)


def test_cauchy_point_minimizes_quadratic_on_projected_path(quadratic_model):
    quadratic, hessian = quadratic_model
    jitted_cauchy_step, free_counts = jax.jit(compute_cauchy_step), set()
    for seed in range(200):
        rng = np.random.default_rng(seed)
        gradient = rng.normal(size=N) * 10 ** rng.uniform(-1, 3)
        probabilities = [0.1, 0.8, 0.1] if seed % 2 else [0.1, 0.9, 0]
        lower_offset, upper_offset = rng.exponential(size=(2, N)) * rng.choice(
            [0, 1, INF], (2, N), p=probabilities
        )
        (z,), (free,) = jitted_cauchy_step(
            quadratic, (gradient,), (-lower_offset,), (upper_offset,)
        )
        z, direction = np.asarray(z), -gradient * np.asarray(quadratic.metric[0])
        assert any(
            np.allclose(z, expected, rtol=1e-8, atol=0) and np.array_equal(free, is_free)
            for expected, is_free in find_path_minimizers(
                hessian, gradient, direction, -lower_offset, upper_offset
            )
        ), seed
        assert gradient @ z + z @ hessian @ z / 2 < 0
        free_counts.add(int(np.sum(free)))
    assert free_counts >= set(range(N))


def test_subspace_step_matches_dense_solve(quadratic_model):
    quadratic, hessian = quadratic_model
    minimize_subspace, rng = jax.jit(type(quadratic).minimize_subspace), np.random.default_rng(0)
    for free_count in range(N + 1):
        (gradient, fixed), free = rng.normal(size=(2, N)), rng.permutation(N) < free_count
        expected = np.where(free, 0, fixed)
        reduced_gradient = gradient + hessian @ expected
        expected[free] = -np.linalg.solve(hessian[np.ix_(free, free)], reduced_gradient[free])
        assert_allclose(
            minimize_subspace(quadratic, (gradient,), (free,), (fixed,))[0], expected, rtol=1e-8
        )
