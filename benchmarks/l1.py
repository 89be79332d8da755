"""L1 logistic regression. Each solver stops within a relative gap of 1e-6 of the best value."""

import functools
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import datasets
from sklearn.linear_model import LogisticRegression

import lbfgs_jax as lj
from benchmarks import models
from benchmarks.comparison import format_speedups
from benchmarks.peers import jaxopt
from benchmarks.timing import format_duration, measure_best_times, print_table

RELATIVE_GAP = 1e-6


def loss(w, features, labels):
    z = features @ w
    return jnp.mean(jnp.logaddexp(0, z) - labels * z)


def make_synthetic_dataset(row_count, n):
    rng = np.random.default_rng(0)
    features = (
        rng.normal(size=(row_count, n))
        + rng.normal(size=(row_count, 5)) @ rng.normal(size=(5, n)) / 3
    )
    return features, features[:, :20] @ rng.normal(size=20) + rng.logistic(size=row_count) > 0


def load_dataset(load):
    features, labels = load(return_X_y=True)
    return models.standardize(features), labels % 2


CASES = {
    "breast cancer": (lambda: load_dataset(datasets.load_breast_cancer), 3e-3),
    "odd digits": (lambda: load_dataset(datasets.load_digits), 3e-3),
    "tall": (lambda: make_synthetic_dataset(2000, 500), 5e-3),
    "wide": (lambda: make_synthetic_dataset(300, 5000), 2e-2),
}


@jax.jit
def solve_with_lbfgs_jax(maxiter, weight, features, labels):
    x0 = jnp.zeros(features.shape[1])
    return lj.minimize(loss, x0, (features, labels), l1=weight, gtol=0, maxiter=maxiter).x


@jax.jit
def solve_with_jaxopt(maxiter, weight, features, labels):
    solver = jaxopt.ProximalGradient(loss, jaxopt.prox.prox_lasso, acceleration=True)
    x0, args = jnp.zeros(features.shape[1]), (weight, features, labels)
    initial_step = jaxopt.OptStep(x0, solver.init_state(x0, *args))
    return jax.lax.fori_loop(0, maxiter, lambda _, step: solver.update(*step, *args), initial_step)[
        0
    ]


def solve_with_liblinear(maxiter, weight, features, labels):
    options = {"solver": "liblinear", "tol": 1e-12, "fit_intercept": False, "random_state": 0}
    estimator = LogisticRegression(
        l1_ratio=1, C=1 / weight / len(labels), max_iter=maxiter, **options
    )
    with warnings.catch_warnings(action="ignore"):
        return estimator.fit(np.asarray(features), np.asarray(labels)).coef_[0]


def measure_case(weight, *data):
    objective = lambda w: loss(w, *data) + weight * jnp.sum(jnp.abs(w))
    min_value = min(
        objective(solve_with_lbfgs_jax(2000, weight, *data)),
        objective(solve_with_liblinear(30, weight, *data)),
    )
    iteration_limits, runs = np.unique(np.geomspace(1, 20_000, 110).astype(int)), {}
    for solve in (solve_with_lbfgs_jax, solve_with_jaxopt, solve_with_liblinear):
        trials = (functools.partial(solve, int(k), weight, *data) for k in iteration_limits)
        runs[solve] = next(
            (run for run in trials if objective(run()) <= min_value * (1 + RELATIVE_GAP)), None
        )
    return dict.fromkeys(runs, math.inf) | measure_best_times(
        {k: run for k, run in runs.items() if run}, 15
    )


def run():
    rows, ratios = [], []
    for name, (load, weight) in CASES.items():
        data = [jnp.asarray(array, float) for array in load()]
        times = measure_case(weight, *data)
        ratios.append(times[solve_with_jaxopt] / times[solve_with_lbfgs_jax])
        size = "{:,} × {:,}".format(*data[0].shape)
        rows.append((name, size, *map(format_duration, times.values()), f"{ratios[-1]:.1f}×"))
    print_table(
        ["data", "size", "lbfgs_jax", "jaxopt", "scikit-learn", "speedup over jaxopt"], rows
    )
    yield "L1 logistic regression, against jaxopt", "2×", format_speedups(ratios)
