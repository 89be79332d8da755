"""The constraints that are active at a solution, which then act as equalities."""

import functools

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.problem.resolved_options import ResolvedOptions
from lbfgs_jax.problem.state import State


@pytree_dataclass
class ActiveSet:
    """The variables that are fixed at a solution. No variable is in two of the masks.

    Attributes:
        frozen: The mask of the variables that the caller froze.
        at_lower: The mask of the variables on their lower bound.
        at_upper: The mask of the variables on their upper bound.
        at_zero: The mask of the variables that an L1 penalty has set to zero.
        signs: The signs of the variables, which determine the gradient of an L1 penalty.
    """

    frozen: Vector
    at_lower: Vector
    at_upper: Vector
    at_zero: Vector
    signs: Vector

    @staticmethod
    def from_solution(options: ResolvedOptions, state: State) -> ActiveSet:
        """Classify the variables of `state` by the constraints in `options`."""
        point = state.point
        # With general constraints, the multiplier of a bound takes the place of the gradient.
        gradient = (state.constraint_count and state.iteration.multipliers[1:]) or point.gradient

        def classify_block(
            x: Array, gradient: Array, lower: Array, upper: Array, weights: Array, frozen: Array
        ) -> tuple[Array, ...]:
            signs = xp.sign(x).astype(gradient.dtype)
            # If lower == upper, the sign of the gradient selects the active bound.
            at_lower = (x <= lower) & ((x < upper) | (gradient + weights * signs >= 0))
            at_upper = (x >= upper) & ~at_lower
            at_zero = (x == 0) & (weights > 0) & ~at_lower & ~at_upper
            return frozen, at_lower, at_upper, at_zero, signs

        blocks = zip(point.x, gradient, *options.pack_constraints(), strict=True)
        return ActiveSet(*zip(*(classify_block(*block) for block in blocks), strict=True))

    @property
    def free(self) -> Vector:
        """The mask of the variables that are not fixed."""
        fixed_masks = self.frozen, self.at_lower, self.at_upper, self.at_zero
        return vector.map_blocks(
            lambda *masks: ~functools.reduce(xp.logical_or, masks), *fixed_masks
        )

    def mask_fixed(self, v: Vector, fill_value: float = 0) -> Vector:
        """Return `v` with `fill_value` for each fixed variable."""
        return vector.map_blocks(lambda free, v: xp.where(free, v, fill_value), self.free, v)

    def substitute_fixed(self, x: Vector, lower: Vector, upper: Vector, x0: Vector) -> Vector:
        """Return `x` with each fixed variable taken from its bound or, if frozen, from `x0`."""
        for mask, source in (self.at_lower, lower), (self.at_upper, upper), (self.frozen, x0):
            x = vector.map_blocks(xp.where, mask, source, x)
        return x
