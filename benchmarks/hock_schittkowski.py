"""The Hock–Schittkowski problems of `sif2jax` whose name has an even CRC-32."""

import warnings
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import slsqp_jax

from benchmarks.constrained_models import Model, make_slsqp
from benchmarks.constraints import solve_model
from benchmarks.timing import compute_geometric_mean, print_table

MAX_VIOLATION, MAX_RELATIVE_GAP = 1e-6, 1e-5


def load_models():
    """Yield the name, the model and the published optimum of each problem."""
    import sif2jax  # Imported lazily, because the import takes over a minute.

    problems = {
        p.name: p
        for p in (
            *sif2jax.constrained_minimisation_problems,
            *sif2jax.constrained_quadratic_problems,
        )
    }
    for name, problem in sorted(problems.items()):
        if name.startswith("HS") and zlib.crc32(name.encode()) % 2 == 0:
            yield name, convert_problem(problem), problem.expected_objective_value


def convert_problem(problem):
    def select_constraints(index):
        return lambda x, _: jnp.concatenate(
            [*map(jnp.ravel, jax.tree.leaves(problem.constraint(x)[index])), x[:0]]
        )

    bounds = problem.bounds and tuple(np.asarray(bound, float) for bound in problem.bounds)
    fun = lambda x, _: problem.objective(x, problem.args)
    return Model(
        fun, select_constraints(0), select_constraints(1), np.asarray(problem.y0, float), bounds
    )


def solve_with_slsqp_jax(model):
    """Use the SciPy-like function, which also scales the problem."""
    return slsqp_jax.minimize_like_scipy(
        model.fun,
        jnp.asarray(model.x0),
        (1.0,),
        bounds=model.bounds and scipy.optimize.Bounds(*model.bounds),
        constraints=model.build_constraints(1.0),
        options={"maxiter": 2000},
    )


def is_solved(model, x, optimum):
    gap = float(model.fun(jnp.asarray(x), 1.0)) - optimum
    return (
        gap <= MAX_RELATIVE_GAP * max(1, abs(optimum))
        and model.compute_violation(jnp.asarray(x)) <= MAX_VIOLATION
    )


def can_improve(model, x):
    """Whether `x` is infeasible, or SLSQP finds a lower point from a start near it."""
    value, rng = float(model.fun(x, 1.0)), np.random.default_rng(0)
    nearby = model._replace(x0=np.asarray(x) * (1 + 1e-4 * rng.normal(size=x.size)))
    result = make_slsqp(nearby, 1e-12)(1.0)
    is_lower = result.fun < value - MAX_RELATIVE_GAP * max(1, abs(value))
    is_lower &= model.compute_violation(jnp.asarray(result.x)) <= MAX_VIOLATION**1.5
    return is_lower or model.compute_violation(x) > MAX_VIOLATION


def run(include_slsqp_jax=True):
    solvers = ["lbfgs_jax", "SLSQP", "SLSQP, tol=1e-10"] + ["slsqp-jax"] * include_slsqp_jax
    counts, ratios, misses, false_count = dict.fromkeys(solvers, 0), [], [], 0
    models = [
        (name, model, float(optimum))
        for name, model, optimum in load_models()
        if optimum is not None
    ]
    for name, model, optimum in models:
        with warnings.catch_warnings(action="ignore"):
            ours, slsqp = solve_model(model, 1.0), make_slsqp(model)(1.0)
            counts["SLSQP, tol=1e-10"] += is_solved(model, make_slsqp(model, 1e-10)(1.0).x, optimum)
            if include_slsqp_jax:
                counts["slsqp-jax"] += is_solved(model, solve_with_slsqp_jax(model).value, optimum)
        solved = (
            bool(ours.success) and is_solved(model, ours.x, optimum),
            is_solved(model, slsqp.x, optimum),
        )
        counts["lbfgs_jax"], counts["SLSQP"] = (
            counts["lbfgs_jax"] + solved[0],
            counts["SLSQP"] + solved[1],
        )
        ratios += [int(ours.nfev) / slsqp.point_count] * all(solved)
        if not solved[0]:
            false_count += bool(ours.success) and can_improve(model, ours.x)
            misses.append(
                (name, ours.status_name, *(f"{v:.6g}" for v in (ours.fun, slsqp.fun, optimum)))
            )
        jax.clear_caches()
    print_table(["not solved", "status", "lbfgs_jax", "SLSQP", "published"], misses)
    yield f"Hock–Schittkowski: solved of {len(models)}", "more than either peer", counts
    yield "Hock–Schittkowski: successes that are not local minima", "none", false_count
    yield (
        "Hock–Schittkowski: evaluations over SLSQP's",
        "1.25×",
        f"{compute_geometric_mean(ratios):.2f}×",
    )
