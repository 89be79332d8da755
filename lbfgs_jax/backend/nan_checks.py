"""Exempt the solver's state from `jax.debug_nans` and `jax.debug_infs`.

A healthy state uses NaN and infinity for quantities that have not been measured yet.
"""

import functools
from collections.abc import Callable

import jax


def disable_nan_checks[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Wrap a function that returns a state, so that JAX does not check its computations."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not (jax.debug_nans.value or jax.debug_infs.value):
            return function(*args, **kwargs)
        with jax.debug_nans(False), jax.debug_infs(False):
            return function(*args, **kwargs)

    return call
