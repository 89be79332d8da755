"""The time of first calls and of dispatch. A script runs in a fresh process, imports included."""

import functools
import io
import os
import subprocess
import sys
import tarfile
import tempfile
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import optax

import lbfgs_jax as lj
import lbfgs_jax.optax
from benchmarks import interfaces, iteration, peers
from benchmarks.timing import format_duration, measure_best_times

# The last commit that compiles every solve.
BASELINE_COMMIT = "5f8e96a"
# Each script gets one model of n variables, in the dtype of its setting.
MODEL = """
import jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_enable_x64", {x64})
rng, n, dtype = np.random.default_rng(0), {n}, np.float64 if {x64} else np.float32
features = (rng.normal(size=(2000, n)) / n**0.5).astype(dtype)
counts = rng.poisson(np.exp(features @ rng.normal(size=n))).astype(dtype)
def loss(w, features, counts):
    z = features @ w
    return jnp.mean(jnp.exp(z) - counts * z) + 1e-3 * jnp.sum(w**2)
x0, bounds = np.zeros(n, dtype), {bounds}
"""
SOLVES = {
    "lbfgs_jax": """
import lbfgs_jax as lj
for scale in np.linspace(1, 2, {count}, dtype=dtype):
    assert lj.minimize(loss, x0, (features, scale * counts), bounds=bounds).success
""",
    "SciPy": """
from scipy.optimize import Bounds, minimize
compute = jax.jit(jax.value_and_grad(loss))
def evaluate(x, *data):
    value, gradient = compute(x.astype(dtype), *data)
    return float(value), np.asarray(gradient, float)
for scale in np.linspace(1, 2, {count}, dtype=dtype):
    data = jax.device_put((features, scale * counts))
    minimize(evaluate, x0, data, "L-BFGS-B", True, bounds=bounds and Bounds(*bounds))
""",
}
CASES = [(2, False, None), (10, True, (-1, 1)), (100, False, (-1, 1)), (1000, True, None)]
# Five different models on the same data, each solved once.
FIVE_MODELS = """
LOSSES = [
    loss,
    lambda w, a, y: jnp.mean(jnp.logaddexp(0, -jnp.sign(y - 0.5) * (a @ w))),
    lambda w, a, y: jnp.mean(jnp.log1p((a @ w - y) ** 2 / 4)),
    lambda w, a, y: jnp.mean((jnp.exp(a @ w) - y) ** 2),
    lambda w, a, y: jnp.mean((w[0] + w[1] * jnp.tanh(a[:, 2:] @ w[2:] + 1) - y) ** 2),
]
for loss in LOSSES:
"""
# Each of the following scripts prints its own measurements.
ADAPTER = """
import time, numpy as np, lbfgs_jax.scipy
from scipy.optimize import minimize, rosen, rosen_der
def measure_solve(method):
    start = time.perf_counter()
    result = minimize(rosen, np.full(10, 0.8), jac=rosen_der, method=method)
    assert result.success
    return time.perf_counter() - start, result.nfev
print(measure_solve(lbfgs_jax.scipy.lbfgsb)[0])
for method in lbfgs_jax.scipy.lbfgsb, "L-BFGS-B":
    print(np.divide(*min(measure_solve(method) for _ in range(3))))
"""
STANDARD_ERRORS = """
import time, lbfgs_jax as lj
args = features, counts
result = lj.minimize(loss, x0, args)
start = time.perf_counter()
jax.block_until_ready({expression})
print(time.perf_counter() - start)
"""
LAPLACE = "lj.laplace(loss, result, args).standard_errors"
HESSIAN_INVERSE = "jnp.linalg.inv(jax.jit(jax.hessian(loss))(result.x, *args))"
MANY_LEAVES = """
import time, jax, jax.numpy as jnp, numpy as np, lbfgs_jax as lj
x0 = [np.zeros(3, np.float32) for _ in range({count})]
loss = lambda leaves: sum(jnp.sum(jnp.cosh(leaf - k % 7)) for k, leaf in enumerate(leaves))
start = time.perf_counter()
jax.jit({function}).lower(dict(enumerate(x0))).compile()
print(time.perf_counter() - start)
"""
SOLVE_LEAVES = "lambda x: lj.minimize(lambda x: loss(x.values()), x).x"
DIFFERENTIATE_LEAVES = "jax.value_and_grad(lambda x: loss(x.values()))"
CHANGING_FLOAT = """
import resource, lbfgs_jax as lj
calls, compiling_calls = [], set()
def record_event(event, *_, **__):
    if "backend_compile" in event:
        compiling_calls.add(len(calls))
jax.monitoring.register_event_duration_secs_listener(record_event)
for penalty in np.linspace(0.1, 1, 2000).tolist():
    lj.minimize(lambda w: loss(w, features, counts) + penalty * (w @ w), x0)
    calls.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
print(len(compiling_calls), calls[-1] - calls[999])
"""


