"""L-BFGS that turns into self-scaled BFGS with a long history, once a solve proves to be long.

The two-loop recursion runs over groups of pairs. At first it reads only the newest groups, and H₀
is a learned diagonal. From `onset_count` pairs on it reads all of them, and the update is

    H = c·H̃,    H̃₊ = τ·VᵀH̃V + ssᵀ,    V = I − ysᵀ,    for a pair with sᵀy = 1

τ > 1 makes old curvature fade, which suits a Hessian that keeps changing. It also makes the steps
too long, and c corrects that. The recursion applies τ as a weight on H₀ and on each older pair.
"""

import dataclasses
import functools
from typing import ClassVar, NamedTuple

import numpy as np

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import apply_if, bounded_fori_loop
from lbfgs_jax.backend.pytree import pytree_dataclass, static_field
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.hessian import history_buffer
from lbfgs_jax.core.hessian.compact import CompactForm
from lbfgs_jax.core.hessian.conjugate_pairs import build_conjugate_pairs
from lbfgs_jax.core.hessian.history_buffer import HistoryBuffer
from lbfgs_jax.core.hessian.initial_diagonal import compute_initial_diagonal, update_diagonal
from lbfgs_jax.core.hessian.lbfgs import LBFGSState, LimitedMemoryBFGS
from lbfgs_jax.core.hessian.protocol import HessianApproximation, HessianState
from lbfgs_jax.core.hessian.secant_pair import SecantPair

HISTORY_DTYPE = np.dtype(np.float32)
# Self-scaling starts only after this many pairs have set the scale of H₀.
MIN_ONSET_COUNT = 32
_MIN_STEP_FACTOR, _STEP_FACTOR_RATE = 0.1, 0.3
_MAX_WEIGHT = 1e20
# A fast solve lowers sᵀy by this factor per pair, from the largest value in its first pairs.
_FAST_RATE, _REFERENCE_PAIR_COUNT = 0.8, 16
_STEP_MODEL_MEMORY = 16


@pytree_dataclass
class AdaptiveState:
    """A ring buffer of pairs. When it is full, the oldest group is discarded at once.

    Attributes:
        s: The steps, divided by `variable_scales`. Pair k since the last restart is in row k mod m.
        y: The gradient changes, multiplied by `variable_scales`.
        coupling: For each group, the inverse of the triangular R with Rᵢⱼ = sᵢᵀyⱼ for i ≤ j.
        weights: For each row, the product of all later τ, or 0 if the row is unused.
        initial_weight: The product of all τ.
        step_factor: c.
        reference_sy: The sᵀy that a solve with a fast linear rate of convergence has reached.
        diagonal: The learned diagonal. H₀ is `initial_weight` times this.
        variable_scales: √H₀ at the last restart, to keep the pairs within the range of float32.
        count: The number of pairs stored since the last restart.
        onset_count: The option of that name, for a checkpoint to record.
    """

    s: HistoryBuffer
    y: HistoryBuffer
    coupling: Array
    weights: Array
    initial_weight: Array
    step_factor: Array
    reference_sy: Array
    diagonal: Vector
    variable_scales: Vector
    count: Array
    onset_count: Array


class _Group(NamedTuple):
    """The part of an `AdaptiveState` that belongs to one group of pairs."""

    s: HistoryBuffer
    y: HistoryBuffer
    coupling: Array
    weights: Array


