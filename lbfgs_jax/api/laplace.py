"""Error bars for maximum-likelihood and MAP fits, by Laplace's approximation."""

import copy
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from lbfgs_jax.api.result import Result
from lbfgs_jax.backend import validation, vector, xp
from lbfgs_jax.backend.host import can_run_on_host, run_jitted, run_on_host
from lbfgs_jax.backend.memory import raise_if_out_of_memory
from lbfgs_jax.backend.pytree import PyTree, is_traced, pytree_dataclass, static_field
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.core.status import Status, describe_statuses, is_success, select_status
from lbfgs_jax.differentiation.active_set import ActiveSet
from lbfgs_jax.differentiation.dense_inverse import DenseInverse, refine_dense_inverse
from lbfgs_jax.differentiation.error_estimate import MAX_ERROR
from lbfgs_jax.differentiation.inverse_hessian import InverseHessian
from lbfgs_jax.differentiation.matrix_free_inverse import (
    MatrixFreeInverse,
    refine_matrix_free_inverse,
)
from lbfgs_jax.differentiation.reduced_problem import ReducedProblem, SmoothGradient, can_trace
from lbfgs_jax.differentiation.tangent_space import TangentInverse, TangentSpace, reduce_objective
from lbfgs_jax.problem.layout import Layout
from lbfgs_jax.problem.objective import Objective, ObjectiveFunction, PartitionedTree
from lbfgs_jax.problem.partition import HashableWrapper

_MAX_DENSE_SIZE = 2000
# The n × n arrays that `refine_dense_inverse` holds at once.
_DENSE_MATRIX_COUNT = 6
# In standard errors. A result further from the optimum belongs to another objective or tolerance.
_MAX_DISTANCE_TO_OPTIMUM = 0.1


@pytree_dataclass
class _ObjectiveSource:
    """What `laplace` traces. A pickle stores this, because it cannot store a jaxpr."""

    args: PartitionedTree
    function: ObjectiveFunction = static_field()

    def trace(self, layout: Layout, fixed_leaves: list[Any]) -> Objective:
        return self.function.trace(self.args, layout, fixed_leaves).prepare_for_differentiation()


