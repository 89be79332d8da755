"""A fingerprint of the custom derivative rules in a jaxpr, for derivatives of every order.

A rule is a Python closure, so it is described by the jaxpr that it traces to. That jaxpr may
contain further rules, which determine the next derivative and are described in turn. The recursion
ends at a rule that traces to the same jaxpr as an enclosing one, as happens for `relu`.
"""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from lbfgs_jax.problem.tracing.fingerprint import CUSTOM_DERIVATIVE_PRIMITIVES, compute_fingerprint

_MAX_DEPTH = 6


def compute_rule_fingerprint(jaxpr: Jaxpr) -> Hashable:
    """Describe the rules in `jaxpr`. The result is a unique object if that is not possible."""
    try:
        return _describe_rules(jaxpr, [])
    except Exception:  # A rule may raise anything, and yet be valid if it is never used.
        return object()


def _describe_rules(jaxpr: Jaxpr, enclosing: list[Hashable]) -> tuple[Hashable, ...]:
    descriptions: list[Hashable] = []
    for equation in jaxpr.eqns:
        if equation.primitive.name not in CUSTOM_DERIVATIVE_PRIMITIVES:
            for nested in jaxprs_in_params(equation.params):
                descriptions.extend(_describe_rules(nested, enclosing))
            continue
        if equation.params["symbolic_zeros"]:
            raise NotImplementedError("The rule can differ for each subset of perturbed inputs.")
        derivative = _trace_rule(equation)
        fingerprint = compute_fingerprint(derivative, include_constants=True)
        if fingerprint in enclosing:
            descriptions.append(enclosing.index(fingerprint))
        elif len(enclosing) == _MAX_DEPTH:
            raise RecursionError("Each derivative has a new rule.")
        else:
            nested_rules = _describe_rules(derivative, [*enclosing, fingerprint])
            descriptions.append((fingerprint, nested_rules))
    return tuple(descriptions)


def _trace_rule(equation: JaxprEqn) -> Jaxpr:
    """Trace the JVP or VJP of `equation` with respect to all its floating-point arguments."""
    avals = [atom.aval for atom in equation.invars]
    is_inexact = lambda aval: jnp.issubdtype(aval.dtype, jnp.inexact)
    arguments = range(equation.params["num_consts"], len(avals))
    perturbed = {index: avals[index] for index in arguments if is_inexact(avals[index])}

    def differentiate(operands: list[Any], tangents: dict[int, Any], cotangents: list[Any]) -> Any:
        def evaluate(primals: dict[int, Any]) -> list[Any]:
            inputs = [primals.get(index, operand) for index, operand in enumerate(operands)]
            params = equation.primitive.get_bind_params(equation.params)
            return list(filter(is_inexact, equation.primitive.bind(*inputs, **params)))

        primals = {index: operands[index] for index in perturbed}
        if equation.primitive.name == "custom_jvp_call":
            return jax.jvp(evaluate, (primals,), (tangents,))
        outputs, pull_back = jax.vjp(evaluate, primals)
        return outputs, pull_back(cotangents)

    cotangents = [var.aval for var in equation.outvars if is_inexact(var.aval)]
    with equation.ctx.manager:
        return jax.make_jaxpr(differentiate)(avals, perturbed, cotangents)
