"""Batches of small problems, compared with `vmap` of each baseline solver.

`python -m benchmarks.batches` measures only `jit(minimize_batch)`, on the unbounded cases, against
the baseline that was fastest in the full comparison.
"""

import functools
import math
from time import perf_counter

import jax
import jax.numpy as jnp
import numpy as np

import lbfgs_jax as lj
from benchmarks import peers
from benchmarks.comparison import GTOL, format_speedups
from benchmarks.iteration import rosenbrock
from benchmarks.timing import format_duration, measure_best_times, print_table

MAXITER = 1000
MIN_SOLVED_FRACTION = 0.99
# Skip a baseline that is slower on this many problems than another baseline is on the whole batch.
SAMPLE_SIZE = 10_000
ENTRY_POINTS = "`minimize_batch`", "`jit(minimize_batch)`", "`jit(vmap(minimize))`"
BASELINES = {
    k: factory for k, factory in (peers.LIMITED_MEMORY | peers.DENSE).items() if "SciPy" not in k
}


def make_curve_fits(curve, true_params, x0s):
    times, rng = np.linspace(0, 5, 40), np.random.default_rng(1)
    values = jax.vmap(curve, (0, None))(true_params, times) + 0.05 * rng.normal(
        size=(len(true_params), 40)
    )
    return lambda p, values: jnp.mean((curve(p, times) - values) ** 2), x0s, (values,)


def make_decay_fits(batch_size):
    true_params = np.random.default_rng(0).uniform([1, 0.5, -1], [5, 3, 1], (batch_size, 3))
    return make_curve_fits(
        lambda p, t: p[0] * jnp.exp(-p[1] * t) + p[2], true_params, np.ones((batch_size, 3))
    )


def make_peak_fits(batch_size):
    peak = lambda p, t: p[0] * jnp.exp(-(((t - p[1]) * p[2]) ** 2)) + p[3] + p[4] * t
    true_params = np.random.default_rng(0).uniform(
        [1, 2, 1, -1, -0.1], [5, 3, 2, 1, 0.1], (batch_size, 5)
    )
    return make_curve_fits(peak, true_params, np.tile([2, 2.5, 1.2, 0, 0], (batch_size, 1)))


def make_multi_start(batch_size, n):
    return rosenbrock, np.random.default_rng(0).uniform(-2, 2, (batch_size, n)), ()