@pytree_dataclass
class Laplace:
    """The Gaussian at the optimum whose covariance is (scale·∇²fun)⁻¹.

    A variable that is `frozen`, `at_bound` or `at_zero` is taken as known. It has NaN for its
    standard error and interval, zero covariance, and the same value in every sample. Unless
    `success`, every standard error, interval, covariance, sample and density is NaN.

    With `constraints`, the Hessian is that of the Lagrangian, and the Gaussian lies in the tangent
    space of the active constraints.

    It can be pickled. Beyond 2,000 variables the pickle includes `fun` and `args`.

    Attributes:
        status: An integer array that compares equal to a `Status`.
        scale: The caller's `scale`, or NaN unless `success`.
        hessian_error: The measured relative error of the covariance, in its worst direction.
        inverse: Internal: the inverse Hessian of the free variables.
        mode: Internal: `result.x` after Newton's steps, which remove the error of the solve.
        value: Internal: the minimized value at `mode`.
        active_set: Internal: the variables that are not free.
        fixed_leaves: Internal: the arrays of `x` that are not variables.
        layout: Internal: maps block vectors to the caller's pytree.
        source: Internal: the objective, if `inverse` evaluates it.
        tangent_space: Internal: the active general constraints, if the solve had any.
    """

    status: Array
    scale: Array
    hessian_error: Array
    inverse: InverseHessian
    mode: Vector
    value: Array
    active_set: ActiveSet
    fixed_leaves: list[Any]
    layout: Layout = static_field()
    source: _ObjectiveSource | None = None
    tangent_space: TangentSpace | None = None

    @property
    def _projected_inverse(self) -> InverseHessian:
        space = self.tangent_space
        return self.inverse if space is None else TangentInverse(self.inverse, space)

    @property
    def status_name(self) -> Any:
        """The name of `status`, such as `"SINGULAR"`; for a batch, an array of such strings."""
        return describe_statuses(self.status, "name")

    @property
    def success(self) -> Array:
        """Whether the solve succeeded and the covariance is accurate."""
        return self._run(_is_success)

    @property
    def frozen(self) -> PyTree:
        """The mask of the frozen variables and of the leaves that are not variables."""
        return self._build_mask_tree(self.active_set.frozen, fill_value=True)

    @property
    def at_bound(self) -> PyTree:
        """The mask of the variables on a bound, in the shape of `x`."""
        return self._build_mask_tree(self.active_set.at_lower, self.active_set.at_upper)

    @property
    def at_zero(self) -> PyTree:
        """The mask of the variables that the L1 penalty has set to zero, in the shape of `x`."""
        return self._build_mask_tree(self.active_set.at_zero)

    @property
    def free(self) -> PyTree:
        """The mask of the variables that have a standard error, in the shape of `x`."""
        return self._build_mask_tree(self._run(_compute_free_mask))

    @property
    def standard_errors(self) -> PyTree:
        """The standard errors, in the shape of `x`. Beyond 2,000 variables each takes a solve."""
        return self._build_tree(self._run(_unpack_standard_errors), np.nan)

    def interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """Return the lower and upper limits of Wald intervals, each in the shape of `x`.

        Raises:
            ValueError: If the confidence `level` is not strictly between 0 and 1.
        """
        if is_traced(level):
            quantile: Any = -ndtri((1 - level) / 2)
        else:
            level = validation.validate_interval("level", level, 0, 1)
            quantile = -statistics.NormalDist().inv_cdf((1 - level) / 2)
        lower, upper = self._run(_compute_interval, quantile)
        return self._build_tree(lower, np.nan), self._build_tree(upper, np.nan)

    def covariance(self) -> Array:
        """Return Σ for the variables flattened and concatenated in the order of `jax.tree.leaves`.

        Raises:
            MemoryError: If the matrix does not fit in memory.
        """
        raise_if_out_of_memory(
            f"A covariance of {self.layout.size:,} variables",
            3 * self.layout.size**2 * self.layout.dtype.itemsize,
            "Use standard_errors, sample or covariance_times instead.",
        )
        return self._run(_compute_covariance)

    def covariance_times(self, v: PyTree) -> PyTree:
        """Return Σ·v for a pytree like `x`, by one linear solve. The variance of vᵀx is vᵀΣv.

        Raises:
            ValueError: If the structure or a shape of `v` differs from that of `x`.
        """
        product = self._run(_apply_covariance, self.layout.read_variables("v", v))
        return self.layout.build_tangent(product, self.fixed_leaves)

    def sample(self, key: Array, n: int) -> PyTree:
        """Return `n` draws, in the shape of `x` with a new first axis. They ignore inactive bounds.

        Raises:
            ValueError: If `n` is not a positive integer.
            MemoryError: If the draws do not fit in memory.
        """
        n = validation.validate_integer("n", n, 1)
        byte_count = 2 * n * self.layout.size * self.layout.dtype.itemsize
        raise_if_out_of_memory(f"A sample of {n:,} draws", byte_count, "Draw fewer at a time.")
        fixed_leaves = [jnp.broadcast_to(leaf, (n, *jnp.shape(leaf))) for leaf in self.fixed_leaves]
        draws = _draw_samples(dataclasses.replace(self, source=None), key, n)
        return self.layout.build_tree(draws, fixed_leaves)

    def log_prob(self, x: PyTree) -> Array:
        """Return the log density of the Gaussian at a pytree like the solution.

        It is −½·(x − μ)ᵀΣ⁻¹(x − μ) − ½·log det 2πΣ over the free variables. The other entries of
        `x` are ignored. For many points, use `jax.vmap(fit.log_prob)`.

        Raises:
            ValueError: If the structure or a shape of `x` differs from that of the solution.
            MemoryError: If the Hessian, which the determinant needs, does not fit in memory.
        """
        distance = self._run(_compute_squared_distance, self.layout.read_variables("x", x))
        return -distance / 2 - self._get_log_normalizer()

    @property
    def log_evidence(self) -> Array:
        """Laplace's estimate of log ∫ exp(−scale·fun) dx over the free variables.

        It is −scale·fun(μ) + ½·log det 2πΣ (Tierney and Kadane 1986), with the opposite sign of
        `fun` after `maximize`. It is the log marginal likelihood if `fun` includes the normalizing
        constants of the likelihood and the prior.

        Raises:
            MemoryError: If the Hessian, which the determinant needs, does not fit in memory.
        """
        return self._get_log_normalizer() - self.scale * self.value

    def __repr__(self) -> str:
        is_concrete = isinstance(self.status, jax.Array | np.ndarray) and not is_traced(self.status)
        status = self.status_name if is_concrete else self.status
        return f"Laplace(status={status}, variables={self.layout.size:,})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Laplace:
        # Unlike a pickle, a copy does not trace `fun` again, whose closure may have changed.
        return jax.tree.map(lambda leaf: copy.deepcopy(leaf, memo), self)

    def __reduce__(self) -> tuple[Any, ...]:
        fit = dataclasses.replace(self) if self.source is None else _replace_objective(self, None)
        return _unpickle_laplace, (vars(fit),)

    def _get_log_normalizer(self) -> Array:
        """Return ½·log det 2πΣ. It is cached, since a large problem forms its Hessian for it."""
        if (normalizer := vars(self).get("_log_normalizer")) is not None:
            return normalizer
        raise_if_out_of_memory(
            f"The determinant of a Hessian of {self.layout.size:,} variables",
            _DENSE_MATRIX_COUNT * self.layout.size**2 * self.layout.dtype.itemsize,
            "Use result.hess.logdet() for the quasi-Newton approximation of it.",
        )
        normalizer = self._run(_compute_log_normalizer)
        if not is_traced(normalizer):
            vars(self)["_log_normalizer"] = normalizer
        return normalizer

    def _run[T](self, function: Callable[..., T], *args: PyTree) -> T:
        inputs = dataclasses.replace(self, fixed_leaves=[], source=None), *args
        if isinstance(self.inverse, DenseInverse) and can_run_on_host(inputs):
            return run_on_host(function, *inputs)
        return run_jitted(function, *inputs)

    def _build_tree(self, values: list[Array], fill_value: float | bool) -> PyTree:
        fixed_leaves = [np.full(np.shape(leaf), fill_value) for leaf in self.fixed_leaves]
        return self.layout.build_tree(values, jax.device_put(fixed_leaves))

    def _build_mask_tree(self, *masks: Vector, fill_value: bool = False) -> PyTree:
        return self._build_tree(self._run(_unpack_union, masks), fill_value)


