"""General constraints, against SciPy's SLSQP with jitted functions and against `slsqp-jax`.

`python -m benchmarks.constraints first_call scaling` runs only the named measurements.
"""

import functools
import math
import subprocess
import sys
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import lbfgs_jax as lj
from benchmarks import convex_programs
from benchmarks.comparison import format_speedups
from benchmarks.constrained_models import (
    MODELS,
    SLSQP_FORMS,
    build_denoising,
    build_portfolio,
    make_slsqp,
)
from benchmarks.timing import format_duration, measure_best_times, measure_seconds, print_table

SIZES, BATCH_SIZE, RANDOM_PROGRAM_COUNT = (5, 50, 500), 10_000, 500
# A solve counts if its value and its violation are within this of the best that any solver finds.
ACCURACY = 1e-6
MAX_SLSQP_JAX_STEPS, TIMEOUT = 500, 10.0
SLSQP_TOLERANCES = (1e-6, 1e-8, 1e-10, 1e-12)


def solve_model(model, parameter, **options):
    bounds = model.bounds and lj.Bounds(*model.bounds)
    constraints = model.build_constraints(parameter)
    return lj.minimize(
        model.fun, model.x0, (parameter,), bounds=bounds, constraints=constraints, **options
    )


def make_slsqp_jax(model):
    """Return a jitted `solve(parameter)`. Its SciPy-like function cannot be jitted with bounds."""
    # Imported here, so that they do not affect the processes that time a first call.
    import optimistix
    import slsqp_jax

    equality_count, inequality_count = (
        jax.eval_shape(function, model.x0, model.parameter).size
        for function in (model.equalities, model.inequalities)
    )
    solver = slsqp_jax.SLSQP(
        eq_constraint_fn=model.equalities if equality_count else None,
        ineq_constraint_fn=model.inequalities if inequality_count else None,
        n_eq_constraints=equality_count,
        n_ineq_constraints=inequality_count,
        bounds=model.bounds and jnp.column_stack(model.bounds),
    )
    fun = lambda x, parameter: (model.fun(x, parameter), None)
    solve = functools.partial(
        optimistix.minimise, fun, solver, has_aux=True, max_steps=MAX_SLSQP_JAX_STEPS, throw=False
    )
    return jax.jit(lambda parameter: solve(jnp.asarray(model.x0), parameter).value)


def measure_warm_times(model):
    """Time each solver. SLSQP gets its faster form, and the loosest tolerance that is accurate.

    A peer that needs longer than `TIMEOUT` is not run again, and counts as taking that long.
    """
    runs = {
        "lbfgs_jax": functools.partial(jax.jit(lambda p: solve_model(model, p).x), model.parameter)
    }
    solutions, times = {"lbfgs_jax": runs["lbfgs_jax"]()}, {}
    compute_value = lambda x: float(model.fun(x, model.parameter))

    def is_accurate(x):
        feasible = [y for y in solutions.values() if model.compute_violation(y) <= ACCURACY**2]
        reference = min(map(compute_value, [x, *feasible]))
        is_low = compute_value(x) - reference <= ACCURACY * abs(reference)
        return is_low and model.compute_violation(x) <= ACCURACY

    def run_once(name):
        start_time = time.perf_counter()
        solutions[name] = jax.block_until_ready(runs[name]())
        if time.perf_counter() - start_time > TIMEOUT:
            times[name] = TIMEOUT

    for form in SLSQP_FORMS:
        for tol in SLSQP_TOLERANCES:
            solve = make_slsqp(model, tol, TIMEOUT, form)
            runs[form] = lambda solve=solve: solve(model.parameter).x
            run_once(form)
            if form in times or is_accurate(solutions[form]):
                break
    runs["slsqp-jax"] = functools.partial(
        make_slsqp_jax(model).lower(model.parameter).compile(), model.parameter
    )
    run_once("slsqp-jax")
    accurate_runs = {
        name: runs[name] for name, x in solutions.items() if name not in times and is_accurate(x)
    }
    times = dict.fromkeys(runs, math.inf) | times
    times |= measure_best_times(accurate_runs, 15, 1.0, warm=True)
    return times["lbfgs_jax"], min(times[form] for form in SLSQP_FORMS), times["slsqp-jax"]


def measure_warm_speedups():
    ratios = []

    def generate_rows():
        for name, build_model in MODELS.items():
            for n in SIZES:
                ours, *peers = measure_warm_times(build_model(n))
                ratios.extend([min(peers) / ours] if math.isfinite(min(peers)) else [])
                yield name, n, *map(format_duration, (ours, *peers)), f"{min(peers) / ours:.1f}×"

    print_table(["model", "n", "lbfgs_jax", "SLSQP", "slsqp-jax", "speedup"], generate_rows())
    return ratios


def print_first_call_time(solver, name):
    """Time one solve by "lbfgs_jax", or by SLSQP in the form `solver`."""
    model = MODELS[name](50)
    is_ours = solver == "lbfgs_jax"
    solve = functools.partial(solve_model, model) if is_ours else make_slsqp(model, form=solver)
    print(measure_seconds(lambda: solve(model.parameter).x))


