"""The state that every transformation keeps between calls, and the secant pair from two calls."""

import jax.numpy as jnp
from jax import Array

from lbfgs_jax.backend import vector
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.core.algorithm import Algorithm
from lbfgs_jax.core.feasible_set.protocol import SearchDirection, compute_hessian_direction
from lbfgs_jax.core.hessian.protocol import HessianState
from lbfgs_jax.core.hessian.secant_pair import SecantPair
from lbfgs_jax.problem.state import FORMAT_VERSION


@pytree_dataclass
class SecantState[H: HessianState]:
    """The Hessian approximation and the last call. As a dataclass, `optax.tree.get` skips it.

    Attributes:
        hessian: The state of the approximation.
        x: The parameters of the last call.
        gradient: The gradient of the last call.
        hessian_direction: B·d for the last direction d, or `None` if d = −H·g.
        curvature: dᵀBd.
        format_version: The format of the whole transformation state, for `restore_state`.
    """

    hessian: H
    x: Vector
    gradient: Vector
    hessian_direction: Vector | None
    curvature: Array
    format_version: Array

    @staticmethod
    def create_empty(algorithm: Algorithm, x: Vector) -> SecantState:
        """Return the state before the first call, for variables like `x`."""
        is_stored = algorithm.stores_hessian_direction
        return SecantState(
            hessian=algorithm.init_hessian(x),
            x=vector.map_blocks(jnp.zeros_like, x),
            gradient=vector.full_like(x, 0),
            hessian_direction=vector.full_like(x, 0) if is_stored else None,
            curvature=jnp.zeros((), vector.get_working_dtype(x)),
            format_version=jnp.int32(FORMAT_VERSION),
        )

    def record_call(
        self, hessian: H, x: Vector, gradient: Vector, search_direction: SearchDirection
    ) -> SecantState[H]:
        """Return the state after a call at `x` that chose `search_direction`."""
        direction, hessian_direction, _ = search_direction
        curvature = vector.dot(direction, compute_hessian_direction(hessian_direction, gradient))
        return SecantState(hessian, x, gradient, hessian_direction, curvature, self.format_version)

    def build_pair(
        self, x: Vector, gradient: Vector, is_first: Array, is_constrained: bool = False
    ) -> tuple[SecantPair, Vector]:
        """Return the pair from the last call to this one, and B·s.

        The caller may have moved x off the search line, as by a projection. So B·s is computed
        for the multiple of d that is nearest to s in the norm of B. If `is_first`, sᵀy is NaN,
        so that the update skips the pair.
        """
        s, y = vector.subtract(x, self.x), vector.subtract(gradient, self.gradient)
        hessian_direction = compute_hessian_direction(self.hessian_direction, self.gradient)
        sbd = vector.dot(s, hessian_direction)
        step_size = sbd / self.curvature
        sy = jnp.where(is_first, jnp.nan, vector.dot(s, y))
        pair = SecantPair(s, y, sy, step_size * sbd, gradient, is_constrained=is_constrained)
        return pair, vector.scale(step_size, hessian_direction)
