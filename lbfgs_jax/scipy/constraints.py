"""SciPy's constraints on NumPy arrays, stacked into one vector with its limits."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from lbfgs_jax.problem import constraints as caller_constraints
from lbfgs_jax.problem.constraints import NonlinearConstraint
from lbfgs_jax.problem.traced_constraints import read_limits
from lbfgs_jax.scipy.calibration import RequestedSteps

# Balances the rounding and truncation errors of a difference of second order.
_RELATIVE_STEP = np.finfo(float).eps ** (1 / 3)
DIFFERENCE_ERROR = _RELATIVE_STEP**2
# A smaller change leaves fewer than four digits of a difference.
_MIN_RELATIVE_CHANGE = 1e4 * np.finfo(float).eps
_STEP_GROWTH = 1000


class Differences(NamedTuple):
    """Finite differences of second order that stay within the bounds.

    Attributes:
        lower: The lower bounds.
        upper: The upper bounds.
        min_step: The smallest step of each variable, which is positive.
    """

    lower: np.ndarray
    upper: np.ndarray
    min_step: np.ndarray

    def differentiate(
        self, function: Callable[[np.ndarray], Any], x: np.ndarray, value: Any
    ) -> np.ndarray:
        """Return the derivative of `function`, which has `value` at `x`.

        The step is relative to |x|. Near zero it grows until the values differ measurably.
        """
        derivative = np.zeros((*np.shape(value), x.size))
        limits = np.maximum(_RELATIVE_STEP * np.maximum(np.abs(x), 1), self.min_step)
        limits = np.minimum(limits, (self.upper - self.lower) / 4)
        steps = np.minimum(np.maximum(_RELATIVE_STEP * np.abs(x), self.min_step), limits)
        for index in np.flatnonzero(x + limits > x):
            step = steps[index]
            while True:
                slope, change = self._fit_parabola(function, x, value, index, step)
                if step == limits[index] or np.any(change > _MIN_RELATIVE_CHANGE * np.abs(value)):
                    break
                step = min(_STEP_GROWTH * step, limits[index])
            derivative[..., index] = slope
        return derivative

    def _fit_parabola(
        self,
        function: Callable[[np.ndarray], Any],
        x: np.ndarray,
        value: Any,
        index: Any,
        step: float,
    ) -> tuple[Any, Any]:
        """Return the slope of the parabola through x and two more points, and a change in value."""
        is_near_lower, is_near_upper = (
            x[index] - step < self.lower[index],
            x[index] + step > self.upper[index],
        )
        offsets, quotients = [], []
        for multiple in (1, 2) if is_near_lower else (-1, -2) if is_near_upper else (1, -1):
            point = x.copy()
            point[index] += multiple * step
            offsets.append(point[index] - x[index])
            quotients.append((function(point) - value) / offsets[-1])
        (a, b), (quotient_a, quotient_b) = offsets, quotients
        return (b * quotient_a - a * quotient_b) / (b - a), np.abs(a * quotient_a)


def build_differences(
    x: np.ndarray, x0: np.ndarray, bounds: tuple[np.ndarray, np.ndarray], requested: RequestedSteps
) -> Differences:
    """Take the scale of a variable near zero from `x0`, and the caller's steps as lower limits."""
    min_step = _RELATIVE_STEP * np.where(np.abs(x0) < 1e-100, 1, np.minimum(np.abs(x0), 1))
    return Differences(*bounds, np.maximum(min_step, requested.compute_steps(x)))


class _Constraint(NamedTuple):
    name: str
    compute_values: Callable[[np.ndarray], np.ndarray]
    compute_jacobian: Callable[[np.ndarray], Any] | None


class StackedConstraints:
    """Calls the caller's constraints on copies of x.

    Args:
        constraints: A constraint or a sequence of them, in any of SciPy's formats.
        x0: The initial point, at which each is called once to learn its size.

    Attributes:
        lower: The lower limits.
        upper: The upper limits.
        sizes: The number of rows of each constraint.

    Raises:
        TypeError: If an entry is not a constraint.
        ValueError: If a matrix or a limit has the wrong shape, or limits cross.
    """

    def __init__(self, constraints: Any, x0: np.ndarray) -> None:
        originals = caller_constraints.flatten_constraints(constraints)[0]
        normalized = caller_constraints.normalize_constraints(constraints)
        self._constraints, limits = [], []
        for name, constraint in caller_constraints.flatten_constraints(normalized)[0].items():
            self._constraints.append(_bind_constraint(name, originals[name], constraint, x0.size))
            output = jax.ShapeDtypeStruct(self._constraints[-1].compute_values(x0).shape, x0.dtype)
            limits.append(read_limits(name, constraint, output, x0.dtype))
        self.lower, self.upper = (np.concatenate(side) for side in zip(*limits, strict=True))
        self.sizes = [len(lower) for lower, _ in limits]
        caller_constraints.raise_if_too_many(sum(self.sizes))

    @property
    def has_jacobian(self) -> bool:
        """Whether no constraint needs finite differences."""
        return all(constraint.compute_jacobian for constraint in self._constraints)

    def linearize(self, x: np.ndarray, differences: Differences) -> tuple[np.ndarray, np.ndarray]:
        """Return the values and the Jacobian at `x`."""
        all_values, jacobians = [], []
        for (name, compute_values, compute_jacobian), size in zip(
            self._constraints, self.sizes, strict=True
        ):
            values = compute_values(x)
            if values.size != size:
                raise ValueError(f"{name} returned {size} values at x0, and now {values.size}.")
            if compute_jacobian is None:
                jacobian = differences.differentiate(compute_values, x, values)
            else:
                jacobian = compute_jacobian(x)
                jacobian = np.atleast_2d(
                    jacobian.toarray() if hasattr(jacobian, "toarray") else jacobian
                )
            if jacobian.shape != (size, x.size):
                raise ValueError(
                    f"The jac of {name} must have shape {(size, x.size)}, not {jacobian.shape}."
                )
            all_values.append(values)
            jacobians.append(np.array(jacobian, float))
        return np.concatenate(all_values), np.concatenate(jacobians)


def _bind_constraint(
    name: str, original: Any, constraint: NonlinearConstraint, size: int
) -> _Constraint:
    if caller_constraints.is_linear(constraint):
        matrix = np.atleast_2d(np.asarray(constraint.args[0], float))
        if matrix.shape[1:] != (size,):
            raise ValueError(
                f"A of {name} has shape {matrix.shape}, but there are {size} variables."
            )
        return _Constraint(name, functools.partial(np.matmul, matrix), lambda _: matrix)
    jac = original.get("jac") if isinstance(original, Mapping) else getattr(original, "jac", None)
    return _Constraint(
        name,
        lambda x: np.array(constraint.fun(x.copy(), *constraint.args), float).ravel(),
        (lambda x: jac(x.copy(), *constraint.args)) if callable(jac) else None,
    )
