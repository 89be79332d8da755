"""The result of a solve."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lbfgs_jax.api.operator import Operator
from lbfgs_jax.backend import xp
from lbfgs_jax.backend.host import is_on_one_cpu, jit_unless_small, run_jitted, run_on_host
from lbfgs_jax.backend.pytree import (
    PyTree,
    is_inside_jit,
    is_traced,
    pytree_dataclass,
    static_field,
)
from lbfgs_jax.core.sqp.linearization import compute_violation
from lbfgs_jax.core.status import Status, describe_statuses, is_success
from lbfgs_jax.monitoring.trace import Trace, build_trace
from lbfgs_jax.problem.resolved_options import ResolvedOptions
from lbfgs_jax.problem.state import State
from lbfgs_jax.problem.traced_constraints import TracedConstraints


@pytree_dataclass
class Result:
    """The outcome of a solve, under SciPy's names.

    `x`, `fun`, `jac` and `aux` belong to one point: the one that met the stopping test, or else
    the best finite one evaluated. A `Result` is a pytree, so `jit` and `vmap` can return it.

    The result of a batch has a length, and is indexed like an array of problems:
    `result[jnp.nanargmin(result.fun)]` is the best solve, and `result[result.success]` is a batch.

    Attributes:
        state: The final `State`, for a checkpoint or for `Solver.refresh`.
    """

    state: State
    options: ResolvedOptions  # internal, like the fields below
    # The form of the objective's output, for `laplace`.
    has_aux: bool = static_field(default=False)
    value_and_grad: bool = static_field(default=False)

    @property
    def x(self) -> PyTree:
        """The solution, in the structure and dtypes of `x0`."""
        return self.state.x

    @property
    def fun(self) -> Array:
        """The value of the objective at `x`, including any L1 penalty."""
        return self.state.fun

    @property
    def jac(self) -> PyTree:
        """The gradient at `x`, without any L1 penalty. It is zero for all that is not optimized."""
        return self.state.jac

    @property
    def aux(self) -> PyTree:
        """The auxiliary output of the objective at `x`, or `None` without `has_aux`."""
        return self.state.aux

    @property
    def nit(self) -> Array:
        """The number of iterations that moved `x`."""
        return self.state.nit

    @property
    def nfev(self) -> Array:
        """The number of evaluations of the value and gradient, including the first."""
        return self.state.nfev

    @property
    def optimality_gap(self) -> Array:
        """The default test's measurement of |fun − fun*|, at least the noise that it saw.

        It is NaN if `x` was not measured: with explicit tolerances, or after a spent budget.
        """
        if self.state.constraint_count:
            return self.state.iteration.optimality_gap
        state = self.state.iteration.termination
        gap = None if state is None else self.options.termination.get_optimality_gap(state)
        return jnp.full_like(self.state.point.value, jnp.nan) if gap is None else gap

    @property
    def multipliers(self) -> PyTree:
        """The Lagrange multipliers, in the structure of `constraints` and of their outputs.

        Each is the derivative of `fun` with respect to the active limit, and 0 for an inactive
        constraint. They are NaN if the solve ended while looking for a feasible point, and `None`
        without constraints.
        """
        if self.options.constraints is None:
            return None
        return _unpack_multipliers(self.options.constraints, self.state)

    @property
    def constraint_violation(self) -> Array:
        """The largest distance of a constraint from its limits at `x`, in its own units."""
        if self.options.constraints is None:
            return jnp.zeros_like(self.state.point.value)
        return _compute_max_violation(self.options.constraints, self.state)

    @property
    def status(self) -> Array:
        """An integer array that compares equal to a `Status`."""
        return self.state.status

    @property
    def status_name(self) -> Any:
        """The name of `status`, such as `"CONVERGED"`; for a batch, an array of such strings."""
        return describe_statuses(self.status, "name")

    @property
    def success(self) -> Array:
        """Whether the default test or one of the caller's tolerances was met."""
        return _is_success(self.status)

    @property
    def message(self) -> Any:
        """What happened and what to do next; for a batch, an array of such strings."""
        return describe_statuses(self.status, "message")

    @property
    def trace(self) -> Trace | None:
        """The record of each iteration, if the solve had `trace=True`."""
        buffer = self.state.iteration.trace
        return None if buffer is None else build_trace(buffer, self.state.sign)

    @property
    def hess_inv(self) -> Operator:
        """The inverse Hessian approximation H, as an `Operator`."""
        state = self.state
        return Operator(
            self.options,
            state.iteration.hessian,
            state.fixed_leaves,
            state.sign,
            is_inverse=True,
        )

    @property
    def hess(self) -> Operator:
        """The Hessian approximation B = H⁻¹, as an `Operator`."""
        return self.hess_inv.inverse()

    def __len__(self) -> int:
        if self.status.ndim == 0:
            raise TypeError(
                "This Result is of one solve, not a batch, so it has no length and cannot be "
                "indexed or unpacked. Read its attributes, such as result.x and result.fun."
            )
        return self.status.shape[0]

    def __bool__(self) -> bool:
        # Without this method, `if result:` would call `__len__`.
        return True

    def __iter__(self) -> Iterator[Result]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Result:
        """Select problems of a batch, by any index that NumPy accepts for `status`.

        Raises:
            TypeError: If this is the result of one solve, or `index` is a string.
            IndexError: If `index` is out of range. JAX clamps a traced index instead.
        """
        if isinstance(index, str):
            raise TypeError(f"A Result is not a dict. Use result.{index}, not result[{index!r}].")
        len(self)  # Raises for one solve.
        indices = _compute_batch_indices(self.status.shape, index)
        is_on_host = is_on_one_cpu(jax.tree.leaves((self, indices))) and not is_inside_jit()
        return (run_on_host if is_on_host else run_jitted)(_gather_problems, self, indices)

    def __repr__(self) -> str:
        status = self.status
        if not isinstance(status, jax.Array | np.ndarray) or isinstance(status, jax.core.Tracer):
            return f"Result(status={status})"
        codes, counts = np.unique(status, return_counts=True)
        if status.ndim > 0:
            summary = ", ".join(f"{n} {Status(c).name}" for c, n in zip(codes, counts, strict=True))
            return f"Result of {math.prod(status.shape)} solves: {summary}"
        with np.printoptions(threshold=8, precision=6):
            x = str(jax.tree.map(lambda leaf: _UnquotedText(str(leaf)), self.x))
        rows = {
            "message": self.message,
            "success": bool(self.success),
            "status": Status(codes[0]).name,
            "fun": f"{float(self.fun):.10g}",
            "x": x if len(x) <= 200 else f"{self.state.layout.size:,} variables",
            "gradient": f"{float(_compute_gradient_norm(self.options, self.state.iteration)):.3g}",
            "nit": int(self.nit),
            "nfev": int(self.nfev),
        }
        if self.state.constraint_count:
            rows["violation"] = f"{float(self.constraint_violation):.3g}"
        return "\n".join(f"{name:>9}: {value}" for name, value in rows.items())


