"""Timing and table output shared by the benchmarks."""

import math
import statistics
import time

import jax


def measure_seconds(run):
    start_time = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start_time


def measure_best_times(runs, rounds=5, budget=2.0, warm=False):
    """Return the minimum time of each of `runs`, interleaved so that drift affects all equally.

    After two samples, a run is skipped once its total time reaches `budget` seconds. Pass
    `warm=True` to omit the warm-up call if every run has already been executed.
    """
    for run in () if warm else runs.values():
        jax.block_until_ready(run())
    times = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            if len(times[name]) < 2 or sum(times[name]) < budget:
                times[name].append(measure_seconds(run))
    return {name: min(samples) for name, samples in times.items()}


def compute_geometric_mean(values):
    return statistics.geometric_mean(list(values))


def format_duration(seconds):
    if not math.isfinite(seconds):
        return "failed"
    unit, unit_seconds = next(
        (u, s) for u, s in [("s", 1), ("ms", 1e-3), ("µs", 0)] if seconds >= s
    )
    return f"{seconds / (unit_seconds or 1e-6):.3g} {unit}"


def print_table(header, rows):
    """Print a Markdown table, flushing each row as `rows` yields it."""
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
