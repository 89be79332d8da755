"""Seeded random problems with known solutions. Every reported success is verified in NumPy.

    f(x) = scale·(Σ φ(A·e) + linear_termᵀe + constant),   e = x / x_scale − solution

φ is convex with its minimum at 0, so `linear_term` alone determines the multipliers of the bounds
and the L1 terms. The solution is sampled first, and the multipliers are chosen to make it optimal.
"""

import collections
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import lbfgs_jax as lj
from benchmarks.timing import print_table

PROBLEM_COUNT = 10_000
# Pairs of φ and its derivative. The last φ is NaN outside its domain.
LOSSES = [
    (lambda z: z**2 / 2, lambda z: z),
    (lambda z: z**2 / 2 + z**4, lambda z: z + 4 * z**3),
    (lambda z: jnp.sqrt(1 + z**2), lambda z: z / np.sqrt(1 + z**2)),
    (lambda z: jnp.exp(z) - z, np.expm1),
    (lambda z: 4 * jnp.logaddexp(0, z) - 2 * z, lambda z: 2 * np.tanh(z / 2)),
    (lambda z: 5 * z - 25 * jnp.log(1 + z / 5), lambda z: z / (1 + z / 5)),
]
METHODS = {
    "auto": "auto",
    "lbfgs": "lbfgs",
    "backtracking": lj.LBFGS(line_search=lj.Backtracking()),
    "bfgs": "bfgs",
    "cholesky": lj.BFGS(form="cholesky"),
    "broyden": "broyden",
    "dfp": "dfp",
    "sr1": "sr1",
}


class Configuration(NamedTuple):
    """The static parameters of one compiled solve."""

    method: str
    dtype: str
    size: int
    constraints: str = ""
    has_gtol: bool = False


class Problem(NamedTuple):
    loss_index: int
    matrix: np.ndarray
    solution: np.ndarray
    linear_term: np.ndarray
    x_scale: np.ndarray
    scale: float
    constant: float
    x0: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    weights: np.ndarray
    gtol: float
    condition: float


def generate_configurations():
    dtypes, constraint_types = ("float64", "float32"), ("", "bounds", "l1", "bounds and l1")
    for k, (method, dtype, constraints) in enumerate(
        itertools.product(METHODS, dtypes, constraint_types)
    ):
        if method in ("auto", "lbfgs") or constraints in ("", "bounds and l1" * (method != "sr1")):
            yield Configuration(method, dtype, (2, 7, 25)[k % 3], constraints)
    for dtype, constraints in itertools.product(dtypes, constraint_types[::3]):
        yield Configuration("auto", dtype, 120, constraints)
        yield Configuration("auto", dtype, 7, constraints, has_gtol=True)
        yield Configuration("lbfgs", dtype, 25, constraints, has_gtol=True)


