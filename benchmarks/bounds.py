"""Time to solution with bounds, and the overhead of inactive bounds."""

import functools

import jax.numpy as jnp
import numpy as np

from benchmarks import models, peers
from benchmarks.comparison import (
    GTOL,
    MAXITER,
    format_speedups,
    measure_speedups,
    measure_times_to_solution,
)
from benchmarks.iteration import measure_iteration_times, rosenbrock, separable_quartic
from benchmarks.timing import compute_geometric_mean

FACTORIES = {
    "lbfgs_jax": peers.make_minimize,
    "SciPy": peers.make_scipy_lbfgsb,
    "jaxopt": peers.make_jaxopt_lbfgsb,
}


def add_bounds(fun, x0, data, lower, upper=np.inf):
    bounds = tuple(np.broadcast_to(bound, x0.shape).astype(float) for bound in (lower, upper))
    return fun, np.clip(x0, *bounds), data, bounds


def make_obstacle_problem(side_length, load):
    """The obstacle problem: a loaded membrane with fixed edges and a sinusoidal lower bound."""

    def energy(u):
        u = jnp.pad(u.reshape(side_length, side_length), 1)
        elastic_energy = sum(jnp.sum(jnp.diff(u, axis=axis) ** 2) for axis in (0, 1))
        return elastic_energy / 2 + load * jnp.sum(u) / side_length**2

    profile = np.sin(np.linspace(0, 3 * np.pi, side_length))
    return add_bounds(
        energy, np.zeros(side_length**2), (), 0.02 * np.outer(profile, profile).ravel() - 0.1
    )


def make_nonnegative_least_squares(n, shift):
    """A lower `shift` gives more zero coefficients in the solution."""
    rng = np.random.default_rng(n)
    features = rng.normal(size=(2 * n, n)) + 0.5 * rng.normal(size=(2 * n, 1))
    true_params = rng.normal(size=n) + shift
    features *= np.geomspace(0.3, 3, n)
    targets = features @ np.maximum(true_params, -0.05) + 0.1 * rng.normal(size=2 * n)
    loss = lambda w, features, targets: jnp.mean((features @ w - targets) ** 2)
    return add_bounds(loss, np.ones(n), (features, targets), 0)


def make_nonnegative_factorization():
    fun, x0, (matrix, mask) = models.make_factorization(100, 80, 4)
    return add_bounds(fun, np.abs(x0), (np.abs(matrix), mask), 0)


CASES = {
    "Rosenbrock": lambda: add_bounds(
        rosenbrock, np.full(10, -1.0), (), -2, np.linspace(2, 0.2, 10)
    ),
    "least squares, small": lambda: make_nonnegative_least_squares(10, 0),
    "logistic": lambda: add_bounds(*models.make_logistic(raw=False), -0.5, 0.5),
    "least squares, medium": lambda: make_nonnegative_least_squares(100, -1),
    "least squares, large": lambda: make_nonnegative_least_squares(1000, 1.5),
    "non-negative factorization": make_nonnegative_factorization,
    "membrane, small": lambda: make_obstacle_problem(30, 10),
    "membrane, light load": lambda: make_obstacle_problem(100, 1.5),
    "deblurring": lambda: add_bounds(*models.make_deblurring(), 0, 1),
    "membrane, heavy load": lambda: make_obstacle_problem(200, 100),
    "bag of words": lambda: add_bounds(*models.make_bag_of_words(), -0.2, 0.2),
}


def measure_case(fun, x0, data, bounds):
    x = peers.make_minimize(fun, GTOL, MAXITER, bounds=bounds)(x0, *data)[0]
    active_fraction = np.mean((x == bounds[0]) | (x == bounds[1]))
    times = measure_times_to_solution(FACTORIES, fun, x0, data, bounds=bounds)
    return f"{x0.size:,}, {active_fraction:.0%} active", times


def measure_inactive_bounds_overhead(n):
    make_unconstrained = functools.partial(peers.make_minimize, method="lbfgs")
    factories = {
        "unconstrained": make_unconstrained,
        "bounded": functools.partial(make_unconstrained, bounds=(-100, 100)),
    }
    times = [measure_iteration_times(factories, fun, n) for fun in (rosenbrock, separable_quartic)]
    return compute_geometric_mean(time["bounded"] / time["unconstrained"] for time in times)


def run():
    yield (
        "Time to solution with bounds",
        "3×, none slower",
        format_speedups(measure_speedups(CASES, measure_case)),
    )
    overheads = ", ".join(f"{measure_inactive_bounds_overhead(n):.2f}" for n in (10, 1000, 100_000))
    yield "Time ratio, inactive bounds to no bounds, n = 10, 1e3, 1e5", "at most 1.5", overheads
