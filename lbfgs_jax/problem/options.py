"""The caller's options, validated on construction and again against the layout of `x0`."""

from typing import Any

import jax
import numpy as np

from lbfgs_jax.backend import validation
from lbfgs_jax.backend.pytree import PyTree, is_traced, pytree_dataclass, static_field
from lbfgs_jax.core.state import Counts
from lbfgs_jax.core.termination.tolerances import Tolerances
from lbfgs_jax.methods import SR1, Method, resolve_method
from lbfgs_jax.problem import method_selection
from lbfgs_jax.problem.array_likes import convert_array_likes
from lbfgs_jax.problem.bounds import normalize_bounds, read_bounds
from lbfgs_jax.problem.constraints import (
    flatten_constraints,
    normalize_constraints,
    select_sqp_method,
)
from lbfgs_jax.problem.layout import Layout, convert_number_list
from lbfgs_jax.problem.objective import Objective, PartitionedTree
from lbfgs_jax.problem.preconditioner import Preconditioner
from lbfgs_jax.problem.prefix import broadcast_prefix, broadcast_to_variables, raise_if_invalid
from lbfgs_jax.problem.resolved_options import PerVariable, ResolvedOptions
from lbfgs_jax.problem.traced_constraints import trace_constraints
from lbfgs_jax.problem.user_warnings import warn_caller
from lbfgs_jax.problem.variables import build_layout

# These apply only if the caller passes neither `maxiter` nor `maxfun`.
DEFAULT_MAXITER, DEFAULT_MAXFUN = 15_000, 45_000
_MAX_TRACED_ITERATIONS = 1_000_000


