"""The iteration on NumPy arrays, for a Python loop that evaluates the objective itself."""

import dataclasses
from typing import Any

import numpy as np

from lbfgs_jax.backend import host
from lbfgs_jax.core import iteration
from lbfgs_jax.core.state import Counts, IterationState
from lbfgs_jax.core.status import Status
from lbfgs_jax.problem.resolved_options import ResolvedOptions


class HostAskTell:
    """A solve on NumPy arrays, which needs no compilation.

    `host.use_numpy` is active only inside the methods, so it never affects the caller's code.

    Args:
        options: The options of the solve.
        x0: The initial point.
        value_dtype: The dtype in which the objective returns its value.

    Attributes:
        algorithm: The algorithm that `options` describe.
        state: The state of the iteration.
        trial: The point to evaluate next.
    """

    state: IterationState

    def __init__(self, options: ResolvedOptions, x0: Any, value_dtype: np.dtype) -> None:
        self._min_noise = 0.0
        with host.use_numpy():
            self.algorithm = options.build_algorithm(value_dtype)
            self._set_state(iteration.init_state(self.algorithm, (x0,), None, 0))

    @property
    def status(self) -> Status:
        """The status after the last `tell`."""
        return Status(int(self.state.status))

    @property
    def iteration_count(self) -> int:
        """The number of iterations that moved x."""
        return int(self.state.counts.nit)

    @property
    def is_probing(self) -> bool:
        """Whether `trial` belongs to the stopping test, not to a line search."""
        with host.use_numpy():
            return bool(self.algorithm.termination.is_probing(self.state.termination))

    @property
    def inferred_noise(self) -> float:
        """The noise in the value, as the iteration has inferred it from the gradients."""
        return float(max(self.state.stall.noise, self.state.line.bracket.noise))

    def may_accept(self, value: float) -> bool:
        """Return whether `trial`, where the objective is `value`, could be the next iterate."""
        line = self.state.line
        with host.use_numpy():
            resolution = line.bracket.compute_resolution(line.best.value, self.algorithm.eps)
            return not self.is_probing and bool(value <= line.best.value + resolution)

    def tell(self, value: float, gradient: Any, gradient_error: Any = None) -> None:
        """Advance with the evaluation at `trial`. `gradient_error` bounds the gradient's error."""
        with host.use_numpy():
            errors = None if gradient_error is None else (gradient_error,)
            scalar: Any = np.float64(value)
            point = self.algorithm.build_point((self.trial,), scalar, (gradient,), None, errors)
            self._set_state(iteration.advance_state(self.algorithm, self.state, point))

    def set_min_noise(self, min_noise: float) -> None:
        """Make the iteration treat a change in value of up to `min_noise` as unresolved.

        This replaces the previous `min_noise`, but not a larger noise that has been inferred.
        """

        def replace_noise(record: Any) -> Any:
            inferred_noise = record.noise if record.noise > self._min_noise else 0
            return dataclasses.replace(record, noise=np.float64(max(inferred_noise, min_noise)))

        state = self.state
        line = dataclasses.replace(state.line, bracket=replace_noise(state.line.bracket))
        self.state = dataclasses.replace(state, line=line, stall=replace_noise(state.stall))
        self._min_noise = min_noise

    def refresh(self) -> None:
        """End the line search at its best point, and make that the next trial point.

        The Hessian approximation and the counts are kept.
        """
        old = self.state
        with host.use_numpy():
            new = iteration.init_state(self.algorithm, old.line.best.x, None, 0, warm_start=old)
            counts = Counts(old.counts.nit + old.line.has_moved, old.counts.nfev)
            # The iteration recognizes a first evaluation by `nfev`. `maxiter` stays in force.
            counts_at_refresh = Counts(old.counts_at_refresh.nit, old.counts.nfev)
            self._set_state(
                dataclasses.replace(new, counts=counts, counts_at_refresh=counts_at_refresh)
            )

    def _set_state(self, state: IterationState) -> None:
        self.state = state
        self.trial: Any = iteration.compute_trial_point(self.algorithm, state.line)[0]
