"""Products with less rounding error, for the residuals of iterative refinement."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

# XLA:CPU sums a narrower matrix product sequentially, with up to 300 times the rounding error.
MIN_FLOAT32_BATCH_SIZE = 4


def multiply_accurately[T, U](
    multiply: Callable[[T], U], operand: T, pass_index: Array, should_batch: bool
) -> U:
    """Return `multiply(operand)` for a linear map, with rounding errors that vary by pass.

    Multiples of the operand have other rounding errors. If `should_batch`, the result is the mean
    over a batch of them.
    """

    def multiply_scaled(index: Array) -> U:
        factor = 1 + jnp.sin(index.astype(jnp.float32)) / 4
        product = multiply(jax.tree.map(lambda leaf: (factor * leaf).astype(leaf.dtype), operand))
        return jax.tree.map(lambda leaf: (leaf / factor).astype(leaf.dtype), product)

    if not should_batch:
        return multiply_scaled(pass_index)
    indices = MIN_FLOAT32_BATCH_SIZE * pass_index + jnp.arange(MIN_FLOAT32_BATCH_SIZE)
    return jax.tree.map(lambda leaf: leaf.mean(axis=0), jax.vmap(multiply_scaled)(indices))
