"""`minimize` and `maximize`: run a solve to its end."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lbfgs_jax.api.result import Result
from lbfgs_jax.api.solver import Solver
from lbfgs_jax.backend import manual_axes, sharding
from lbfgs_jax.backend.pytree import PyTree, is_inside_jit, is_traced, stop_gradient
from lbfgs_jax.core.status import ConvergenceWarning, Status, is_failure
from lbfgs_jax.differentiation.implicit import attach_derivatives
from lbfgs_jax.execution.batch.vmap_rule import solve_with_vmap_rule
from lbfgs_jax.execution.chunked import Monitor, solve_chunked, solve_compiled
from lbfgs_jax.methods import Method
from lbfgs_jax.monitoring.callback import Callback
from lbfgs_jax.monitoring.progress_bar import ProgressBar
from lbfgs_jax.problem.inputs import SolveInputs
from lbfgs_jax.problem.state import State
from lbfgs_jax.problem.user_warnings import warn_caller


def minimize(
    fun: Callable[..., Any],
    x0: PyTree,
    args: Any = (),
    *,
    method: str | Method = "auto",
    bounds: Any = None,
    constraints: Any = None,
    l1: PyTree = None,
    has_aux: bool = False,
    value_and_grad: bool = False,
    frozen: PyTree = None,
    x_scale: PyTree = None,
    gtol: Any = None,
    ftol: Any = None,
    xtol: Any = None,
    maxiter: Any = None,
    maxfun: Any = None,
    callback: Callback | None = None,
    progress: bool = False,
    trace: bool = False,
    warm_start: Result | State | None = None,
) -> Result:
    """Find a local minimum of `fun(x, *args)`, starting from `x0`.

    >>> result = minimize(lambda x: (x[0] - 1) ** 2 + (x[0] + x[1]) ** 2, [0, 0])
    >>> print(result.success, result.x.round(3))
    True [ 1. -1.]

    Args:
        fun: Returns a real scalar. JAX must be able to trace it.
        x0: Any pytree. Its floating and complex arrays are the variables, as are Python floats
            in a dict, list or tuple. All else passes through. A list of numbers is one vector.
        args: Further arguments of `fun`. New values do not recompile.
        method: A name, or an object such as `LBFGS(memory=20)`.
        bounds: `(lower, upper)`, each a scalar, `None` or a pytree prefix of `x0`; a `Bounds`;
            or one `(lo, hi)` pair per variable, as in SciPy. `fun` is never evaluated outside.
        constraints: A `LinearConstraint`, a `NonlinearConstraint`, one of SciPy's dicts or
            constraint objects, or any pytree of these. They may have 2,000 rows in all.
        l1: Weights c ≥ 0, a scalar or a pytree prefix of `x0`, of a penalty Σ cᵢ·|xᵢ|.
            `result.fun` includes it, and `result.jac` does not.
        has_aux: Whether `fun` returns `(value, aux)`.
        value_and_grad: Whether `fun` returns its gradient too, as `jax.value_and_grad` does.
        frozen: Booleans, as a pytree prefix of `x0`, that hold variables fixed.
        x_scale: Typical magnitudes of the variables, as a pytree prefix of `x0`.
        gtol: Stop once no gradient component exceeds this.
        ftol: Stop once a step lowers the value by at most ftol·max(|f|, 1).
        xtol: Stop once a step moves each variable by at most xtol·max(|x|, 1). With none of the
            three, a scale-invariant test verifies that no lower point is near.
        maxiter: The maximum number of iterations.
        maxfun: The maximum number of evaluations. If neither budget is given, they are 15,000
            and 45,000.
        callback: Called on the host after each iteration, with an `Iterate`. It can stop the
            solve by returning `True` or raising `StopIteration`.
        progress: Whether to show a bar with the value and the gradient.
        trace: Whether to record each iteration in `result.trace`.
        warm_start: An earlier `Result` or `State`, whose Hessian approximation this solve starts
            with.

    Returns:
        The `Result`. Check its `success`.

    Raises:
        TypeError: If JAX cannot trace `fun`, or an argument or the output has the wrong type.
        ValueError: If an option is invalid or does not match `x0`.
        MemoryError: If the method's state cannot fit in memory.

    Outside any JAX transformation, a solve that fails gives a `ConvergenceWarning`, and Ctrl-C
    ends a long one with its best point so far.

    The result can be differentiated with respect to `args`, values that `fun` closes over,
    `bounds`, `l1`, and the data and limits of `constraints`. A derivative is NaN if the solve
    failed or the minimum is not isolated.
    """
    solver = Solver(
        fun,
        args,
        method,
        bounds=bounds,
        constraints=constraints,
        l1=l1,
        has_aux=has_aux,
        value_and_grad=value_and_grad,
        frozen=frozen,
        x_scale=x_scale,
        gtol=gtol,
        ftol=ftol,
        xtol=xtol,
        maxiter=maxiter,
        maxfun=maxfun,
        trace=trace,
        maximize=False,
    )
    return _run_solver(solver, x0, callback, progress, warm_start)


def maximize(
    fun: Callable[..., Any],
    x0: PyTree,
    args: Any = (),
    *,
    method: str | Method = "auto",
    bounds: Any = None,
    constraints: Any = None,
    l1: PyTree = None,
    has_aux: bool = False,
    value_and_grad: bool = False,
    frozen: PyTree = None,
    x_scale: PyTree = None,
    gtol: Any = None,
    ftol: Any = None,
    xtol: Any = None,
    maxiter: Any = None,
    maxfun: Any = None,
    callback: Callback | None = None,
    progress: bool = False,
    trace: bool = False,
    warm_start: Result | State | None = None,
) -> Result:
    """Find a local maximum of `fun(x, *args)`, starting from `x0`.

    The arguments and exceptions are those of `minimize`.

    Returns:
        The `Result`, whose `fun` and `jac` have the sign of the caller's function.
    """
    solver = Solver(
        fun,
        args,
        method,
        bounds=bounds,
        constraints=constraints,
        l1=l1,
        has_aux=has_aux,
        value_and_grad=value_and_grad,
        frozen=frozen,
        x_scale=x_scale,
        gtol=gtol,
        ftol=ftol,
        xtol=xtol,
        maxiter=maxiter,
        maxfun=maxfun,
        trace=trace,
        maximize=True,
    )
    return _run_solver(solver, x0, callback, progress, warm_start)


def _run_solver(
    solver: Solver,
    x0: PyTree,
    callback: Callback | None,
    progress: bool,
    warm_start: Result | State | None,
) -> Result:
    """Choose the executor that suits the inputs, and warn if the solve fails."""
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function, not a {type(callback).__name__}.")
    inputs = solver.build_inputs(x0, warm_start)
    if inputs.objective is None:
        raise TypeError("fun must be a function of x, not None.")
    inputs = _separate_shards(solver, inputs)
    monitor, options = Monitor(callback, ProgressBar() if progress else None), inputs.options
    if is_traced(inputs):
        # Derivatives through the iterations would look plausible, but differ from the solution's.
        constant_inputs = stop_gradient(inputs)
        state, options = (
            attach_derivatives(inputs, solve_with_vmap_rule(monitor, constant_inputs)),
            constant_inputs.options,
        )
    elif is_inside_jit() or (callback is None and sharding.find_mesh(inputs) is not None):
        # All processes must end each chunk at the same iteration, which timing cannot ensure.
        state = solve_compiled(monitor, inputs)
    else:
        state = solve_chunked(monitor, inputs)
    if not is_traced(state.status) and is_failure(np.asarray(state.status.item())):
        status = Status(state.status.item())
        warn_caller(f"{status.name}: {status.message}", ConvergenceWarning)
    return solver.build_result(state, options)


def _separate_shards(solver: Solver, inputs: SolveInputs) -> SolveInputs:
    """Under `shard_map`, give each shard its own x if it has its own problem.

    JAX would sum the gradient over the shards that share x.
    """
    if not manual_axes.get_manual_axes():
        return inputs
    layout = inputs.options.layout
    axes = manual_axes.get_varying_axes((inputs.options, inputs.warm_start))
    axes |= inputs.objective.traced_function.varying_axes
    if axes <= layout.varying_axes:
        return inputs
    variables = manual_axes.mark_varying(layout.cast(inputs.variables), axes)
    return solver.build_inputs(layout.build_tree(variables, inputs.fixed_leaves), inputs.warm_start)
