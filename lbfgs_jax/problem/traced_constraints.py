"""The general constraints, traced and stacked into one vector with its limits."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.memory import raise_if_out_of_memory
from lbfgs_jax.backend.pytree import PyTree, is_traced, pytree_dataclass, static_field
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.core.sqp.linearization import Linearization
from lbfgs_jax.problem.constraints import (
    NonlinearConstraint,
    flatten_constraints,
    raise_if_too_many,
)
from lbfgs_jax.problem.layout import Layout, is_number
from lbfgs_jax.problem.objective import build_traced_function, trace_call
from lbfgs_jax.problem.partition import is_array
from lbfgs_jax.problem.prefix import broadcast_prefix
from lbfgs_jax.problem.tracing.traced_function import TracedFunction

# The Jacobians that an iteration holds at once.
_JACOBIAN_COUNT = 6


@pytree_dataclass
class ConstraintFunction:
    """One traced constraint.

    Attributes:
        traced_function: Maps `(variables, fixed_leaves, data)` to the output of the constraint.
        data: The dynamic leaves of its `args`.
        supports_forward_mode: Whether it has no custom rule, which might be for reverse mode only.
    """

    traced_function: TracedFunction
    data: list[Any]
    supports_forward_mode: bool = static_field()

    @property
    def row_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.traced_function.get_output_shapes()))

    def compute_values(self, layout: Layout, fixed_leaves: list[Any], x: Vector) -> Array:
        """Return the output at `x` as one vector."""
        output = self.traced_function(layout.unpack(x), fixed_leaves, self.data)
        return jnp.concatenate(
            [jnp.ravel(leaf).astype(layout.dtype) for leaf in jax.tree.leaves(output)]
        )


@pytree_dataclass
class TracedConstraints:
    """The constraint lower ≤ c(x) ≤ upper that stacks all of the caller's.

    Attributes:
        functions: The parts of c, or `None` after unpickling, because a pickle cannot hold a jaxpr.
        lower: The lower limits, in the working dtype.
        upper: The upper limits, likewise.
        structure: The caller's structure of the constraints, and within it that of each output.
        shapes: The shape of each leaf of `structure`.
    """

    functions: list[ConstraintFunction] | None
    lower: Any
    upper: Any
    structure: Any = static_field()
    shapes: tuple[tuple[int, ...], ...] = static_field()

    def compute_values(
        self, layout: Layout, fixed_leaves: list[Any], x: Vector, is_active: Array
    ) -> Array:
        """Return c(x). A function with no active row is held constant, to mask its NaNs."""
        assert self.functions is not None
        masks = xp.split_leaves(is_active, [function.row_count for function in self.functions])
        parts = []
        for function, mask in zip(self.functions, masks, strict=True):
            keep_tangent = functools.partial(_keep_tangent_if, jnp.any(mask))
            function, *inputs = jax.tree.map(keep_tangent, (function, fixed_leaves, x))
            parts.append(function.compute_values(layout, *inputs))
        return jnp.concatenate(parts)

    def linearize(self, layout: Layout, fixed_leaves: list[Any], x: Vector) -> Linearization:
        """Return c(x) and its Jacobian.

        Each function is differentiated alone, so that its cost and its NaNs reach no other row.
        """
        assert self.functions is not None
        x, parts = vector.promote_dtype(x), []
        for function in self.functions:
            compute = functools.partial(function.compute_values, layout, fixed_leaves)
            is_tall = function.row_count > layout.size and function.supports_forward_mode
            differentiate: Any = jax.jacfwd if is_tall else jax.jacrev
            jacobian, values = differentiate(lambda x, f=compute: (f(x),) * 2, has_aux=True)(x)
            parts.append(Linearization(values, jacobian))
        return jax.tree.map(lambda *rows: jnp.concatenate(rows), *parts)

    def unflatten(self, rows: Array) -> PyTree:
        """Return one number per row in the caller's structure, keeping leading batch axes."""
        parts = xp.split_leaves(rows, [math.prod(shape) for shape in self.shapes])
        pairs = zip(parts, self.shapes, strict=True)
        return self.structure.unflatten(
            [part.reshape(rows.shape[:-1] + shape) for part, shape in pairs]
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> TracedConstraints:
        return self  # It is immutable.

    def __getstate__(self) -> dict[str, Any]:
        return vars(dataclasses.replace(self, functions=None))


def trace_constraints(
    constraints: PyTree, layout: Layout, fixed_leaves: list[Any]
) -> TracedConstraints | None:
    """Trace the output of `normalize_constraints`. Return `None` if it has no row.

    Raises:
        TypeError: If JAX cannot trace a constraint, or its output or a limit is not real.
        ValueError: If a limit has the wrong shape or crosses the other, or there are too many rows.
        MemoryError: If the Jacobian does not fit in memory.
    """
    named, structure = flatten_constraints(constraints)
    functions = [_trace_constraint(*item, layout, fixed_leaves) for item in named.items()]
    outputs = [function.traced_function.get_output_shapes() for function in functions]
    leaves, structure = jax.tree.flatten(structure.unflatten(outputs))
    if not (row_count := sum(leaf.size for leaf in leaves)):
        return None
    raise_if_too_many(row_count)
    raise_if_out_of_memory(
        f"The Jacobian of {row_count:,} constraints on {layout.size:,} variables",
        _JACOBIAN_COUNT * row_count * layout.size * layout.dtype.itemsize,
        "Use fewer constraints.",
    )
    limits = [
        read_limits(name, constraint, output, layout.dtype)
        for (name, constraint), output in zip(named.items(), outputs, strict=True)
    ]
    concatenate: Any = jnp.concatenate if is_traced(limits) else np.concatenate
    lower, upper = (concatenate(side) for side in zip(*limits, strict=True))
    return TracedConstraints(
        functions, lower, upper, structure, tuple(leaf.shape for leaf in leaves)
    )


def read_limits(
    name: str, constraint: NonlinearConstraint, output: PyTree, dtype: np.dtype
) -> tuple[Any, Any]:
    """Return the limits of `constraint` as vectors, for an `output` of `ShapeDtypeStruct`s."""
    lower = _broadcast_limit(f"The lower limit of {name}", constraint.lower, output, -np.inf, dtype)
    upper = _broadcast_limit(f"The upper limit of {name}", constraint.upper, output, np.inf, dtype)
    if not is_traced((lower, upper)):
        for row in np.flatnonzero(~((lower <= upper) & (lower < np.inf) & (upper > -np.inf)))[:1]:
            raise ValueError(
                f"{name} has the limits {lower[row]} and {upper[row]} in row {row}, which no value "
                "satisfies. The lower limit must not exceed the upper; use None for no limit."
            )
    return lower, upper


def get_limit_entries(name: str, limit: PyTree, output: PyTree, default: Any) -> list[Any]:
    """Return the entry of the prefix `limit` for each leaf of `output`."""
    shapes, structure = jax.tree.flatten(output)
    # As in SciPy, a sequence of scalars is also a vector.
    is_vector = type(output) in (list, tuple) and all(shape.shape == () for shape in shapes)
    if is_vector and is_array(limit) and limit.shape == (len(shapes),):
        limit = list(limit)
    try:
        return broadcast_prefix(name, limit, structure, default)
    except ValueError as error:
        raise ValueError(
            f"{name} must be one value, or a pytree prefix of the output. That has the structure "
            f"{structure}, but the limit has {jax.tree.structure(limit)}."
        ) from error


@contextlib.contextmanager
def name_errors(name: str) -> Iterator[None]:
    """Add the `name` of a constraint to the message of a `TypeError` or `ValueError`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if name in str(error):
            raise
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type(f"In {name}: {error}") from error


def _keep_tangent_if(condition: Array, leaf: Any) -> Any:
    is_differentiable = is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)
    return (
        jax.lax.select(condition, leaf, jax.lax.stop_gradient(leaf)) if is_differentiable else leaf
    )


def _broadcast_limit(
    name: str, limit: PyTree, output: PyTree, default: float, dtype: np.dtype
) -> Any:
    module: Any = jnp if is_traced(limit) else np
    parts = [np.zeros(0, dtype)]
    entries = get_limit_entries(name, limit, output, default)
    for entry, leaf in zip(entries, jax.tree.leaves(output), strict=True):
        array = module.asarray(entry)
        if not is_array(array) or array.dtype.kind == "c":
            raise TypeError(f"{name} must be real, not {entry!r}.")
        try:
            array = module.broadcast_to(array.reshape(()) if array.size == 1 else array, leaf.shape)
        except ValueError:
            raise ValueError(
                f"{name} has shape {array.shape}, but the constraint has shape {leaf.shape}. Pass "
                "one limit, or one for each element."
            ) from None
        with np.errstate(over="ignore"):  # A limit such as 1e100 stands for infinity.
            parts.append(array.astype(dtype).ravel())
    return module.concatenate(parts)


def _trace_constraint(
    name: str, constraint: NonlinearConstraint, layout: Layout, fixed_leaves: list[Any]
) -> ConstraintFunction:
    validate_output: Callable[[Any], PyTree] = functools.partial(_validate_output, name)
    with name_errors(name):
        trace, args, data = trace_call(
            name, constraint.fun, constraint.args, layout, fixed_leaves, validate_output
        )
    traced_function = build_traced_function(trace, constraint.fun, args).include_rules_in_key()
    return ConstraintFunction(traced_function, data, not trace.has_custom_derivatives)


def _validate_output(name: str, output: Any) -> PyTree:
    def convert_leaf(leaf: Any) -> Array:
        dtype = jnp.result_type(leaf) if is_array(leaf) or is_number(leaf) else type(leaf).__name__
        if isinstance(dtype, str) or not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(
                f"{name} must return real floating-point values, not {dtype}. Return the quantity "
                "to limit, not a comparison, and split a complex one into its two parts."
            )
        return jnp.asarray(leaf)

    if not jax.tree.leaves(output):
        raise TypeError(f"{name} must return at least one array, not {output!r}.")
    return jax.tree.map(convert_leaf, output)