@pytree_dataclass
class AdaptiveLimitedMemoryBFGS:
    """The `HessianApproximation` that `method="auto"` selects unless evaluations are cheap.

    Attributes:
        group_count: The number of groups in the history.
        group_size: The number of pairs in a group.
        onset_count: The number of pairs from which the whole history and self-scaling apply.
    """

    is_definite: ClassVar[bool] = True
    has_cheap_model: ClassVar[bool] = False
    clipping_tolerance: ClassVar[float] = 1.0
    group_count: int = static_field()
    group_size: int = static_field()
    onset_count: int = static_field()

    @property
    def memory(self) -> int:
        return self.group_count * self.group_size

    def run_two_loop_recursion(self, state: AdaptiveState, v: Vector, diagonal: Vector) -> Vector:
        """Return H̃·v in the scaled variables, for H₀ = `diagonal`.

        Each group is one step of the recursion (Nocedal 1980), with R⁻¹ in place of 1/sᵀy:

            newest to oldest:  a = R⁻¹·Sv,               v ← v − Yᵀa
            oldest to newest:  b = R⁻ᵀ·(w∘a − Yr),       r ← r + Sᵀb,    starting at r = H₀v
        """
        one, group_count = xp.ones_like(state.step_factor), np.int32(self.group_count)
        end, used_count = self._find_used_groups(state)
        group_indices = xp.arange(self.group_count, dtype=xp.int32)[:, None]

        def multiply_rows(group: _Group, rows: HistoryBuffer, v: Vector) -> Array:
            return xp.where(group.weights > 0, history_buffer.matvec(rows, v, one), 0)

        def combine_rows(weights: Array, buffer: HistoryBuffer, index: Array) -> Vector:
            narrow, start = weights.astype(HISTORY_DTYPE), index * self.group_size
            return tuple(xp.combine_rows(narrow, rows, start).astype(one.dtype) for rows in buffer)

        def step_backward(k: Array, carry: tuple[Vector, Array]) -> tuple[Vector, Array]:
            (q, all_a), index = carry, xp.rem(end + (group_count - 1) - k, group_count)
            group = self._take_group(state, index)
            a = xp.sum(group.coupling * multiply_rows(group, group.s, q)[None], axis=1)
            q = vector.subtract(q, combine_rows(a, state.y, index))
            return q, xp.where(group_indices == index, a[None], all_a)

        def step_forward(k: Array, r: Vector) -> Vector:
            index = xp.rem(end - used_count + k, group_count)
            group = self._take_group(state, index)
            residual = group.weights * xp.take_index(all_a, index) - multiply_rows(
                group, group.y, r
            )
            b = xp.sum(group.coupling * residual[:, None], axis=0)
            return vector.map_blocks(xp.add, r, combine_rows(b, state.s, index))

        run_loop = functools.partial(bounded_fori_loop, np.int32(0), used_count, self.group_count)
        q, all_a = run_loop(step_backward, (v, xp.zeros_like(state.weights)))
        return run_loop(step_forward, vector.multiply(diagonal, q))

    def init_state(self, diagonal: Vector) -> AdaptiveState:
        s, y = (history_buffer.create_zeros(self.memory, diagonal, HISTORY_DTYPE) for _ in range(2))
        return self._create_state(s, y, diagonal)

    def convert_state[G: HessianState](
        self, source: HessianApproximation[G], source_state: G, probe: Vector
    ) -> AdaptiveState:
        diagonal = source.estimate_inverse_diagonal(source_state)
        scales, ones = vector.map_blocks(xp.sqrt, diagonal), vector.full_like(diagonal, 1)

        def apply_scaled_inverse(v: Vector) -> Vector:
            return vector.divide(
                source.apply_inverse(source_state, vector.divide(v, scales)), scales
            )

        s, y, count = build_conjugate_pairs(
            apply_scaled_inverse, ones, probe, self.memory, HISTORY_DTYPE
        )
        count = xp.where(source_state.count > 0, count, 0)
        state = self._create_state(s, y, diagonal)
        weights = (self._row_indices < count).astype(state.weights.dtype)
        coupling = weights[:, None] * xp.eye(self.group_size, dtype=weights.dtype)[None]
        return dataclasses.replace(state, coupling=coupling, weights=weights, count=count)

    def update(self, state: AdaptiveState, pair: SecantPair) -> AdaptiveState:
        """Store `pair` if it is usable."""
        masked_y = pair.masked_y
        gamma = pair.sy / vector.dot(masked_y, vector.multiply(state.diagonal, masked_y))

        def store_pair(state: AdaptiveState) -> AdaptiveState:
            factor = xp.rsqrt(pair.sy)
            s, y = vector.scale(factor, pair.s), vector.scale(factor, pair.y)
            # Self-scaling raises the gradient norm, so a fast solve does not start it.
            is_fast = (pair.sy < state.reference_sy) & (state.initial_weight == 1)
            is_unscaled = (state.count < self.onset_count) | is_fast
            first_sy = xp.where(state.count < _REFERENCE_PAIR_COUNT, pair.sy, 0)
            learned = update_diagonal(state.diagonal, s, vector.scale(factor, masked_y), gamma)
            # With self-scaling, τ sets the scale of H₀, and the pair changes only its shape.
            tau, step_factor = _compute_scaling(state, pair)
            tau = xp.where(is_unscaled, 1, tau)
            state = dataclasses.replace(
                state,
                weights=tau * state.weights,
                reference_sy=_FAST_RATE * xp.maximum(state.reference_sy, first_sy),
                initial_weight=tau * state.initial_weight,
                step_factor=xp.where(is_unscaled, 1, step_factor),
                diagonal=vector.scale(xp.where(is_unscaled, 1, 1 / gamma), learned),
            )
            return self._append_pair(
                state,
                vector.divide(s, state.variable_scales),
                vector.multiply(y, state.variable_scales),
            )

        return apply_if(pair.is_usable & (gamma > 0) & xp.isfinite(gamma), store_pair, state)

    def restart(
        self, state: AdaptiveState, diagonal_scale: Vector, x: Vector, gradient: Vector
    ) -> AdaptiveState:
        diagonal = compute_initial_diagonal(diagonal_scale, x, gradient)
        return self._create_state(state.s, state.y, diagonal)

    def estimate_inverse_diagonal(self, state: AdaptiveState) -> Vector:
        return state.diagonal

    def compute_exact_inverse_diagonal(self, state: AdaptiveState) -> Vector:
        return self.build_quadratic_model(state).compute_diagonal(inverse=True)

    def compute_inverse(self, state: AdaptiveState) -> Array:
        lbfgs, lbfgs_state = self._convert_to_lbfgs(state)
        return lbfgs.compute_inverse(lbfgs_state)

    def compute_descent(self, state: AdaptiveState, gradient: Vector) -> Vector:
        return vector.negate(self.apply_inverse(state, gradient))

    def apply_inverse(
        self, state: AdaptiveState, v: Vector, active_mask: Vector | None = None
    ) -> Vector:
        """Return H·v, with H₀ zeroed where `active_mask` is true."""
        diagonal = vector.map_blocks(
            lambda d, scale: state.initial_weight * (d / scale / scale),
            state.diagonal,
            state.variable_scales,
        )
        if active_mask is not None:
            diagonal = vector.map_blocks(lambda a, d: xp.where(a, 0, d), active_mask, diagonal)
        v = vector.multiply(v, state.variable_scales)
        norm = vector.compute_inf_norm(v)
        norm = xp.where(xp.isfinite(norm + 1 / norm), norm, 1)
        product = self.run_two_loop_recursion(state, vector.scale(1 / norm, v), diagonal)
        return vector.multiply(
            vector.scale(state.step_factor * norm, product), state.variable_scales
        )

    def restore_definiteness(self, state: AdaptiveState) -> AdaptiveState:
        # H is a product of factors, and B does not come from inverting it.
        return state

    def build_quadratic_model(self, state: AdaptiveState) -> CompactForm:
        lbfgs, lbfgs_state = self._convert_to_lbfgs(state)
        return lbfgs.build_quadratic_model(lbfgs_state)

    def build_step_model(self, state: AdaptiveState) -> CompactForm:
        """Return plain L-BFGS on the newest pairs, because a compact form costs O(m²n)."""
        ages = xp.arange(min(_STEP_MODEL_MEMORY, self.memory), dtype=xp.int32)
        order, dtype = (state.count - 1 - ages) % self.memory, state.weights.dtype
        s, y = (tuple(rows[order].astype(dtype) for rows in b) for b in (state.s, state.y))
        s = vector.map_blocks(lambda rows, scale: rows * scale[None], s, state.variable_scales)
        y = vector.map_blocks(lambda rows, scale: rows / scale[None], y, state.variable_scales)
        newest_y = vector.map_blocks(lambda s, y: xp.where(s[0] == 0, 0, y[0]), s, y)
        gamma = 1 / vector.dot(newest_y, vector.multiply(state.diagonal, newest_y))
        diagonal = vector.scale(xp.where(state.count > 0, gamma, 1), state.diagonal)
        return CompactForm.from_history(s, y, diagonal, ages, state.count, xp.ones((), dtype))

    def _create_state(self, s: HistoryBuffer, y: HistoryBuffer, diagonal: Vector) -> AdaptiveState:
        dtype, shape = vector.get_working_dtype(diagonal), (self.group_count, self.group_size)
        return AdaptiveState(
            s=s,
            y=y,
            coupling=xp.zeros((*shape, self.group_size), dtype),
            weights=xp.zeros(shape, dtype),
            initial_weight=xp.ones((), dtype),
            step_factor=xp.ones((), dtype),
            reference_sy=xp.zeros((), dtype),
            diagonal=diagonal,
            variable_scales=vector.map_blocks(xp.sqrt, diagonal),
            count=xp.int32(0),
            onset_count=xp.int32(self.onset_count),
        )

    def _append_pair(self, state: AdaptiveState, s: Vector, y: Vector) -> AdaptiveState:
        """Write a scaled pair. R gains the column S·y, so R⁻¹ gains the column −R⁻¹·S·y."""
        row = xp.rem(state.count, np.int32(self.memory))
        index, position = row // self.group_size, row % self.group_size
        state = dataclasses.replace(
            state,
            s=history_buffer.write_row(state.s, row, s),
            y=history_buffer.write_row(state.y, row, y),
        )
        group, positions = (
            self._take_group(state, index),
            xp.arange(self.group_size, dtype=xp.int32),
        )
        is_older, is_new = positions < position, positions == position
        sy = history_buffer.matvec(group.s, y, xp.ones_like(state.step_factor))
        coupling = xp.where(is_older[None], group.coupling, 0)
        column = -xp.sum(coupling * xp.where(is_older, sy, 0)[None], axis=1)
        coupling = xp.where(is_new[None], xp.where(is_new, 1, column)[:, None], coupling)
        rows = self._row_indices
        is_in_group = rows // self.group_size == index
        is_discarded = is_in_group & (rows > row)
        return dataclasses.replace(
            state,
            coupling=xp.where(is_in_group[..., None], coupling[None], state.coupling),
            weights=xp.where(rows == row, 1, xp.where(is_discarded, 0, state.weights)),
            count=state.count + 1,
        )

    def _find_used_groups(self, state: AdaptiveState) -> tuple[Array, Array]:
        """Return the number of groups that have been started, and how many of them H uses."""
        started_count = (state.count + (self.group_size - 1)) // self.group_size
        # An early onset means expensive evaluations, beside which a longer window costs little.
        window = MIN_ONSET_COUNT**2 // self.onset_count
        short_count = np.int32(min(max(window // self.group_size, 2), self.group_count))
        limit = xp.where(state.count < self.onset_count, short_count, np.int32(self.group_count))
        return started_count, xp.minimum(started_count, limit)

    def _take_group(self, state: AdaptiveState, index: Array) -> _Group:
        def take_rows(rows: Array) -> Array:
            groups = rows.reshape(self.group_count, self.group_size, *rows.shape[1:])
            return xp.take_index(groups, index)

        return _Group(
            vector.map_blocks(take_rows, state.s),
            vector.map_blocks(take_rows, state.y),
            xp.take_index(state.coupling, index),
            xp.take_index(state.weights, index),
        )

    def _convert_to_lbfgs(self, state: AdaptiveState) -> tuple[LimitedMemoryBFGS, LBFGSState]:
        """Return the same H as plain L-BFGS, whose pairs are (√w·s, y/√w) for the weights w."""
        started_count, used_count = self._find_used_groups(state)
        stored_count = state.count - (started_count - used_count) * self.group_size
        dtype, positions = state.weights.dtype, self._row_indices.ravel()
        order = (state.count - stored_count + positions) % self.memory
        is_stored = positions < stored_count
        factors = xp.sqrt(state.step_factor * state.weights.ravel()[order])

        def convert_rows(buffer: HistoryBuffer, factors: Array, scales: Vector) -> HistoryBuffer:
            factors = xp.where(is_stored, factors, 0)
            return tuple(
                rows[order].astype(dtype) * factors.reshape(-1, *[1] * scale.ndim) * scale[None]
                for rows, scale in zip(buffer, scales, strict=True)
            )

        s = convert_rows(state.s, factors, state.variable_scales)
        y = convert_rows(
            state.y, 1 / factors, vector.map_blocks(xp.reciprocal, state.variable_scales)
        )
        sy = xp.where(
            positions[:, None] < positions[None], history_buffer.compute_gram_matrix(s, y), 0
        )
        diagonal = vector.scale(state.step_factor * state.initial_weight, state.diagonal)
        return LimitedMemoryBFGS(None, self.memory, "none", dtype), LBFGSState(
            s, y, sy, xp.zeros(self.memory, dtype), diagonal, xp.ones((), dtype), stored_count
        )

    @property
    def _row_indices(self) -> Array:
        return xp.arange(self.memory, dtype=xp.int32).reshape(self.group_count, self.group_size)


def _compute_scaling(state: AdaptiveState, pair: SecantPair) -> tuple[Array, Array]:
    """Return τ and the next c, from b = sᵀBs / sᵀy, the step size that would have been exact.

    c follows a moving geometric mean of c·b. τ is at least 1 + c/10, so H̃ stops growing as the
    steps get too long, and at least c·b, as in Al-Baali (1998). Once c is at its minimum, any
    further decrease applies to τ instead.
    """
    b = pair.sbs / pair.sy
    is_known = b > 0
    b = xp.where(is_known, xp.clip(b, 0.1, 10), 1)
    unclipped = state.step_factor * b**_STEP_FACTOR_RATE
    step_factor = xp.clip(unclipped, _MIN_STEP_FACTOR, 1)
    tau = (1 + step_factor / 10) * xp.minimum(unclipped / step_factor, 1)
    tau = xp.maximum(tau, state.step_factor * b)
    # A bounded step could not use H. Undoing some of the scaling makes the next one easier.
    tau = xp.where(is_known, tau, xp.clip(1 / state.initial_weight, 0.8, 1))
    # A solve that never again leaves the span of its pairs would let the weights overflow.
    can_grow = state.initial_weight < _MAX_WEIGHT
    return xp.where(can_grow, tau, xp.minimum(tau, 1)), step_factor