def laplace(fun: Callable[..., Any], result: Result, args: Any = (), scale: Any = 1.0) -> Laplace:
    """Compute error bars for `result` from the exact Hessian of `fun(x, *args)`.

    >>> from lbfgs_jax import minimize
    >>> data = jnp.array([1.0, 2.0, 3.0, 6.0])
    >>> loss = lambda mean: jnp.mean((data - mean) ** 2) / 2
    >>> print(laplace(loss, minimize(loss, 0.0), scale=len(data)).standard_errors.round(3))
    0.5

    Args:
        fun: The objective of the solve. Where JAX cannot differentiate it twice, the Hessian
            comes from differences of its gradient.
        result: The result of one solve. It supplies the sign, aux, bounds and L1 penalty.
        args: The further arguments of `fun` in that solve.
        scale: The factor that makes `fun` the total log density, or its negative. For a mean
            loss it is the number of rows.

    Returns:
        The approximation. Under a JAX transformation, its `status` reports the failures that
        otherwise raise `ValueError`.

    Raises:
        TypeError: If `result` is not a `Result`.
        ValueError: If `result` is a batch, `scale` is not positive, the solve failed, `result.x`
            is not the optimum of `fun`, or the Hessian is not positive definite with a measured
            error of at most 2%.
    """
    if not isinstance(result, Result):
        raise TypeError(f"result must be the Result of a solve, not a {type(result).__name__}.")
    if result.status.ndim > 0:
        raise ValueError("result is a batch of solves. Map over it with jax.vmap.")
    if not is_traced(scale):
        scale = validation.validate_interval("scale", scale, 0, float("inf"))
    state = result.state
    arguments = PartitionedTree.from_tree(args if type(args) is tuple else (args,))
    function = ObjectiveFunction(HashableWrapper(fun), result.has_aux, result.value_and_grad)
    source = _ObjectiveSource(arguments, function)
    objective = source.trace(state.layout, state.fixed_leaves)
    is_dense = state.layout.size <= _MAX_DENSE_SIZE
    if is_dense and can_run_on_host((result, objective, scale)):
        objective = jax.device_put(objective)
        fit = run_on_host(functools.partial(_build_laplace, objective), result, scale)
    else:
        fit = run_jitted(_build_laplace, objective, result, scale)
    if not is_traced(fit.status) and not is_success(jax.device_get(fit.status)):
        raise ValueError(_describe_failure(fit))
    return dataclasses.replace(
        fit, fixed_leaves=state.fixed_leaves, source=None if is_dense else source
    )


