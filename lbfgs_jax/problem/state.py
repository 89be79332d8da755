"""The public state of a solve: the iteration's arrays, and the layout that gives them meaning."""

import dataclasses
import json
import zlib
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array

from lbfgs_jax.backend.host import jit_unless_small
from lbfgs_jax.backend.packed_tree import PackedTree
from lbfgs_jax.backend.pytree import PyTree, is_traced, pytree_dataclass, static_field
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.core.line_search.state import Point
from lbfgs_jax.methods import Method
from lbfgs_jax.problem.layout import Layout
from lbfgs_jax.problem.objective import unpack_gradient

# Field names are checkpoint keys. To change one, raise this and extend `api/migration.py`.
FORMAT_VERSION = 2


def compute_signature(layout: Layout, sign: int) -> np.ndarray:
    """Return the format version, `sign`, and a checksum of each variable's keys and type."""
    get_keys = lambda v: [
        jax.tree_util.keystr((key,), simple=True) for key in layout.get_key_path(v)
    ]
    records = ([get_keys(v), v.dtype.name, v.shape] for v in layout.variables)
    checksums = (zlib.crc32(json.dumps(record).encode()) >> 1 for record in records)
    return np.array([FORMAT_VERSION, sign, *checksums], np.int32)


@pytree_dataclass
class _Blocks:
    vector: Vector
    layout: Layout = static_field()
    sign: int = static_field()


# One dispatch each, however many leaves there are.
_unpack_x = jit_unless_small(lambda b: b.layout.unpack(b.vector))
_unpack_gradient = jit_unless_small(lambda b: unpack_gradient(b.layout, b.vector, b.sign))
# The fields of a `State` that stay packed until one of them is read.
_LAZY_FIELDS = ("iteration", "signature", "method_code")


class PackedState(NamedTuple):
    """A `State` as a few arrays, and copies of what a loop reads after each step."""

    tree: PackedTree[State]
    fixed_leaves: list[Any]
    x: Vector
    value: Array
    nit: Array
    done: Array

    @staticmethod
    def from_state(state: State) -> PackedState:
        tree, point = PackedTree.from_tree(state), state.point
        return PackedState(tree, state.fixed_leaves, point.x, point.value, state.nit, state.done)


@pytree_dataclass
class State:
    """An immutable pytree of everything that a solve carries from one evaluation to the next.

    `x`, `fun`, `jac` and `aux` belong to one point, the best so far. The fields are internal.
    """

    iteration: Any  # an `IterationState` or, with general constraints, an `SQPState`
    fixed_leaves: list[Any]  # the arrays of x0 that are not variables
    signature: Array  # lets a checkpoint be checked against the static fields
    method_code: Array  # the same for the kind of matrix and constraints
    layout: Layout = static_field()  # maps block vectors to the caller's pytree
    method: Method = static_field()  # what "auto" chose, so that a later solver chooses the same
    sign: int = static_field()  # −1 when maximizing
    is_constrained: bool = static_field()  # whether the solve has bounds or an L1 penalty
    constraint_count: int = static_field(default=0)  # the rows of the general constraints
    packed: ClassVar[PackedState | None] = None  # see `replace_arrays`

    @property
    def x(self) -> PyTree:
        """The variables, in the structure and dtypes of `x0`."""
        x = (self.packed or self.point).x
        variables = x if self.layout.is_identity else _unpack_x(_Blocks(x, self.layout, 1))
        return self.layout.build_tree(variables, self.fixed_leaves)

    @property
    def fun(self) -> Array:
        """The value of the objective at `x`, including any L1 penalty."""
        value = (self.packed or self.point).value
        return value if self.sign > 0 else -value

    @property
    def jac(self) -> PyTree:
        """The gradient at `x`, in its structure. It is zero for all that is not optimized."""
        gradient = _unpack_gradient(_Blocks(self.point.gradient, self.layout, self.sign))
        return self.layout.build_tangent(gradient, self.fixed_leaves)

    @property
    def aux(self) -> PyTree:
        """The auxiliary output of the objective at `x`, or `None` without `has_aux`."""
        return self.point.aux.tree

    @property
    def nit(self) -> Array:
        """The number of iterations that moved `x`."""
        return (self.packed or self.iteration.counts).nit

    @property
    def nfev(self) -> Array:
        """The number of evaluations of the value and gradient, including the first."""
        return self.iteration.counts.nfev

    @property
    def status(self) -> Array:
        """An integer array that compares equal to a `Status`."""
        return self.iteration.status

    @property
    def done(self) -> Array:
        """Whether the solve has ended, with or without success."""
        return (self.packed or self.iteration).done

    @property
    def point(self) -> Point:
        """Internal: the current iterate in block vectors."""
        return self.iteration.point if self.constraint_count else self.iteration.line.best

    def replace_iteration(self, **changes: Any) -> State:
        """Internal: return a copy with `changes` to the fields of `iteration`."""
        return dataclasses.replace(self, iteration=dataclasses.replace(self.iteration, **changes))

    def replace_arrays(self, packed: PackedState) -> State:
        """Internal: return a state with the arrays of `packed`, which are unpacked when read."""
        if is_traced(packed):
            return packed.tree.unpack()
        state = object.__new__(State)
        fields = {name: value for name, value in vars(self).items() if name not in _LAZY_FIELDS}
        vars(state).update(fields, packed=packed, fixed_leaves=packed.fixed_leaves)
        return state

    def __getattr__(self, name: str) -> Any:
        if name not in _LAZY_FIELDS or self.packed is None:
            raise AttributeError(f"'State' object has no attribute {name!r}", name=name, obj=self)
        unpacked = self.packed.tree.unpack_eagerly()
        vars(self).update({field: getattr(unpacked, field) for field in _LAZY_FIELDS})
        return vars(self)[name]

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        return f"State(status={self.status}, fun={self.point.value}, nit={self.nit})"
