"""`lbfgs_jax.scipy.lbfgsb` compared with SciPy's L-BFGS-B, on NumPy objectives."""

import functools
import subprocess
import sys
from unittest import mock

import numpy as np
from scipy.optimize import Bounds, minimize

from benchmarks.comparison import GTOL, format_speedups
from benchmarks.numpy_objectives import PROBLEM_BUILDERS
from benchmarks.timing import (
    compute_geometric_mean,
    format_duration,
    measure_best_times,
    print_table,
)
from lbfgs_jax.scipy import compiled_ask_tell, lbfgsb

SEED_COUNT = 5
FIRST_CALL_SCRIPT = """
import time
import numpy as np
from scipy.optimize import minimize
from benchmarks.adapter import build_signal, smoothing_loss
from lbfgs_jax.scipy import lbfgsb
start_time = time.perf_counter()
result = minimize(smoothing_loss, np.zeros(10), build_signal(10), jac=True, method=lbfgsb)
result.hess_inv.todense()
print(time.perf_counter() - start_time)
"""


def smoothing_loss(x, signal):
    """Return the value and gradient of a least-squares fit with a total variation penalty."""
    differences = np.diff(x)
    roots = np.sqrt(1e-2 + differences**2)
    gradient = 2 * (x - signal) - 5 * np.diff(differences / roots, prepend=0, append=0)
    return np.mean((x - signal) ** 2) + 5 * np.sum(roots) / x.size, gradient / x.size


def build_signal(n):
    return np.sin(np.arange(n) / 20) + np.random.default_rng(0).normal(size=n) / 3


def measure_times(n, bounds):
    """Return the seconds per evaluation: on the host, with the compiled step, and of SciPy."""
    options = {"gtol": 100 * GTOL / n, "ftol": 0}
    solve = functools.partial(
        minimize, smoothing_loss, np.zeros(n), build_signal(n), jac=True, bounds=bounds
    )

    def solve_with_adapter(max_host_work):
        with mock.patch.object(compiled_ask_tell, "MAX_HOST_WORK", max_host_work):
            return solve(method=lbfgsb, options=options)

    runs = {
        "host": functools.partial(solve_with_adapter, np.inf),
        "compiled": functools.partial(solve_with_adapter, 0),
        "SciPy": functools.partial(solve, method="L-BFGS-B", options=options),
    }
    results = {name: run() for name, run in runs.items()}
    for result in results.values():
        np.testing.assert_allclose(result.x, results["SciPy"].x, atol=1e-3)
    times = measure_best_times(runs, warm=True)
    return [times[name] / results[name].nfev for name in runs]


def measure_first_call():
    """Return the seconds of the first solve in a new process, including `hess_inv`."""
    command = [sys.executable, "-c", FIRST_CALL_SCRIPT]
    return min(float(subprocess.check_output(command)) for _ in range(3))


def measure_finite_differences(build_problem):
    """Return n and, for each seed, both call counts and both relative excesses in value.

    SciPy's fixed step fails on a noisy objective, so it solves the accurate one.
    """
    counts, excesses = [], []
    for seed in range(SEED_COUNT):
        fun, x0, bounds, accurate_fun = build_problem(np.random.default_rng(seed))
        accurate_fun = accurate_fun or fun
        results = [
            minimize(fun, x0, bounds=bounds, method=lbfgsb),
            minimize(accurate_fun, x0, bounds=bounds, method="L-BFGS-B"),
        ]
        assert results[0].success, results[0].message
        values = np.array([accurate_fun(result.x) for result in results])
        counts.append([result.nfev for result in results])
        excesses.append((values - values.min()) / max(abs(values.min()), 1))
    return len(x0), np.array(counts), np.array(excesses)


def run():
    rows, large_n_speedups = [], []
    for n in (10, 1_000, 10_000, 100_000):
        for name, bounds in (("none", None), ("±0.8", Bounds(-0.8, 0.8))):
            times = measure_times(n, bounds)
            rows.append((f"{n:,}", name, *map(format_duration, times)))
            large_n_speedups += [times[2] / times[1]] if n >= 10_000 else []
    print_table(["n", "bounds", "on NumPy", "compiled", "SciPy"], rows)

    rows, call_ratios = [], []
    for name, build_problem in PROBLEM_BUILDERS.items():
        n, counts, excesses = measure_finite_differences(build_problem)
        ratios = counts[:, 0] / counts[:, 1]
        call_ratios.extend(ratios)
        median_counts = (f"{count:,.0f}" for count in np.median(counts, axis=0))
        max_excesses = (f"{excess:.0e}" if excess else "0" for excess in excesses.max(axis=0))
        rows.append((name, n, *median_counts, f"{ratios.max():.1f}×", *max_excesses))
    header = ["objective", "n", "calls", "SciPy's", "largest ratio", "excess value", "SciPy's"]
    print_table(header, rows)

    yield "SciPy adapter, first call at n = 10", "50 ms", format_duration(measure_first_call())
    yield "SciPy adapter speedup, n ≥ 10,000", "no slower", format_speedups(large_n_speedups)
    ratio_summary = f"{compute_geometric_mean(call_ratios):.2f}×, at most {max(call_ratios):.2f}×"
    yield "Finite-difference calls, relative to SciPy", "3×", ratio_summary
