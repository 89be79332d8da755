"""A `jit` whose cache holds the executables of a bounded number of objectives.

JAX keeps thousands of executables for each jitted function, at several megabytes per solver. It
releases them with the function, so each objective gets functions of its own, in an LRU cache.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from lbfgs_jax.backend.nan_checks import disable_nan_checks
from lbfgs_jax.problem.objective import Objective

MAX_CACHED_OBJECTIVES = 64


class PerObjectiveJit[**P, R]:
    """A function that is jitted separately for each objective. See `jit_per_objective`."""

    def __init__(self, function: Callable[P, R], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._options = function, options

    @disable_nan_checks
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._get_jitted(args)(*args, **kwargs)

    def lower(self, *args: P.args, **kwargs: P.kwargs) -> jax.stages.Lowered:
        """Lower the function for ahead-of-time compilation."""
        return self._get_jitted(args).lower(*args, **kwargs)

    def bind(self, *bound_args: Any) -> Callable[..., R]:
        """Return the function with its leading arguments fixed, for many calls from Python.

        A call neither flattens `bound_args` nor compares their structure, and their scalars are
        transferred only once. The caller must disable the NaN checks.
        """
        assert not self._options, "The options of `jax.jit` refer to the unbound arguments."
        leaves, structure = jax.tree.flatten(bound_args)
        jitted_functions = _get_jitted_functions(_get_cache_key(bound_args))
        if (jitted := jitted_functions.get((self, structure))) is None:

            def call_function(leaves: list[Any], *args: Any) -> R:
                return self._function(*jax.tree.unflatten(structure, leaves), *args)  # type: ignore[call-arg]

            call_function.__name__ = self._function.__name__
            jitted = jitted_functions[self, structure] = jax.jit(call_function)
        # A NumPy array is mutable, so each call reads it again.
        with jax.core.eval_context():
            leaves = [jax.device_put(leaf) if np.isscalar(leaf) else leaf for leaf in leaves]
        return functools.partial(jitted, leaves)

    def _get_jitted(self, args: tuple[Any, ...]) -> Any:
        jitted_functions = _get_jitted_functions(_get_cache_key(args))
        if self not in jitted_functions:
            # JAX shares its caches between all `jit`s of one function object.
            copy = functools.wraps(self._function)(lambda *a, **k: self._function(*a, **k))
            jitted_functions[self] = jax.jit(copy, **self._options)
        return jitted_functions[self]


def jit_per_objective[**P, R](function: Callable[P, R], **options: Any) -> PerObjectiveJit[P, R]:
    """Return the equivalent of `jax.jit(function, **options)`, with a bounded cache.

    Args:
        function: Its executables are grouped by the first positional argument that is an
            `Objective` or has one as `objective`, or else by the structure of the arguments.
        options: The keyword arguments of `jax.jit`.
    """
    return PerObjectiveJit(function, options)


def _get_cache_key(args: tuple[Any, ...]) -> Hashable:
    for argument in args:
        objective = getattr(argument, "objective", argument)
        if isinstance(objective, Objective):
            traced = objective.traced_function
            return traced.program, traced.output_tree, traced.rule_key
    return jax.tree.structure(args)


@functools.lru_cache(MAX_CACHED_OBJECTIVES)
def _get_jitted_functions(key: Hashable) -> dict[Any, Any]:
    return {}
