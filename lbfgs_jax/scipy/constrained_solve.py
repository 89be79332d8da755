"""The SQP iteration on NumPy arrays, for a caller of SciPy who passes `constraints`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import OptimizeResult

from lbfgs_jax.backend import host
from lbfgs_jax.core.sqp import iteration
from lbfgs_jax.core.sqp.linearization import Linearization
from lbfgs_jax.core.sqp.state import Phase
from lbfgs_jax.core.status import Status
from lbfgs_jax.methods import LBFGS
from lbfgs_jax.problem.resolved_options import ResolvedOptions
from lbfgs_jax.scipy.calibration import RequestedSteps
from lbfgs_jax.scipy.constraints import DIFFERENCE_ERROR, StackedConstraints, build_differences
from lbfgs_jax.scipy.inverse_hessian import InverseHessian
from lbfgs_jax.scipy.objective import CallLimitError, CountedObjective
from lbfgs_jax.scipy.statuses import get_message, get_status_code


class ConstrainedProblem(NamedTuple):
    """The caller's functions, initial point, bounds and finite-difference steps."""

    objective: CountedObjective
    constraints: StackedConstraints
    x0: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    requested_steps: RequestedSteps

    def evaluate(self, x: np.ndarray) -> tuple[Any, Any, Linearization]:
        """Return the value, the gradient and the linearized constraints at `x`."""
        differences = build_differences(x, self.x0, (self.lower, self.upper), self.requested_steps)
        if self.objective.has_gradient:
            value, gradient = self.objective.compute_value_and_gradient(x)
        else:
            value = self.objective.compute_value(x)
            gradient = differences.differentiate(self.objective.compute_value, x, value)
        values: Any
        values, jacobian = self.constraints.linearize(x, differences)
        return np.float64(value), gradient, Linearization(values, (jacobian,))  # type: ignore[arg-type]


def solve_constrained(
    options: ResolvedOptions,
    problem: ConstrainedProblem,
    max_call_count: float,
    report_iterate: Callable[[np.ndarray, float], None] | None,
) -> OptimizeResult:
    """Solve `problem`, and return SciPy's result with `multipliers` and `constraint_violation`."""
    objective, constraints, x = problem.objective, problem.constraints, problem.x0
    # A result needs the evaluation of the initial point, whatever `maxfun` is.
    value, gradient, linearization = problem.evaluate(x)
    objective.max_call_count = max_call_count
    with host.use_numpy():
        base = options.build_algorithm(objective.value_dtype)
        if not (objective.has_gradient and constraints.has_jacobian):
            base = dataclasses.replace(base, eps=max(base.eps, DIFFERENCE_ERROR))
        algorithm = options.add_limits(base, constraints.lower, constraints.upper)
        state: Any = iteration.init_state(algorithm, (x,), None, 0)  # type: ignore[arg-type]
    try:
        while True:
            previous_count = state.counts.nit
            with host.use_numpy():
                point = base.build_point((x,), value, (gradient,), None)  # type: ignore[arg-type]
                state = iteration.advance_state(
                    algorithm, state, algorithm.build_point(point, linearization)
                )
                x = np.asarray(iteration.compute_trial_point(algorithm, state)[0])
            if report_iterate is not None and state.counts.nit > previous_count:
                report_iterate(np.array(state.point.x[0]), float(state.point.value))
            if (status := Status(int(state.status))) is not Status.RUNNING:
                break
            objective.is_probing = bool(state.is_in_phase(Phase.PROBE) | state.search.is_verifying)
            value, gradient, linearization = problem.evaluate(x)
    except CallLimitError:
        status = Status.MAXFUN
    except StopIteration:
        status = Status.CALLBACK

    with host.use_numpy():
        violation = float(np.max(np.abs(algorithm.compute_violation(state.current)), initial=0))
    hess_inv = InverseHessian(base.hessian, state.hessian, x.size)
    return OptimizeResult(
        message=get_message(status),
        success=get_status_code(status) == 0,
        status=get_status_code(status),
        fun=float(state.point.value),
        x=np.array(state.point.x[0]),
        jac=np.array(state.point.gradient[0]),
        nit=int(state.counts.nit),
        nfev=objective.call_count,
        njev=int(state.counts.nfev),
        hess_inv=hess_inv if isinstance(options.method, LBFGS) else hess_inv.todense(),
        multipliers=np.where(state.is_restoring, np.nan, state.multipliers[0]),
        constraint_violation=violation,
    )
