"""The arrays that the SQP iteration carries from one evaluation to the next."""

import enum
import functools
import operator
from typing import Any

from lbfgs_jax.backend import xp
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.hessian.protocol import HessianState
from lbfgs_jax.core.line_search.state import Point
from lbfgs_jax.core.sqp.accuracy import Accuracy
from lbfgs_jax.core.sqp.kkt_system import Reduction, Rows
from lbfgs_jax.core.sqp.linearization import Linearization
from lbfgs_jax.core.state import Counts
from lbfgs_jax.core.status import is_running
from lbfgs_jax.core.trace import TraceBuffer


class Phase(enum.IntEnum):
    """What the iteration does next. The first three wait for an evaluation."""

    START = 0
    SEARCH = 1
    PROBE = 2
    PREPARE_PROBE = 3
    # The restarts: plain, at the start or end of a restoration, within one, and with new scales.
    RESTART = 4
    SWITCH_MODE = 5
    REMOVE_WEIGHTS = 6
    RESET_SCALES = 7
    # The subproblems: the quasi-Newton step, its second-order correction, and the feasible step
    # nearest to the one that the verification proposes.
    COMPUTE_STEP = 8
    CORRECT_STEP = 9
    PROJECT_STEP = 10


class _Replaceable:
    def replace[T](self: T, **changes: Any) -> T:
        # On the host, `dataclasses.replace` takes twice as long.
        return type(self)(**vars(self) | changes)


@pytree_dataclass
class ConstrainedPoint:
    """One evaluation of the objective and of the constraints."""

    point: Point
    constraints: Linearization


@pytree_dataclass
class ArcSearch(_Replaceable):
    """A backtracking search along x + t·(1 − t)·d + t²·d̂.

    Attributes:
        direction: d.
        corrected_direction: d̂, which equals d unless there is a second-order correction.
        hessian_direction: B·d.
        hessian_corrected_direction: B·d̂.
        step_size: The next t.
        slope: The change of the merit function that is predicted for t = 1.
        trial_count: The evaluations so far.
        is_verifying: Whether the verification proposed d.
    """

    direction: Vector
    corrected_direction: Vector
    hessian_direction: Vector
    hessian_corrected_direction: Vector
    step_size: Array
    slope: Array
    trial_count: Array
    is_verifying: Array


@pytree_dataclass
class Verification(_Replaceable):
    """Conjugate gradients on the measured Hessian of the Lagrangian, in the tangent space.

    Attributes:
        residual: r.
        direction: p.
        hessian_direction: B·p.
        hessian_step: B times the step that the measurements propose.
        base_gradient: The gradient at the start of the probe's step.
        reduction: What the KKT system has computed for the active set, which all probes share.
        residual_norm: rᵀPr, where P is H restricted to the tangent space.
        step_size: The multiple of p over which a probe takes a difference of gradients.
        decrease: The measured decrease that is still possible: half of Newton's decrement.
        escape_step_size: The multiple of p to try, if the curvature along p is negative.
        escape_decrease: The decrease that is predicted for that step.
        probe_count: The directions measured so far.
        escape_count: The steps that are left to try along a direction of negative curvature.
        needs_base: Whether a bound has moved the start of the step, which must be evaluated.
    """

    residual: Vector
    direction: Vector
    hessian_direction: Vector
    hessian_step: Vector
    base_gradient: Vector
    reduction: Reduction
    residual_norm: Array
    step_size: Array
    decrease: Array
    escape_step_size: Array
    escape_decrease: Array
    probe_count: Array
    escape_count: Array
    needs_base: Array


