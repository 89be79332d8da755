"""Lambda lifting: turn the constants of a jaxpr, at any depth, into inputs.

A constant is a scalar literal, or an array that a nested jaxpr (an inner `jit`) closes over.
`collect_constants` and `lift_constants` visit them in the same order.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import Atom
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.extend.core.primitives import closed_call_p

# The primitives whose calling convention `_pass_operands` knows.
_LIFTABLE_PRIMITIVES = frozenset(
    ("cond", "custom_jvp_call", "custom_vjp_call", "jit", "remat2", "scan", "while")
) | {closed_call_p.name}
_PER_OPERAND_JIT_PARAMS = ("in_shardings", "in_layouts", "donated_invars")


class Constant(NamedTuple):
    """One occurrence of a constant.

    Attributes:
        value: Its value.
        aval: Its type in the jaxpr.
        is_literal: Whether it is a scalar literal, as opposed to a closed-over array.
    """

    value: Any
    aval: Any
    is_literal: bool

    @property
    def is_liftable(self) -> bool:
        """Whether `value` has the type `aval` when it is passed to `jit`."""
        is_array_type = isinstance(self.aval, jax.core.ShapedArray)
        return is_array_type and jax.typeof(self.value) == self.aval


def supports_lifting(equation: JaxprEqn) -> bool:
    """Return whether inputs can be added to the jaxprs in the parameters of `equation`."""
    return equation.primitive.name in _LIFTABLE_PRIMITIVES


def collect_constants(jaxpr: Jaxpr) -> list[Constant]:
    """Return the constants of `jaxpr` and of the nested jaxprs that support lifting."""
    constants = []

    def collect_literals(atoms: Iterable[Atom]) -> None:
        constants.extend([Constant(a.val, a.aval, True) for a in atoms if isinstance(a, Literal)])

    def visit(jaxpr: Jaxpr) -> None:
        for var, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            constants.append(Constant(value, var.aval, False))
        for equation in jaxpr.eqns:
            collect_literals(equation.invars)
            if supports_lifting(equation):
                for nested in jaxprs_in_params(equation.params):
                    visit(nested)
        collect_literals(jaxpr.outvars)

    visit(jaxpr)
    return constants


def lift_constants(jaxpr: Jaxpr, input_indices: Sequence[int | None]) -> Jaxpr:
    """Return `jaxpr` with new leading inputs in place of some of its constants.

    Args:
        jaxpr: The jaxpr.
        input_indices: For each item of `collect_constants(jaxpr)`, the index of the new input
            that replaces it, or `None` to keep it.
    """
    lifted, inputs = _replace_constants(jaxpr, iter(input_indices))
    return _prepend_inputs(lifted, [inputs[index] for index in range(len(inputs))])


def _replace_constants(
    jaxpr: Jaxpr, input_indices: Iterator[int | None]
) -> tuple[Jaxpr, dict[int, Var]]:
    """Return `jaxpr` with free variables in place of constants, and those by input index."""
    inputs: dict[int, Var] = {}

    def get_input(index: int, aval: Any) -> Var:
        return inputs.setdefault(index, Var(aval))

    replacements: dict[Atom, Var] = {}
    kept_constants = {}
    for var, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        if (index := next(input_indices)) is None:
            kept_constants[var] = value
        else:
            replacements[var] = get_input(index, var.aval)

    def replace_atom(atom: Atom) -> Atom:
        if not isinstance(atom, Literal):
            return replacements.get(atom, atom)
        index = next(input_indices)
        return atom if index is None else get_input(index, atom.aval)

    equations = []
    for equation in jaxpr.eqns:
        equation = equation.replace(invars=list(map(replace_atom, equation.invars)))
        if supports_lifting(equation):
            nested = [
                _replace_constants(body, input_indices)
                for body in jaxprs_in_params(equation.params)
            ]
            avals = {index: var.aval for _, free in nested for index, var in free.items()}
            if avals:
                bodies = [
                    _prepend_inputs(body, [free.get(i, Var(aval)) for i, aval in avals.items()])
                    for body, free in nested
                ]
                operands = [get_input(index, aval) for index, aval in avals.items()]
                equation = _pass_operands(equation, bodies, operands)
        equations.append(equation)
    replaced = jaxpr.replace(
        constvars=list(kept_constants),
        consts=list(kept_constants.values()),
        eqns=equations,
        outvars=list(map(replace_atom, jaxpr.outvars)),
        debug_info=jaxpr.debug_info,
    )
    return replaced, inputs


def _prepend_inputs(jaxpr: Jaxpr, inputs: list[Var]) -> Jaxpr:
    return jaxpr.replace(invars=[*inputs, *jaxpr.invars])


def _pass_operands(equation: JaxprEqn, bodies: list[Jaxpr], operands: list[Var]) -> JaxprEqn:
    """Return `equation` with `bodies` as its jaxprs, and `operands` as their leading inputs."""
    params, count = dict(equation.params), len(operands)
    invars = [*operands, *equation.invars]
    if equation.primitive.name == "cond":
        params["branches"] = tuple(bodies)
        invars = [equation.invars[0], *operands, *equation.invars[1:]]
    else:
        names = [name for name, param in params.items() if isinstance(param, Jaxpr)]
        params.update(zip(names, bodies, strict=True))
    match equation.primitive.name:
        case "custom_jvp_call":
            params["num_consts"] += count
        case "custom_vjp_call":
            params["num_consts"] += count
            params["out_trees"] = functools.partial(_shift_residuals, params["out_trees"], count)
        case "jit":
            for name, default in _get_default_jit_params().items():
                params[name] = default * count + params[name]
        case "remat2" if isinstance(params["prevent_cse"], tuple):
            params["prevent_cse"] = (False,) * count + params["prevent_cse"]
        case "scan":
            return _retrace_scan(equation.replace(invars=invars, params=params), count)
        case "while":
            split = count + params["cond_nconsts"]
            invars[split:split] = operands
            params["cond_nconsts"] += count
            params["body_nconsts"] += count
    return equation.replace(invars=invars, params=params)


def _shift_residuals(get_output_trees: Callable[[], Any], count: int) -> Any:
    """Add `count` to the operand index of each `custom_vjp` residual that is an input."""
    output_tree, residual_tree, indices = get_output_trees()
    return output_tree, residual_tree, [None if i is None else i + count for i in indices]


@functools.cache
def _get_default_jit_params() -> dict[str, tuple[Any]]:
    """Return the parameters that `jit` gives to one operand without a sharding or layout."""
    (equation,) = jax.make_jaxpr(lambda x: jax.jit(jax.lax.neg)(x))(0.0).eqns
    return {name: equation.params[name] for name in _PER_OPERAND_JIT_PARAMS}


def _retrace_scan(equation: JaxprEqn, added_count: int) -> JaxprEqn:
    """Rebuild a scan through `lax.scan`, as JAX has no public constructor for its parameters."""
    params, body = equation.params, equation.params["jaxpr"]
    constant_count, carry_count, _ = map(len, params["ft_in"].unpack())
    carry_start = added_count + constant_count
    carry_end = carry_start + carry_count

    def run_scan(*operands: Any) -> list[Any]:
        def run_body(carry: list[Any], xs: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
            outputs = jax.core.eval_jaxpr(body, body.consts, *operands[:carry_start], *carry, *xs)
            return outputs[:carry_count], outputs[carry_count:]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        initial = list(operands[carry_start:carry_end])
        carry, ys = jax.lax.scan(run_body, initial, operands[carry_end:], **options)
        return [*carry, *ys]

    with equation.ctx.manager:
        avals = [atom.aval for atom in equation.invars]
        call_jaxpr = jax.make_jaxpr(run_scan)(*avals)
    return equation.replace(primitive=closed_call_p, params={"call_jaxpr": call_jaxpr})
