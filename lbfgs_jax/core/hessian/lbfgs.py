"""Limited-memory BFGS: the two-loop recursion applies H₀ and the last m secant pairs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, Literal

import numpy as np

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import apply_if, bounded_fori_loop
from lbfgs_jax.backend.memory import raise_if_out_of_memory
from lbfgs_jax.backend.pytree import pytree_dataclass, static_field
from lbfgs_jax.backend.vector import Vector, contract
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.hessian import history_buffer
from lbfgs_jax.core.hessian.compact import CompactForm
from lbfgs_jax.core.hessian.conjugate_pairs import build_conjugate_pairs
from lbfgs_jax.core.hessian.dense import create_diagonal_matrix
from lbfgs_jax.core.hessian.history_buffer import HistoryBuffer
from lbfgs_jax.core.hessian.initial_diagonal import compute_initial_diagonal, update_diagonal
from lbfgs_jax.core.hessian.protocol import HessianApproximation, HessianState
from lbfgs_jax.core.hessian.secant_pair import SecantPair

type Scaling = Literal["diagonal", "scalar", "none"]


@pytree_dataclass
class LBFGSState:
    """The last m pairs in a ring buffer, each scaled so that sᵀy = 1.

    Attributes:
        s: The steps, as the rows of S. Pair k since the last restart is in row k mod m.
        y: The gradient changes, as the rows of Y.
        sy: The matrix of sᵢᵀyⱼ where pair i is older than pair j, and 0 elsewhere.
        sg: S·g for the newest gradient.
        diagonal: The diagonal of H₀ or, with a preconditioner, the factor that multiplies it.
        cast_scale: √(sᵀy) of the newest pair before scaling, the approximate magnitude of S·g.
        count: The number of pairs stored since the last restart.
    """

    s: HistoryBuffer
    y: HistoryBuffer
    sy: Array
    sg: Array
    diagonal: Vector
    cast_scale: Array
    count: Array


@pytree_dataclass
class LimitedMemoryBFGS:
    """The `HessianApproximation` of L-BFGS.

    Attributes:
        preconditioner: The caller's linear map, which replaces the identity in H₀.
        memory: The number of pairs m.
        scaling: How each pair changes H₀. See `lbfgs_jax.LBFGS`.
        history_dtype: The dtype of the stored pairs.
    """

    is_definite: ClassVar[bool] = True
    has_cheap_model: ClassVar[bool] = True
    clipping_tolerance: ClassVar[float] = 1.0
    preconditioner: Callable[[Vector], Vector] | None
    memory: int = static_field()
    scaling: Scaling = static_field()
    history_dtype: np.dtype = static_field()

    def run_two_loop_recursion(
        self, state: LBFGSState, v: Vector, sv: Array, cast_scale: Array
    ) -> Vector:
        """Return H·v by the two-loop recursion (Nocedal 1980), given `sv` = S·v.

            newest to oldest:  aᵢ = sᵢᵀv − Σⱼ aⱼ·sᵢᵀyⱼ         r = H₀(v − aᵀY)
            oldest to newest:  bᵢ = aᵢ − yᵢᵀr − Σⱼ bⱼ·sⱼᵀyᵢ    H·v = r + bᵀS

        The sums are over the pairs already visited: each loop iteration eliminates one finished
        weight from the remaining ones. So both loops run on m-vectors, and four matrix-vector
        products replace the 2m dependent passes over n-vectors of the textbook form.
        """
        m, count = np.int32(self.memory), state.count
        stored_count = xp.minimum(count, m)

        def eliminate_weight(weights: Array, row: Array, axis: int) -> Array:
            return weights - xp.take_index(weights, row) * xp.take_index(state.sy, row, axis)

        def step_backward(k: Array, a: Array) -> Array:
            return eliminate_weight(a, xp.rem(count - k, m), axis=1)

        def step_forward(k: Array, b: Array) -> Array:
            return eliminate_weight(b, xp.rem(count - stored_count - 1 + k, m), axis=0)

        is_stored = self._row_indices < count
        a = bounded_fori_loop(
            np.int32(1), stored_count, self.memory, step_backward, xp.where(is_stored, sv, 0)
        )
        q = vector.subtract(v, history_buffer.rmatvec(a, state.y, cast_scale))
        r = self._apply_initial_inverse(state, q)
        b = xp.where(is_stored, a - history_buffer.matvec(state.y, r, cast_scale), 0)
        b = bounded_fori_loop(np.int32(1), stored_count, self.memory, step_forward, b)
        return vector.map_blocks(xp.add, r, history_buffer.rmatvec(b, state.s, cast_scale))

    def init_state(self, diagonal: Vector) -> LBFGSState:
        m, n = self.memory, vector.count_elements(diagonal)
        dtype = vector.get_working_dtype(diagonal)
        raise_if_out_of_memory(
            f"A history of {m:,} pairs of {n:,} variables",
            2 * m * n * self.history_dtype.itemsize + m * m * dtype.itemsize,
            "Lower the memory option; 5 to 30 pairs are typical.",
        )
        return LBFGSState(
            s=history_buffer.create_zeros(m, diagonal, self.history_dtype),
            y=history_buffer.create_zeros(m, diagonal, self.history_dtype),
            sy=xp.zeros((m, m), dtype),
            sg=xp.zeros(m, dtype),
            diagonal=diagonal if self.preconditioner is None else vector.full_like(diagonal, 1),
            cast_scale=xp.ones((), dtype),
            count=xp.int32(0),
        )

    def convert_state[G: HessianState](
        self, source: HessianApproximation[G], source_state: G, probe: Vector
    ) -> LBFGSState:
        """Keep the diagonal of the source, and as many conjugate pairs as the history holds."""
        diagonal = source.estimate_inverse_diagonal(source_state)
        first_y = vector.map_blocks(lambda p, d: p * xp.rsqrt(d), probe, diagonal)
        state = self.init_state(diagonal)
        apply_inverse = functools.partial(source.apply_inverse, source_state)
        s, y, count = build_conjugate_pairs(
            apply_inverse, diagonal, first_y, self.memory, self.history_dtype
        )
        # Without pairs, the source has no scale, and the solve must restart to get one.
        count = xp.where(source_state.count > 0, count, 0)
        return dataclasses.replace(state, s=s, y=y, count=count)

    def update(self, state: LBFGSState, pair: SecantPair) -> LBFGSState:
        """Store `pair` if it is usable. In either case, update S·g for its gradient."""
        masked_y = pair.masked_y
        gamma = pair.sy / vector.dot(masked_y, self._apply_initial_inverse(state, masked_y))
        should_store = pair.is_usable & (gamma > 0) & xp.isfinite(gamma)
        row, sqrt_sy = xp.rem(state.count, np.int32(self.memory)), xp.sqrt(pair.sy)

        def store_pair(state: LBFGSState) -> LBFGSState:
            s, y = vector.scale(1 / sqrt_sy, pair.s), vector.scale(1 / sqrt_sy, pair.y)
            diagonal = state.diagonal
            if self.scaling == "diagonal":
                diagonal = update_diagonal(diagonal, s, vector.scale(1 / sqrt_sy, masked_y), gamma)
            elif self.scaling == "scalar":
                diagonal = vector.scale(gamma, diagonal)
            return dataclasses.replace(
                state,
                s=history_buffer.write_row(state.s, row, s),
                y=history_buffer.write_row(state.y, row, y),
                diagonal=diagonal,
                cast_scale=sqrt_sy,
                count=state.count + 1,
            )

        state = apply_if(should_store, store_pair, state)
        sg = history_buffer.matvec(state.s, pair.gradient, state.cast_scale)
        # S·y = S·g₊ − S·g saves a pass over S, but does not hold for a damped y.
        column = sg - state.sg
        if pair.is_damped is not None:
            column = apply_if(
                pair.is_damped, lambda _: history_buffer.matvec(state.s, pair.y, sqrt_sy), column
            )
        is_new = should_store & (self._row_indices == row)
        column = xp.where(self._row_indices < state.count, column / sqrt_sy, 0)
        sy = xp.where(is_new[:, None], 0, xp.where(is_new[None], column[:, None], state.sy))
        return dataclasses.replace(state, sy=sy, sg=sg)

    def restart(
        self, state: LBFGSState, diagonal_scale: Vector, x: Vector, gradient: Vector
    ) -> LBFGSState:
        """Discard the pairs. A preconditioner and `scaling="none"` ignore `diagonal_scale`."""
        if self.preconditioner is not None:
            diagonal = vector.full_like(diagonal_scale, 1)
        elif self.scaling == "none":
            diagonal = state.diagonal
        else:
            diagonal = compute_initial_diagonal(diagonal_scale, x, gradient)
        cast_scale = state.cast_scale
        if self.history_dtype != cast_scale.dtype:
            cast_scale = _compute_cast_scale(gradient, diagonal)
        return dataclasses.replace(
            state,
            sy=xp.zeros_like(state.sy),
            diagonal=diagonal,
            cast_scale=cast_scale,
            count=xp.int32(0),
        )

    def estimate_inverse_diagonal(self, state: LBFGSState) -> Vector:
        return state.diagonal

    def compute_exact_inverse_diagonal(self, state: LBFGSState) -> Vector:
        return self.build_quadratic_model(state).compute_diagonal(inverse=True)

    def compute_inverse(self, state: LBFGSState) -> Array:
        """Return the recursion as a matrix, H = VᵀH₀V + AᵀA. It requires a diagonal H₀.

        Here A = R⁻¹S, R = I + `sy` and V = I − YᵀA (Byrd, Nocedal and Schnabel 1994, theorem 2.2).
        """
        diagonal, is_stored = (
            vector.concatenate_blocks(state.diagonal),
            self._row_indices < state.count,
        )
        s, y = (
            xp.where(is_stored[:, None], history_buffer.flatten(rows).astype(diagonal.dtype), 0)
            for rows in (state.s, state.y)
        )
        identity = xp.eye(self.memory, dtype=diagonal.dtype)
        a, dy = xp.solve(identity + state.sy, s), y * diagonal[None]
        half = contract(a.T, contract(contract(dy, y.T) + identity, a) / 2 - dy)
        return create_diagonal_matrix(diagonal) + (half + half.T)

    def restore_definiteness(self, state: LBFGSState) -> LBFGSState:
        # H is a product of factors, and B does not come from inverting it.
        return state

    def build_quadratic_model(self, state: LBFGSState) -> CompactForm:
        """Return the compact representation. It requires a diagonal H₀, so no preconditioner."""
        ages = (state.count - 1 - self._row_indices) % self.memory
        return CompactForm.from_history(
            state.s, state.y, state.diagonal, ages, state.count, state.cast_scale
        )

    def build_step_model(self, state: LBFGSState) -> CompactForm:
        return self.build_quadratic_model(state)

    def compute_descent(self, state: LBFGSState, gradient: Vector) -> Vector:
        product = self.run_two_loop_recursion(state, gradient, state.sg, state.cast_scale)
        return vector.negate(product)

    def apply_inverse(
        self, state: LBFGSState, v: Vector, active_mask: Vector | None = None
    ) -> Vector:
        """Return H·v, with H₀ zeroed where `active_mask` is true.

        If no stored pair moved an active variable, that is exactly the inverse of B's block for
        the other variables.
        """
        cast_scale = state.cast_scale
        if active_mask is None:
            cast_scale = _compute_cast_scale(v, state.diagonal)
        else:
            diagonal = vector.map_blocks(
                lambda is_active, d: xp.where(is_active, 0, d), active_mask, state.diagonal
            )
            state = dataclasses.replace(state, diagonal=diagonal)
        sv = history_buffer.matvec(state.s, v, cast_scale)
        return self.run_two_loop_recursion(state, v, sv, cast_scale)

    def _apply_initial_inverse(self, state: LBFGSState, v: Vector) -> Vector:
        """Return H₀·v."""
        preconditioned = v if self.preconditioner is None else self.preconditioner(v)
        return vector.multiply(state.diagonal, preconditioned)

    @property
    def _row_indices(self) -> Array:
        return xp.arange(self.memory, dtype=xp.int32)


def _compute_cast_scale(v: Vector, diagonal: Vector) -> Array:
    """Return ‖√H₀·v‖∞, or 1 if that or its reciprocal is not finite."""
    norm = vector.compute_inf_norm(vector.map_blocks(lambda v, d: v * xp.sqrt(d), v, diagonal))
    return xp.where(xp.isfinite(norm + 1 / norm), norm, 1)
