"""The Hessian approximation B and its inverse H, as linear operators on the caller's pytrees."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lbfgs_jax.api.square_root import build_square_root
from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.host import can_run_on_host, run_jitted, run_on_host
from lbfgs_jax.backend.memory import raise_if_out_of_memory
from lbfgs_jax.backend.pytree import PyTree, is_traced, pytree_dataclass, static_field
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.core.algorithm import Algorithm
from lbfgs_jax.core.hessian.protocol import HessianState, QuadraticModel
from lbfgs_jax.core.hessian.secant_pair import SecantPair
from lbfgs_jax.execution.host import MAX_HOST_SIZE
from lbfgs_jax.methods import LBFGS
from lbfgs_jax.problem.layout import convert_number_list
from lbfgs_jax.problem.options import Options
from lbfgs_jax.problem.partition import is_array
from lbfgs_jax.problem.resolved_options import ResolvedOptions
from lbfgs_jax.problem.variables import build_layout

# The host multiplies one column at a time.
_MAX_HOST_COLUMN_COUNT = 256


@pytree_dataclass
class Operator:
    """A quasi-Newton B or H. It need not converge to the exact Hessian; see `laplace` for that.

    As a matrix it acts on the variables flattened and joined in the order of `jax.tree.leaves`,
    each complex leaf as its real parts and then its imaginary parts. Frozen elements have zero
    rows and columns. After `maximize` it is negative definite, like the exact Hessian. For a
    limited-memory method only `todense` forms an n × n matrix.

    Attributes:
        options: The options of the solve, which define the method and the frozen variables.
        hessian_state: The arrays of the approximation.
        fixed_leaves: The arrays of `x0` that are not variables.
        sign: −1 after `maximize`, otherwise 1.
        is_inverse: Whether the operator is H instead of B.
        is_root: Internal: whether a product uses the square root of the matrix.
    """

    options: ResolvedOptions
    hessian_state: HessianState
    fixed_leaves: list[Any]
    sign: int = static_field()
    is_inverse: bool = static_field()
    is_root: bool = static_field(default=False)

    __array_ufunc__ = None  # so that NumPy leaves `array @ operator` to `__rmatmul__`

    @property
    def shape(self) -> tuple[int, int]:
        """`(n, n)`, for n real variables."""
        return self.options.layout.size, self.options.layout.size

    def __matmul__(self, other: PyTree) -> PyTree:
        """Multiply a pytree like `x`, a flat vector, or a matrix of flat columns.

        Returns:
            The product, in the format of `other`.

        Raises:
            ValueError: If the shape or structure of `other` does not match, or the operator
                belongs to a batch of solves.
            TypeError: If `other` is complex where the variables are real.
        """
        layout, other = self.options.layout, convert_number_list(other)
        is_like_x = jax.tree.structure(other) == layout.static_tree.structure
        if is_array(other) and not (is_like_x and other.shape == layout.variables[0].shape):
            if other.ndim not in (1, 2) or other.shape[0] != layout.size:
                raise ValueError(
                    f"An operator of shape {self.shape} cannot multiply shape {other.shape}. "
                    "Pass a pytree like x, or a flat vector."
                )
            _raise_if_complex(other)
            column_count = other.shape[1] if other.ndim == 2 else 1
            return self._run(_apply_to_flat, other, column_count=column_count)
        values = layout.read_variables("The operand", other)
        for value, variable in zip(values, layout.variables, strict=True):
            if not variable.is_complex:
                _raise_if_complex(value)
        return layout.build_tangent(self._run(_apply_to_variables, values), self.fixed_leaves)

    def __rmatmul__(self, other: PyTree) -> PyTree:
        """Multiply from the left. The operator is symmetric, and a matrix is taken as flat rows."""
        if is_array(other) and other.ndim == 2 and other.shape[1] == self.shape[0]:
            return (self @ other.T).T
        return self @ other

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.todense(), dtype)

    def inverse(self) -> Operator:
        """Return H if this is B, and B if this is H. No matrix is inverted."""
        return dataclasses.replace(self, is_inverse=not self.is_inverse)

    def solve(self, other: PyTree) -> PyTree:
        """Return `inverse() @ other`."""
        return self.inverse() @ other

    def sqrt_matvec(self, other: PyTree) -> PyTree:
        """Return L·`other` for a fixed L with L·Lᵀ equal to this matrix.

        If `other` is standard normal, `hess_inv.sqrt_matvec(other)` has the covariance H. After
        `maximize`, L·Lᵀ is the negative of the matrix, which is positive definite.

        With m pairs, a call takes O(m²n) to prepare L and O(mn) for each vector, and forms no
        n × n matrix. So pass many vectors at once, as columns or through `jax.vmap`. For a dense
        method, the preparation takes O(n³).

        Args:
            other: A pytree like `x`, a flat vector, or a matrix of flat columns.

        Returns:
            The product, in the format of `other`. It is NaN if the matrix is indefinite, as that
            of SR1 can be.

        Raises:
            ValueError: As for `@`, or if the method has a preconditioner.
        """
        return dataclasses.replace(self, is_root=True) @ other

    def todense(self) -> Array:
        """Return the n × n matrix.

        Raises:
            MemoryError: If the matrix does not fit in memory.
        """
        size, dtype = self.options.layout.size, self.options.layout.dtype
        description = f"A dense {size:,} × {size:,} matrix"
        raise_if_out_of_memory(
            description, 4 * size**2 * dtype.itemsize, "Use operator @ v instead."
        )
        return self._run(_compute_matrix, column_count=size)

    def diagonal(self) -> Array:
        """Return the diagonal of the matrix as a flat vector."""
        return self._run(_compute_diagonal)

    def logdet(self) -> Array:
        """Return log |det|, over the variables that are not frozen."""
        return self._run(_compute_logdet)

    def __repr__(self) -> str:
        return f"Operator({'H' if self.is_inverse else 'B'}, shape={self.shape})"

    @property
    def _has_preconditioner(self) -> bool:
        return "preconditioner" in self.options.initial_hessian

    def _run[T](self, function: Callable[..., T], *args: PyTree, column_count: int = 1) -> T:
        """Call `function(self, *args)`, on the host if that takes less time than compiling it."""
        if self.hessian_state.count.ndim > 0:
            raise ValueError(
                "This operator belongs to a batch of solves. Index the result, or map over it "
                "as in jax.vmap(lambda result: result.hess_inv.todense())(results)."
            )
        inputs, size = (dataclasses.replace(self, fixed_leaves=[]), *args), self.shape[0]
        is_small = size <= MAX_HOST_SIZE and 0 < column_count <= _MAX_HOST_COLUMN_COUNT
        if is_small and not (self._has_preconditioner or self.is_root) and can_run_on_host(inputs):
            return run_on_host(function, *inputs)
        return run_jitted(function, *inputs)

    def _build_quadratic_model(self, algorithm: Algorithm) -> QuadraticModel:
        if self._has_preconditioner:
            raise ValueError(
                "With a preconditioner only H is known, through its products. Use hess_inv @ v, "
                "or hess_inv.todense()."
            )
        hessian_state = algorithm.hessian.restore_definiteness(self.hessian_state)
        return algorithm.hessian.build_quadratic_model(hessian_state)

    def _build_product(self) -> Callable[[Vector], Vector]:
        algorithm = self.options.build_algorithm()
        mask_frozen = algorithm.feasible_set.mask_frozen
        multiply: Callable[[Vector], Vector]
        if self.is_inverse:
            multiply = functools.partial(algorithm.hessian.apply_inverse, self.hessian_state)
        else:
            multiply = self._build_quadratic_model(algorithm).matvec
        if self.is_root:
            model = self._build_quadratic_model(algorithm)
            multiply_root = build_square_root(model, multiply, self.is_inverse)
            return lambda v: mask_frozen(multiply_root(mask_frozen(v)))
        return lambda v: vector.scale(self.sign, mask_frozen(multiply(mask_frozen(v))))


def compact_hessian(s: Any, y: Any, hess_inv0: Any = None) -> Operator:
    """Build the limited-memory BFGS matrix of the secant pairs `(s, y)`.

    >>> hessian = compact_hessian(s=[[1.0, 0.0]], y=[[2.0, 1.0]])
    >>> print((hessian @ [1.0, 0.0]).round(3))
    [2. 1.]

    Args:
        s: The steps, shape (m, n), oldest first.
        y: The changes in the gradient. A pair whose sᵀy is not positive is skipped.
        hess_inv0: The diagonal of H₀: a scalar or n numbers. The default is sᵀy / yᵀy of the
            newest pair.

    Returns:
        The operator B. Its `inverse()` is H.

    Raises:
        ValueError: If `s` and `y` are not real matrices of one shape, or `hess_inv0` is not
            positive or has another length.
    """
    s, y = (jnp.asarray(rows) * 1.0 for rows in (s, y))
    if s.ndim != 2 or s.shape != y.shape or s.size == 0 or jnp.iscomplexobj(s + y):
        raise ValueError(
            f"s and y must be real arrays of one shape (pairs, variables), not {s.shape} and "
            f"{y.shape}. For one pair, use s[None]."
        )
    initial_diagonal = 1.0 if hess_inv0 is None else hess_inv0
    is_positive = is_traced(initial_diagonal) or np.all(
        np.isfinite(initial_diagonal) & (np.asarray(initial_diagonal) > 0)
    )
    if np.shape(initial_diagonal) not in ((), s.shape[1:]) or not is_positive:
        raise ValueError(f"hess_inv0 must be one positive number, or {s.shape[1]} of them.")
    layout, _, _ = build_layout(s[0])
    scaling: Any = "scalar" if hess_inv0 is None else "none"
    options = Options.from_arguments(LBFGS(len(s), scaling, history_dtype=layout.dtype)).resolve(
        layout, []
    )
    hessian_state = _build_hessian_state(
        options, *(jnp.asarray(a, layout.dtype) for a in (s, y, initial_diagonal))
    )
    return Operator(options, hessian_state, [], sign=1, is_inverse=False)


def _raise_if_complex(operand: Any) -> None:
    if jnp.iscomplexobj(operand):
        raise TypeError(
            "The operand is complex where the operator is real. Multiply its real and imaginary "
            "parts separately."
        )


@jax.jit
def _build_hessian_state(
    options: ResolvedOptions, s: Array, y: Array, initial_diagonal: Array
) -> HessianState:
    hessian = options.build_algorithm().hessian

    def apply_pair(
        hessian_state: HessianState, pair: tuple[Array, Array]
    ) -> tuple[HessianState, None]:
        s, y = (pair[0],), (pair[1],)
        sy = vector.dot(s, y)
        # Marked as damped, because y is not known as a difference of two gradients.
        secant_pair = SecantPair(s, y, sy, sy, y, is_damped=jnp.bool(True))
        return hessian.update(hessian_state, secant_pair), None

    initial_state = hessian.init_state((jnp.broadcast_to(initial_diagonal, s.shape[1:]),))
    return lax.scan(apply_pair, initial_state, (s, y))[0]


def _apply_to_variables(operator: Operator, values: list[Any]) -> list[Array]:
    layout = operator.options.layout
    v = vector.promote_dtype(vector.map_blocks(xp.asarray, layout.cast_and_pack(values)))
    return layout.unpack(operator._build_product()(v))


def _apply_to_flat(operator: Operator, flat: Array) -> Array:
    """Multiply a flat vector, or each column of a matrix."""
    layout, multiply = operator.options.layout, operator._build_product()

    def multiply_column(column: Array) -> Array:
        return layout.flatten(multiply(vector.map_blocks(xp.asarray, layout.unflatten(column))))

    flat = xp.asarray(flat, layout.dtype)
    if flat.ndim == 1:
        return multiply_column(flat)
    if isinstance(flat, np.ndarray):
        return xp.column_stack([multiply_column(column) for column in flat.T])
    return jax.vmap(multiply_column, 1, 1)(flat)


def _compute_matrix(operator: Operator) -> Array:
    layout = operator.options.layout
    return _apply_to_flat(operator, xp.eye(layout.size, dtype=layout.dtype))


def _compute_diagonal(operator: Operator) -> Array:
    layout, algorithm = operator.options.layout, operator.options.build_algorithm()
    if operator._has_preconditioner:
        indices = jnp.arange(layout.size)
        return lax.map(lambda i: _apply_to_flat(operator, indices == i)[i], indices)
    if operator.is_inverse:
        diagonal = algorithm.hessian.compute_exact_inverse_diagonal(operator.hessian_state)
    else:
        diagonal = operator._build_quadratic_model(algorithm).compute_diagonal(inverse=False)
    return layout.flatten(vector.scale(operator.sign, algorithm.feasible_set.mask_frozen(diagonal)))


def _compute_logdet(operator: Operator) -> Array:
    algorithm = operator.options.build_algorithm()
    model = operator._build_quadratic_model(algorithm)
    logdet = model.compute_logdet()
    if operator.options.frozen is not None:
        # A frozen variable is uncoupled, so it contributes only its diagonal entry.
        diagonal = model.compute_diagonal(inverse=False)
        log_diagonal = vector.map_blocks(lambda entry: xp.log(xp.abs(entry)), diagonal)
        frozen = vector.subtract(log_diagonal, algorithm.feasible_set.mask_frozen(log_diagonal))
        logdet = logdet - vector.sum_elements(frozen)
    return -logdet if operator.is_inverse else logdet
