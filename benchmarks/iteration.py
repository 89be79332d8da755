"""Solver overhead: time per iteration, compilation, pytrees, call overhead and memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import lbfgs_jax as lj
from benchmarks import peers
from benchmarks.timing import (
    compute_geometric_mean,
    format_duration,
    measure_best_times,
    measure_seconds,
    print_table,
)

SIZES = (10, 3_000, 10_000, 30_000, 100_000, 300_000, 1_000_000)
ENTRY_POINTS = {
    "minimize": functools.partial(peers.make_minimize, method="lbfgs"),
    "step": peers.make_step_loop,
    "lbfgs_jax.optax": peers.make_lbfgs_jax_optax,
}


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def separable_quartic(x):
    """An inexpensive objective, so that solver overhead dominates the time."""
    curvatures = jnp.linspace(1e-3, 1, x.size) ** 2
    return jnp.sum(curvatures * (x - 1) ** 2 + (x - 1) ** 4)


def make_x0(n):
    return jnp.asarray(np.random.default_rng(0).uniform(-1, 0.5, n))


def measure_iteration_times(factories, fun, n, iterations=100):
    """Return the seconds per iteration, over a fixed iteration count that precedes convergence."""
    iterations, repeat_count = (25, 200) if n <= 100 else (iterations, 1)
    runs, counts = {}, {}
    for name, factory in factories.items():
        solve, x0 = factory(fun, 0.0, iterations), make_x0(n)
        if repeat_count > 1 and not name.startswith("SciPy"):
            # Run many solves per call to amortize the dispatch overhead.
            solve, x0 = jax.jit(functools.partial(lax.map, solve)), jnp.tile(x0, (repeat_count, 1))
        runs[name] = functools.partial(solve, x0)
        counts[name] = int(np.sum(runs[name]()[1]))
    return {name: time / counts[name] for name, time in measure_best_times(runs, rounds=7).items()}


def compare_iteration_times(baselines, sizes, iterations=100):
    """Print the times. Return the speedups, and each entry point's time relative to `minimize`."""
    speedups, entry_point_ratios = {}, {}

    def generate_rows():
        for n in sizes:
            for fun in (rosenbrock, separable_quartic):
                times = measure_iteration_times(ENTRY_POINTS | baselines, fun, n, iterations)
                baseline_time = min(times[name] for name in baselines)
                speedups[n, fun] = baseline_time / times["minimize"]
                entry_point_ratios[n, fun] = [
                    times[name] / times["minimize"] for name in list(ENTRY_POINTS)[1:]
                ]
                cells = map(format_duration, times.values())
                yield f"{n:,}", fun.__name__, *cells, f"{speedups[n, fun]:.2f}×"

    print_table(["n", "objective", *ENTRY_POINTS, *baselines, "speedup"], generate_rows())
    return speedups, entry_point_ratios


def benchmark_iterations():
    speedups, entry_point_ratios = compare_iteration_times(peers.LIMITED_MEMORY, SIZES)
    select_speedups = lambda low, high: [
        ratio for (n, _), ratio in speedups.items() if low <= n <= high
    ]
    mid_size_speedups = select_speedups(3e3, 3e5)
    yield (
        "Time per iteration, n from 3e3 to 3e5",
        "2×, no size slower",
        f"{compute_geometric_mean(mid_size_speedups):.2f}×, min {min(mid_size_speedups):.2f}×",
    )
    yield (
        "Time per iteration, n = 10",
        "no slower",
        f"{compute_geometric_mean(select_speedups(10, 10)):.2f}×",
    )
    yield (
        "Time per iteration, n = 1e6",
        "1.3×",
        f"{compute_geometric_mean(select_speedups(1e6, 1e6)):.2f}×",
    )
    for name, ratios in zip(
        ("`step`", "optax"), zip(*entry_point_ratios.values(), strict=True), strict=True
    ):
        measured = f"{compute_geometric_mean(ratios):.2f}, max {max(ratios):.2f}"
        yield f"Time ratio, {name} to `minimize`", "at most 1.2", measured


def benchmark_compilation():
    def measure_compile_time(factory, gtol):
        jax.clear_caches()
        return measure_seconds(lambda: factory(rosenbrock, gtol, 1000).lower(make_x0(10)).compile())

    cases = [
        (peers.make_optax_lbfgs, 1e-6),
        (ENTRY_POINTS["minimize"], 1e-6),
        (ENTRY_POINTS["minimize"], None),
    ]
    optax_time, gtol_time, default_time = np.min(
        [[measure_compile_time(*case) for case in cases] for _ in range(5)], axis=0
    )
    for name, time in (("`gtol`", gtol_time), ("default termination", default_time)):
        measured = (
            f"{time / optax_time:.2f} ({format_duration(time)} and {format_duration(optax_time)})"
        )
        yield f"Compile time ratio to optax, small solve with {name}", "at most 1", measured


def benchmark_pytrees():
    """Both runs use the same objective, so the time difference is solver overhead."""
    solve = ENTRY_POINTS["minimize"](
        lambda x: rosenbrock(jnp.concatenate(jax.tree.leaves(x))), 0.0, 1000
    )
    for size in (5, 50):
        flat = make_x0(200 * size)
        leaves = {f"{i:03}": leaf for i, leaf in enumerate(jnp.split(flat, 200))}
        times = measure_best_times(
            {"flat": functools.partial(solve, flat), "tree": functools.partial(solve, leaves)}
        )
        yield (
            f"Time ratio, 200 leaves of size {size} to one vector",
            "at most 1.5",
            f"{times['tree'] / times['flat']:.2f}",
        )


def benchmark_call_overhead():
    x0, compilations = make_x0(10), []
    jitted = jax.jit(lambda x0: lj.minimize(rosenbrock, x0).x)
    runs = {
        "eager": lambda: lj.minimize(lambda x: rosenbrock(x), x0).x,
        "jitted": lambda: jitted(x0),
    }
    measure_best_times(runs, rounds=1)
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **__: compilations.append("backend_compile" in event)
    )
    times = measure_best_times(runs, rounds=200)
    overhead = format_duration(times["eager"] - times["jitted"])
    yield (
        "Repeated call outside `jit`",
        "no compilation",
        f"{sum(compilations)} compilations, {overhead} overhead",
    )


def benchmark_memory():
    n, m = 1_000_000, 10
    for name, factory in ENTRY_POINTS.items():
        usage = factory(separable_quartic, 1e-6, 100).lower(make_x0(n)).compile().memory_analysis()
        vector_count = (usage.temp_size_in_bytes + usage.output_size_in_bytes) / (8 * n)
        measured = f"{vector_count:.1f} vectors of float64, of which the history is {m}"
        yield f"Memory with {name}, n = 1e6", f"{2 * m} + O(1) vectors", measured


def run():
    for benchmark in (
        benchmark_iterations,
        benchmark_compilation,
        benchmark_pytrees,
        benchmark_call_overhead,
        benchmark_memory,
    ):
        yield from benchmark()
