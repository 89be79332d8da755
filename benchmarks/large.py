"""Time per iteration in float32, at problem sizes typical of accelerators."""

import jax

from benchmarks import peers
from benchmarks.comparison import format_speedups
from benchmarks.iteration import compare_iteration_times

SIZES = (10**6, 10**7) if jax.default_backend() == "cpu" else (10**3, 10**5, 10**7, 10**8)
BASELINES = {name: factory for name, factory in peers.LIMITED_MEMORY.items() if name != "SciPy"}


def run():
    with jax.enable_x64(False):
        speedups, _ = compare_iteration_times(BASELINES, SIZES, iterations=30)
    measured = format_speedups(speedups.values())
    yield f"Time per iteration, n from {SIZES[0]:.0e} to {SIZES[-1]:.0e}", "3× on a GPU", measured
