"""The methods as optax transformations. `lbfgs` and `scale_by_lbfgs` are drop-in replacements."""

from lbfgs_jax.optax.checkpoint import restore_state
from lbfgs_jax.optax.online import online_bfgs, online_lbfgs
from lbfgs_jax.optax.transformations import bfgs, lbfgs, lbfgsb, owlqn, scale_by_lbfgs

__all__ = [
    "bfgs",
    "lbfgs",
    "lbfgsb",
    "online_bfgs",
    "online_lbfgs",
    "owlqn",
    "restore_state",
    "scale_by_lbfgs",
]
