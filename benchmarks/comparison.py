"""Time to solution, excluding compilation. Accuracy is verified independently of the solver."""

import functools
import math

import jax
import jax.numpy as jnp

from benchmarks import peers
from benchmarks.timing import (
    compute_geometric_mean,
    format_duration,
    measure_best_times,
    print_table,
)

GTOL, MAXITER = 1e-6, 10_000


def measure_times_to_solution(factories, fun, x0, data, **bounds_option):
    """Return each solver's time in seconds, or infinity if it does not reach GTOL."""
    x0, data = jax.tree.map(jnp.asarray, (x0, data))
    gradient, runs = jax.jit(jax.grad(fun)), {}
    for name, factory in factories.items():
        run = functools.partial(factory(fun, GTOL, MAXITER, **bounds_option), x0, *data)
        x = run()[0]
        if (
            peers.compute_projected_gradient_norm(x, gradient(x, *data), **bounds_option)
            <= 1.001 * GTOL
        ):
            runs[name] = run
    return dict.fromkeys(factories, math.inf) | measure_best_times(runs, rounds=15, warm=True)


def measure_speedups(cases, measure_case):
    """Print the times of lbfgs_jax and the fastest baseline per case, and return the speedups."""
    ratios = []

    def generate_rows():
        for name, case in cases.items():
            size_label, times = measure_case(*case())
            lbfgs_jax_time = times.pop("lbfgs_jax")
            baseline = min(times, key=times.get)
            ratio = times[baseline] / lbfgs_jax_time
            # Omit a case that every baseline fails. If only lbfgs_jax fails, the ratio is zero.
            ratios.extend([ratio] if math.isfinite(times[baseline]) else [])
            baseline_cells = f"{format_duration(times[baseline])} ({baseline})", f"{ratio:.1f}×"
            yield (
                name,
                size_label,
                format_duration(lbfgs_jax_time),
                *(baseline_cells if ratio < math.inf else ("all failed", "")),
            )

    print_table(["problem", "size", "lbfgs_jax", "fastest baseline", "speedup"], generate_rows())
    return ratios


def format_speedups(ratios):
    mean = compute_geometric_mean(ratios) if min(ratios) > 0 else 0
    return f"{mean:.2f}×, min {min(ratios):.2f}×"
