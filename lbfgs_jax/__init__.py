"""L-BFGS and its quasi-Newton family, native to JAX."""

from lbfgs_jax.api.laplace import Laplace, laplace
from lbfgs_jax.api.minimize import maximize, minimize
from lbfgs_jax.api.minimize_batch import minimize_batch
from lbfgs_jax.api.operator import Operator, compact_hessian
from lbfgs_jax.api.result import Result
from lbfgs_jax.api.solver import Solver
from lbfgs_jax.core.line_search.backtracking import Backtracking
from lbfgs_jax.core.line_search.trust_region import TrustRegion
from lbfgs_jax.core.line_search.zoom import Exact, Zoom
from lbfgs_jax.core.status import ConvergenceWarning, Status
from lbfgs_jax.methods import BFGS, DFP, LBFGS, SR1, Broyden
from lbfgs_jax.monitoring.callback import Iterate
from lbfgs_jax.monitoring.trace import Trace
from lbfgs_jax.problem.bounds import Bounds
from lbfgs_jax.problem.constraints import LinearConstraint, NonlinearConstraint
from lbfgs_jax.problem.state import State

__all__ = [
    "BFGS",
    "DFP",
    "LBFGS",
    "SR1",
    "Backtracking",
    "Bounds",
    "Broyden",
    "ConvergenceWarning",
    "Exact",
    "Iterate",
    "Laplace",
    "LinearConstraint",
    "NonlinearConstraint",
    "Operator",
    "Result",
    "Solver",
    "State",
    "Status",
    "Trace",
    "TrustRegion",
    "Zoom",
    "compact_hessian",
    "laplace",
    "maximize",
    "minimize",
    "minimize_batch",
]
