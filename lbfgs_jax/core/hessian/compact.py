"""The compact representation of a limited-memory B (Byrd, Nocedal and Schnabel 1994).

Scale the variables so that H₀ = I, and each pair so that sᵀy = 1. With Z = [S; Y],

    B = I − ZᵀN⁻¹Z,    N = [[SSᵀ, L], [Lᵀ, −I]],    Lᵢⱼ = sᵢᵀyⱼ if pair i is newer than j, else 0.

For a set F of variables, the inverse of B's block is I + Z_Fᵀ(N − Z_F·Z_Fᵀ)⁻¹Z_F.
"""

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.linear_solve import solve_indefinite
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.vector import Vector, contract
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.hessian import history_buffer
from lbfgs_jax.core.hessian.history_buffer import HistoryBuffer


@pytree_dataclass
class CompactForm:
    """The `QuadraticModel` of L-BFGS.

    Attributes:
        metric: The diagonal of H₀.
        sqrt_metric: Its square root, which is the unit of each scaled variable.
        z: Z, with 2m rows.
        middle: N.
        middle_inverse: N⁻¹.
        cast_scale: See `history_buffer.matvec`.
    """

    metric: Vector
    sqrt_metric: Vector
    z: HistoryBuffer
    middle: Array
    middle_inverse: Array
    cast_scale: Array

    @staticmethod
    def from_history(
        s: HistoryBuffer,
        y: HistoryBuffer,
        diagonal: Vector,
        ages: Array,
        count: Array,
        cast_scale: Array,
    ) -> CompactForm:
        """Build the representation from the fields of an `LBFGSState`.

        `ages` is 0 for the newest row of `s` and `y`. Rows of age `count` or more are empty.
        """
        m, dtype, is_stored = len(ages), cast_scale.dtype, ages < count
        sqrt_metric = vector.map_blocks(xp.sqrt, diagonal)

        def stack_rows(s: Array, y: Array, unit: Array) -> Array:
            mask, unit = is_stored.reshape((m,) + (1,) * unit.ndim), unit.astype(s.dtype)[None]
            return xp.concatenate([xp.where(mask, s * (1 / unit), 0), xp.where(mask, y * unit, 0)])

        z = vector.map_blocks(stack_rows, s, y, sqrt_metric)
        gram_matrix = history_buffer.compute_gram_matrix(tuple(block[:m] for block in z), z)
        ss, sy = xp.split(gram_matrix.astype(dtype), 2, axis=1)
        lower, identity = xp.where(ages[:, None] < ages[None], sy, 0), xp.eye(m, dtype=dtype)
        middle = xp.block([[xp.where(is_stored[None], ss, identity), lower], [lower.T, -identity]])
        middle_inverse = solve_indefinite(middle, xp.eye(2 * m, dtype=dtype))
        return CompactForm(diagonal, sqrt_metric, z, middle, middle_inverse, cast_scale)

    def matvec(self, v: Vector) -> Vector:
        v = vector.divide(v, self.sqrt_metric)
        weights = contract(self.middle_inverse, self._multiply_z(v))
        low_rank = history_buffer.rmatvec(weights, self.z, self.cast_scale)
        return vector.divide(vector.subtract(v, low_rank), self.sqrt_metric)

    def compute_inner_products(self, a: Vector, b: Vector) -> tuple[Array, Array, Array]:
        a, b = vector.divide(a, self.sqrt_metric), vector.divide(b, self.sqrt_metric)
        za, zb = self._multiply_z(a), self._multiply_z(b)
        nza, nzb = contract(self.middle_inverse, za), contract(self.middle_inverse, zb)
        return (
            vector.dot(a, a) - xp.sum(za * nza),
            vector.dot(a, b) - xp.sum(za * nzb),
            vector.dot(b, b) - xp.sum(zb * nzb),
        )

    def minimize_subspace(self, gradient: Vector, free: Vector, fixed_step: Vector) -> Vector:
        """With u = −g on F and `fixed_step` elsewhere, d_F = u_F + Z_Fᵀ(N − Z_F·Z_Fᵀ)⁻¹Z·u."""

        def scale_input(free: Array, g: Array, fixed: Array, unit: Array) -> Array:
            return xp.where(free, -g * unit, fixed / unit)

        def unscale_step(free: Array, u: Array, change: Array, fixed: Array, unit: Array) -> Array:
            return xp.where(free, (u + change) * unit, fixed)

        u = vector.map_blocks(scale_input, free, gradient, fixed_step, self.sqrt_metric)
        z_free = vector.map_blocks(lambda z, free: xp.where(free[None], z, 0), self.z, free)
        weights = solve_indefinite(self._compute_reduced_middle(z_free), self._multiply_z(u))
        change = history_buffer.rmatvec(weights, self.z, self.cast_scale)
        return vector.map_blocks(unscale_step, free, u, change, fixed_step, self.sqrt_metric)

    def compute_diagonal(self, inverse: bool) -> Vector:
        z = vector.map_blocks(lambda z: z.astype(self.middle.dtype), self.z)
        weights = xp.inv(self._compute_reduced_middle(z)) if inverse else -self.middle_inverse
        scaled = vector.map_blocks(lambda z: 1 + xp.sum(z * contract(weights, z), axis=0), z)
        return (vector.multiply if inverse else vector.divide)(scaled, self.metric)

    def compute_logdet(self) -> Array:
        """In the scaled variables, det B = 1 / |det N|."""
        metric_logdet = vector.sum_elements(vector.map_blocks(xp.log, self.metric))
        return -metric_logdet - xp.slogdet(self.middle)[1]

    def _multiply_z(self, v: Vector) -> Array:
        return history_buffer.matvec(self.z, v, self.cast_scale)

    def _compute_reduced_middle(self, z_free: HistoryBuffer) -> Array:
        """Return N − Z_F·Z_Fᵀ."""
        gram_matrix = history_buffer.compute_gram_matrix(z_free, z_free)
        return self.middle - gram_matrix.astype(self.middle.dtype)