def _build_laplace(objective: Any, result: Result, scale: Any) -> Laplace:
    options, state, layout = result.options, result.state, result.state.layout
    objective = reduce_objective(options, objective, state)
    gradient = SmoothGradient(objective, state.fixed_leaves, layout, state.sign)
    # For a dense Hessian, this is the trace that the refinement needs anyway.
    is_dense = layout.size <= _MAX_DENSE_SIZE
    rows = jax.ShapeDtypeStruct((layout.size if is_dense else 1, layout.size), layout.dtype)
    x = vector.promote_dtype(state.point.x)
    uses_differences = not can_trace(SmoothGradient.multiply_rows, gradient, x, rows)
    problem = ReducedProblem.from_solution(options, objective, state, uses_differences)
    if is_dense:
        refinement = refine_dense_inverse(problem)
    else:
        refinement = refine_matrix_free_inverse(problem, options, state.iteration.hessian)
    # With many rows in float32, no solve resolves the value to a tenth of a standard error.
    is_at_optimum = ~(scale * refinement.decrement > _MAX_DISTANCE_TO_OPTIMUM**2) | (
        refinement.decrement <= problem.eps**0.5 * xp.abs(problem.value)
    )
    status = select_status(
        (~is_success(state.status), state.status),
        (xp.logical_not(scale > 0), Status.INVALID_INPUT),
        (~is_at_optimum, Status.NOT_AT_OPTIMUM),
        (~refinement.accuracy.is_accurate, Status.SINGULAR),
        (xp.bool(True), state.status),
    )
    return Laplace(
        status=status,
        scale=xp.asarray(xp.where(is_success(status), scale, xp.nan), layout.dtype),
        hessian_error=refinement.accuracy.error,
        inverse=refinement.inverse,
        mode=refinement.x,
        # Newton's steps lower the value by half the decrement.
        value=problem.value - refinement.decrement / 2,
        active_set=problem.active_set,
        fixed_leaves=[],
        layout=layout,
        tangent_space=objective.space if state.constraint_count else None,
    )


def _replace_objective(fit: Laplace, objective: Any) -> Laplace:
    """Return a matrix-free `fit` whose inverse Hessian evaluates `objective`."""
    inverse: Any = fit.inverse
    if fit.tangent_space is not None:
        raise TypeError(
            f"A Laplace of more than {_MAX_DENSE_SIZE:,} variables with constraints cannot be "
            "pickled. Save its standard_errors or samples instead."
        )
    gradient = dataclasses.replace(inverse.problem.smooth_gradient, objective=objective)
    problem = dataclasses.replace(inverse.problem, smooth_gradient=gradient)
    return dataclasses.replace(fit, inverse=dataclasses.replace(inverse, problem=problem))


def _unpickle_laplace(fields: dict[str, Any]) -> Laplace:
    return _restore_objective(Laplace(**fields))


def _restore_objective(fit: Laplace) -> Laplace:
    if fit.source is None:
        return fit
    if fit.status.ndim > 0:
        return jax.vmap(_restore_objective)(fit)
    return _replace_objective(fit, fit.source.trace(fit.layout, fit.fixed_leaves))


def _describe_failure(fit: Laplace) -> str:
    status, error = Status(fit.status.item()), fit.hessian_error.item()
    message = f"There are no error bars, because of {status.name}: {status.message}"
    if status is Status.SINGULAR and error < 1:
        message += f" Its measured error is {error:.1%}, and the limit is {MAX_ERROR:.0%}."
    return message


def _is_success(fit: Laplace) -> Array:
    return is_success(fit.status)


def _compute_free_mask(fit: Laplace) -> Vector:
    return fit.active_set.free


def _unpack_union(fit: Laplace, masks: tuple[Vector, ...]) -> list[Array]:
    union = vector.map_blocks(lambda *blocks: functools.reduce(xp.logical_or, blocks), *masks)
    return [mask != 0 for mask in fit.layout.unpack(union)]


def _compute_standard_errors(fit: Laplace) -> Vector:
    variances = vector.scale(1 / fit.scale, fit._projected_inverse.compute_diagonal())
    return fit.active_set.mask_fixed(
        # The square root of a fixed variable's zero would have an infinite derivative.
        vector.map_blocks(xp.sqrt, fit.active_set.mask_fixed(variances, 1)),
        xp.nan,
    )


