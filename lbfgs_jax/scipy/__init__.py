"""Methods for `scipy.optimize.minimize`, for objectives that JAX cannot trace."""

from lbfgs_jax.scipy.adapter import bfgs, lbfgsb

__all__ = ["bfgs", "lbfgsb"]
