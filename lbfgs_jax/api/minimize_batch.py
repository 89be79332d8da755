"""`minimize_batch`: many independent solves in one call."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lbfgs_jax.api import batch_axes
from lbfgs_jax.api.minimize import minimize
from lbfgs_jax.api.result import Result
from lbfgs_jax.backend.pytree import PyTree, is_traced
from lbfgs_jax.core.status import ConvergenceWarning, Status, is_failure
from lbfgs_jax.problem.array_likes import convert_array_likes
from lbfgs_jax.problem.method_selection import use_batch_size
from lbfgs_jax.problem.narrowing import validate_narrowing
from lbfgs_jax.problem.user_warnings import warn_caller
from lbfgs_jax.problem.variables import build_layout


def minimize_batch(
    fun: Callable[..., Any], x0s: PyTree, args: Any = (), *, in_axes: Any = 0, **options: Any
) -> Result:
    """Solve a batch of independent problems, as `jax.vmap(minimize)` does.

    Outside `jit`, the batch is distributed over all CPU cores or local devices. On a CPU, Ctrl-C
    then returns the finished problems, and the others have the status `INTERRUPTED`.

    >>> centers = np.array([1.0, 2.0, 3.0])
    >>> result = minimize_batch(lambda x, c: (x - c) ** 2, [0.0, 0.0, 0.0], centers)
    >>> print(np.round(np.asarray(result.x), 3))
    [1. 2. 3.]

    Args:
        fun: The objective of one problem, `fun(x, *args)`.
        x0s: The initial points. Axis 0 of each array is the batch axis.
        args: The extra arguments of `fun`.
        in_axes: The batch axes of `args`, as in `jax.vmap`, with `None` for data that all problems
            share. Scalars and non-array leaves are always shared.
        **options: The options of `minimize`. An array in `bounds`, `l1`, `frozen` or `x_scale` is
            shared, unless it has a leading batch axis. So is a limit, a matrix or an argument of
            one of the `constraints`.

    Returns:
        A `Result` whose arrays have a leading batch axis. `result[index]` selects problems.

    Raises:
        ValueError: The batch axes of `x0s`, `args` and `options` are missing, ambiguous or of
            different lengths.
        MemoryError: Outside `jit`, the result does not fit in memory.

    Warns:
        ConvergenceWarning: A solve failed. There is no warning under `jit`.
    """
    x0s = convert_array_likes(_convert_number_list(x0s))
    args = args if type(args) is tuple else (args,)
    batch_size = batch_axes.get_batch_size(x0s)
    if batch_size:
        build_layout(x0s)  # Validate the dtypes before `vmap` canonicalizes them.
    axes = [0 if np.ndim(leaf) else None for leaf in jax.tree.leaves(x0s)]
    args, argument_axes = _resolve_arguments(args, in_axes, batch_size)
    axes += argument_axes
    for name in sorted(options):  # JAX flattens a dict in sorted order.
        options[name], option_axes = batch_axes.resolve_option(name, options[name], x0s, batch_size)
        axes += option_axes
    leaves, structure = jax.tree.flatten((x0s, args, options))
    leaves_and_axes = list(zip(leaves, axes, strict=True))

    def solve_problem(*problem_leaves: Any) -> Result:
        remaining = iter(problem_leaves)
        merged = [leaf if axis is None else next(remaining) for leaf, axis in leaves_and_axes]
        x0, args, options = jax.tree.unflatten(structure, merged)
        with use_batch_size(batch_size):
            return minimize(fun, x0, args, **options)

    batched_leaves = [leaf for leaf, axis in leaves_and_axes if axis is not None]
    result = jax.vmap(solve_problem, [axis for axis in axes if axis is not None])(*batched_leaves)
    if not is_traced(result.status) and result.status.is_fully_addressable:
        _warn_on_failures(np.asarray(result.status))
    return result


def _resolve_arguments(
    args: tuple[Any, ...], in_axes: Any, batch_size: int
) -> tuple[tuple[Any, ...], list[int | None]]:
    """Return `args` with each batched array-like as an array, and the batch axis of each leaf."""
    arrays = convert_array_likes(args)
    axes = batch_axes.resolve_argument_axes(arrays, in_axes, batch_size)
    leaves, structure = jax.tree.flatten(args)
    triples = zip(leaves, jax.tree.leaves(arrays), axes, strict=True)
    leaves = [leaf if axis is None else array for leaf, array, axis in triples]
    args = jax.tree.unflatten(structure, leaves)
    # `vmap` narrows the batched arrays before `minimize` can check them.
    batched_ids = {id(leaf) for leaf, axis in zip(leaves, axes, strict=True) if axis is not None}
    validate_narrowing("args", args, lambda leaf: id(leaf) in batched_ids)
    return args, axes


def _convert_number_list(x0s: PyTree) -> PyTree:
    """Convert nested lists of numbers to one array, and return any other pytree unchanged."""
    is_number_list = type(x0s) is list and all(map(np.isscalar, jax.tree.leaves(x0s)))
    return jnp.array(x0s) if is_number_list else x0s


def _warn_on_failures(statuses: np.ndarray) -> None:
    failed_indices = np.flatnonzero(is_failure(statuses))
    if failed_indices.size:
        index = failed_indices[0]
        status = Status(statuses[index])
        warn_caller(
            f"{failed_indices.size:,} of {statuses.size:,} solves failed; see result.status. The "
            f"first is at index {index}, with {status.name}: {status.message}",
            ConvergenceWarning,
        )
