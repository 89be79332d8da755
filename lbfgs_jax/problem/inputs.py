"""Everything that an executor needs to run one solve."""

from typing import Any

from lbfgs_jax.backend.pytree import pytree_dataclass, static_field
from lbfgs_jax.problem.objective import Objective
from lbfgs_jax.problem.resolved_options import ResolvedOptions
from lbfgs_jax.problem.state import State


@pytree_dataclass
class SolveInputs[F: Objective | None]:
    """The caller's pytrees, options and objective, validated and ready for `jit`.

    Attributes:
        options: The options, matched to the layout of `x0`.
        objective: The traced objective, or `None` if the caller makes the evaluations.
        variables: The leaves of `x0` that are optimized.
        fixed_leaves: The other arrays of `x0`.
        warm_start: The state whose curvature the solve starts with.
        sign: 1 to minimize, or −1 to maximize.
    """

    options: ResolvedOptions
    objective: F
    variables: list[Any]
    fixed_leaves: list[Any]
    warm_start: State | None = None
    sign: int = static_field(default=1)