def make_regressions(batch_size, n, row_count, shares_features):
    """The penalties span three orders of magnitude, so iteration counts vary widely."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1 if shares_features else batch_size, row_count, n))
    logits = (features @ rng.normal(size=(batch_size, n, 1)))[..., 0]
    data = (
        1.0 * (logits + rng.logistic(size=logits.shape) > 0),
        10 ** rng.uniform(-4, -1, batch_size),
    )

    def loss(w, labels, penalty, features=features[0]):
        z = features @ w
        return jnp.mean(jnp.logaddexp(0, z) - labels * z) + penalty * jnp.sum(w**2)

    return loss, np.zeros((batch_size, n)), data + (() if shares_features else (features,))


CASES = {
    "decay curves": lambda: make_decay_fits(10_000),
    "peaks": lambda: make_peak_fits(3_000),
    "multi-start, n = 2": lambda: make_multi_start(100_000, 2),
    "multi-start, n = 10": lambda: make_multi_start(1_000, 10),
    "regressions, separate features": lambda: make_regressions(
        1_000, 16, 100, shares_features=False
    ),
    "regressions, shared features": lambda: make_regressions(1_000, 100, 300, shares_features=True),
}
BOUNDED_CASES = {
    "decay curves": lambda: (*make_decay_fits(3_000), (np.zeros(3), np.array([4.0, 2, 1]))),
    "multi-start, n = 2": lambda: (
        *make_multi_start(10_000, 2),
        (np.full(2, -2.0), np.full(2, 0.8)),
    ),
    "regressions": lambda: (*make_regressions(1_000, 16, 100, False), (np.zeros(16), np.ones(16))),
}


def make_minimize_batch(fun, **bounds_option):
    options = {"gtol": GTOL, "maxiter": MAXITER} | bounds_option
    return lambda x0s, *data: (lj.minimize_batch(fun, x0s, data, **options).x,)


def select_baseline_runs(candidates, inputs, is_accurate):
    """Return the accurate baselines within 3× of the fastest. A slow one can take minutes."""

    def measure_run(solve, inputs):
        run = functools.partial(solve.lower(*inputs).compile(), *inputs)
        start_time = perf_counter()
        x = run()[0].block_until_ready()
        return perf_counter() - start_time, x, run

    sample_times, times, runs = dict.fromkeys(candidates, 0), {}, {}
    if len(inputs[0]) > SAMPLE_SIZE:
        sample = [array[:SAMPLE_SIZE] for array in inputs]
        sample_times = {name: measure_run(solve, sample)[0] for name, solve in candidates.items()}
    for name in sorted(candidates, key=sample_times.get):
        if sample_times[name] < min(times.values(), default=math.inf):
            time, x, run = measure_run(candidates[name], inputs)
            if is_accurate(x):
                times[name], runs[name] = time, run
    return {name: run for name, run in runs.items() if times[name] < 3 * min(times.values())}


def measure_case(fun, x0s, data, bounds=None, *, entry_points, baseline_name):
    bounds_option = {} if bounds is None else {"bounds": bounds}
    inputs = [jnp.asarray(array) for array in (x0s, *data)]
    compute_gradient_norms = jax.vmap(
        lambda x, *data: peers.compute_projected_gradient_norm(x, jax.grad(fun)(x, *data), bounds)
    )
    is_accurate = lambda x: (
        np.mean(compute_gradient_norms(x, *inputs[1:]) <= 1.001 * GTOL) >= MIN_SOLVED_FRACTION
    )
    make_vmapped = lambda factory: jax.jit(jax.vmap(factory(fun, GTOL, MAXITER, **bounds_option)))

    solve_functions = (
        make_minimize_batch(fun, **bounds_option),
        jax.jit(make_minimize_batch(fun, **bounds_option)),
        make_vmapped(peers.make_minimize),
    )
    runs = {
        entry_point: functools.partial(solve, *inputs)
        for entry_point, solve in zip(ENTRY_POINTS, solve_functions, strict=True)
        if entry_point in entry_points
    }
    runs = {entry_point: run for entry_point, run in runs.items() if is_accurate(run()[0])}
    baselines = BASELINES if bounds is None else {"jaxopt": peers.make_jaxopt_lbfgsb}
    if baseline_name is not None:
        baselines = {baseline_name: baselines[baseline_name]}
    runs |= select_baseline_runs(
        {name: make_vmapped(factory) for name, factory in baselines.items()}, inputs, is_accurate
    )
    return dict.fromkeys([*entry_points, *baselines], math.inf) | measure_best_times(
        runs, rounds=9, warm=True
    )


def compare_cases(cases, entry_points=ENTRY_POINTS, get_baseline_name=lambda case_name: None):
    """Print the times, and return the speedups of each entry point."""
    ratios = {entry_point: [] for entry_point in entry_points}

    def generate_rows():
        for name, build in cases.items():
            case = build()
            times = measure_case(
                *case, entry_points=entry_points, baseline_name=get_baseline_name(name)
            )
            lbfgs_jax_times = {entry_point: times.pop(entry_point) for entry_point in entry_points}
            baseline = min(times, key=times.get)
            baseline_cell = "all failed"
            if math.isfinite(times[baseline]):
                baseline_cell = f"{format_duration(times[baseline])} ({baseline})"
                for entry_point in entry_points:
                    ratios[entry_point].append(times[baseline] / lbfgs_jax_times[entry_point])
            yield (
                name,
                "{:,} × {}".format(*case[1].shape),
                *map(format_duration, lbfgs_jax_times.values()),
                baseline_cell,
            )

    print_table(["problems", "size", *entry_points, "fastest baseline"], generate_rows())
    return ratios


def run():
    unconstrained, bounded = compare_cases(CASES), compare_cases(BOUNDED_CASES)
    for entry_point, target in zip(
        ENTRY_POINTS, ["4×, none slower", "5×, none slower", "2×"], strict=True
    ):
        yield entry_point, target, format_speedups(unconstrained[entry_point])
    for entry_point in ENTRY_POINTS[:2]:
        yield (
            f"{entry_point}, with bounds, against jaxopt",
            "5×",
            format_speedups(bounded[entry_point]),
        )
    cases = {batch_size: make_decay_fits(batch_size) for batch_size in (10_000, 100_000)}
    runs = {
        k: functools.partial(jax.jit(make_minimize_batch(f)), x, *data)
        for k, (f, x, data) in cases.items()
    }
    times = measure_best_times(runs)
    yield "Time ratio for 10× the batch size", "at most 11", f"{times[100_000] / times[10_000]:.1f}"


if __name__ == "__main__":
    get_fastest = lambda name: "optimistix" if "regressions" in name else "optimistix BFGS"
    for entry_point, ratios in compare_cases(CASES, ENTRY_POINTS[1:2], get_fastest).items():
        print(f"\n{entry_point}: {format_speedups(ratios)}")
