"""The values and the Jacobian of the general constraints at one point."""

from lbfgs_jax.backend import sharding, vector, xp
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.vector import Vector, contract
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.hessian.history_buffer import HistoryBuffer


@pytree_dataclass
class Linearization:
    """c(x) and J = ∂c/∂x, in the working dtype.

    Attributes:
        values: The k values.
        jacobian: For each block of x, an array of shape (k, *block.shape).
    """

    values: Array
    jacobian: HistoryBuffer

    def multiply(self, v: Vector) -> Array:
        """Return J·v."""
        products = [contract(rows, b, b.ndim) for rows, b in zip(self.jacobian, v, strict=True)]
        return sum(products[1:], products[0])

    def multiply_transposed(self, weights: Array) -> Vector:
        """Return Jᵀ·weights."""
        return tuple(contract(weights, rows) for rows in self.jacobian)

    def flatten_jacobian(self) -> Array:
        """Return J as one matrix, with its columns in the order of `concatenate_blocks`."""
        blocks = [sharding.replicate(rows).reshape(len(rows), -1) for rows in self.jacobian]
        return xp.concatenate(blocks, 1)

    def compute_abs(self) -> Linearization:
        """Return the absolute values, whose products bound the rounding errors of these."""
        return Linearization(xp.abs(self.values), vector.map_blocks(xp.abs, self.jacobian))


def compute_violation(values: Array, lower: Array, upper: Array) -> Array:
    """Return the signed distance of `values` from their limits, which is 0 between them."""
    return values - xp.clip(values, lower, upper)
