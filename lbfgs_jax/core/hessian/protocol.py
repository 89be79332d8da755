"""The interface between the iteration and a Hessian approximation B, whose inverse is H."""

from typing import Protocol

from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.hessian.secant_pair import SecantPair


class HessianState(Protocol):
    """The arrays of an approximation, as a pytree."""

    @property
    def count(self) -> Array:
        """The number of pairs used since the last restart."""


class QuadraticModel(Protocol):
    """B, prepared for repeated use within one iteration."""

    @property
    def metric(self) -> Vector:
        """A positive diagonal approximation of H."""

    def matvec(self, v: Vector) -> Vector:
        """Return B·v."""

    def compute_inner_products(self, a: Vector, b: Vector) -> tuple[Array, Array, Array]:
        """Return aᵀBa, aᵀBb and bᵀBb."""

    def minimize_subspace(self, gradient: Vector, free: Vector, fixed_step: Vector) -> Vector:
        """Return the d that minimizes gᵀd + ½dᵀBd and equals `fixed_step` where not `free`."""

    def compute_diagonal(self, inverse: bool) -> Vector:
        """Return the diagonal of B or, if `inverse`, of H."""

    def compute_logdet(self) -> Array:
        """Return log |det B|."""


class HessianApproximation[H](Protocol):
    """An update formula. Its methods are pure functions of a state of type `H`."""

    @property
    def is_definite(self) -> bool:
        """Whether H is always positive definite, so that −H·g is a descent direction."""

    @property
    def clipping_tolerance(self) -> float:
        """The largest eᵀ·diag(H)⁻¹·e / |gᵀd| for which a step d clipped by e is acceptable."""

    @property
    def has_cheap_model(self) -> bool:
        """Whether an iteration can afford `build_quadratic_model`."""

    def init_state(self, diagonal: Vector, /) -> H:
        """Return a state with no pairs, in which H is `diagonal`."""

    def convert_state[G: HessianState](
        self, source: HessianApproximation[G], source_state: G, probe: Vector, /
    ) -> H:
        """Return the state that is closest to that of another, positive definite approximation.

        `probe` is a pseudo-random vector, with zeros for the frozen variables.
        """

    def update(self, state: H, pair: SecantPair, /) -> H:
        """Apply the update for `pair`, or skip it if the pair is not usable."""

    def restart(self, state: H, diagonal_scale: Vector, x: Vector, gradient: Vector, /) -> H:
        """Discard the pairs, and set H to a multiple of `diagonal_scale`."""

    def estimate_inverse_diagonal(self, state: H, /) -> Vector:
        """Return a positive estimate of the diagonal of H."""

    def compute_exact_inverse_diagonal(self, state: H, /) -> Vector:
        """Return the diagonal of H."""

    def compute_inverse(self, state: H, /) -> Array:
        """Return H as an n × n matrix, with its rows and columns in block order."""

    def compute_descent(self, state: H, gradient: Vector, /) -> Vector:
        """Return −H·g, for the gradient of the pair that was last passed to `update`."""

    def apply_inverse(self, state: H, v: Vector, active_mask: Vector | None = None, /) -> Vector:
        """Return H·v.

        With `active_mask`, approximate the inverse of B's block for the other variables, as far
        as that costs nothing extra. `v` must then be zero where `active_mask` is true.
        """

    def restore_definiteness(self, state: H, /) -> H:
        """Raise the diagonal of H slightly, if rounding has left it without an inverse B."""

    def build_quadratic_model(self, state: H, /) -> QuadraticModel:
        """Prepare B for products and subspace solves."""

    def build_step_model(self, state: H, /) -> QuadraticModel:
        """Prepare B for a bounded step or, unless `has_cheap_model`, a cheaper substitute."""
