"""Time per iteration for each method and entry point, in float64 and float32, against optax."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import lbfgs_jax as lj
import lbfgs_jax.optax
from benchmarks.timing import format_duration, measure_best_times, measure_seconds, print_table

ITERATION_COUNT = 40
BOUNDS, L1_WEIGHT = (-0.8, 0.8), 1e-3
# Each entry is (options of `minimize`, optax transformation, (small n, large n)).
METHODS = {
    "L-BFGS": ({"method": "lbfgs"}, lbfgs_jax.optax.lbfgs(), (200, 200_000)),
    "L-BFGS-B": (
        {"method": "lbfgs", "bounds": BOUNDS},
        lbfgs_jax.optax.lbfgsb(BOUNDS),
        (200, 200_000),
    ),
    "OWL-QN": (
        {"method": "lbfgs", "l1": L1_WEIGHT},
        lbfgs_jax.optax.owlqn(L1_WEIGHT),
        (200, 200_000),
    ),
    "BFGS": ({"method": "bfgs"}, lbfgs_jax.optax.bfgs(), (200, 2_000)),
    "SR1": ({"method": "sr1"}, None, (200, 2_000)),
    "`optax.lbfgs`": (None, optax.lbfgs(), (200, 200_000)),
}


def chain_energy(x):
    """Energy of a chain of particles in a double-well potential, coupled by stiff springs."""
    return jnp.sum((x**2 - 1) ** 2) / 100 + 10 * jnp.sum(jnp.diff(x) ** 2)


def run_python_loop(step, state):
    for _ in range(ITERATION_COUNT):
        state = step(state)
    return state


def run_scan(step, state):
    return lax.scan(lambda state, _: (step(state), None), state, length=ITERATION_COUNT)[0]


def make_solver_entry_points(options):
    solver = lj.Solver(chain_energy, gtol=0, **options)
    evaluate = jax.jit(jax.value_and_grad(chain_energy))
    solve = lambda x: lj.minimize(chain_energy, x, gtol=0, maxiter=ITERATION_COUNT, **options).x
    ask_and_tell = lambda state: solver.tell(state, *evaluate(solver.ask(state)))
    return {
        "`minimize`, jitted": jax.jit(solve),
        "`minimize`": solve,
        "`step` in `scan`": jax.jit(lambda x: run_scan(solver.step, solver.init(x)).x),
        "`step` from Python": lambda x: run_python_loop(solver.step, solver.init(x)).x,
        "ask and tell": lambda x: run_python_loop(ask_and_tell, solver.init(x)).x,
    }


def make_optax_step(optimizer):
    @jax.jit
    def step(carry):
        x, state = carry
        value, grad = optax.value_and_grad_from_state(chain_energy)(x, state=state)
        updates, state = optimizer.update(
            grad, state, x, value=value, grad=grad, value_fn=chain_energy
        )
        return optax.apply_updates(x, updates), state

    return step


def make_optax_entry_points(optimizer):
    step, init = make_optax_step(optimizer), jax.jit(optimizer.init)
    return {
        "optax in `scan`": jax.jit(lambda x: run_scan(step, (x, init(x)))[0]),
        "optax from Python": lambda x: run_python_loop(step, (x, init(x)))[0],
    }


def measure_entry_points(options, optimizer, n, dtype):
    """Return each entry point's time per iteration and the time of its first call."""
    entry_points = (make_solver_entry_points(options) if options else {}) | (
        make_optax_entry_points(optimizer) if optimizer else {}
    )
    x0 = jnp.asarray(np.random.default_rng(0).uniform(-0.2, 1, n), dtype)
    runs = {name: functools.partial(solve, x0) for name, solve in entry_points.items()}
    with warnings.catch_warnings(action="ignore", category=lj.ConvergenceWarning):
        first_call_times = {name: measure_seconds(run) for name, run in runs.items()}
        warm_times = measure_best_times(runs, budget=1, warm=True)
    return {name: (warm_times[name] / ITERATION_COUNT, first_call_times[name]) for name in runs}


def run():
    times = {
        (name, n, dtype): measure_entry_points(options, optimizer, n, dtype)
        for name, (options, optimizer, (small_n, large_n)) in METHODS.items()
        for n, dtype in [(small_n, "float64"), (large_n, "float32")]
    }
    entry_points = list(next(iter(times.values())))
    format_cell = lambda warm_time, first_call_time: (
        f"{format_duration(warm_time)} ({first_call_time:.1f} s)"
    )
    rows = (
        (
            name,
            f"{n:,}, {dtype}",
            *(
                format_cell(*timings[entry_point]) if entry_point in timings else ""
                for entry_point in entry_points
            ),
        )
        for (name, n, dtype), timings in times.items()
    )
    print_table(["method", "n", *entry_points], rows)
    for (name, n, dtype), timings in times.items():
        if name == "L-BFGS":
            baseline = times["`optax.lbfgs`", n, dtype]
            for entry_point in entry_points[-2:]:
                ratio = baseline[entry_point][0] / timings[entry_point][0]
                yield (
                    f"L-BFGS by {entry_point} at n = {n:,}, against optax",
                    "no slower",
                    f"{ratio:.2f}×",
                )
            ratio = baseline["optax from Python"][0] / timings["`step` from Python"][0]
            yield f"`step` from Python at n = {n:,}, against optax", "no slower", f"{ratio:.2f}×"