def generate_problem(seed, config):
    rng, n, digits = np.random.default_rng(seed), config.size, np.finfo(config.dtype).precision
    sample_scale = lambda exponents: 10.0 ** (exponents * (rng.random() < 0.5))
    condition = 10 ** rng.uniform(0, 0.4 * digits)
    left, right = (np.linalg.qr(rng.normal(size=(n, n)))[0] for _ in range(2))
    matrix = left * np.geomspace(1, condition**-0.5, n) @ right
    scale = sample_scale(rng.uniform(-digits, digits))
    x_scale = sample_scale(rng.uniform(-digits, digits) / 2) * sample_scale(rng.uniform(-2, 2, n))

    solution = rng.choice([-1, 1], n) * rng.uniform(0.5, 2, n) * (rng.random(n) < 0.8)
    weights = 10 ** rng.uniform(-3, 0, n) * (rng.random(n) < 0.8) * ("l1" in config.constraints)
    linear_term = -weights * np.where(solution == 0, rng.uniform(-1, 1, n), np.sign(solution))
    bound_distances = rng.choice([0, 1e-3, 1, np.inf], (2, n), p=[0.2, 0.1, 0.3, 0.4])
    bound_distances = bound_distances if "bounds" in config.constraints else np.full((2, n), np.inf)
    multipliers = (
        (bound_distances == 0) * 10 ** rng.uniform(-3, 0, (2, n)) * (rng.random((2, n)) < 0.8)
    )
    # In 10% of the problems x0 is within 1e-2 of the solution. x0 is in the domain of every φ.
    distance = 10 ** rng.uniform(-digits, -2) if rng.random() < 0.1 else rng.uniform(0.5, 4.5)
    direction = rng.normal(size=n)
    problem = Problem(
        *(0, matrix, solution, linear_term + multipliers[0] - multipliers[1], x_scale, scale),
        constant=sample_scale(rng.uniform(0, digits / 2)) - 1,
        x0=x_scale * (solution + distance * direction / np.linalg.norm(direction)),
        lower=x_scale * (solution - bound_distances[0]),
        upper=x_scale * (solution + bound_distances[1]),
        weights=scale * weights / x_scale,
        gtol=scale / x_scale.min() * 10 ** rng.uniform(-0.6 * digits, -2),
        condition=condition,
    )
    cast = (np.asarray(field, config.dtype) for field in problem)
    return Problem(*cast)._replace(loss_index=np.int32(rng.integers(len(LOSSES))))


def objective(x, p):
    error = x / p.x_scale - p.solution
    terms = jax.lax.switch(p.loss_index, [loss for loss, _ in LOSSES], p.matrix @ error)
    return p.scale * (jnp.sum(terms) + p.linear_term @ error + p.constant)


def make_solve(config):
    @jax.jit
    def solve(p):
        result = lj.minimize(
            *(objective, p.x0, (p,)),
            method=METHODS[config.method],
            bounds=lj.Bounds(p.lower, p.upper) if "bounds" in config.constraints else None,
            l1=p.weights if "l1" in config.constraints else None,
            gtol=p.gtol if config.has_gtol else None,
        )
        return result.x, result.success

    return solve


def is_solution(x, problem, config):
    """Return whether x meets gtol or, without gtol, has the accuracy attainable in the dtype."""
    p = Problem(problem.loss_index, *(np.float64(field) for field in problem[1:]))
    error, eps = x / p.x_scale - p.solution, np.finfo(config.dtype).eps
    if not config.has_gtol:
        return np.max(np.abs(error)) <= max(2e-5, 200 * eps, 20 * eps * p.condition)
    g = p.scale * (LOSSES[p.loss_index][1](p.matrix @ error) @ p.matrix + p.linear_term) / p.x_scale
    g += np.where(x == 0, -np.clip(g, -p.weights, p.weights), p.weights * np.sign(x))
    is_active = ((x == p.lower) & (g > 0)) | ((x == p.upper) & (g < 0))
    return np.all(is_active | (np.abs(g) <= p.gtol + 10 * eps * p.scale / p.x_scale))


def classify_solves(config, seeds):
    solve = make_solve(config)
    for seed in seeds:
        problem = generate_problem(seed, config)
        x, success = jax.device_get(solve(problem))
        if not np.all((problem.lower <= x) & (x <= problem.upper)):
            yield "false success"
        elif is_solution(x, problem, config):
            yield "solved" if success else "false failure"
        else:
            yield "false success" if success else "reported failure"


def run():
    configs, counts = list(generate_configurations()), collections.defaultdict(collections.Counter)
    for k, config in enumerate(configs):
        seeds = range(k, PROBLEM_COUNT, len(configs))
        counts[config.method, config.dtype].update(classify_solves(config, seeds))
    outcomes = ["solved", "false failure", "reported failure", "false success"]
    rows = ((*key, *(counter[outcome] for outcome in outcomes)) for key, counter in counts.items())
    print_table(["method", "dtype", *outcomes], rows)
    total = sum(counts.values(), collections.Counter())
    yield f"False successes in {total.total():,} random problems", "0", total["false success"]
