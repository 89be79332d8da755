"""The fixed-size buffer in which a solve with `trace=True` records its iterations."""

import numpy as np

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import select
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.line_search.state import LineSearchState, Point


@pytree_dataclass
class TraceBuffer:
    """One entry for the initial point and one for each iteration. Unused entries are NaN or 0.

    Attributes:
        value: The value that is minimized.
        gradient_inf_norm: The infinity norm of the projected gradient.
        step_norm: The Euclidean norm of the step.
        nfev: The evaluations so far.
    """

    value: Array
    gradient_inf_norm: Array
    step_norm: Array
    nfev: Array

    @staticmethod
    def create_empty(length: int, dtype: np.dtype) -> TraceBuffer:
        unused = xp.full(length, xp.nan, dtype)
        return TraceBuffer(unused, unused, unused, xp.zeros(length, xp.int32))

    def record_line(
        self, index: Array, line: LineSearchState, gradient: Vector, nfev: Array
    ) -> TraceBuffer:
        """Write entry `index`, if it exists. A line that did not move only updates `nfev`."""
        return self.record_step(index, line.origin.x, line.best, line.has_moved, gradient, nfev)

    def record_step(
        self,
        index: Array,
        origin: Vector,
        point: Point,
        has_moved: Array,
        gradient: Vector,
        nfev: Array,
    ) -> TraceBuffer:
        """Behave like `record_line`, for the step from `origin` to `point`."""
        has_entry, index = index < len(self.nfev), xp.minimum(index, len(self.nfev) - 1)
        step = vector.subtract(point.x, origin)
        previous_norm = xp.where(index > 0, xp.take_index(self.step_norm, index), 0)
        step_norm = select(has_moved, xp.sqrt(vector.dot(step, step)), previous_norm)

        def write_entry(column: Array, entry: Array) -> Array:
            return xp.write_index(
                column, index, select(has_entry, entry, xp.take_index(column, index))
            )

        return TraceBuffer(
            write_entry(self.value, point.value),
            write_entry(self.gradient_inf_norm, vector.compute_inf_norm(gradient)),
            write_entry(self.step_norm, step_norm),
            write_entry(self.nfev, nfev),
        )