def _unpack_standard_errors(fit: Laplace) -> list[Array]:
    return fit.layout.unpack(_compute_standard_errors(fit))


def _compute_interval(fit: Laplace, quantile: Any) -> tuple[list[Array], list[Array]]:
    errors, quantile = _compute_standard_errors(fit), xp.asarray(quantile, fit.layout.dtype)
    compute_limit = lambda factor: fit.layout.unpack(vector.add_scaled(fit.mode, factor, errors))
    return compute_limit(-quantile), compute_limit(quantile)


def _compute_covariance(fit: Laplace) -> Array:
    layout = fit.layout
    indices = vector.split_into_blocks(xp.arange(layout.size, dtype=layout.dtype), fit.mode)
    leaf_order = xp.asarray(layout.flatten(indices)).astype(xp.int32)
    inverse = fit._projected_inverse.solve_rows(xp.eye(layout.size, dtype=layout.dtype))
    return inverse[leaf_order][:, leaf_order] / fit.scale


def _apply_covariance(fit: Laplace, values: list[Any]) -> list[Array]:
    v = vector.promote_dtype(vector.map_blocks(xp.asarray, fit.layout.cast_and_pack(values)))
    return fit.layout.unpack(vector.scale(1 / fit.scale, fit._projected_inverse.solve(v)))


def _compute_squared_distance(fit: Laplace, values: list[Any]) -> Array:
    """Return (x − μ)ᵀΣ⁻¹(x − μ)."""
    x = vector.promote_dtype(vector.map_blocks(xp.asarray, fit.layout.cast_and_pack(values)))
    blocks = fit.active_set.mask_fixed(vector.subtract(x, fit.mode))
    offset = vector.concatenate_blocks(blocks)
    if fit.tangent_space is not None:
        offset = fit.tangent_space.project_orthogonally(offset)
    if isinstance(fit.inverse, DenseInverse):
        # With ∇²f⁻¹ = WᵀW, the form is ‖W⁻ᵀ·offset‖².
        whitened = xp.solve_triangular(_pad_root(fit.inverse).T, offset[:, None], lower=False)
        return fit.scale * xp.sum(xp.square(whitened))
    assert isinstance(fit.inverse, MatrixFreeInverse)
    _, products = fit.inverse.problem.multiply_rows(fit.mode, offset[None])
    return fit.scale * xp.sum(offset * products[0])


def _compute_log_normalizer(fit: Laplace) -> Array:
    """Return ½·log det 2πΣ = Σᵢ log Wᵢᵢ + ½·k·log(2π / scale), for k free variables."""
    inverse, scale = fit.inverse, fit.scale
    if isinstance(inverse, MatrixFreeInverse):
        refinement = refine_dense_inverse(inverse.problem)
        inverse, scale = (
            refinement.inverse,
            xp.where(refinement.accuracy.is_accurate, scale, xp.nan),
        )
    assert isinstance(inverse, DenseInverse)
    free_count = xp.sum(vector.concatenate_blocks(inverse.free)).astype(scale.dtype)
    log_volume = xp.sum(xp.log(xp.diag(_pad_root(inverse))))
    if fit.tangent_space is not None:
        free_count -= xp.sum(fit.tangent_space.is_independent).astype(scale.dtype)
        log_volume += fit.tangent_space.compute_log_volume()
    return log_volume + free_count / 2 * xp.log(2 * math.pi / scale)


def _pad_root(inverse: DenseInverse) -> Array:
    """Return W with 1 on the diagonal for each fixed variable, which makes it invertible."""
    is_fixed = ~vector.concatenate_blocks(inverse.free)
    return inverse.root + xp.diag(is_fixed.astype(inverse.root.dtype))


@functools.partial(jax.jit, static_argnames="n")
def _draw_samples(fit: Laplace, key: Array, n: int) -> list[Array]:
    layout = fit.layout

    def draw_sample(key: Array) -> list[Array]:
        noise = layout.unflatten(jax.random.normal(key, (layout.size,), layout.dtype))
        offset = fit._projected_inverse.apply_root(noise)
        return layout.unpack(vector.add_scaled(fit.mode, lax.rsqrt(fit.scale), offset))

    return fit.inverse.map_solves(draw_sample, jax.random.split(key, n))
