"""Reject a Python integer in `x0` that may have been meant as a variable, as in `{"b": 0}`."""

from collections.abc import Callable
from typing import Any

import jax

from lbfgs_jax.backend.pytree import PyTree
from lbfgs_jax.problem.layout import Layout
from lbfgs_jax.problem.tracing.traced_function import Trace


def validate_integer_leaves(
    compute_value: Callable[[PyTree], Any], layout: Layout, fixed_leaves: list[Any]
) -> None:
    """Trace `compute_value(x)` with a float in place of each of `layout.integer_indices`.

    A size, an index or a flag makes that trace fail or has no derivative, and is accepted.

    Raises:
        TypeError: If the value has a derivative with respect to one of the integers.
    """
    for index in layout.integer_indices:
        if _has_derivative(compute_value, layout, fixed_leaves, index):
            path = layout.get_leaf_path(index)
            raise TypeError(
                f"x0{path} is an integer, so it would not be optimized, but fun uses it like a "
                "float. To optimize it, write it as a float (0.0 for 0). To keep it fixed, set "
                f"frozen{path} to True, or move it to args."
            )


def _has_derivative(
    compute_value: Callable[[PyTree], Any], layout: Layout, fixed_leaves: list[Any], index: int
) -> bool:
    def evaluate(number: Any, variables: list[Any]) -> Any:
        leaves, structure = jax.tree.flatten(layout.build_tree(variables, fixed_leaves))
        leaves[index] = number
        return compute_value(jax.tree.unflatten(structure, leaves))

    try:
        trace = Trace.from_function(evaluate, 0.0, layout.shapes)
    except Exception:  # `fun` traces with the integer, so it is the float that it rejects.
        return False

    def compute_tangent(tangent: Any, number: Any, variables: list[Any]) -> Any:
        return jax.jvp(lambda number: trace(number, variables), (number,), (tangent,))[1]

    try:
        return Trace.from_function(compute_tangent, 0.0, 0.0, layout.shapes).depends_on_input(0)
    except Exception:  # With `value_and_grad=True`, JAX need not be able to differentiate `fun`.
        return trace.depends_on_input(0)
