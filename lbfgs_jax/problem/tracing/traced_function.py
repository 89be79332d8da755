"""A traced function that compares equal to any other trace of the same computation.

`jax.jit` caches by function identity. That recompiles for every new lambda, and returns a stale
result when a function reads a global that has changed. A `TracedFunction` is traced on every call
and cached by its fingerprint. Its pytree leaves are the arrays that it closes over, and the
scalars that have differed between traces.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var

from lbfgs_jax.backend.manual_axes import get_varying_axes
from lbfgs_jax.backend.pytree import PyTree, pytree_dataclass, static_field
from lbfgs_jax.problem.partition import HashableWrapper, StaticTree, partition_tree
from lbfgs_jax.problem.tracing.cost import UNKNOWN_COST_PRIMITIVES, estimate_cost
from lbfgs_jax.problem.tracing.derivative_rules import compute_rule_fingerprint
from lbfgs_jax.problem.tracing.fingerprint import (
    CUSTOM_DERIVATIVE_PRIMITIVES,
    compute_fingerprint,
    iterate_equations,
)
from lbfgs_jax.problem.tracing.lifting import collect_constants, lift_constants
from lbfgs_jax.problem.tracing.refs import snapshot_refs
from lbfgs_jax.problem.tracing.specialization import select_specialization


@dataclasses.dataclass(frozen=True)
class Trace:
    """The result of tracing a function, before it is fingerprinted.

    Attributes:
        jaxpr: The jaxpr, with the arrays that it closes over.
        output_tree: The structure and the non-array leaves of the output.
    """

    jaxpr: Jaxpr
    output_tree: StaticTree

    @staticmethod
    def from_function(function: Callable[..., PyTree], *inputs: PyTree) -> Trace:
        """Trace `function` on `inputs`, whose leaves are arrays or `ShapeDtypeStruct`s."""
        output_trees = []

        def compute_output_arrays(*arguments: PyTree) -> list[Any]:
            arrays, output_tree = partition_tree(function(*arguments))
            output_trees.append(output_tree)
            return arrays

        jaxpr = jax.make_jaxpr(compute_output_arrays)(*inputs)
        return Trace(snapshot_refs(jaxpr), output_trees[0])

    def __call__(self, *inputs: PyTree) -> PyTree:
        """Evaluate the jaxpr on `inputs`, which must have the shapes that were traced."""
        arrays = jax.core.eval_jaxpr(self.jaxpr, self.jaxpr.consts, *jax.tree.leaves(inputs))
        return self.output_tree.fill(arrays)

    @functools.cached_property
    def primitive_names(self) -> set[str]:
        """The names of the primitives at any depth."""
        return {equation.primitive.name for equation in iterate_equations(self.jaxpr)}

    @property
    def has_custom_derivatives(self) -> bool:
        """Whether the jaxpr has a `custom_jvp` or `custom_vjp` rule."""
        return not self.primitive_names.isdisjoint(CUSTOM_DERIVATIVE_PRIMITIVES)

    def depends_on_input(self, leaf_index: int) -> bool:
        """Return whether a chain of equations leads from an input leaf to an output."""
        dependents = {self.jaxpr.invars[leaf_index]}
        is_dependent = lambda atom: isinstance(atom, Var) and atom in dependents
        for equation in self.jaxpr.eqns:
            if any(map(is_dependent, equation.invars)):
                dependents.update(equation.outvars)
        return any(map(is_dependent, self.jaxpr.outvars))


class _LazyJaxpr:
    """A jaxpr whose constants are lifted on first use, so that a cache hit skips the rewrite."""

    def __init__(self, jaxpr: Jaxpr, input_indices: list[int | None]) -> None:
        is_lifted = all(index is None for index in input_indices)
        self._state = jaxpr, None if is_lifted else input_indices

    @property
    def current(self) -> Jaxpr:
        """The jaxpr before or after lifting, for properties that lifting does not change."""
        return self._state[0]

    @functools.cached_property
    def cost(self) -> float:
        """The estimated number of elementwise operations in one evaluation."""
        return estimate_cost(self.current)

    def lift(self) -> Jaxpr:
        """Return the lifted jaxpr, and release the original with the arrays that it references."""
        jaxpr, input_indices = self._state
        if input_indices is not None:
            self._state = lift_constants(jaxpr, input_indices), None
        return self.current


@pytree_dataclass
class TracedFunction:
    """A function whose static fields compare equal only if it computes the same outputs.

    Its derivatives are equal too if it has no custom rule, or after `include_rules_in_key`.

    Attributes:
        constants: The leading inputs of the jaxpr: lifted constants and closed-over arrays.
        program: The jaxpr, compared by its fingerprint.
        output_tree: The structure and the non-array leaves of the output.
        is_cost_known: Whether `cost` accounts for every equation.
        has_unkeyed_rules: Whether the jaxpr has custom derivative rules that the key omits.
        rule_key: The fingerprint of the rules, if it has been computed.
    """

    constants: list[Any]
    program: HashableWrapper = static_field()
    output_tree: StaticTree = static_field()
    is_cost_known: bool = static_field()
    has_unkeyed_rules: bool = static_field()
    rule_key: HashableWrapper | None = static_field(default=None)

    @staticmethod
    def from_trace(trace: Trace) -> TracedFunction:
        """Fingerprint `trace`, and select the constants that become pytree leaves."""
        # JAX's cache retains the jaxpr, which therefore must not reference the caller's arrays.
        jaxpr = trace.jaxpr.replace(consts=[])
        _copy_array_literals(jaxpr)
        constants = collect_constants(jaxpr)
        structure = compute_fingerprint(jaxpr, include_constants=False)
        key, is_lifted = select_specialization(structure, constants)

        lifted_values: list[Any] = []
        input_indices: list[int | None] = [None] * len(constants)
        indices_by_identity: dict[Any, int] = {}
        for position, constant in enumerate(constants):
            if is_lifted[position]:
                # An array is passed once, however many equations use it.
                identity = (position,) if constant.is_literal else id(constant.value)
                index = indices_by_identity.setdefault(identity, len(lifted_values))
                input_indices[position] = index
                if index == len(lifted_values):
                    lifted_values.append(constant.value)
        return TracedFunction(
            constants=[*lifted_values, *map(_detach_constant, trace.jaxpr.consts)],
            program=HashableWrapper(_LazyJaxpr(jaxpr, input_indices), (key, *input_indices)),
            output_tree=trace.output_tree,
            is_cost_known=trace.primitive_names.isdisjoint(UNKNOWN_COST_PRIMITIVES),
            has_unkeyed_rules=trace.has_custom_derivatives,
        )

    def __call__(self, *inputs: PyTree) -> PyTree:
        """Evaluate the jaxpr on `inputs`, which must have the shapes that were traced."""
        jaxpr = self.program.value.lift()
        arrays = jax.core.eval_jaxpr(jaxpr, [], *self.constants, *jax.tree.leaves(inputs))
        return self.output_tree.fill(arrays)

    def __deepcopy__(self, memo: dict[int, Any]) -> TracedFunction:
        # A jaxpr cannot be copied, and it is immutable.
        return dataclasses.replace(self, constants=copy.deepcopy(self.constants, memo))

    def include_rules_in_key(self) -> TracedFunction:
        """Return a copy that compares equal only to functions with the same derivatives."""
        if not self.has_unkeyed_rules:
            return self
        rule_key = HashableWrapper(compute_rule_fingerprint(self.program.value.lift()))
        return dataclasses.replace(self, has_unkeyed_rules=False, rule_key=rule_key)

    @property
    def cost(self) -> float:
        """The estimated number of elementwise operations in one evaluation."""
        return self.program.value.cost

    @property
    def varying_axes(self) -> frozenset[Any]:
        """The axes of a `jax.shard_map` over which the first output differs."""
        return get_varying_axes(self.program.value.current.outvars[0].aval)

    def get_output_shapes(self) -> PyTree:
        """Return the output, with a `ShapeDtypeStruct` for each array."""
        avals = [var.aval for var in self.program.value.current.outvars]
        return self.output_tree.fill([jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals])


def _detach_constant(constant: Any) -> Any:
    """Return a new view of a NumPy constant.

    JAX reuses its conversion of a 64-bit array to 32 bits for as long as that object is alive. So
    retaining it would hide an in-place change of the array from every later trace.
    """
    if isinstance(constant, np.ndarray) and not jax.typeof(constant).weak_type:
        return np.asarray(constant).view(type(constant))
    return constant


def _copy_array_literals(jaxpr: Jaxpr) -> None:
    """Do the same for arrays of shape (), which a fresh `jaxpr` holds in its equations."""
    for equation in jaxpr.eqns:
        for atom in equation.invars:
            if isinstance(atom, Literal) and isinstance(atom.val, np.ndarray):
                atom.val = atom.val.copy()
