"""Trace a function with the primitives that suit the platform on which it will run."""

import functools
from collections.abc import Callable

import jax
from jax import lax

from lbfgs_jax.backend import accelerator_primitives, xp
from lbfgs_jax.backend.accelerator_primitives import RarePolicy


def specialize_for_platform[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Trace `function`, which is written in `xp`, for CPUs and for accelerators.

    The compiler keeps the version for the device that the inputs are on.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        run = functools.partial(function, *args, **kwargs)
        return run() if xp.MASKS_BRANCHES else _dispatch(run)

    return call


def _dispatch[R](run: Callable[[], R]) -> R:
    # Without an accelerator, tracing a second version would only delay the first call.
    if jax.default_backend() == "cpu":
        return run()
    return lax.platform_dependent(cpu=run, default=lambda: trace_for_accelerator(run))


def trace_for_accelerator[R](run: Callable[[], R]) -> R:
    """Call `run` with the primitives of `accelerator_primitives.py`."""
    with xp.use_primitives(accelerator_primitives):
        return accelerator_primitives.run_with_policy(RarePolicy.BRANCH, run)
