"""Time to differentiate a validation loss with respect to the penalties, including the solve."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from sklearn import datasets

import lbfgs_jax as lj
from benchmarks import models
from benchmarks.comparison import format_speedups, measure_speedups
from benchmarks.peers import jaxopt
from benchmarks.timing import measure_best_times

GRADIENT_RTOL = 1e-4
TOLERANCES = 10.0 ** -np.arange(3, 13)


def logistic_loss(w, features, labels):
    z = features @ w
    return jnp.mean(jnp.logaddexp(0, z) - labels * z)


def penalized_loss(w, log_penalties, *training):
    return logistic_loss(w, *training) + jnp.sum(jnp.exp(log_penalties) * w**2)


def solve_with_lbfgs_jax(x0, args, tolerance):
    return lj.minimize(penalized_loss, x0, args, gtol=tolerance).x


def solve_with_optimistix(solver_class, x0, args, tolerance):
    solver, fun = (
        solver_class(rtol=tolerance, atol=tolerance),
        lambda w, args: penalized_loss(w, *args),
    )
    return optimistix.minimise(fun, solver, x0, args, max_steps=5000, throw=False).value


def solve_with_jaxopt(x0, args, tolerance):
    linear_solve = functools.partial(jaxopt.linear_solve.solve_cg, tol=tolerance)
    options = {
        "tol": tolerance,
        "maxiter": 5000,
        "implicit_diff_solve": linear_solve,
        "verbose": False,
    }
    return jaxopt.LBFGS(penalized_loss, **options).run(x0, *args).params


SOLVERS = {
    "lbfgs_jax": solve_with_lbfgs_jax,
    "optimistix": functools.partial(solve_with_optimistix, optimistix.LBFGS),
    "optimistix BFGS": functools.partial(solve_with_optimistix, optimistix.BFGS),
    "jaxopt": solve_with_jaxopt,
}


def compute_exact_gradient(log_penalties, training, validation):
    w = jnp.zeros_like(log_penalties)
    for _ in range(15):  # Newton's method
        hessian = jax.hessian(penalized_loss)(w, log_penalties, *training)
        w -= jnp.linalg.solve(hessian, jax.grad(penalized_loss)(w, log_penalties, *training))
    return (
        -2
        * jnp.exp(log_penalties)
        * w
        * jnp.linalg.solve(hessian, jax.grad(logistic_loss)(w, *validation))
    )


def measure_case(features, labels):
    """Time each solver at the largest tolerance whose gradient is within GRADIENT_RTOL."""
    data = [(jnp.asarray(features[k::2]), jnp.asarray(labels[k::2], float)) for k in (0, 1)]
    log_penalties, runs = jnp.full(features.shape[1], -6.0), {}
    exact = compute_exact_gradient(log_penalties, *data)
    is_accurate = lambda run: (
        jnp.linalg.norm(run() - exact) <= GRADIENT_RTOL * jnp.linalg.norm(exact)
    )
    for name, solve in SOLVERS.items():

        def validation_loss(log_penalties, training, validation, tolerance, solve=solve):
            return logistic_loss(
                solve(jnp.zeros_like(log_penalties), (log_penalties, *training), tolerance),
                *validation,
            )

        gradient = jax.jit(jax.grad(validation_loss))
        trials = (
            functools.partial(gradient, log_penalties, *data, tolerance) for tolerance in TOLERANCES
        )
        runs[name] = next(filter(is_accurate, trials), None)
    times = measure_best_times(
        {name: run for name, run in runs.items() if run}, rounds=15, warm=True
    )
    return f"{log_penalties.size:,}", dict.fromkeys(runs, np.inf) | times


def load_dataset(load, raw):
    features, labels = load(return_X_y=True)
    return features if raw else models.standardize(features), labels % 2


def make_synthetic_dataset(row_count, n):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(row_count, n)) * np.geomspace(0.1, 3, n)
    return features, features @ rng.normal(size=n) / 5 + rng.logistic(size=row_count) > 0


CASES = {
    "breast cancer": lambda: load_dataset(datasets.load_breast_cancer, raw=False),
    "odd digits, raw features": lambda: load_dataset(datasets.load_digits, raw=True),
    "synthetic": lambda: make_synthetic_dataset(4000, 500),
}


def run():
    yield (
        "Implicit differentiation speedup",
        "2×",
        format_speedups(measure_speedups(CASES, measure_case)),
    )
