"""Constrained solves with known answers: regular, degenerate, inconsistent and unbounded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lbfgs_jax as lj
from benchmarks import convex_programs
from lbfgs_jax import LinearConstraint, NonlinearConstraint, Status
from lbfgs_jax.core.sqp.kkt_system import CompactKKTSystem
from tests.helpers import minimize_without_warnings
from tests.problems import HS71_MULTIPLIERS, HS71_SOLUTION, solve_hs71

both_methods = pytest.mark.parametrize("method", ["auto", "lbfgs"])
squared_norm = lambda x: jnp.sum(x**2)


@pytest.mark.parametrize(
    "method",
    [
        "auto",
        "lbfgs",
        "bfgs",
        "broyden",
        "dfp",
        lj.BFGS(form="cholesky"),
        lj.LBFGS(2, scaling="scalar"),
    ],
    ids=str,
)
def test_each_method_reaches_published_solution(method):
    result = solve_hs71(method=method)
    assert result.status == Status.CONVERGED and result.constraint_violation < 1e-9
    np.testing.assert_allclose(result.x, HS71_SOLUTION, rtol=1e-6)
    np.testing.assert_allclose(result.multipliers, HS71_MULTIPLIERS, rtol=1e-5)
    assert result.x[0] == 1 and 0 < result.optimality_gap < 1e-10


@both_methods
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("n", "row_count"), [(3, 12), (12, 6)])
def test_random_convex_programs_satisfy_kkt_conditions(n, row_count, dtype, method):
    for seed in range(15):
        program = convex_programs.generate_program(seed, n, row_count)
        with jax.enable_x64(dtype is np.float64):
            cast = jax.tree.map(lambda array: array.astype(dtype), program)
            result = convex_programs.solve_program(cast, method=method)
        assert result.success and convex_programs.is_solution(program, np.asarray(result.x)), seed


def test_units_of_constraints_and_objective_do_not_change_iterates():
    def solve(units, scale):
        circle = NonlinearConstraint(lambda x: units[0] * (x @ x), None, units[0] * 2)
        plane = LinearConstraint(units[1] * np.array([1.0, 2, 0]), units[1], units[1])
        fun = lambda x: scale * jnp.sum(jnp.exp(x) - 5 * x)
        return lj.minimize(fun, np.array([3.0, 1, 2]), constraints=[circle, plane])

    expected = solve((1.0, 1.0), 1.0)
    result = solve((2.0**40, 2.0**-40), 2.0**-30)
    assert result.nit == expected.nit
    np.testing.assert_allclose(result.x, expected.x, rtol=1e-9)
    np.testing.assert_allclose(result.multipliers[0] * 2.0**70, expected.multipliers[0], rtol=1e-7)


@both_methods
@pytest.mark.parametrize("x0", [[1.0, 1.0], [0.0, 0.0]], ids=["maximum", "zero_jacobian"])
def test_stationary_start_on_circle_reaches_minimum(x0, method):
    circle = NonlinearConstraint(squared_norm, 2, 2)
    result = lj.minimize(jnp.sum, x0, constraints=circle, method=method)
    np.testing.assert_allclose(result.x, [-1, -1], rtol=1e-6)


def test_saddle_at_bound_with_zero_multiplier_is_left():
    # Hock and Schittkowski's problem 33. The symmetric iterates reach the saddle f = -4.
    fun = lambda x: (x[0] - 1) * (x[0] - 2) * (x[0] - 3) + x[2]
    cones = NonlinearConstraint(lambda x: [x[2] ** 2 - x[1] ** 2 - x[0] ** 2, x @ x - 4], 0)
    result = lj.minimize(
        fun, [0.0, 0, 3], bounds=(0, np.array([np.inf, np.inf, 5])), constraints=cones
    )
    np.testing.assert_allclose(result.fun, np.sqrt(2) - 6, rtol=1e-9)


def test_saddle_behind_blocked_direction_is_left():
    fun = lambda x: -(x[0] ** 2) + x[1] ** 2 + 0.01 * (x[2] ** 2 - 1) ** 2
    pinned = [LinearConstraint([1, 0, 0], lower=0), LinearConstraint([1, 0, 0], upper=0)]
    np.testing.assert_allclose(
        np.abs(lj.minimize(fun, np.zeros(3), constraints=pinned).x), [0, 0, 1], atol=1e-5
    )


def test_nearly_parallel_equalities_are_solved_in_float32():
    rows = LinearConstraint([[1, 1, 1], [1.001, 1.002, 1.003]], [1, 1.0025], [1, 1.0025])
    with jax.enable_x64(False):
        result = lj.minimize(squared_norm, jnp.zeros(3), constraints=rows)
    np.testing.assert_allclose(result.x, np.array([1, 4, 7]) / 12, atol=1e-3)


@pytest.mark.parametrize(("dtype", "level"), [(np.float64, 1e-7), (np.float32, 1e-4)])
def test_cancellation_inside_constraint_counts_as_noise(dtype, level):
    constraint = NonlinearConstraint(lambda x: jnp.log(jnp.mean(jnp.exp(x))), level, level)
    with jax.enable_x64(dtype is np.float64):
        result = lj.minimize(
            lambda x: squared_norm(x - level * jnp.array([1, 2, -1])),
            np.zeros(3, dtype),
            constraints=constraint,
        )
    np.testing.assert_allclose(result.x / level, np.array([4, 7, -2]) / 3, atol=5e-3)


@pytest.mark.parametrize(
    ("dtype", "unit"), [(np.float32, 1e4), (np.float32, 1e6), (np.float64, 1e12)]
)
def test_variables_in_very_different_units_reach_solution(dtype, unit):
    units, x0 = np.array([unit, 1, 1], dtype), np.zeros(3, dtype)
    with jax.enable_x64(dtype is np.float64):
        fun = lambda x: -jnp.array([3, 2, 1]) @ (x / units)
        linear = lj.minimize(
            fun, x0, bounds=(0, None), constraints=LinearConstraint(1 / units, upper=1)
        )
        fun = lambda x: squared_norm(x / units - jnp.array([1, 2, 3]))
        quadratic = lj.minimize(fun, x0, constraints=LinearConstraint(1 / units, 1, 1))
    np.testing.assert_allclose([linear.fun, quadratic.fun], [-3, 25 / 3], rtol=1e-5)


INCONSISTENT = {
    "half_planes": (
        [LinearConstraint([1, 0], lower=1), LinearConstraint([1, 0], upper=0)],
        None,
        0.5,
        0.5,
    ),
    "units": ([LinearConstraint([1, 0], 1, 1), LinearConstraint([3, 0], 0, 0)], None, 0.1, 0.9),
    "bounds": (LinearConstraint([1, 1], 5, 5), (0, 1), 1, 3),
    "discs": (
        NonlinearConstraint(
            lambda x: [squared_norm(x), squared_norm(x - jnp.array([4, 0]))], None, 1
        ),
        None,
        2,
        3,
    ),
    "empty_sphere": (NonlinearConstraint(squared_norm, -1, -1), None, 0, 1),
}
FLOAT32_FAILURES = {
    "unbounded": (
        lambda x: -jnp.sum(x),
        [1, 2],
        LinearConstraint([1, -1], upper=1),
        Status.UNBOUNDED,
    ),
    "offset": (
        lambda x: squared_norm(x - 1e4),
        [1e4, 1e4],
        LinearConstraint([[1, -1], [1, -1]], [1, None], [None, 0]),
        Status.INFEASIBLE,
    ),
    "large_offset": (
        lambda x: squared_norm(x - 1e6),
        [1e6, 1e6],
        LinearConstraint([[1, -1], [1, -1]], [1, None], [None, 0]),
        Status.INFEASIBLE,
    ),
    "large_variable": (
        lambda x: squared_norm(x / jnp.array([1e7, 1, 1]) - 1),
        [5e6, 0, 0],
        LinearConstraint([[0, 1, 1], [0, 1, 1]], [1.05, None], [None, 1]),
        Status.INFEASIBLE,
    ),
    "discs": (squared_norm, [-2.2, -0.5], INCONSISTENT["discs"][0], Status.INFEASIBLE),
}


@pytest.mark.parametrize("name", FLOAT32_FAILURES)
def test_problem_without_solution_is_reported_in_float32(name):
    fun, x0, constraints, expected = FLOAT32_FAILURES[name]
    with jax.enable_x64(False):
        result = minimize_without_warnings(fun, x0, constraints=constraints, maxfun=500)
    assert result.status == expected


@pytest.mark.parametrize("distance", [0, 3, -20])
@pytest.mark.parametrize("difference", [0.5, 0.75, 2])
def test_violation_near_large_offset_is_within_rounding_in_float32(difference, distance):
    # The first steps are far too long. Their rejection is no evidence of a noisy constraint.
    x0, constraint = [1e6 + distance, 1e6], LinearConstraint([1, -1], difference, difference)
    with jax.enable_x64(False):
        result = lj.minimize(lambda x: squared_norm(x - 1e6), x0, constraints=constraint)
    assert result.success and result.constraint_violation <= 4 * np.spacing(np.float32(1e6))


@pytest.mark.parametrize("distance", [3, -2, 5, 0.2])
def test_curvature_of_constraint_near_large_offset_is_not_taken_for_noise(distance):
    constraint = NonlinearConstraint(lambda x: jnp.tanh(x[0] - x[1]), 0.5, 0.5)
    with jax.enable_x64(False):
        result = lj.minimize(
            lambda x: squared_norm(x - 1e5), [1e5 + distance, 1e5], constraints=constraint
        )
    assert result.constraint_violation <= 4 * np.spacing(np.float32(1e5))


@pytest.mark.parametrize(("volume", "start"), [(3.3e-4, 1e4), (1e-6, 3e3), (1e-9, 1e3)])
def test_float32_solution_far_below_initial_magnitude_is_accurate(volume, start):
    """The cylinder of least area has a height of twice its radius."""
    area = lambda x: 2 * np.pi * x[0] * (x[0] + x[1])
    constraint = NonlinearConstraint(lambda x: np.pi * x[0] ** 2 * x[1], volume, volume)
    with jax.enable_x64(False):
        result = lj.minimize(area, [start, start], bounds=(0, None), constraints=constraint)
    radius = (volume / (2 * np.pi)) ** (1 / 3)
    np.testing.assert_allclose(result.x, [radius, 2 * radius], rtol=1e-3)


def test_overflow_of_squared_violation_is_not_reported_as_infeasible():
    constraint = NonlinearConstraint(lambda x: jnp.sum(jnp.exp(x)), upper=1)
    with jax.enable_x64(False):
        result = minimize_without_warnings(lambda x: -jnp.sum(x), [60.0, 0], constraints=constraint)
    assert result.status == Status.NON_FINITE


def test_bounds_are_eliminated_only_when_they_or_the_iterate_change(monkeypatch):
    keys, eliminate_bounds = [], CompactKKTSystem.eliminate_bounds

    def record_call(system, is_working):
        keys.append((system.constraints.values.tobytes(), is_working[1].tobytes()))
        return eliminate_bounds(system, is_working)

    monkeypatch.setattr(CompactKKTSystem, "eliminate_bounds", record_call)
    targets = np.linspace(-1, 2, 40)
    result = lj.minimize(
        lambda x: jnp.sum(jnp.cosh(x - targets)),
        np.full(40, 0.1),
        bounds=(0, 1),
        constraints=NonlinearConstraint(squared_norm, upper=10),
        method="lbfgs",
    )
    # The verification repeats the elimination of the last subproblem once for all its probes.
    assert result.success and len(keys) > result.nit
    assert len(keys) == len(set(keys)) + 1


def test_ftol_does_not_trust_initial_hessian():
    fun = lambda x: 1e4 + 1e-3 * squared_norm(x - 100)
    result = lj.minimize(
        fun, np.zeros(2), constraints=LinearConstraint([1, 1], upper=900), ftol=1e-4
    )
    np.testing.assert_allclose(result.x, 100, rtol=1e-3)


def test_start_where_violation_is_flat_to_second_order_is_left():
    result = lj.minimize(squared_norm, np.zeros(3), constraints=NonlinearConstraint(jnp.prod, 8, 8))
    np.testing.assert_allclose(np.abs(result.x), 2, rtol=1e-6)


def test_inactive_constraint_without_derivative_at_start_is_ignored():
    ball = NonlinearConstraint(jnp.linalg.norm, upper=5)
    result = lj.minimize(
        lambda x: squared_norm(x - jnp.array([6, 8])), np.zeros(2), constraints=ball
    )
    np.testing.assert_allclose(result.x, [3, 4], rtol=1e-7)


def test_second_order_correction_avoids_maratos_effect():
    # Nocedal and Wright's example 15.4, where every full step raises the merit function.
    fun = lambda x: 2 * (x @ x - 1) - x[0]
    result = lj.minimize(
        fun, [np.cos(0.3), np.sin(0.3)], constraints=NonlinearConstraint(squared_norm, 1, 1)
    )
    np.testing.assert_allclose(result.x, [1, 0], atol=1e-7)
    assert result.nit <= 6


@both_methods
def test_redundant_equalities_and_more_rows_than_variables_are_solved(method):
    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    polygon = LinearConstraint(np.c_[np.cos(angles), np.sin(angles), 0 * angles], upper=1)
    repeated = LinearConstraint([[0, 0, 1], [0, 0, 2], [0, 0, 1]], [1, 2, 1], [1, 2, 1])
    fun = lambda x: squared_norm(x - jnp.array([5, 0, 0]))
    result = lj.minimize(fun, [3.0, -9, 4], constraints=[polygon, repeated], method=method)
    np.testing.assert_allclose(result.x, [1, 0, 1], atol=1e-8)
    np.testing.assert_allclose(result.multipliers[1] @ np.array([1, 2, 1]), 2, rtol=1e-6)


def test_constraint_whose_gradient_vanishes_at_solution_is_solved():
    fun = lambda x: squared_norm(x - 1)
    result = lj.minimize(
        fun, [3.0, 3], constraints=NonlinearConstraint(lambda x: (x[0] - 2) ** 2, 0, 0)
    )
    np.testing.assert_allclose(result.x, [2, 1], atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", INCONSISTENT)
def test_inconsistent_constraints_end_at_least_squares_violation(name, dtype):
    constraints, bounds, expected_x, expected_violation = INCONSISTENT[name]
    with (
        jax.enable_x64(dtype is np.float64),
        pytest.warns(lj.ConvergenceWarning, match="INFEASIBLE"),
    ):
        result = lj.minimize(
            squared_norm, np.array([0.3, 0.9], dtype), constraints=constraints, bounds=bounds
        )
    tolerance = 1e-6 if dtype is np.float64 else 2e-3
    np.testing.assert_allclose(result.x[0], expected_x, atol=tolerance)
    np.testing.assert_allclose(result.constraint_violation, expected_violation, atol=4 * tolerance)
    assert np.isnan(jax.tree.leaves(result.multipliers)[0]).all() and result.nfev < 150


@both_methods
def test_unbounded_linear_program_is_reported(method):
    constraint = LinearConstraint([1, -1], 0, 1)
    result = minimize_without_warnings(jnp.sum, [1.0, 0.5], constraints=constraint, method=method)
    assert result.status == Status.UNBOUNDED


def test_wrong_gradient_does_not_converge():
    fun = lambda x: (squared_norm(x - 1), 2 * (x + 1))
    constraint = LinearConstraint([1, -1, 0], 0, 0)
    result = minimize_without_warnings(
        fun, np.zeros(3), constraints=constraint, value_and_grad=True
    )
    assert result.status == Status.LINE_SEARCH_FAILED


def test_non_finite_start_is_reported():
    constraint = NonlinearConstraint(jnp.log, 0)
    assert (
        minimize_without_warnings(jnp.sum, [-1.0, 2], constraints=constraint).status
        == Status.NON_FINITE
    )


def test_trial_outside_domain_is_rejected():
    entropy = lambda p: jnp.sum(p * jnp.log(p))
    moments = LinearConstraint([np.ones(6), np.arange(1, 7)], [1, 5.5], [1, 5.5])
    result = lj.minimize(entropy, np.full(6, 0.5), constraints=moments)
    # The distribution of maximum entropy is exponential in the constrained moment.
    np.testing.assert_allclose(np.diff(np.log(result.x)), result.multipliers[1], rtol=1e-5)


@pytest.mark.parametrize("name", ["gtol", "ftol", "xtol"])
def test_explicit_tolerance_also_requires_feasibility(name):
    result = solve_hs71(**{name: 1e-1})
    assert result.status == Status[name.upper()] and result.constraint_violation < 1e-9


def test_budgets_end_solve_and_trace_records_each_iteration():
    with pytest.warns(lj.ConvergenceWarning, match="MAXFUN"):
        assert solve_hs71(maxfun=3).nfev == 3
    with pytest.warns(lj.ConvergenceWarning, match="MAXITER"):
        assert solve_hs71(maxiter=2).nit == 2
    values = []
    result = solve_hs71(trace=True, callback=lambda iterate: values.append(iterate.fun))
    np.testing.assert_array_equal(result.trace.fun[1 : result.nit + 1], values)
    assert result.trace.grad_norm[result.nit] < 1e-6
