"""A Jacobian-vector product by central differences, which reverse mode can transpose."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lbfgs_jax.backend.pytree import PyTree
from lbfgs_jax.backend.vector import contract
from lbfgs_jax.differentiation.differences import DifferenceEstimate, search_step_size
from lbfgs_jax.differentiation.error_estimate import MAX_ERROR


def compute_differenced_jvp(
    function: Callable[[list[Array]], PyTree],
    values: list[Array],
    tangents: list[Array],
    eps: float,
) -> tuple[PyTree, PyTree]:
    """Difference `function` in each element of `values`, and apply that Jacobian to `tangents`.

    Args:
        function: Maps a list of real or complex arrays to a pytree of arrays.
        values: The point at which to differentiate.
        tangents: The tangents of `values`.
        eps: The machine epsilon of `function`.

    Returns:
        The tangent of the output, and for each of its leaves whether the measured error of the
        Jacobian is at most `MAX_ERROR`. If not, that tangent is meaningless but not zero.
    """
    shapes, structure = jax.tree.flatten(jax.eval_shape(function, values))
    is_inexact = [jnp.issubdtype(shape.dtype, jnp.inexact) for shape in shapes]
    flat_values = _flatten_real(values)
    eps = max(eps, *(float(jnp.finfo(jnp.result_type(value)).eps) for value in values))
    like = [jnp.zeros(s.shape, s.dtype) for s, flag in zip(shapes, is_inexact, strict=True) if flag]

    def evaluate(flat: Array) -> list[Array]:
        leaves = jax.tree.leaves(function(_unflatten_real(flat, values)))
        return [leaf for leaf, flag in zip(leaves, is_inexact, strict=True) if flag]

    scales = jnp.where(jnp.isfinite(flat_values) & (flat_values != 0), jnp.abs(flat_values), 1)

    def compute_column(index: Array) -> list[DifferenceEstimate]:
        def compute_quotients(step_size: Array) -> list[Array]:
            steps = jnp.stack([step_size, -step_size])
            pairs = lax.map(lambda step: evaluate(flat_values.at[index].add(step)), steps)
            return [((a - b) / (2 * step_size)).astype(a.dtype) for a, b in pairs]

        return search_step_size(compute_quotients, like, scales[index], scales[index], eps)

    jacobians = lax.map(compute_column, jnp.arange(flat_values.size))
    estimates = zip(jacobians, evaluate(flat_values), strict=True)
    output_tangents: list[Array | np.ndarray] = []
    flat_tangents, flags = _flatten_real(tangents), []
    for shape, flag in zip(shapes, is_inexact, strict=True):
        if not flag:
            output_tangents.append(np.zeros(shape.shape, jax.dtypes.float0))
            flags.append(jnp.bool(True))
            continue
        estimate, output = next(estimates)
        flags.append(_is_reliable(estimate, output, scales, list(map(_count_real, values)), eps))
        jacobian = jnp.where(flags[-1], estimate.quotient, 1)
        output_tangents.append(contract(flat_tangents.astype(shape.dtype), jacobian))
    return jax.tree.unflatten(structure, output_tangents), jax.tree.unflatten(structure, flags)


def _is_reliable(
    estimate: DifferenceEstimate, output: Array, scales: Array, input_sizes: list[int], eps: float
) -> Array:
    """Whether the Jacobian of `output` is accurate in the norm over each input array."""
    axes = tuple(range(1, estimate.quotient.ndim))
    changes = scales * jnp.max(jnp.abs(estimate.quotient), axes, initial=0)
    # The relative error of a zero derivative is arbitrary.
    is_negligible = changes <= eps**0.5 * jnp.max(jnp.abs(output), initial=0)
    errors = jnp.where(is_negligible & (estimate.error > MAX_ERROR), 0, estimate.error * changes)
    parts = zip(lax.split(errors, input_sizes), lax.split(changes, input_sizes), strict=True)
    norm = jnp.linalg.norm
    return jnp.all(jnp.stack([norm(error) <= MAX_ERROR * norm(change) for error, change in parts]))


def _count_real(array: Array) -> int:
    return jnp.size(array) * (1 + jnp.iscomplexobj(array))


def _flatten_real(arrays: list[Array]) -> Array:
    """Concatenate the elements of `arrays`, with real parts before imaginary parts."""
    split_parts = lambda a: jnp.stack([a.real, a.imag]) if jnp.iscomplexobj(a) else a
    return jnp.concatenate([jnp.ravel(split_parts(array)) for array in arrays])


def _unflatten_real(flat: Array, like: list[Array]) -> list[Array]:
    """Invert `_flatten_real`."""
    arrays = []
    for part, array in zip(lax.split(flat, list(map(_count_real, like))), like, strict=True):
        part = lax.complex(*jnp.split(part, 2)) if jnp.iscomplexobj(array) else part
        arrays.append(part.reshape(jnp.shape(array)).astype(jnp.result_type(array)))
    return arrays
