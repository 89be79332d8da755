"""The four parts of a method, and the operations of one iteration that combine them.

`iteration.py` chains these operations into a solve. The optax transformations chain the same
ones, but take each secant pair from the parameters that their caller passes.
"""

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.control_flow import select
from lbfgs_jax.backend.pytree import PyTree, pytree_dataclass, static_field
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core.feasible_set.protocol import FeasibleSet, SearchDirection
from lbfgs_jax.core.hessian.protocol import HessianApproximation, HessianState
from lbfgs_jax.core.hessian.secant_pair import SecantPair, damp_pair
from lbfgs_jax.core.line_search.bracket import LineSearch
from lbfgs_jax.core.line_search.protocol import StepStrategy
from lbfgs_jax.core.line_search.state import Point
from lbfgs_jax.core.random_vector import generate_random_vector
from lbfgs_jax.core.state import Counts
from lbfgs_jax.core.termination.protocol import Termination


@pytree_dataclass
class Algorithm[H: HessianState, S, T]:
    """A method, configured for one problem.

    Attributes:
        hessian: The Hessian approximation.
        feasible_set: The bounds, L1 penalty and frozen variables.
        termination: The test for success.
        budget: The maximum numbers of iterations and evaluations.
        x_scale: The caller's typical magnitudes of the variables.
        is_valid: Whether the traced options, which could not be checked earlier, are valid.
        step_strategy: The line search or trust region.
        damping: Whether to damp a pair of low curvature instead of skipping it.
        eps: The machine epsilon of the variables or of the value, whichever is larger.
    """

    hessian: HessianApproximation[H]
    feasible_set: FeasibleSet
    termination: Termination[T]
    budget: Counts
    x_scale: Vector | None
    is_valid: Array
    step_strategy: StepStrategy[S] = static_field()
    damping: bool = static_field()
    eps: float = static_field()

    @property
    def line_search(self) -> LineSearch:
        return self.step_strategy.get_line_search()

    @property
    def stores_hessian_direction(self) -> bool:
        """Whether a search direction can differ from −H·g, so that B·d must be stored."""
        return self.feasible_set.is_constrained or self.step_strategy.restricts_step

    def build_point(
        self,
        x: Vector,
        value: Array,
        gradient: Vector,
        aux: PyTree,
        gradient_error: Vector | None = None,
    ) -> Point:
        """Convert an evaluation of the smooth objective into a point of the feasible set."""
        value = self.feasible_set.add_penalty(x, value)
        return Point(x, value, self.feasible_set.mask_gradient(x, gradient), aux, gradient_error)

    def init_hessian(self, x: Vector) -> H:
        """Return an approximation with no pairs."""
        return self.hessian.init_state(self.compute_initial_scale(x))

    def convert_hessian[G: HessianState](
        self, source: HessianApproximation[G], source_state: G
    ) -> H:
        """Return an approximation with the curvature that another kind has learned."""
        diagonal = source.estimate_inverse_diagonal(source_state)
        probe = self.feasible_set.mask_frozen(generate_random_vector(diagonal, xp.int32(0)))
        return self.hessian.convert_state(source, source_state, probe)

    def update_hessian(
        self, hessian_state: H, pair: SecantPair, hessian_step: Vector, should_damp: Array
    ) -> H:
        """Apply `pair`, whose B·s is `hessian_step`.

        `should_damp` says that the search did not ensure the curvature condition. That cannot
        happen with a Wolfe search and no constraints, so such a program has no damping code.
        """
        may_lack_curvature = (
            self.feasible_set.is_constrained or not self.line_search.guarantees_curvature
        )
        if self.damping and may_lack_curvature:
            pair = damp_pair(pair, hessian_step, should_damp)
        return self.hessian.update(hessian_state, pair)

    def restart_hessian(
        self, hessian_state: H, x: Vector, gradient: Vector, failure_count: Array
    ) -> H:
        """Discard the pairs and, after more than one failure in a row, the learned diagonal."""
        learned_scale = self.hessian.estimate_inverse_diagonal(hessian_state)
        diagonal_scale = select(failure_count > 1, self.compute_initial_scale(x), learned_scale)
        gradient = self.feasible_set.project_gradient(x, gradient)
        return self.hessian.restart(hessian_state, diagonal_scale, x, gradient)

    def compute_direction(
        self, strategy_state: S, hessian_state: H, x: Vector, gradient: Vector
    ) -> SearchDirection:
        """Return the next search direction from `x`."""
        search_direction = self.step_strategy.compute_direction(
            strategy_state,
            self.feasible_set,
            self.hessian,
            hessian_state,
            x,
            gradient,
            self.x_scale,
        )
        # Pairs from a warm start may couple variables that are frozen now.
        return search_direction._replace(
            direction=self.feasible_set.mask_frozen(search_direction.direction)
        )

    def compute_initial_scale(self, x: Vector) -> Vector:
        """Return the diagonal of H, up to a factor, before any pair is known."""
        if self.x_scale is None:
            return vector.full_like(x, 1)
        return vector.map_blocks(xp.square, self.x_scale)