@pytree_dataclass
class Progress(_Replaceable):
    """The record of a solve's scales and stalls.

    Attributes:
        initial_value: f at the initial point.
        initial_norm: The infinity norm of the initial point.
        value_range: The largest |f − initial_value| so far.
        max_abs_x: The largest magnitude of each variable so far.
        x_scale: |x|, or a fraction of an earlier magnitude for a variable that tends to zero.
        constraint_scale: The magnitude of the terms of each constraint: |c| + |J|·x_scale.
        max_column_norms: The largest relative squared norm of each column of J so far.
        best_value: f after the last measurable decrease of the merit function.
        best_violation: The violations at that point.
        constraint_error: The largest error of each constraint that was measured since then.
        constraint_noise: The violations that count as noise, where they exceed those of rounding.
        last_change: The absolute change of f in the last iteration.
        min_decrease: The smallest predicted decrease since then.
        stalled_iteration_count: The iterations since either record improved.
        stall_count: The stalls and failed verifications since `best_value` improved.
        is_stalled: Whether the last search was a stall.
        cause: The `Status` to report after too many stalls.
        restoration_count: The restorations so far.
        restoration_target: The infeasibility at which a restoration ends.
        was_feasible: Whether an iterate has been feasible.
        is_infeasible: Whether a restoration has ended at a minimum of the infeasibility.
        has_reset_scales: Whether the records have been started again from a later iterate.
    """

    initial_value: Array
    initial_norm: Array
    value_range: Array
    max_abs_x: Vector
    x_scale: Vector
    constraint_scale: Array
    max_column_norms: Vector
    best_value: Array
    best_violation: Array
    constraint_error: Array
    constraint_noise: Array
    last_change: Array
    min_decrease: Array
    stalled_iteration_count: Array
    stall_count: Array
    is_stalled: Array
    cause: Array
    restoration_count: Array
    restoration_target: Array
    was_feasible: Array
    is_infeasible: Array
    has_reset_scales: Array


@pytree_dataclass
class SQPState(_Replaceable):
    """The state of a solve with general constraints.

    Attributes:
        current: The current iterate.
        multipliers: λ of the last subproblem, for the general constraints and the bounds.
        penalties: The weights μ of the violations in the merit function.
        weights: The weights w of the squared violations in a restoration.
        hessian: The state of the approximation to the Lagrangian's Hessian.
        search: The line search in progress.
        verification: The verification in progress.
        progress: The record of scales and stalls.
        accuracy: The tolerances. See `update_accuracy`.
        phase: A `Phase`.
        is_restoring: Whether the iteration minimizes the violation and ignores the objective.
        optimality_gap: The decrease that the last verification left possible, or NaN.
        counts: The iterations and evaluations so far.
        counts_at_refresh: `counts` at the last `Solver.refresh`. The budgets apply from there.
        status: A `Status`.
        trace: The record of each iteration, if the solve keeps one.
    """

    current: ConstrainedPoint
    multipliers: Rows
    penalties: Array
    weights: Array
    hessian: HessianState
    search: ArcSearch
    verification: Verification
    progress: Progress
    accuracy: Accuracy
    phase: Array
    is_restoring: Array
    optimality_gap: Array
    counts: Counts
    counts_at_refresh: Counts
    status: Array
    trace: TraceBuffer | None

    @property
    def point(self) -> Point:
        return self.current.point

    @property
    def done(self) -> Array:
        return ~is_running(self.status)

    def compute_infeasibility(self, violation: Array) -> Array:
        """Return ½·Σ wᵢ·violationᵢ², which a restoration minimizes."""
        return xp.sum(self.weights * violation * violation) / 2

    def compute_row_weights(self, violation: Array) -> Array:
        """Return the weights of J's rows in the gradient: −λ or, in a restoration, w·violation."""
        return xp.where(self.is_restoring, self.weights * violation, -self.multipliers[0])

    def is_in_phase(self, *phases: Phase) -> Array:
        return functools.reduce(operator.or_, (self.phase == phase.value for phase in phases))

    def enter_phase(self, phase: Phase, condition: Any = True) -> SQPState:
        return self.replace(phase=xp.where(condition, xp.int32(phase), self.phase))
