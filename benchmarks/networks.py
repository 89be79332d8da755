"""Time for each method to reach the loss at which optax's L-BFGS ends, on full-batch networks."""

import functools
import math
import time

import jax
import jax.numpy as jnp
import numpy as np

import lbfgs_jax as lj
from benchmarks import network_models, peers
from benchmarks.comparison import format_speedups
from benchmarks.timing import format_duration, measure_best_times, print_table

OPTAX_ITERATION_COUNT = 3000
NAMED_METHODS = ("lbfgs", "bfgs", "broyden")
# A fit that converges reaches optax's loss only to within rounding.
LOSS_TOLERANCE = 1e-6
# A named method is stopped once it has run for this many times the time of "auto".
TIMEOUT_FACTOR = 2


def measure_optax(fun, x0, data):
    """Return optax's final loss, and the time until it first came within the tolerance of that."""
    solve = jax.jit(
        lambda x0, data, maxiter: peers.make_optax_lbfgs(fun, 0, maxiter)(x0, *data)[0]
    ).lower(x0, data, 1)
    solve, compute_loss = solve.compile(), jax.jit(fun)

    def run(maxiter):
        start_time = time.perf_counter()
        x = jax.block_until_ready(solve(x0, data, maxiter))
        return time.perf_counter() - start_time, float(compute_loss(x, *data))

    maxiter = OPTAX_ITERATION_COUNT
    seconds, loss = run(maxiter)
    target = loss * (1 + LOSS_TOLERANCE)
    # Iterations after convergence must not count against optax.
    while maxiter > 1 and (shorter := run(maxiter := maxiter * 3 // 4))[1] <= target:
        seconds = shorter[0]
    return target, seconds


def measure_time_to_loss(method, fun, x0, data, target, timeout):
    """Return the seconds until the loss is at most `target`, or infinity after `timeout`."""

    def solve(x0, data, maxfun):
        result = lj.minimize(fun, x0, data, method=method, gtol=0, maxfun=maxfun, trace=True)
        return result.trace.fun, result.trace.nfev, result.nfev

    solve, maxfun = jax.jit(solve).lower(x0, data, 1).compile(), 25
    while True:
        start_time = time.perf_counter()
        losses, counts, nfev = map(np.asarray, solve(x0, data, maxfun))
        if np.any(losses <= target):
            run = functools.partial(solve, x0, data, int(counts[np.argmax(losses <= target)]))
            return measure_best_times({method: run}, rounds=3, warm=True)[method]
        if nfev < maxfun or time.perf_counter() - start_time > timeout:
            return math.inf
        maxfun *= 2


def run(cases=network_models.HELD_OUT):
    speedups, method_ratios = [], []

    def generate_rows():
        for name, case in cases.items():
            fun, x0, data = case()
            x0, data = jax.tree.map(jnp.asarray, (x0, data))
            target, optax_time = measure_optax(fun, x0, data)
            auto_time = measure_time_to_loss("auto", fun, x0, data, target, optax_time)
            timeout = min(TIMEOUT_FACTOR * auto_time, optax_time)
            times = [
                measure_time_to_loss(method, fun, x0, data, target, timeout)
                for method in NAMED_METHODS
            ]
            speedups.append(optax_time / auto_time)
            method_ratios.extend([auto_time / min(times)] if math.isfinite(min(times)) else [])
            cells = (
                format_duration(seconds) if math.isfinite(seconds) else "not reached"
                for seconds in (optax_time, auto_time, *times)
            )
            yield name, f"{x0.size:,}", f"{target:.2e}", *cells, f"{speedups[-1]:.1f}×"

    header = ["network", "weights", "loss", "optax", "auto", *NAMED_METHODS, "speedup"]
    print_table(header, generate_rows())
    yield "Time to optax's final loss, networks", "10×", format_speedups(speedups)
    yield (
        "Time ratio, auto to the fastest named method",
        "at most 1.5 on each",
        f"max {max(method_ratios):.2f}" if method_ratios else "no named method reached the loss",
    )