def _compute_batch_indices(shape: tuple[int, ...], index: Any) -> tuple[Any, ...]:
    """Return one integer array per batch axis, so that `index` cannot reach any other axis."""
    if is_traced(index):
        return tuple(grid[index] for grid in jnp.indices(shape))
    index = jax.device_get(index)
    grids = np.indices(shape, np.int32, sparse=True)
    return tuple(np.broadcast_to(grid, shape)[index] for grid in grids)


def _gather_problems(result: Result, indices: tuple[Any, ...]) -> Result:
    # `Solver.result` gives a batch of states the options that all of them share.
    option_indices = indices[: np.ndim(result.options.budget.nit)]
    options = result.options
    if option_indices:
        options = jax.tree.map(lambda leaf: leaf[option_indices], options)
    without_options: Any = dataclasses.replace(result, options=None)  # type: ignore[arg-type]
    gathered = jax.tree.map(lambda leaf: leaf[indices], without_options)
    return dataclasses.replace(gathered, options=options)


_is_success = jit_unless_small(is_success)
_compute_gradient_norm = jit_unless_small(ResolvedOptions.compute_gradient_inf_norm)


@jit_unless_small
def _unpack_multipliers(constraints: TracedConstraints, state: State) -> PyTree:
    is_restoring, (multipliers, *_) = state.iteration.is_restoring, state.iteration.multipliers
    # Adding zero turns -0.0 into 0.0.
    multipliers = xp.where(
        xp.asarray(is_restoring)[..., None], xp.nan, state.sign * multipliers + 0
    )
    return constraints.unflatten(multipliers)


@jit_unless_small
def _compute_max_violation(constraints: TracedConstraints, state: State) -> Array:
    values = state.iteration.current.constraints.values
    return xp.max(xp.abs(compute_violation(values, constraints.lower, constraints.upper)), axis=-1)


class _UnquotedText(str):
    __repr__ = str.__str__
