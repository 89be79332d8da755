"""A hashable description of a jaxpr that is equal for any two traces of the same computation.

The fingerprint omits custom derivative rules, which `derivative_rules` describes.
"""

import hashlib
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.core import Atom
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from lbfgs_jax.backend.pytree import is_traced
from lbfgs_jax.problem.tracing.lifting import supports_lifting

CUSTOM_DERIVATIVE_PRIMITIVES = ("custom_jvp_call", "custom_vjp_call")


def iterate_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield the equations of `jaxpr` and of all jaxprs nested in it."""
    pending = [jaxpr]
    while pending:
        for equation in pending.pop().eqns:
            yield equation
            pending.extend(jaxprs_in_params(equation.params))


def compute_fingerprint(jaxpr: Jaxpr, *, include_constants: bool) -> Hashable:
    """Describe `jaxpr` with its variables numbered in order.

    Args:
        jaxpr: The jaxpr.
        include_constants: If false, omit the values that `lifting.collect_constants` returns.

    Returns:
        Nested tuples. They are unhashable if a parameter of an equation is.
    """
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    indices = {var: index for index, var in enumerate(inputs)}

    def describe_atom(atom: Atom) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, describe_value(atom.val) if include_constants else None
        return indices[atom]

    equations = []
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive.name in CUSTOM_DERIVATIVE_PRIMITIVES:
            params = {"call_jaxpr": params["call_jaxpr"], "num_consts": params["num_consts"]}
        include_nested = include_constants or not supports_lifting(equation)
        described = [(name, _describe_param(p, include_nested)) for name, p in params.items()]
        operands = tuple(map(describe_atom, equation.invars))
        # `ctx` holds the settings at the time of tracing, such as `jax_threefry_partitionable`.
        equations.append((equation.primitive, equation.ctx, operands, *described))
        for var in equation.outvars:
            indices[var] = len(indices)
    return (
        tuple(var.aval for var in inputs),
        tuple(map(describe_value, jaxpr.consts)) if include_constants else len(jaxpr.consts),
        tuple(equations),
        tuple(map(describe_atom, jaxpr.outvars)),
    )


def describe_value(value: Any) -> Hashable:
    """Return the bytes of a scalar or a digest of an array. Other values get a unique object."""
    if not isinstance(value, np.ndarray | np.generic | int | float | complex):
        if not isinstance(value, jax.Array) or is_traced(value) or not value.is_fully_addressable:
            return object()
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            with jax.ensure_compile_time_eval():
                value = jax.random.key_data(value)
    array = np.asarray(value)
    return hashlib.sha256(array.tobytes()).digest() if array.ndim else array.tobytes()


def _describe_param(param: Any, include_constants: bool) -> Hashable:
    if isinstance(param, Jaxpr):
        return compute_fingerprint(param, include_constants=include_constants)
    if isinstance(param, tuple):
        return tuple([_describe_param(item, include_constants) for item in param])
    # `==` would equate 0.0 with −0.0, and NaN with nothing.
    return repr(param) if isinstance(param, float) else param
