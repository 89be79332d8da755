"""Options that have been matched to one layout, and the `Algorithm` that is built from them."""

from typing import Any

import jax
import numpy as np
from jax import Array

from lbfgs_jax.backend import host, vector, xp
from lbfgs_jax.backend.pytree import pytree_dataclass, static_field
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.core.algorithm import Algorithm
from lbfgs_jax.core.feasible_set.box import Box
from lbfgs_jax.core.feasible_set.orthant import Orthant
from lbfgs_jax.core.feasible_set.protocol import FeasibleSet
from lbfgs_jax.core.feasible_set.unconstrained import Unconstrained
from lbfgs_jax.core.sqp.algorithm import SQPAlgorithm
from lbfgs_jax.core.sqp.kkt_system import CompactKKTSystem, DenseKKTSystem
from lbfgs_jax.core.sqp.termination import compute_kkt_residual
from lbfgs_jax.core.state import Counts
from lbfgs_jax.core.termination.default import DefaultTermination
from lbfgs_jax.core.termination.protocol import Termination
from lbfgs_jax.core.termination.tolerances import Tolerances
from lbfgs_jax.methods import LBFGS, SR1, Method
from lbfgs_jax.problem.layout import Layout
from lbfgs_jax.problem.preconditioner import Preconditioner
from lbfgs_jax.problem.traced_constraints import TracedConstraints

type PerVariable = list[Any]  # one array for each variable, which broadcasts to its shape


