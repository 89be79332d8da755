"""Test problems with known minimizers. Most are from Moré, Garbow and Hillstrom (1981)."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import lbfgs_jax as lj


class Problem(NamedTuple):
    fun: Callable
    x0: np.ndarray
    solution: np.ndarray
    condition: float  # Approximate condition number of the Hessian at `solution`; inf if singular.


def rosenbrock_2d(x):
    return (x[0] - 2) ** 2 + 30 * (x[1] - x[0] ** 2) ** 2


ROSENBROCK_2D_X0 = np.array([-1.5, 0.5])


def rosenbrock(x):
    return jnp.sum(100 * (x[1::2] - x[::2] ** 2) ** 2 + (1 - x[::2]) ** 2)


def beale(x):
    return sum((c - x[0] * (1 - x[1] ** k)) ** 2 for k, c in [(1, 1.5), (2, 2.25), (3, 2.625)])


def wood(x):
    pairs = 100 * (x[1] - x[0] ** 2) ** 2 + 90 * (x[3] - x[2] ** 2) ** 2
    coupling = 10 * (x[1] + x[3] - 2) ** 2 + 0.1 * (x[1] - x[3]) ** 2
    return pairs + (1 - x[0]) ** 2 + (1 - x[2]) ** 2 + coupling


def powell_singular(x):
    squares = (x[0] + 10 * x[1]) ** 2 + 5 * (x[2] - x[3]) ** 2
    return squares + (x[1] - 2 * x[2]) ** 4 + 10 * (x[0] - x[3]) ** 4


def brown_badly_scaled(x):
    return (x[0] - 1e6) ** 2 + (x[1] - 2e-6) ** 2 + (x[0] * x[1] - 2) ** 2


def make_spd_matrix(n, condition, seed=0):
    basis, _ = np.linalg.qr(np.random.default_rng(seed).normal(size=(n, n)))
    return basis * np.geomspace(1 / condition, 1, n) @ basis.T


def make_quadratic_problem(n, condition, solution):
    factor = np.linalg.cholesky(make_spd_matrix(n, condition)).T

    def fun(x):
        return jnp.sum((factor.astype(x.dtype) @ (x - solution.astype(x.dtype))) ** 2)

    return Problem(fun, np.random.default_rng(1).normal(size=n), solution, condition)


def make_logistic_problem(n=8, row_count=200):
    rng = np.random.default_rng(2)
    features = rng.normal(size=(row_count, n)) + rng.normal(size=(row_count, 1))
    labels = rng.random(row_count) < 1 / (1 + np.exp(-features @ rng.normal(size=n)))
    solution = np.zeros(n)
    for _ in range(30):  # Newton's method
        p = 1 / (1 + np.exp(-features @ solution))
        solution -= np.linalg.solve(
            features.T * (p * (1 - p)) @ features, features.T @ (p - labels)
        )

    def fun(w):
        z = features.astype(w.dtype) @ w
        return jnp.mean(jnp.logaddexp(0, z) - labels.astype(w.dtype) * z)

    return Problem(fun, np.zeros(n), solution, 100)


def make_centered_mean_problem():
    """x0 equals the solution, zero, where the gradient consists only of rounding error."""
    data = np.random.default_rng(3).normal(size=(50, 2))
    data -= data.mean(axis=0)
    fun = lambda x: jnp.sum((x[None] - data.astype(x.dtype)) ** 2)
    return Problem(fun, np.zeros(2), np.zeros(2), 1)


def _make_problem(fun, x0, solution, condition):
    return Problem(fun, np.array(x0, float), np.array(solution, float), condition)


PROBLEMS = {
    "rosenbrock 2d": _make_problem(rosenbrock_2d, ROSENBROCK_2D_X0, [2, 4], 1e4),
    "rosenbrock 2d, distant x0": _make_problem(rosenbrock_2d, [-150, 5000], [2, 4], 1e4),
    "rosenbrock": _make_problem(rosenbrock, np.linspace(-1.5, 1.2, 20), np.ones(20), 3e3),
    "beale": _make_problem(beale, [1, 1], [3, 0.5], 200),
    "wood": _make_problem(wood, [-3, -1, -3, -1], np.ones(4), 2e3),
    "powell": _make_problem(powell_singular, [3, -1, 0, 1], np.zeros(4), np.inf),
    "brown": _make_problem(brown_badly_scaled, [1, 1], [1e6, 2e-6], 10),
    "quartic": _make_problem(lambda x: jnp.sum((x - 1) ** 4), [3, -2, 0], np.ones(3), np.inf),
    "exponential": _make_problem(
        lambda x: jnp.exp(x[0]) - 4 * x[0] + (x[1] - 1) ** 2, [30, 0], [np.log(4), 1], 2
    ),
    "barrier": _make_problem(lambda x: jnp.sum(x - 0.01 * jnp.log(x)), [0.5, 3], [0.01, 0.01], 1),
    "cancellation": _make_problem(
        lambda x: jnp.sum(jnp.cosh(x - 1)) - 3, [3, -2, 0], np.ones(3), 1
    ),
    "pseudo-huber": _make_problem(
        lambda x: jnp.sum(jnp.sqrt(1 + (x - 1) ** 2)), [300, -20, 0], np.ones(3), 1
    ),
    "quadratic": make_quadratic_problem(30, 1e3, np.linspace(-1, 2, 30)),
    "ill-conditioned quadratic": make_quadratic_problem(5, 1e8, np.linspace(1, 2, 5)),
    "zero solution": make_quadratic_problem(20, 1e2, np.zeros(20)),
    "sparse solution": make_quadratic_problem(100, 1e2, 1.0 * (np.arange(100) % 4 == 0)),
    "logistic": make_logistic_problem(),
    "centered mean": make_centered_mean_problem(),
}


# Problem 71 of Hock and Schittkowski (1981), with its published solution.
HS71_X0 = np.array([1.0, 5, 5, 1])
HS71_SOLUTION = [1, 4.7429996, 3.8211500, 1.3794083]
HS71_MULTIPLIERS = [0.5522937, -0.1614686]


def hs71(x):
    return x[0] * x[3] * (x[0] + x[1] + x[2]) + x[2]


def build_hs71_options(product=25.0, square=40.0):
    constraints = [
        lj.NonlinearConstraint(jnp.prod, product),
        lj.NonlinearConstraint(lambda x: x @ x, square, square),
    ]
    return {"bounds": (1, 5), "constraints": constraints}


def solve_hs71(product=25.0, square=40.0, **options):
    return lj.minimize(hs71, HS71_X0, **build_hs71_options(product, square), **options)
