"""Seeded random convex problems with constraints, and a KKT check that does not use the solver."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

import lbfgs_jax as lj


class Data(NamedTuple):
    """Minimize scale·(½xᵀQx + bᵀx + log Σ exp(Mx)) over x = units·z, within planes and balls."""

    quadratic: np.ndarray
    linear: np.ndarray
    exponents: np.ndarray
    matrix: np.ndarray
    centers: np.ndarray
    row_units: np.ndarray
    units: np.ndarray
    scale: np.ndarray


class Program(NamedTuple):
    data: Data
    lower: np.ndarray
    upper: np.ndarray
    bounds: tuple
    x0: np.ndarray


def compute_objective(z, data):
    module, x = z.__array_namespace__(), z * data.units
    exponents = data.exponents @ x
    log_sum = exponents.max() + module.log(module.exp(exponents - exponents.max()).sum())
    return data.scale * (x @ data.quadratic @ x / 2 + data.linear @ x + log_sum)


def compute_constraints(z, data):
    x = z * data.units
    distances = ((x - data.centers) ** 2).sum(axis=1)
    return data.row_units * z.__array_namespace__().concat([data.matrix @ x, distances])


def generate_program(seed, n, row_count):
    """Mix equalities, repeated rows, degenerate vertices, singular Hessians and poor units."""
    rng = np.random.default_rng([seed, n])
    draw_units = lambda decades, size, share: (
        10 ** (rng.uniform(-decades, decades, size) * (rng.random() < share))
    )
    rotation, point = np.linalg.qr(rng.normal(size=(n, n)))[0], rng.normal(size=n)
    eigenvalues = draw_units(2, n, 0.8) * (rng.random(n) < rng.choice([0, 0.5, 1, 1]))
    matrix, centers = rng.normal(size=(row_count, n)), point + rng.normal(size=(2, n))
    is_equality = np.arange(row_count) < rng.integers(0, n // 2 + 1)
    below = rng.exponential(size=row_count) * (rng.random(row_count) < 0.8) * ~is_equality
    above = np.where(rng.random(row_count) < 0.5, np.inf, rng.exponential(size=row_count))
    above[is_equality] = 0
    if rng.random() < 0.3:
        matrix[-1], below[-1], above[-1] = 2 * matrix[0], 2 * below[0], 2 * above[0]
    radii = ((centers - point) ** 2).sum(axis=1) * (1 + 0.3 * rng.exponential(size=2))
    data = Data(
        quadratic=rotation * eigenvalues @ rotation.T,
        linear=3 * rng.normal(size=n),
        exponents=rng.normal(size=(2 * n, n)) * (rng.random() < 0.3),
        matrix=matrix,
        centers=centers,
        row_units=draw_units(4, row_count + 2, 0.4),
        units=draw_units(2, n, 0.25),
        scale=np.asarray(draw_units(4, None, 0.4)),
    )
    widths = rng.exponential(size=(2, n)) if rng.random() < 0.5 else np.full((2, n), np.inf)
    return Program(
        data=data,
        lower=data.row_units * np.r_[matrix @ point - below, -np.inf, -np.inf],
        upper=data.row_units * np.r_[matrix @ point + above, radii],
        bounds=((point - widths[0]) / data.units, (point + widths[1]) / data.units),
        x0=rng.choice([0, 1, 3, 100]) * rng.normal(size=n) / data.units,
    )


def solve_program(program, **options):
    constraint = lj.NonlinearConstraint(
        compute_constraints, program.lower, program.upper, args=(program.data,)
    )
    return lj.minimize(
        compute_objective,
        program.x0,
        (program.data,),
        bounds=lj.Bounds(*program.bounds),
        constraints=constraint,
        **options,
    )


def compute_kkt_errors(program, z, activity_tolerance):
    """Return the relative infeasibility, and the least residual over multipliers of valid sign."""
    data, z = program.data, np.asarray(z, float)
    x = z * data.units
    weights = np.exp(data.exponents @ x - (data.exponents @ x).max())
    gradient = data.quadratic @ x + data.linear + data.exponents.T @ weights / weights.sum()
    jacobian = np.r_[data.matrix, 2 * (x - data.centers), np.eye(len(x))]
    values = np.r_[compute_constraints(z, data) / data.row_units, x]
    lower = np.r_[program.lower / data.row_units, program.bounds[0] * data.units]
    upper = np.r_[program.upper / data.row_units, program.bounds[1] * data.units]
    norms, size = np.linalg.norm(jacobian, axis=1), max(1, np.abs(x).max())
    slacks = np.r_[values - lower, upper - values] / np.tile(norms, 2) / size
    normals = np.r_[jacobian, -jacobian] / np.tile(norms, 2)[:, None]
    active = np.r_[normals[slacks < activity_tolerance], np.zeros((1, len(x)))]
    residual = nnls(active.T, gradient, maxiter=10_000)[1]
    return max(0, -slacks.min()), residual / max(size, np.linalg.norm(gradient))


def is_solution(program, z):
    max_infeasibility, max_residual = (1e-4, 3e-3) if z.dtype == np.float32 else (1e-8, 1e-5)
    infeasibility, residual = compute_kkt_errors(program, z, 10 * max_infeasibility)
    return infeasibility < max_infeasibility and residual < max_residual
