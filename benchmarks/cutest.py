"""Evaluations needed to reach a projected gradient of 1e-5 on CUTEst, with default settings."""

import functools
import math
import tomllib
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import lbfgs_jax as lj
from benchmarks import peers
from benchmarks.timing import compute_geometric_mean, print_table

GTOL, MAX_EVALUATIONS, MIN_HARD_EVALUATIONS = 1e-5, 2000, 100
# An iteration of SciPy's BFGS costs O(n³).
MAX_SCIPY_BFGS_SIZE = 500
PROBLEM_NAMES = tomllib.loads(Path(__file__).with_name("cutest_problems.toml").read_text())
PROFILE_PATH = Path(__file__).parents[1] / "docs" / "cutest.svg"


def load_problem(name, is_bounded):
    import sif2jax  # Imported lazily, because the import takes over a minute.

    problem = sif2jax.cutest.get_problem(name)
    fun, x0 = lambda x: problem.objective(x, problem.args), jnp.asarray(problem.y0, float)
    if not is_bounded:
        return fun, x0, None
    bounds = tuple(np.asarray(bound, float) for bound in problem.bounds)
    return fun, jnp.clip(x0, *bounds), bounds


def count_lbfgs_jax_evaluations(fun, x0, bounds):
    result = lj.minimize(fun, x0, bounds=bounds, gtol=GTOL, maxfun=MAX_EVALUATIONS)
    is_solved = (
        peers.compute_projected_gradient_norm(result.x, jax.jit(jax.grad(fun))(result.x), bounds)
        <= GTOL
    )
    return int(result.nfev) if is_solved else math.inf


def count_baseline_evaluations(factory, fun, x0, bounds):
    """Count evaluations up to the first that meets GTOL. Consecutive duplicates count once."""
    evaluations = []

    def record_evaluation(*evaluation):
        evaluation = tuple(map(float, evaluation))
        if evaluation not in evaluations[-1:]:
            evaluations.append(evaluation)

    def evaluate(x):
        value, gradient = jax.value_and_grad(fun)(x)
        jax.debug.callback(
            record_evaluation, peers.compute_projected_gradient_norm(x, gradient, bounds), value
        )
        return value, gradient

    @jax.custom_vjp
    def instrumented_fun(x):
        return evaluate(x)[0]

    instrumented_fun.defvjp(evaluate, lambda gradient, cotangent: (cotangent * gradient,))
    options = {} if bounds is None else {"bounds": bounds}
    jax.block_until_ready(factory(instrumented_fun, GTOL, MAX_EVALUATIONS, **options)(x0))
    jax.effects_barrier()
    converged_counts = (
        k
        for k, (gradient_norm, _) in enumerate(evaluations[:MAX_EVALUATIONS], 1)
        if gradient_norm <= GTOL
    )
    return next(converged_counts, math.inf)


def count_all_baselines(fun, x0, bounds):
    factories = peers.LIMITED_MEMORY if bounds is None else {"SciPy": peers.make_scipy_lbfgsb}
    if bounds is None and x0.size <= MAX_SCIPY_BFGS_SIZE:
        factories = factories | {"SciPy BFGS": peers.make_scipy_bfgs}
    return {
        name: count_baseline_evaluations(factory, fun, x0, bounds)
        for name, factory in factories.items()
    }


def count_category_evaluations(category):
    counts = []
    for name in PROBLEM_NAMES[category].split():
        problem = load_problem(name, category == "bounded")
        with warnings.catch_warnings(action="ignore"):
            counts.append(
                {"lbfgs_jax": count_lbfgs_jax_evaluations(*problem)} | count_all_baselines(*problem)
            )
        jax.clear_caches()
    return counts


def compare_counts(counts, baseline):
    """Return the counts of attempted, solved (per solver) and hard problems, and the
    geometric mean of the evaluation ratio on the hard problems."""
    pairs = np.array([(row["lbfgs_jax"], row[baseline]) for row in counts if baseline in row])
    hard = np.minimum(pairs[pairs.max(axis=1) >= MIN_HARD_EVALUATIONS], MAX_EVALUATIONS)
    ratio = compute_geometric_mean(hard[:, 1] / hard[:, 0])
    return len(pairs), *np.isfinite(pairs).sum(axis=0), len(hard), f"{ratio:.2f}×"


def plot_profile(axes, counts, title):
    """Plot the Dolan–Moré performance profile of the solvers that attempted every problem."""
    names = [name for name in counts[0] if all(name in row for row in counts)]
    matrix = np.array([[row[name] for name in names] for row in counts])
    factors = np.geomspace(1, 64, 400)
    best = np.minimum(matrix.min(axis=1), MAX_EVALUATIONS)
    for name, column in zip(names, matrix.T, strict=True):
        axes.step(factors, (column <= factors[:, None] * best).mean(axis=1), label=name)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(title=title, xlabel="evaluations relative to the best solver", ylim=(0, 1))
    axes.legend(loc="lower right")


def run():
    counts = {category: count_category_evaluations(category) for category in PROBLEM_NAMES}
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    for axes, category in zip(panels, counts, strict=True):
        plot_profile(axes, counts[category], f"{len(counts[category])} {category} problems")
    panels[0].set_ylabel("fraction of problems solved")
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(PROFILE_PATH, metadata={"Date": None})

    rows = {
        (category, baseline): compare_counts(counts[category], baseline)
        for category in counts
        for baseline in list(functools.reduce(dict.__or__, counts[category]))[1:]
    }
    header = [
        "problems",
        "baseline",
        "attempted",
        "lbfgs_jax solved",
        "baseline solved",
        "hard",
        "evaluation ratio",
    ]
    print_table(header, (key + row for key, row in rows.items()))
    for category in counts:
        _, lbfgs_jax_solved, baseline_solved, *_ = max(
            (r for k, r in rows.items() if k[0] == category), key=lambda r: r[2]
        )
        yield (
            f"CUTEst, {category}: solved",
            "no fewer than any baseline",
            f"{lbfgs_jax_solved}, against {baseline_solved}",
        )
    for category, baseline, target in [
        ("unconstrained", "optax", "2×"),
        ("unconstrained", "SciPy BFGS", "2×"),
        ("unconstrained", "SciPy", "3×"),
        ("bounded", "SciPy", "2×"),
    ]:
        yield (
            f"CUTEst, {category} and hard: fewer evaluations than {baseline}",
            target,
            rows[category, baseline][-1],
        )
