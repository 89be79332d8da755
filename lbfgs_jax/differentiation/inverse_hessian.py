"""The interface to the inverse of the exact Hessian ∇²f of the free variables."""

from collections.abc import Callable
from typing import Protocol

from lbfgs_jax.backend.pytree import PyTree, pytree_dataclass
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.differentiation.error_estimate import ErrorEstimate

# Rounding can make a singular Hessian positive definite, with a condition number near 1/ε. Above
# this fraction of 1/ε, agreement of two passes is therefore not accepted as evidence.
MAX_RESOLVED_CONDITION = 0.01


class InverseHessian(Protocol):
    """∇²f⁻¹ on the free variables, and zero on the others."""

    def solve(self, v: Vector) -> Vector:
        """Return ∇²f⁻¹·v, or NaN if its measured error is too large."""

    def apply_root(self, z: Vector) -> Vector:
        """Return R·z, for a fixed R with R·Rᵀ = ∇²f⁻¹."""

    def compute_diagonal(self) -> Vector:
        """Return the diagonal of ∇²f⁻¹."""

    def solve_rows(self, rows: Array) -> Array:
        """Apply `solve` to each flat vector in `rows`."""

    def map_solves(self, function: Callable[[Array], PyTree], inputs: Array) -> PyTree:
        """Map `function`, which calls `solve` or `apply_root`, over the first axis of `inputs`."""


@pytree_dataclass
class Refinement:
    """The outcome of refining a solution and its inverse Hessian together.

    Each pass takes a Newton step and measures the Hessian again. So the measured error covers
    rounding, the remaining distance to the minimum, and a minimum that is not isolated, near
    which the smallest eigenvalue never settles.

    Attributes:
        inverse: The inverse Hessian at `x`. It is meaningless unless `accuracy.is_accurate`.
        x: The solution after the Newton steps, or without them unless `accuracy.is_accurate`.
        accuracy: The measured relative error of `inverse`.
        decrement: Newton's decrement gᵀ∇²f⁻¹g at the solution before the Newton steps.
    """

    inverse: InverseHessian
    x: Vector
    accuracy: ErrorEstimate
    decrement: Array
