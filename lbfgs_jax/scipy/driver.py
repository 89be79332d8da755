"""The loop that alternates between the caller's objective and the iteration."""

import dataclasses
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from lbfgs_jax.core.status import Status
from lbfgs_jax.problem.resolved_options import ResolvedOptions
from lbfgs_jax.scipy.ask_tell import HostAskTell
from lbfgs_jax.scipy.compiled_ask_tell import CompiledAskTell, estimate_host_work, get_program
from lbfgs_jax.scipy.finite_differences import FiniteDifferences, GradientEstimate
from lbfgs_jax.scipy.objective import CallLimitError, CountedObjective
from lbfgs_jax.scipy.secant_correction import GradientSample

# A line search that has a bracket but no result after this many trials suggests a wrong gradient.
_MAX_TRIAL_COUNT = 6
# So does a jump by this factor in the noise that the iteration infers.
_MAX_NOISE_GROWTH = 10
_RECOVERABLE_STATUSES = (
    Status.RUNNING,
    Status.CONVERGED,
    Status.STALLED,
    Status.LINE_SEARCH_FAILED,
)


class Driver(Protocol):
    """Supplies a solve with evaluations. It evaluates the initial point when it is created."""

    @property
    def solve(self) -> HostAskTell | CompiledAskTell:
        """The solve in progress."""

    def advance(self) -> GradientSample:
        """Evaluate the trial point, pass the evaluation to `solve`, and return it."""


def run_solve(
    driver: Driver,
    samples: deque[GradientSample],
    report_iterate: Callable[[np.ndarray, float], None] | None,
) -> Status:
    """Advance until the solve ends.

    Args:
        driver: The solve and its objective.
        samples: Receives each evaluation of the gradient.
        report_iterate: Called with x and the value after each iteration.

    Returns:
        The final status, which is `CALLBACK` if `report_iterate` raised `StopIteration`.
    """
    while driver.solve.status is Status.RUNNING:
        previous_count = driver.solve.iteration_count
        try:
            samples.append(driver.advance())
        except CallLimitError:
            return Status.MAXFUN
        if report_iterate is not None and driver.solve.iteration_count > previous_count:
            try:
                report_iterate(*_copy_iterate(driver.solve))
            except StopIteration:
                return Status.CALLBACK
    return driver.solve.status


class GradientDriver:
    """A `Driver` for the caller's own gradient. It starts on the host, and may compile later.

    Args:
        options: The options of the solve.
        x0: The initial point, within the bounds.
        objective: The objective and its gradient.
    """

    def __init__(
        self, options: ResolvedOptions, x0: np.ndarray, objective: CountedObjective
    ) -> None:
        evaluation = objective.compute_value_and_gradient(x0)
        self.solve: HostAskTell | CompiledAskTell = HostAskTell(options, x0, objective.value_dtype)
        self.solve.tell(*evaluation)
        self._options, self._objective = options, objective
        self._program = get_program(options, objective.value_dtype)
        self._work_per_evaluation = estimate_host_work(self.solve.state)

    def advance(self) -> GradientSample:
        if isinstance(self.solve, HostAskTell):
            self._program.host_work += self._work_per_evaluation
            if self._program.should_compile:
                self.solve = CompiledAskTell(self._program, self._options, self.solve)
        x, self._objective.is_probing = self.solve.trial, self.solve.is_probing
        value, gradient = self._objective.compute_value_and_gradient(x)
        self.solve.tell(value, gradient)
        return GradientSample(x, gradient)


class FiniteDifferenceDriver:
    """A `Driver` for finite differences. Their calls dominate the time, so it never compiles.

    Args:
        options: The options of the solve.
        x0: The initial point, within the bounds.
        objective: The objective.
        differences: The source of its gradients.
    """

    # Non-finite values are expected, and handled where they arise.
    @np.errstate(all="ignore")
    def __init__(
        self,
        options: ResolvedOptions,
        x0: np.ndarray,
        objective: CountedObjective,
        differences: FiniteDifferences,
    ) -> None:
        self._objective, self._differences = objective, differences
        value = objective.compute_value(x0)
        estimate = differences.estimate_gradient(x0, value, may_calibrate=True)
        if (scales := differences.estimate_scales()) is not None:
            options = dataclasses.replace(options, x_scale=[scales])
        self.solve = HostAskTell(options, x0, objective.value_dtype)
        self.solve.tell(value, *estimate)

    @np.errstate(all="ignore")
    def advance(self) -> GradientSample:
        solve, x = self.solve, self.solve.trial
        self._objective.is_probing = solve.is_probing
        solve.set_min_noise(self._differences.value_error)
        value = self._objective.compute_value(x)
        estimate = self._differences.estimate_gradient(x, value, solve.may_accept(value))
        previous_noise = solve.inferred_noise
        solve.tell(value, *estimate)
        if self._should_check_gradient(previous_noise):
            self._check_gradient()
        return GradientSample(x, *estimate)

    def _check_gradient(self) -> None:
        """Calibrate at the current iterate, and resume from there if its gradient was wrong."""
        point: Any = self.solve.state.line.best
        old = GradientEstimate(point.gradient[0], point.gradient_error[0])
        new = self._differences.calibrate(point.x[0], float(point.value))
        # A bracket from the old slopes would stay wrong, however small their error.
        if old.is_contradicted_by(new) or self._is_search_slow():
            self.solve.refresh()
            self.solve.tell(point.value, *new)

    def _is_search_slow(self) -> bool:
        bracket = self.solve.state.line.bracket
        return bool(bracket.trial_count >= _MAX_TRIAL_COUNT and bracket.high.step < np.inf)

    def _should_check_gradient(self, previous_noise: float) -> bool:
        """Return whether an outdated calibration could explain a success or a failed search."""
        state, status, differences = self.solve.state, self.solve.status, self._differences
        x = np.asarray(state.line.best.x[0])
        if status in (Status.CONVERGED, Status.GTOL) and differences.is_out_of_range(x):
            return True
        # The iteration attributes a change in value that contradicts the gradient to noise.
        max_noise = _MAX_NOISE_GROWTH * max(previous_noise, differences.value_error)
        is_suspect = (
            state.stall.is_stalled
            or self._is_search_slow()
            or self.solve.inferred_noise > max_noise
        )
        return bool(is_suspect) and status in _RECOVERABLE_STATUSES and differences.is_outdated(x)


def _copy_iterate(solve: HostAskTell | CompiledAskTell) -> tuple[np.ndarray, float]:
    point = solve.state.line.best
    return np.array(point.x[0]), float(point.value)