def run_script(script, directory=None):
    """Return the numbers that `script` prints. It imports from `directory` first."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=directory)
    return [float(word) for word in output.split()]


def format_ratio(ours, theirs):
    return f"{ours / theirs:.2f} ({format_duration(ours)} and {format_duration(theirs)})"


def measure_scripts(n, x64, bounds, count=1, has_five_models=False, baseline_directory=None):
    """Return the times of this package, of SciPy and, if given, of the baseline."""

    def build_script(solve):
        solve = solve.format(count=count)
        solve = FIVE_MODELS + textwrap.indent(solve, "    ") if has_five_models else solve
        return MODEL.format(n=n, x64=x64, bounds=bounds) + solve

    runs = {name: functools.partial(run_script, build_script(s)) for name, s in SOLVES.items()}
    if baseline_directory:
        runs["baseline"] = functools.partial(runs["lbfgs_jax"], baseline_directory)
    return list(measure_best_times(runs, rounds=3, budget=10, warm=True).values())


def extract_baseline(directory):
    """Write the package at `BASELINE_COMMIT` to `directory`, and return whether Git has it."""
    command = ["git", "archive", BASELINE_COMMIT, "lbfgs_jax"]
    try:
        archive = subprocess.check_output(command, stderr=subprocess.DEVNULL)
    except OSError, subprocess.CalledProcessError:
        return False
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory)
    # Write its bytecode, which an installed package has.
    subprocess.check_call([sys.executable, "-m", "compileall", "-q", directory])
    return True


def benchmark_repeated_solves():
    with tempfile.TemporaryDirectory() as directory:
        baseline_directory = directory if extract_baseline(directory) else None
        ours, scipy_time, *baseline = measure_scripts(
            10, True, None, 1000, baseline_directory=baseline_directory
        )
    name = "1,000 solves on new data over {}, n = 10"
    yield name.format("SciPy"), "at most 0.5", format_ratio(ours, scipy_time)
    ratio = format_ratio(ours, *baseline) if baseline else "needs the Git history"
    yield name.format(f"commit {BASELINE_COMMIT}"), "at most 1.5", ratio


def benchmark_adapter():
    first_time, *warm_times = np.min([run_script(ADAPTER) for _ in range(3)], axis=0)
    yield "First call of the SciPy adapter, n = 10", "under 50 ms", format_duration(first_time)
    yield "Its later calls over SciPy, per evaluation", "", format_ratio(*warm_times)


def benchmark_compilation():
    cases = (iteration.ENTRY_POINTS["minimize"], None), (peers.make_optax_lbfgs, 1e-6)

    def compile_solve(factory, gtol):
        jax.clear_caches()
        factory(iteration.rosenbrock, gtol, 1000).lower(iteration.make_x0(10)).compile()

    runs = {case: functools.partial(compile_solve, *case) for case in cases}
    ratio = format_ratio(*measure_best_times(runs, rounds=2, warm=True).values())
    yield "Compiling a jitted default solve, over optax's", "at most 1.2", ratio


def benchmark_python_steps():
    """Each loop starts from an existing state. `interfaces` also counts the initialization."""
    x0 = jnp.asarray(np.random.default_rng(0).uniform(-0.2, 1, 200))

    def make_solver_loop(gtol):
        solver = lj.Solver(interfaces.chain_energy, gtol=gtol)
        state = solver.init(x0)
        return lambda: interfaces.run_python_loop(solver.step, state).x

    def make_optax_loop(optimizer):
        step, carry = interfaces.make_optax_step(optimizer), (x0, optimizer.init(x0))
        return lambda: interfaces.run_python_loop(step, carry)[0]

    runs = {
        "optax": make_optax_loop(optax.lbfgs()),
        "`step` with `gtol`": make_solver_loop(0),
        "`step` with the default test": make_solver_loop(None),
        "The optax update": make_optax_loop(lbfgs_jax.optax.lbfgs()),
    }
    times = measure_best_times(runs, rounds=30)
    times = {name: time / interfaces.ITERATION_COUNT for name, time in times.items()}
    optax_time = times.pop("optax")
    for name, time in times.items():
        ratio = format_ratio(time, optax_time)
        yield f"{name} from Python, over optax's update, n = 200", "at most 1", ratio


def measure_printed_time(script, rounds=3):
    return min(run_script(script)[0] for _ in range(rounds))


def run():
    for n, x64, bounds in CASES:
        name = f"n = {n:,}, float{64 if x64 else 32}{', bounds' if bounds else ''}"
        ratio = format_ratio(*measure_scripts(n, x64, bounds))
        yield f"First `minimize` over SciPy, {name}", "at most 1.3", ratio
    ratio = format_ratio(*measure_scripts(8, False, None, has_five_models=True))
    yield "Five different fits over SciPy, n = 8, float32", "at most 1.3", ratio
    yield from benchmark_repeated_solves()
    yield from benchmark_adapter()

    model = MODEL.format(n=10, x64=True, bounds=None)
    scripts = (model + STANDARD_ERRORS.format(expression=e) for e in (LAPLACE, HESSIAN_INVERSE))
    ratio = format_ratio(*map(measure_printed_time, scripts))
    yield "First `laplace` over `inv(jit(hessian))`", "at most 1.5", ratio
    yield from benchmark_compilation()
    yield from benchmark_python_steps()
    for count in 500, 2000:
        functions = SOLVE_LEAVES, DIFFERENTIATE_LEAVES
        scripts = (MANY_LEAVES.format(count=count, function=f) for f in functions)
        ratio = format_ratio(*(measure_printed_time(script, rounds=1) for script in scripts))
        yield f"Compiling for {count:,} leaves, over their gradient", "at most 2", ratio
    compilation_count, growth = run_script(model + CHANGING_FLOAT)
    yield (
        "2,000 calls that close over a changing float",
        "few compile; flat memory",
        f"{compilation_count:.0f} compile; the last 1,000 add {growth:.0f} MB",
    )
