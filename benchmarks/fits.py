"""Time to solution for model fits with default settings, and time per dense iteration."""

import functools

from benchmarks import models, peers
from benchmarks.comparison import format_speedups, measure_speedups, measure_times_to_solution
from benchmarks.iteration import measure_iteration_times, rosenbrock
from benchmarks.timing import format_duration

MAX_DENSE_BASELINE_SIZE = 300


def measure_fit(fun, x0, data):
    factories = {"lbfgs_jax": peers.make_minimize} | peers.LIMITED_MEMORY
    if x0.size <= MAX_DENSE_BASELINE_SIZE:
        factories |= peers.DENSE
    return f"{x0.size:,}", measure_times_to_solution(factories, fun, x0, data)


def run():
    for name, cases in (("tuning", models.TUNING), ("held-out", models.HELD_OUT)):
        ratios = measure_speedups(cases, measure_fit)
        yield f"Time to a gradient of 1e-6, {name} fits", "2×, none slower", format_speedups(ratios)
    for n in (100, 1000):
        factories = {
            "lbfgs_jax": functools.partial(peers.make_minimize, method="bfgs")
        } | peers.DENSE
        times = measure_iteration_times(factories, rosenbrock, n, iterations=25)
        lbfgs_jax_time, baseline_time = times.pop("lbfgs_jax"), min(times.values())
        yield (
            f"Dense iteration speedup, n = {n:,}",
            "2×",
            f"{baseline_time / lbfgs_jax_time:.2f}× ({format_duration(lbfgs_jax_time)})",
        )