@pytree_dataclass
class ResolvedOptions:
    """Validated options. They are cheap to create, and are packed into blocks inside `jit`.

    Attributes:
        tolerances: The caller's tolerances, or `None` for the default test.
        budget: The maximum numbers of iterations and evaluations.
        frozen: The mask of frozen elements.
        x_scale: The typical magnitudes of the variables.
        bounds: The lower and upper bounds, rounded inward to the dtypes of the variables.
        l1: The weights of the L1 penalty.
        initial_hessian: The caller's initial matrix or preconditioner, by option name.
        method: The method, without `initial_hessian`.
        layout: The layout of `x0`.
        trace_length: The number of entries in the trace, or 0 for none.
        constraints: The general constraints.
    """

    tolerances: Tolerances | None
    budget: Counts
    frozen: PerVariable | None
    x_scale: PerVariable | None
    bounds: tuple[PerVariable, PerVariable] | None
    l1: PerVariable | None
    initial_hessian: dict[str, Any]
    method: Method = static_field()
    layout: Layout = static_field()
    trace_length: int = static_field()
    constraints: TracedConstraints | None = None

    @property
    def constraint_count(self) -> int:
        return 0 if self.constraints is None else self.constraints.lower.shape[-1]

    @property
    def is_constrained(self) -> bool:
        return self.bounds is not None or self.l1 is not None

    @property
    def method_code(self) -> int:
        """A positive number for what the arrays of a state mean. Checkpoints store it."""
        return 4 * self.method.matrix_code + 2 * (self.l1 is not None) + (self.bounds is not None)

    @property
    def termination(self) -> Termination[Any]:
        return self.tolerances or DefaultTermination()

    def build_algorithm(self, value_dtype: Any = None) -> Algorithm:
        """Assemble the parts of the method, for an objective whose value has `value_dtype`."""
        layout = self.layout
        unconstrained = Unconstrained(
            None if self.frozen is None else self._pack(self.frozen, bool)
        )
        feasible_set, is_valid = self._build_feasible_set(unconstrained)

        x_scale = None if self.x_scale is None else self._pack(self.x_scale, layout.dtype)
        if x_scale is not None:
            is_valid &= vector.all_true(lambda s: (s > 0) & xp.isfinite(s), x_scale)

        initial_hessian: dict[str, Any] = {}
        for name, given in self.initial_hessian.items():
            if name == "preconditioner":
                initial_hessian[name] = jax.tree_util.Partial(_precondition, given, unconstrained)
                continue
            matrix = initial_hessian[name] = self._pack_matrix(given, unconstrained.frozen)
            factor = matrix if isinstance(self.method, SR1) else xp.cholesky(matrix)
            is_valid &= xp.isfinite(factor).all()

        value_eps = layout.eps if value_dtype is None else float(xp.finfo(value_dtype).eps)
        return Algorithm(
            hessian=self.method.build_hessian(layout.size, layout.dtype, **initial_hessian),
            feasible_set=feasible_set,
            termination=self.termination,
            budget=jax.tree.map(lambda limit: xp.asarray(limit).astype(xp.int32), self.budget),
            x_scale=x_scale,
            is_valid=is_valid,
            step_strategy=self.method.line_search,
            damping=self.method.damping,
            eps=max(layout.eps, value_eps),
        )

    def add_limits(self, algorithm: Algorithm, lower: Any, upper: Any) -> SQPAlgorithm:
        """Extend the result of `build_algorithm` to general constraints with these limits."""
        system_type = CompactKKTSystem if isinstance(self.method, LBFGS) else DenseKKTSystem
        return SQPAlgorithm(
            algorithm, xp.asarray(lower), xp.asarray(upper), self.tolerances, system_type
        )

    def build_any_algorithm(self, value_dtype: Any = None) -> Algorithm | SQPAlgorithm:
        """Behave like `build_algorithm`, but include the general constraints if there are any."""
        algorithm, constraints = self.build_algorithm(value_dtype), self.constraints
        if constraints is None:
            return algorithm
        return self.add_limits(algorithm, constraints.lower, constraints.upper)

    def compute_gradient_inf_norm(self, state: Any) -> Array:
        """Return the quantity that `gtol` limits: the infinity norm of the projected gradient."""
        algorithm = self.build_any_algorithm()
        if isinstance(algorithm, SQPAlgorithm):
            return vector.compute_inf_norm(compute_kkt_residual(algorithm, state))
        feasible_set, point = algorithm.feasible_set, state.line.best
        return vector.compute_inf_norm(feasible_set.project_gradient(point.x, point.gradient))

    def pack_constraints(self) -> tuple[Vector, Vector, Vector, Vector]:
        """Return the lower bounds, upper bounds, L1 weights and frozen mask, defaults included.

        A frozen variable has no other constraint.
        """
        variables, (lower, upper) = self.layout.variables, self.bounds or (None, None)
        frozen = self._pack(self.frozen or [False] * len(variables), bool)

        def reset_frozen(packed: Vector, default: float) -> Vector:
            if self.frozen is None:
                return packed
            return vector.map_blocks(lambda mask, v: xp.where(mask, default, v), frozen, packed)

        def pack_bound(bounds: PerVariable | None, default: float) -> Vector:
            pairs = zip(bounds or [default] * len(variables), variables, strict=True)
            arrays = [xp.asarray(bound, xp.finfo(v.dtype).dtype) for bound, v in pairs]
            return reset_frozen(self._pack(arrays, None), default)

        weights = self._pack(self.l1 or [0.0] * len(variables), self.layout.dtype)
        return (
            pack_bound(lower, -xp.inf),
            pack_bound(upper, xp.inf),
            reset_frozen(weights, 0),
            frozen,
        )

    def _build_feasible_set(self, unconstrained: Unconstrained) -> tuple[FeasibleSet, Array]:
        """Return the feasible set, and whether its bounds and weights are valid."""
        if not self.is_constrained:
            return unconstrained, xp.bool(True)
        lower, upper, weights, _ = self.pack_constraints()
        box = Box(lower, upper, unconstrained)
        is_valid = vector.all_true(
            lambda a, b: (a <= b) & (a < xp.inf) & (b > -xp.inf), lower, upper
        )
        if self.l1 is None:
            return box, is_valid
        is_valid &= vector.all_true(lambda c: (c >= 0) & xp.isfinite(c), weights)
        return Orthant(weights, box), is_valid

    def _pack(self, arrays: PerVariable, dtype: Any) -> Vector:
        pairs = zip(arrays, self.layout.variables, strict=True)
        return self.layout.pack([xp.broadcast_to(xp.asarray(a, dtype), v.shape) for a, v in pairs])

    def _pack_matrix(self, matrix: Any, frozen: Vector | None) -> Array:
        """Permute `matrix` from leaf order to block order, and decouple the frozen variables."""
        with host.use_numpy():
            indices = xp.arange(self.layout.size, dtype=np.float64)
            order = vector.concatenate_blocks(self.layout.unflatten(indices)).astype(np.int32)
        matrix = xp.asarray(matrix, self.layout.dtype)[order][:, order]
        matrix = (matrix + matrix.T) / 2
        if frozen is None:
            return matrix
        is_frozen = vector.concatenate_blocks(frozen)
        is_coupling = (is_frozen[:, None] | is_frozen[None]) & ~xp.eye(len(matrix), dtype=bool)
        return xp.where(is_coupling, 0, matrix)


def _precondition(
    preconditioner: Preconditioner, unconstrained: Unconstrained, v: Vector
) -> Vector:
    return unconstrained.mask_frozen(preconditioner(v))
