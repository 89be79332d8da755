"""The unconstrained problem in the variables that are free at a solution, and its derivatives."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from lbfgs_jax.backend import host, vector, xp
from lbfgs_jax.backend.control_flow import fori_loop, scan
from lbfgs_jax.backend.pytree import PyTree, pytree_dataclass, static_field
from lbfgs_jax.backend.vector import Vector, concatenate_blocks, split_into_blocks
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.differentiation.accurate_product import MIN_FLOAT32_BATCH_SIZE
from lbfgs_jax.differentiation.active_set import ActiveSet
from lbfgs_jax.differentiation.differences import search_step_size
from lbfgs_jax.problem.layout import Layout
from lbfgs_jax.problem.objective import Objective, pack_gradient
from lbfgs_jax.problem.resolved_options import ResolvedOptions
from lbfgs_jax.problem.state import State

type LinearMap = Callable[[Vector], Vector]

# Limits the memory of the objective's intermediate arrays.
_MAX_PRODUCT_BATCH_SIZE = 64
_PERTURBATION_ULPS = 4


@pytree_dataclass
class SmoothGradient:
    """The gradient of the minimized function without its L1 penalty, on block vectors.

    Its jitted methods are all that is compiled when the rest runs on the host.

    Attributes:
        objective: The traced objective.
        fixed_leaves: The arrays of `x0` that are not variables.
        layout: Maps block vectors to the variables.
        sign: −1 when maximizing.
    """

    objective: Objective
    fixed_leaves: list[Any]
    layout: Layout = static_field()
    sign: int = static_field()

    @jax.jit
    def evaluate(self, x: Vector) -> Vector:
        """Return the gradient at `x`."""
        _, gradients, _ = self.objective.evaluate(self.layout.unpack(x), self.fixed_leaves)
        return pack_gradient(self.layout, gradients, self.sign)

    def linearize(self, x: Vector) -> tuple[Vector, LinearMap]:
        """Return the gradient and v ↦ ∇²f·v, in reverse mode, which a `custom_vjp` requires."""
        gradient, pullback = jax.vjp(self.evaluate, x)
        return gradient, lambda v: pullback(v)[0]

    @jax.jit
    def multiply_rows(self, x: Vector, rows: Array) -> tuple[Vector, Array]:
        """Return the gradient, and the product of the Hessian with each flat vector in `rows`."""
        gradient, multiply = self.linearize(x)
        multiply_batch = jax.vmap(lambda v: concatenate_blocks(multiply(split_into_blocks(v, x))))
        row_count, size = rows.shape
        batch_count = math.ceil(row_count / _MAX_PRODUCT_BATCH_SIZE)
        # With equal batches, the objective is compiled once.
        batch_size = math.ceil(row_count / batch_count)
        if size > 1 and rows.dtype == jnp.float32:
            batch_size = max(batch_size, MIN_FLOAT32_BATCH_SIZE)
        padded = jnp.pad(rows, ((0, batch_count * batch_size - row_count), (0, 0)))
        if batch_count == 1:
            return gradient, multiply_batch(padded)[:row_count]
        products = jax.lax.map(multiply_batch, padded.reshape(batch_count, batch_size, size))
        return gradient, products.reshape(-1, size)[:row_count]


@pytree_dataclass
class ReducedProblem:
    """The problem near a solution. Its gradients and products are zero for fixed variables.

    Attributes:
        smooth_gradient: The gradient of the objective.
        active_set: The fixed variables.
        x: The solution, in the working dtype.
        value: The minimized value at `x`.
        lower: The lower bounds.
        upper: The upper bounds.
        l1_gradient: The gradient of the L1 penalty at `x`.
        scales: Positive factors S for which S·∇²f·S has a diagonal of about 1.
        eps: The machine epsilon of the variables or of the value, whichever is larger.
        uses_differences: Whether Hessian-vector products are differences of gradients.
    """

    smooth_gradient: SmoothGradient
    active_set: ActiveSet
    x: Vector
    value: Array
    lower: Vector
    upper: Vector
    l1_gradient: Vector
    scales: Vector
    eps: float = static_field()
    uses_differences: bool = static_field()

    @staticmethod
    def from_solution(
        options: ResolvedOptions, objective: Objective, state: State, uses_differences: bool
    ) -> ReducedProblem:
        """Build the problem of the solve that ended in `state`."""
        algorithm = options.build_algorithm(objective.get_output_shapes()[0].dtype)
        active_set = ActiveSet.from_solution(options, state)
        lower, upper, l1_weights, _ = options.pack_constraints()
        inverse_diagonal = algorithm.hessian.estimate_inverse_diagonal(state.iteration.hessian)
        return ReducedProblem(
            smooth_gradient=SmoothGradient(objective, state.fixed_leaves, state.layout, state.sign),
            active_set=active_set,
            x=vector.promote_dtype(state.point.x),
            value=state.point.value,
            lower=vector.promote_dtype(lower),
            upper=vector.promote_dtype(upper),
            l1_gradient=vector.multiply(l1_weights, active_set.signs),
            scales=vector.map_blocks(xp.sqrt, inverse_diagonal),
            eps=algorithm.eps,
            uses_differences=uses_differences,
        )

    @property
    def should_batch_products(self) -> bool:
        """Whether a residual needs `multiply_accurately`, and the product has a batching rule."""
        return self.eps >= float(jnp.finfo(jnp.float32).eps) and not self.uses_differences

    def clip(self, x: Vector) -> Vector:
        """Project `x` into the bounds, outside which the objective must not be evaluated."""
        return vector.map_blocks(xp.clip, x, self.lower, self.upper)

    def perturb(self, x: Vector, signs: Vector) -> Vector:
        """Move the free variables by a few ulps times `signs`, so that rounding errors change."""
        offset = self.active_set.mask_fixed(vector.multiply(x, signs))
        return self.clip(vector.add_scaled(x, _PERTURBATION_ULPS * self.eps, offset))

    def compute_gradient(self, x: Vector) -> Vector:
        """Return the gradient at `x`."""
        return self._reduce_gradient(_call_jitted(self.smooth_gradient.evaluate, x))

    def linearize(self, x: Vector, direction: Vector) -> tuple[Vector, LinearMap]:
        """Return the gradient at `x`, and v ↦ ∇²f·v.

        Differences take the step that suits `direction`, measured in the scaled variables.
        """
        if not self.uses_differences:
            gradient, multiply = self.smooth_gradient.linearize(x)
            mask_fixed = self.active_set.mask_fixed
            return self._reduce_gradient(gradient), lambda v: mask_fixed(multiply(v))
        compute_norm = lambda v: vector.compute_norm(vector.divide(v, self.scales))
        step_size = self._search_step_size(x, direction, lambda v: vector.multiply(self.scales, v))
        step_length = step_size * compute_norm(direction)

        def multiply_by_differences(v: Vector) -> Vector:
            norm = compute_norm(v)
            return self._compute_quotient(x, v, step_length / xp.where(norm > 0, norm, 1))

        return self.compute_gradient(x), multiply_by_differences

    def multiply_rows(self, x: Vector, rows: Array) -> tuple[Vector, Array]:
        """Return the gradient at `x`, and the product of the Hessian with each row of `rows`.

        Differences take one step size for all rows, which must have similar curvatures.
        """
        if not self.uses_differences:
            gradient, products = _call_jitted(self.smooth_gradient.multiply_rows, x, rows)
            is_free = concatenate_blocks(self.active_set.free)
            return self._reduce_gradient(gradient), xp.where(is_free[None], products, 0)
        direction = split_into_blocks(xp.sum(rows, axis=0), x)
        project = lambda v: (vector.contract(rows, concatenate_blocks(v)),)
        step_size = self._search_step_size(x, direction, project)

        def multiply_row(_: None, row: Array) -> tuple[None, Array]:
            product = self._compute_quotient(x, split_into_blocks(row, x), step_size)
            return None, concatenate_blocks(product)

        return self.compute_gradient(x), scan(multiply_row, None, rows)[1]

    def _reduce_gradient(self, gradient: Vector) -> Vector:
        return self.active_set.mask_fixed(vector.map_blocks(xp.add, gradient, self.l1_gradient))

    def _search_step_size(self, x: Vector, direction: Vector, transform: LinearMap) -> Array:
        """Return the step along `direction` for which `transform` of the product is accurate."""
        compute_norm = lambda v: vector.compute_inf_norm(vector.divide(v, self.scales))
        length = compute_norm(direction)
        # This step moves x by its own size.
        x_step = compute_norm(self.active_set.mask_fixed(x)) / xp.where(length > 0, length, 1)
        # If `direction` has the unit curvature that it should, √|f| changes f by its own size.
        scale = x_step + xp.sqrt(xp.abs(self.value))
        scale = xp.where(scale > self.eps**2, scale, 1)
        min_scale = xp.maximum(x_step, self.eps * scale)
        compute_quotients = lambda h: [
            concatenate_blocks(transform(self._compute_quotient(x, direction, h)))
        ]
        (best,) = search_step_size(
            compute_quotients, [concatenate_blocks(x)], min_scale, scale, self.eps
        )
        return best.step_size

    def _compute_quotient(self, x: Vector, v: Vector, step_size: Array) -> Vector:
        """Return Q(x) = (∇f(x + hv) − ∇f(x − hv)) / 2h, without leaving the bounds.

        If the points need a shift δ to be feasible, 2·Q(x + δ) − Q(x + 2δ) has the same order.
        """
        width_fractions = vector.map_blocks(
            lambda v, lower, upper: xp.where(v == 0, 0, 4 * v / (upper - lower)),
            *(v, self.lower, self.upper),
        )
        step_size = xp.minimum(step_size, 1 / vector.compute_inf_norm(width_fractions))
        step = vector.scale(step_size, v)
        shift = vector.map_blocks(
            lambda x, dx, lower, upper: xp.clip(x, lower + xp.abs(dx), upper - xp.abs(dx)) - x,
            *(x, step, self.lower, self.upper),
        )
        is_shifted = vector.compute_inf_norm(shift) > 0

        def add_gradient(index: Array, total: Vector) -> Vector:
            sign, multiple = (
                xp.asarray(k, step_size.dtype) for k in (1 - index % 2 * 2, 1 + index // 2)
            )
            point = vector.add_scaled(vector.add_scaled(x, multiple, shift), sign, step)
            weight = xp.where(is_shifted, sign * (5 - 3 * multiple), sign)
            return vector.add_scaled(total, weight, self.compute_gradient(self.clip(point)))

        # As a loop, the gradient is compiled once.
        total = fori_loop(0, xp.where(is_shifted, 4, 2), add_gradient, vector.full_like(x, 0))
        return vector.scale(0.5 / step_size, total)


def can_trace(function: Callable[..., PyTree], *inputs: PyTree) -> bool:
    """Whether JAX can trace `function`, which differentiates a gradient that it has traced before.

    A missing derivative rule raises an exception whose type depends on the library.
    """
    try:
        with host.use_jax():
            jax.eval_shape(function, *inputs)
    except Exception:
        return False
    return True


def _call_jitted[T](function: Callable[..., T], *inputs: PyTree) -> T:
    with host.use_jax():
        outputs = function(*inputs)
    return jax.tree.map(xp.asarray, outputs)