@pytree_dataclass
class Options:
    """The options of a solve, before `x0` is known.

    Attributes:
        tolerances: The explicit tolerances, or `None` for the default termination test.
        budget: The maximum numbers of iterations and evaluations.
        frozen: The `frozen` prefix. Its Python booleans are static, as they determine the layout.
        x_scale: The `x_scale` prefix, or `None`.
        bounds: The output of `normalize_bounds`, or `None`.
        l1: The prefix of L1 weights, or `None`.
        constraints: The output of `normalize_constraints`.
        initial_hessian: The arrays and functions from `Method.extract_initial_hessian`.
        method: The method, or `None` for `"auto"`.
        trace_length: The capacity of the trace, or 0 if none is recorded.
    """

    tolerances: Tolerances | None
    budget: Counts
    frozen: PartitionedTree
    x_scale: PyTree
    bounds: PyTree
    l1: PyTree
    constraints: PartitionedTree
    initial_hessian: PartitionedTree
    method: Method | None = static_field()
    trace_length: int = static_field()

    @staticmethod
    def from_arguments(
        method: str | Method,
        tolerances: dict[str, Any] | None = None,
        maxiter: Any = None,
        maxfun: Any = None,
        *,
        bounds: Any = None,
        constraints: Any = None,
        l1: PyTree = None,
        frozen: PyTree = None,
        x_scale: PyTree = None,
        trace: bool = False,
    ) -> Options:
        """Validate the arguments of `minimize`. `tolerances` maps gtol, ftol and xtol to values.

        Raises:
            TypeError: If `method` or `bounds` has an unsupported type.
            ValueError: If a tolerance, a budget or the name of the method is invalid.
        """
        validated = {
            name: validation.validate_tolerance(name, value)
            for name, value in (tolerances or {}).items()
        }
        if maxiter is None and maxfun is None:
            maxiter, maxfun = DEFAULT_MAXITER, DEFAULT_MAXFUN
        maxiter, maxfun = (validation.MAX_COUNT if n is None else n for n in (maxiter, maxfun))
        budget = Counts(
            nit=validation.validate_budget("maxiter", maxiter, 0),
            nfev=validation.validate_budget("maxfun", maxfun, 1),
        )
        resolved = resolve_method(method)
        initial_hessian: dict[str, Any] = {}
        if resolved is not None:
            resolved, initial_hessian = resolved.extract_initial_hessian()
        return Options(
            tolerances=Tolerances(**validated) if jax.tree.leaves(validated) else None,
            budget=budget,
            frozen=PartitionedTree.from_tree(convert_array_likes(frozen)),
            x_scale=convert_array_likes(x_scale),
            bounds=normalize_bounds(bounds),
            l1=convert_array_likes(l1),
            constraints=PartitionedTree.from_tree(normalize_constraints(constraints)),
            initial_hessian=PartitionedTree.from_tree(initial_hessian),
            method=resolved,
            trace_length=_compute_trace_length(budget) if trace else 0,
        )

    @property
    def is_constrained(self) -> bool:
        return self.bounds is not None or self.l1 is not None

    @property
    def has_general_constraints(self) -> bool:
        return self.constraints.tree is not None

    def build_layout(self, x0: PyTree, data: PyTree = None) -> tuple[Layout, list[Any], list[Any]]:
        """Call `variables.build_layout`. A leaf with `frozen=True` becomes a fixed leaf."""
        x0 = convert_number_list(x0)
        entries = broadcast_prefix("frozen", self.frozen.tree, jax.tree.structure(x0))
        is_frozen = [entry is True for entry in entries]
        return build_layout(x0, is_frozen, use_runtime_sharding=True, data=data)

    def resolve(
        self,
        layout: Layout,
        fixed_leaves: list[Any],
        objective: Objective | None = None,
        warm_start_method: Method | None = None,
    ) -> ResolvedOptions:
        """Select the method, and broadcast the per-variable options to `layout`.

        Args:
            layout: The layout of `x0`.
            fixed_leaves: The arrays of `x0` that are not variables.
            objective: The objective, whose cost guides `method="auto"`.
            warm_start_method: The method of an earlier solve, which `method="auto"` keeps.

        Raises:
            TypeError: If an option has the wrong type or dtype.
            ValueError: If an option does not match `x0`, or the method does not support it.
        """
        is_constrained, initial_hessian = self.is_constrained, self.initial_hessian.tree
        if objective is None and layout.integer_indices:
            warn_caller(
                f"x0{layout.get_leaf_path(layout.integer_indices[0])} is an integer, so it is not "
                "optimized. Write it as a float (0.0 for 0), or freeze it to silence this warning."
            )
        constraints = trace_constraints(self.constraints.tree, layout, fixed_leaves)
        method = self.method or warm_start_method
        if constraints is not None:
            method = method or select_sqp_method(layout.size)
            self._validate_sqp_options(method)
        if method is None:
            is_cost_known = objective is not None and objective.traced_function.is_cost_known
            cost = objective.cost if objective and is_cost_known else None
            method = method_selection.select_method(layout.size, cost, is_constrained)
        has_preconditioner = "preconditioner" in initial_hessian
        if is_constrained and (method.line_search.restricts_step or has_preconditioner):
            raise ValueError(
                "SR1, a TrustRegion and a preconditioner do not support bounds or l1. "
                'Use "auto", "lbfgs" or "bfgs" without them.'
            )
        is_definite = not isinstance(method, SR1)
        return ResolvedOptions(
            tolerances=self.tolerances,
            budget=self.budget,
            frozen=self._resolve_frozen(layout),
            x_scale=self._resolve_x_scale(layout),
            bounds=None if self.bounds is None else read_bounds(self.bounds, layout),
            l1=self._resolve_l1(layout),
            initial_hessian={
                name: Preconditioner.from_function(value, layout, fixed_leaves)
                if name == "preconditioner"
                else _validate_initial_matrix(name, value, layout, is_definite)
                for name, value in initial_hessian.items()
            },
            method=method,
            layout=layout,
            trace_length=self.trace_length,
            constraints=constraints,
        )

    def _validate_sqp_options(self, method: Method) -> None:
        name = next(iter(flatten_constraints(self.constraints.tree)[0]))
        if self.l1 is not None:
            raise ValueError(
                f"l1 cannot be combined with {name}. Write x as u - v with the bounds u, v >= 0, "
                "and add the penalty on u + v to fun."
            )
        if method.line_search.restricts_step or "preconditioner" in self.initial_hessian.tree:
            raise ValueError(
                f"SR1, a TrustRegion and a preconditioner cannot be combined with {name}. "
                'Use "auto", "lbfgs" or "bfgs" without them.'
            )

    def _resolve_frozen(self, layout: Layout) -> PerVariable | None:
        frozen = self.frozen.tree
        if frozen is None:
            return None
        masks = broadcast_to_variables("frozen", frozen, layout, default=False)
        for mask, variable in zip(masks, layout.variables, strict=True):
            if mask.dtype != bool:
                raise TypeError(
                    f"frozen{layout.get_path(variable)} must be boolean, not {mask.dtype}: True "
                    "freezes an element. To freeze by index, set those entries of a mask."
                )
        return masks if self.frozen.data or any(mask.any() for mask in masks) else None

    def _resolve_x_scale(self, layout: Layout) -> PerVariable | None:
        if self.x_scale is None:
            return None
        scales = broadcast_to_variables("x_scale", self.x_scale, layout, default=1.0)
        message = (
            "x_scale{} must be positive and finite, not {}: it is the variable's typical "
            "magnitude. To fix a variable, use frozen."
        )
        for scale, variable in zip(scales, layout.variables, strict=True):
            if not is_traced(scale):
                scale = np.asarray(scale)
                is_valid = np.isfinite(scale) & (scale > 0)
                raise_if_invalid(~is_valid, layout, variable, message, scale)
        return scales

    def _resolve_l1(self, layout: Layout) -> PerVariable | None:
        if self.l1 is None:
            return None
        weights = broadcast_to_variables("l1", self.l1, layout, default=0.0)
        message = "l1{} must be finite and not negative, not {}. Use 0 for no penalty."
        for weight, variable in zip(weights, layout.variables, strict=True):
            if variable.is_complex and (is_traced(weight) or np.any(weight)):
                raise ValueError(
                    f"x{layout.get_path(variable)} is complex, so it cannot have an l1 weight. "
                    "Pass None for it, or make its real and imaginary parts separate variables."
                )
            if not is_traced(weight):
                weight = np.asarray(weight)
                is_valid = np.isfinite(weight) & (weight >= 0)
                raise_if_invalid(~is_valid, layout, variable, message, weight)
        return weights


