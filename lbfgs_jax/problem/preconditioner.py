"""The caller's preconditioner, as a linear map on block vectors."""

from collections.abc import Callable
from typing import Any

from jax import Array

from lbfgs_jax.backend import vector
from lbfgs_jax.backend.pytree import PyTree, pytree_dataclass, static_field
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.problem.layout import Layout
from lbfgs_jax.problem.tracing.traced_function import Trace, TracedFunction


@pytree_dataclass
class Preconditioner:
    """A traced approximation of the inverse Hessian.

    Attributes:
        traced_function: Maps `(values, fixed_leaves)` to one array per variable.
        fixed_leaves: The arrays of `x0` that are not variables.
        layout: The layout of `x0`.
    """

    traced_function: TracedFunction
    fixed_leaves: list[Any]
    layout: Layout = static_field()

    @staticmethod
    def from_function(
        function: Callable[[PyTree], PyTree], layout: Layout, fixed_leaves: list[Any]
    ) -> Preconditioner:
        """Trace `function`, whose input and output have the structure of `x0`."""

        def call_function(values: list[Array], fixed_leaves: list[Any]) -> list[Array]:
            output = function(layout.build_tree(values, fixed_leaves))
            return layout.cast(layout.read_variables("The preconditioner's output", output))

        trace = Trace.from_function(call_function, layout.shapes, fixed_leaves)
        return Preconditioner(TracedFunction.from_trace(trace), fixed_leaves, layout)

    def __call__(self, v: Vector) -> Vector:
        """Apply the preconditioner to `v`."""
        values = self.traced_function(self.layout.unpack(v), self.fixed_leaves)
        return vector.promote_dtype(self.layout.pack(values))
