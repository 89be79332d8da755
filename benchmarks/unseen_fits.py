"""Time to solution on fits that no default was tuned on, against the peers and named methods."""

import functools

from benchmarks import peers
from benchmarks.comparison import format_speedups, measure_speedups, measure_times_to_solution
from benchmarks.fits import MAX_DENSE_BASELINE_SIZE
from benchmarks.timing import compute_geometric_mean, print_table
from benchmarks.unseen_models import UNSEEN

# Above this size, one dense iteration takes longer than ten evaluations of these fits.
MAX_DENSE_METHOD_SIZE = 2000


def run(cases=UNSEEN):
    method_ratios = []

    def measure_fit(fun, x0, data):
        methods = ("lbfgs", "bfgs", "broyden") if x0.size <= MAX_DENSE_METHOD_SIZE else ("lbfgs",)
        factories = {"lbfgs_jax": peers.make_minimize} | peers.LIMITED_MEMORY
        factories |= {name: functools.partial(peers.make_minimize, method=name) for name in methods}
        if x0.size <= MAX_DENSE_BASELINE_SIZE:
            factories |= peers.DENSE
        times = measure_times_to_solution(factories, fun, x0, data)
        best_time, best_method = min((times.pop(name), name) for name in methods)
        method_ratios.append((best_method, times["lbfgs_jax"] / best_time))
        return f"{x0.size:,}", times

    speedups = measure_speedups(cases, measure_fit)
    print_table(
        ["problem", "fastest named method", "time ratio, auto to that"],
        (
            (name, method, f"{ratio:.2f}")
            for name, (method, ratio) in zip(cases, method_ratios, strict=True)
        ),
    )
    yield "Time to a gradient of 1e-6, unseen fits", "2×, none slower", format_speedups(speedups)
    ratios = [ratio for _, ratio in method_ratios]
    yield (
        "Time ratio, auto to the fastest named method",
        "at most 1.5 on each",
        f"{compute_geometric_mean(ratios):.2f}, max {max(ratios):.2f}",
    )