def _compute_trace_length(budget: Counts) -> int:
    limits = (DEFAULT_MAXITER if is_traced(limit) else limit for limit in jax.tree.leaves(budget))
    return 1 + min(*limits, _MAX_TRACED_ITERATIONS)


def _validate_initial_matrix(name: str, value: Any, layout: Layout, is_definite: bool) -> Any:
    matrix = jax.numpy.asarray(value) if is_traced(value) else np.asarray(value, float)
    n = layout.size
    if matrix.shape != (n, n):
        raise ValueError(
            f"{name} must have shape {(n, n)}, for the {n} variables, not {matrix.shape}. "
            "For a diagonal, use jnp.diag."
        )
    if is_traced(matrix):
        return matrix
    sqrt_diagonal = np.sqrt(np.abs(np.diag(matrix)))
    symmetry_tolerance = 1e-3 * (np.outer(sqrt_diagonal, sqrt_diagonal) + np.abs(matrix))
    if not np.all(np.abs(matrix - matrix.T) <= symmetry_tolerance):
        raise ValueError(f"{name} must be finite and symmetric. Pass (M + M.T) / 2.")
    if is_definite:
        try:
            np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            raise ValueError(
                f"{name} must be positive definite. Add a multiple of the identity, or use "
                "SR1(hess0=...), which takes an indefinite Hessian."
            ) from None
    return matrix
