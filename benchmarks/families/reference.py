"""Decide whether a point is a local minimum of a case, without using lbfgs_jax.

The reference is a float64 Newton solve on the case's rounded data. It starts at the judged point,
so that any local minimum counts. The point is a solution if it is feasible and

    gap = (f(x) − f_reference) / loss_scale ≤ TOLERANCES[dtype] + noise / loss_scale,
    loss_scale = max(|f_reference|, family.min_loss_scale).

`min_loss_scale` is 0 for least squares with nonzero residuals. It is one nat per observation for a
negative log-likelihood, whose additive constant is arbitrary, and the order of f(x0) if the infimum
is 0. `noise` is 0 unless `family.is_noisy`.
"""

import functools
import warnings
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.families.case import cast_arrays
from benchmarks.families.newton import (
    CompiledObjective,
    NonFiniteDerivativeError,
    minimize_newton,
)

TOLERANCES = {"float32": 1e-4, "float64": 1e-7}
# The reference solve stops once an iteration decreases f by less than this times the loss scale.
REFERENCE_TOLERANCE = 1e-12
NOISE_SAMPLE_COUNT = 16
NOISE_SAMPLE_RADIUS = 1e-3

compile_objective = functools.cache(CompiledObjective)
compile_value = functools.cache(jax.jit)


class Judgment(NamedTuple):
    """`gap` and `allowed_gap` are relative to the loss scale."""

    gap: float
    allowed_gap: float
    reference_value: float
    reference_x: np.ndarray | None

    @property
    def is_solution(self):
        return bool(self.gap <= self.allowed_gap)


def compute_loss_scale(family, value):
    return max(abs(value), family.min_loss_scale)


def measure_noise(case, x, compute_reference_value):
    """Return the largest error of the objective, in the case's dtype, at points near `x`."""
    factors = np.random.default_rng(0).uniform(-1, 1, (NOISE_SAMPLE_COUNT, x.size))
    points = np.clip(x * (1 + NOISE_SAMPLE_RADIUS * factors), case.lower, case.upper)
    points = points.astype(case.dtype)
    with case.use_precision():
        values = [float(compile_value(case.family.objective)(p, *case.args)) for p in points]
    reference_values = [compute_reference_value(np.float64(point)) for point in points]
    return float(np.max(np.abs(np.subtract(values, reference_values))))


def solve_reference(case, objective, x, args):
    """Run Newton's method from `x`, or from `case.x0` if the derivatives are not finite."""
    solve_from = functools.partial(
        minimize_newton,
        objective,
        args=args,
        lower=case.lower,
        upper=case.upper,
        compute_min_decrease=lambda f: REFERENCE_TOLERANCE * compute_loss_scale(case.family, f),
    )
    try:
        return solve_from(x)
    except NonFiniteDerivativeError:
        return solve_from(np.float64(case.x0))


def judge_point(case, x):
    """Return the `Judgment` of `x`. Its gap is infinite if `x` is infeasible or f is not finite."""
    family, allowed_gap, x = case.family, TOLERANCES[case.dtype], np.asarray(x, np.float64)
    objective = compile_objective(
        family.reference_objective or family.objective, family.uses_forward_mode
    )
    with jax.enable_x64(True):
        args = jax.device_put(cast_arrays(case.args, np.float64))
        compute_value = lambda point: float(objective.compute_value(point, *args))
        is_feasible = np.all(np.isfinite(x) & (case.lower <= x) & (x <= case.upper))
        if not is_feasible or not np.isfinite(value := compute_value(x)):
            return Judgment(np.inf, allowed_gap, np.nan, None)
        if family.infimum is not None:
            gap = (value - family.infimum) / compute_loss_scale(family, family.infimum)
            return Judgment(gap, allowed_gap, family.infimum, None)
        reference = solve_reference(case, objective, x, args)
        loss_scale = compute_loss_scale(family, reference.value)
        if family.is_noisy:
            allowed_gap += measure_noise(case, reference.x, compute_value) / loss_scale
    gap = (value - reference.value) / loss_scale
    if gap <= allowed_gap and not reference.has_converged:
        warnings.warn(
            f"The reference solve of {family.name} (seed={case.seed}, dtype={case.dtype}) reached "
            f"its iteration limit, so gap={gap:.1e} is only a lower bound.",
            stacklevel=2,
        )
    return Judgment(gap, allowed_gap, reference.value, reference.x)