def measure_first_call(solver, name):
    """Return the seconds that a fresh process takes for its first solve, after its imports."""
    code = f"import benchmarks.constraints as c; c.print_first_call_time({solver!r}, {name!r})"
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(2))


def report_first_calls():
    ratios = []

    def generate_rows():
        for name in MODELS:
            ours, *peers = (measure_first_call(s, name) for s in ("lbfgs_jax", *SLSQP_FORMS))
            ratios.append(ours / min(peers))
            yield name, *map(format_duration, (ours, min(peers))), f"{ratios[-1]:.2f}×"

    print_table(["first call", "lbfgs_jax", "SLSQP", "ratio"], generate_rows())
    measured = f"{min(ratios):.2f}× to {max(ratios):.2f}×"
    return "first call at n = 50, over SLSQP", "at most 2×", measured


def measure_iteration_time(n):
    model = build_denoising(n)
    solve = functools.partial(jax.jit(lambda p: solve_model(model, p)), model.parameter)
    result = solve()
    assert result.success and model.compute_violation(result.x) <= ACCURACY
    return measure_best_times({"solve": solve}, rounds=3, warm=True)["solve"] / int(result.nfev)


def measure_product_time(n):
    """Time J·v alone, for as many 20-by-n matrices in turn as a solve holds, to show the cache."""
    matrices, v = [jnp.full((20, n), float(i)) for i in range(6)], jnp.ones(n)
    multiply = jax.jit(lambda matrices, v: [matrix @ v for matrix in matrices])
    return measure_best_times({"J·v": lambda: multiply(matrices, v)}, 50)["J·v"] / len(matrices)


def report_scaling():
    measures = {"evaluation": measure_iteration_time, "product J·v": measure_product_time}
    times = {name: [measure(n) for n in (10_000, 100_000)] for name, measure in measures.items()}
    print_table(
        ["time of one", "n = 10,000", "n = 100,000", "ratio"],
        [(name, *map(format_duration, t), f"{t[1] / t[0]:.1f}×") for name, t in times.items()],
    )
    small, large = times["evaluation"]
    measured = f"{large / small:.1f}× ({format_duration(large)})"
    return "time per evaluation at n = 100,000, over n = 10,000", "at most 12×", measured


def measure_batch_speedup():
    model, targets = build_portfolio(8), np.linspace(0.9, 1.5, BATCH_SIZE)
    x0s, sample = np.tile(model.x0, (BATCH_SIZE, 1)), targets[::50]
    constraints = [
        {"type": c["type"], "fun": c["fun"], "args": (targets,)}
        for c in model.build_constraints(1.0)
    ]
    solve_batch = lambda: lj.minimize_batch(
        model.fun, x0s, (targets,), bounds=model.bounds, constraints=constraints
    )
    result = solve_batch()
    assert result.success.all()
    loops = {}
    for form in SLSQP_FORMS:
        slsqp = make_slsqp(model, form=form)
        loops[form] = lambda slsqp=slsqp: [slsqp(target).fun for target in sample]
        np.testing.assert_allclose(result.fun[::50], loops[form](), rtol=1e-5)
    times = measure_best_times({"batch": lambda: solve_batch().x} | loops, warm=True)
    return min(times[form] for form in loops) * BATCH_SIZE / len(sample) / times["batch"]


def count_random_outcomes(dtype):
    """Return the numbers of programs that are solved, and that report success wrongly."""
    solved_count = false_count = 0
    for seed in range(RANDOM_PROGRAM_COUNT):
        program = convex_programs.generate_program(10_000 + seed, *[(4, 12), (20, 10)][seed % 2])
        method = "lbfgs" if seed % 3 == 0 else "auto"
        with jax.enable_x64(dtype is np.float64), warnings.catch_warnings(action="ignore"):
            result = convex_programs.solve_program(
                jax.tree.map(lambda a: a.astype(dtype), program), method=method
            )
        is_solution = convex_programs.is_solution(program, np.asarray(result.x))
        solved_count += bool(result.success) and is_solution
        false_count += bool(result.success) and not is_solution
    return f"{solved_count} of {RANDOM_PROGRAM_COUNT} solved, {false_count} false successes"


def run():
    yield "warm time, n from 5 to 500", "3×, none slower", format_speedups(measure_warm_speedups())
    yield report_first_calls()
    yield report_scaling()
    yield (
        f"batch of {BATCH_SIZE:,}, against a loop over SLSQP",
        "10×",
        f"{measure_batch_speedup():.1f}×",
    )
    yield "random convex programs, float64", "all solved", count_random_outcomes(np.float64)
    yield "random convex programs, float32", "no false success", count_random_outcomes(np.float32)


if __name__ == "__main__":
    reports = {"first_call": report_first_calls, "scaling": report_scaling}
    rows = [reports[name]() for name in sys.argv[1:] or reports]
    print_table(["measure", "target", "measured"], rows)
