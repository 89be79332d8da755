"""Hessian approximations for online updates, with Mokhtari and Ribeiro's regularization or without.

Their regularized BFGS (RES, 2014) keeps B ⪰ δI by the update B₊ = BFGS(B, s, y − δs) + δI.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.scipy.sparse.linalg import cg

from lbfgs_jax.backend import vector
from lbfgs_jax.backend.control_flow import apply_if
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.core.hessian.dense import DenseApproximation, DenseState
from lbfgs_jax.core.hessian.lbfgs import LBFGSState
from lbfgs_jax.core.hessian.protocol import HessianApproximation
from lbfgs_jax.core.hessian.secant_pair import SecantPair

_MAX_CG_ITERATIONS = 50


@dataclasses.dataclass(frozen=True)
class OnlineApproximation[H]:
    """An approximation without regularization. The subclasses add it.

    Attributes:
        hessian: The underlying approximation.
        min_curvature: δ, which this class ignores.
    """

    hessian: HessianApproximation[H]
    min_curvature: float | Array

    def update(self, state: H, pair: SecantPair) -> H:
        """Apply `pair`, so that B₊s = y."""
        return self.hessian.update(state, pair)

    def apply_inverse(self, state: H, v: Vector) -> Vector:
        """Return B⁻¹·v."""
        return self.hessian.apply_inverse(state, v)


@dataclasses.dataclass(frozen=True)
class RegularizedDense[M](OnlineApproximation[DenseState[M]]):
    """The published update, which adds δI to the matrix in O(n³)."""

    hessian: DenseApproximation[M]

    def update(self, state: DenseState[M], pair: SecantPair) -> DenseState[M]:
        def add_identity(state: DenseState[M]) -> DenseState[M]:
            b = self.hessian.compute_hessian(state.matrix)
            b += self.min_curvature * jnp.eye(len(b), dtype=b.dtype)
            return dataclasses.replace(state, matrix=self.hessian.convert_hessian(b))

        updated = self.hessian.update(state, _subtract_curvature(pair, self.min_curvature))
        return apply_if(updated.count > state.count, add_identity, updated)


class RegularizedLimitedMemory(OnlineApproximation[LBFGSState]):
    """Stored pairs cannot represent the term δI, so they represent C = B − δI."""

    def update(self, state: LBFGSState, pair: SecantPair) -> LBFGSState:
        return self.hessian.update(state, _subtract_curvature(pair, self.min_curvature))

    def apply_inverse(self, state: LBFGSState, v: Vector) -> Vector:
        """Solve (I + δC⁻¹)·u = C⁻¹·v for u = B⁻¹·v, by conjugate gradients."""

        def apply_operator(u: Vector) -> Vector:
            return vector.add_scaled(u, self.min_curvature, self.hessian.apply_inverse(state, u))

        right_side = self.hessian.apply_inverse(state, v)
        return cg(apply_operator, right_side, maxiter=_MAX_CG_ITERATIONS)[0]


def _subtract_curvature(pair: SecantPair, curvature: float | Array) -> SecantPair:
    """Return the pair (s, y − δs) for δ = `curvature`."""
    y = vector.map_blocks(lambda y, s: y - curvature * s, pair.y, pair.s)
    return dataclasses.replace(pair, y=y, sy=vector.dot(pair.s, y))
