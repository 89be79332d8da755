"""A float64 projected Newton method with exact second derivatives, independent of lbfgs_jax.

Each iteration equilibrates the Hessian of the free variables and takes a Newton step. If that does
not decrease the objective, it searches along a direction of negative curvature.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np

MAX_DENSE_SIZE = 200
MAX_ITERATIONS = 300
MAX_CG_ITERATIONS = 1000
MAX_CURVATURE_SEARCH_ITERATIONS = 50
# Levenberg-Marquardt parameters for the equilibrated Hessian, whose largest entries are 1.
DAMPING_VALUES = np.logspace(-15, 7, 12)
# Limits the amplification of rounding errors in a variable that no longer affects the objective.
MIN_VARIABLE_SCALE = 1e-10


class NonFiniteDerivativeError(ArithmeticError):
    """The gradient or the Hessian contains NaN or infinity."""


class NewtonResult(NamedTuple):
    x: np.ndarray
    value: float
    has_converged: bool


class CompiledObjective:
    """The jit-compiled value and derivatives of `objective(x, *args)`."""

    def __init__(self, objective, uses_forward_mode):
        gradient = (jax.jacfwd if uses_forward_mode else jax.grad)(objective)
        self.compute_value = jax.jit(objective)
        self.compute_gradient = jax.jit(gradient)
        self.compute_hessian = jax.jit(jax.jacfwd(gradient))
        self.multiply_hessian = jax.jit(
            lambda x, vector, *args: jax.jvp(lambda z: gradient(z, *args), (x,), (vector,))[1]
        )


def check_finite(derivative):
    if not np.isfinite(derivative := np.asarray(derivative)).all():
        raise NonFiniteDerivativeError
    return derivative


def equilibrate_matrix(compute_row_norms, size, iteration_count):
    """Return `scale` such that H / outer(scale, scale) has unit row norms (Ruiz's algorithm)."""
    scale = np.ones(size)
    for _ in range(iteration_count):
        norms = compute_row_norms(scale)
        scale = np.maximum(scale * np.sqrt(np.where(norms > 0, norms, 1)), MIN_VARIABLE_SCALE)
    return scale


class DenseHessian:
    """Steps from the eigendecomposition of the Hessian of the free variables."""

    def __init__(self, objective, x, args, free_mask):
        hessian = check_finite(objective.compute_hessian(x, *args))[np.ix_(free_mask, free_mask)]
        apply_scale = lambda scale: hessian / np.outer(scale, scale)
        scale = equilibrate_matrix(lambda s: np.abs(apply_scale(s)).max(1), len(hessian), 20)
        self.eigenvalues, eigenvectors = np.linalg.eigh(apply_scale(scale))
        self.basis = np.zeros((x.size, len(hessian)))
        self.basis[free_mask] = eigenvectors / scale[:, None]

    def compute_steps(self, gradient):
        components = gradient @ self.basis
        for damping in DAMPING_VALUES:
            yield -self.basis @ (components / (np.abs(self.eigenvalues) + damping))

    def find_negative_curvature(self):
        """Yield directions d with dᵀHd = −1."""
        for index in np.flatnonzero(self.eigenvalues < -1e-12):
            yield self.basis[:, index] / np.sqrt(-self.eigenvalues[index])


class MatrixFreeHessian:
    """Steps from conjugate gradients on Hessian-vector products of the free variables."""

    def __init__(self, objective, x, args, free_mask):
        self.multiply = lambda vector: check_finite(objective.multiply_hessian(x, vector, *args))
        self.free_mask = free_mask
        self.rng = np.random.default_rng(0)
        self.scale = equilibrate_matrix(self.estimate_row_norms, x.size, 3)

    def multiply_scaled(self, vector, scale):
        return self.free_mask * self.multiply(self.free_mask * vector / scale) / scale

    def estimate_row_norms(self, scale):
        probes = self.rng.normal(size=(6, scale.size))
        return np.sqrt(np.mean([self.multiply_scaled(p, scale) ** 2 for p in probes], axis=0))

    def solve_cg(self, residual, max_iterations):
        """Return the truncated solution, and a direction with dᵀHd = −1 if one occurs."""
        residual = self.free_mask * residual
        solution, direction = np.zeros_like(residual), residual
        initial_square = square = residual @ residual
        for _ in range(max_iterations):
            if square <= 1e-10 * initial_square:
                break
            product = self.multiply_scaled(direction, self.scale)
            curvature = direction @ product
            if curvature <= 1e-12 * (direction @ direction):
                if curvature < 0:
                    return solution / self.scale, direction / self.scale / np.sqrt(-curvature)
                break
            solution = solution + square / curvature * direction
            residual = residual - square / curvature * product
            previous_square, square = square, residual @ residual
            direction = residual + square / previous_square * direction
        return solution / self.scale, None

    def compute_steps(self, gradient):
        newton_step, _ = self.solve_cg(-gradient / self.scale, MAX_CG_ITERATIONS)
        for step in (newton_step, -gradient * self.free_mask / self.scale**2):
            yield from (step * step_size for step_size in 4.0 ** -np.arange(8))

    def find_negative_curvature(self):
        """Yield a direction d with dᵀHd = −1, if a random Krylov space contains one."""
        residual = self.rng.normal(size=self.scale.size)
        _, direction = self.solve_cg(residual, MAX_CURVATURE_SEARCH_ITERATIONS)
        if direction is not None:
            yield direction


def search_direction(evaluate_step, direction, value, min_decrease):
    """Yield (value, x) at doubling step sizes until the value rises, so as to stay in one basin."""
    for step_size in np.sqrt(min_decrease) * 2.0 ** np.arange(-20, 30):
        trial_value, trial_x = evaluate_step(step_size * direction)
        if trial_value > value + min_decrease:
            return
        value = min(value, trial_value)
        yield trial_value, trial_x


def minimize_newton(objective, x, args, lower, upper, compute_min_decrease):
    """Iterate from `x` until no step decreases the value by `compute_min_decrease(value)`."""

    def evaluate_from(origin, step):
        trial_x = np.clip(origin + step, lower, upper)
        trial_value = float(objective.compute_value(trial_x, *args))
        return trial_value if np.isfinite(trial_value) else np.inf, trial_x

    select_best = lambda trials: min(trials, key=lambda trial: trial[0])
    hessian_type = DenseHessian if x.size <= MAX_DENSE_SIZE else MatrixFreeHessian
    value, x = evaluate_from(x, 0)
    for _ in range(MAX_ITERATIONS):
        gradient = check_finite(objective.compute_gradient(x, *args))
        free_mask = ~(((x <= lower) & (gradient > 0)) | ((x >= upper) & (gradient < 0)))
        if not free_mask.any():
            return NewtonResult(x, value, has_converged=True)
        hessian = hessian_type(objective, x, args, free_mask)
        evaluate_step = functools.partial(evaluate_from, x)
        previous_value, min_decrease = value, compute_min_decrease(value)
        value, x = select_best([(value, x), *map(evaluate_step, hessian.compute_steps(gradient))])
        if previous_value - value > min_decrease:
            continue
        for direction in hessian.find_negative_curvature():
            for sign in (1, -1):
                trials = search_direction(
                    evaluate_step, sign * direction, previous_value, min_decrease
                )
                value, x = select_best([(value, x), *trials])
            if previous_value - value > min_decrease:
                break
        else:
            return NewtonResult(x, value, has_converged=True)
    return NewtonResult(x, value, has_converged=False)
