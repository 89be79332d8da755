"""Secant pairs that summarize a matrix H which is known only through its products."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import while_loop
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.hessian import history_buffer
from lbfgs_jax.core.hessian.history_buffer import HistoryBuffer


class ConjugatePairs(NamedTuple):
    """Pairs with sᵢ = H·yᵢ, and sᵢᵀyⱼ = 1 if i = j and 0 otherwise.

    Attributes:
        s: The rows of S.
        y: The rows of Y.
        pair_count: The number of rows in use.
    """

    s: HistoryBuffer
    y: HistoryBuffer
    pair_count: Array


def build_conjugate_pairs(
    apply_inverse: Callable[[Vector], Vector],
    diagonal: Vector,
    first_y: Vector,
    max_count: int,
    dtype: np.dtype,
) -> ConjugatePairs:
    """Run the Lanczos process on D⁻¹H: the next y is D⁻¹s, made conjugate to the earlier ones.

    The Krylov space first finds the directions in which H differs most from D. BFGS updates by
    conjugate pairs keep every secant equation, so n such pairs reproduce H.

    Args:
        apply_inverse: The product with H.
        diagonal: The diagonal of D.
        first_y: The first vector of the Krylov space.
        max_count: The number of rows. Fewer are used if the Krylov space is exhausted.
        dtype: The dtype of the rows.
    """
    one = xp.ones((), vector.get_working_dtype(diagonal))
    # What conjugation leaves of a vector below this fraction is rounding error.
    min_fraction = 1e3 * float(max(xp.finfo(dtype).eps, xp.finfo(one.dtype).eps))

    def add_pair(carry: tuple[ConjugatePairs, Vector]) -> tuple[ConjugatePairs, Vector]:
        pairs, y = carry
        s = apply_inverse(y)
        factor = xp.rsqrt(vector.dot(s, y))
        is_usable = xp.isfinite(factor) & (factor > 0)
        s, y = (tuple(xp.where(is_usable, factor * block, 0) for block in v) for v in (s, y))
        pairs = ConjugatePairs(
            history_buffer.write_row(pairs.s, pairs.pair_count, s),
            history_buffer.write_row(pairs.y, pairs.pair_count, y),
            pairs.pair_count + is_usable.astype(xp.int32),
        )
        y = candidate = vector.divide(s, diagonal)
        for _ in range(2):
            weights = history_buffer.matvec(pairs.s, y, one)
            y = vector.subtract(y, history_buffer.rmatvec(weights, pairs.y, one))
        is_new = compute_norm(y) > min_fraction * compute_norm(candidate)
        return pairs, tuple(xp.where(is_new, block, 0) for block in y)

    def compute_norm(y: Vector) -> Array:
        return xp.sqrt(vector.dot(y, vector.multiply(diagonal, y)))

    def should_continue(carry: tuple[ConjugatePairs, Vector]) -> Array:
        return (carry[0].pair_count < max_count) & (compute_norm(carry[1]) > 0)

    s, y = (history_buffer.create_zeros(max_count, diagonal, dtype) for _ in range(2))
    return while_loop(should_continue, add_pair, (ConjugatePairs(s, y, xp.int32(0)), first_y))[0]
