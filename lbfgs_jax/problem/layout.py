"""The mapping between the caller's pytree and the solver's block vectors."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lbfgs_jax.backend import xp
from lbfgs_jax.backend.manual_axes import get_manual_axes, mark_varying
from lbfgs_jax.backend.pytree import PyTree
from lbfgs_jax.backend.vector import Vector, concatenate_blocks
from lbfgs_jax.problem.array_likes import convert_array_like
from lbfgs_jax.problem.partition import StaticTree, is_array

# A leaf with this many elements is a separate block, which avoids a copy and keeps its sharding.
# Smaller leaves share one block per dtype, so the solver's cost does not depend on their number.
MIN_SEPARATE_BLOCK_SIZE = 2**16


class Variable(NamedTuple):
    """A leaf of `x0` that is optimized.

    Attributes:
        leaf_index: Its index among all leaves of `x0`.
        shape: Its shape.
        dtype: Its floating-point or complex dtype.
        is_separate_block: Whether it is a block of its own.
        sharding: Its sharding over `Explicit` mesh axes, or `None`.
    """

    leaf_index: int
    shape: tuple[int, ...]
    dtype: np.dtype
    is_separate_block: bool
    sharding: Any

    @property
    def is_complex(self) -> bool:
        """Whether the dtype is complex."""
        return self.dtype.kind == "c"

    @property
    def size(self) -> int:
        """The number of real components."""
        return math.prod(self.shape) * (1 + self.is_complex)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The static description of `x0`.

    Each array of `x0` is either a variable or a fixed leaf, such as an index array, a PRNG key or
    a frozen leaf. A complex element counts as two real components.

    Attributes:
        static_tree: The structure of `x0` and its non-array leaves.
        variables: The leaves that are optimized, in the order of `jax.tree.leaves`.
        integer_indices: The indices of the Python integers that are neither variables nor frozen.
        varying_axes: The axes of a `jax.shard_map` over which the variables differ.
    """

    static_tree: StaticTree
    variables: tuple[Variable, ...]
    integer_indices: tuple[int, ...] = ()
    varying_axes: frozenset[Any] = frozenset()

    def __hash__(self) -> int:
        return self._hash

    def __getstate__(self) -> dict[str, Any]:
        # The cached properties include a hash, which is valid in one process only.
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.static_tree, self.variables))

    @functools.cached_property
    def size(self) -> int:
        """The number of real components of all variables."""
        return sum(variable.size for variable in self.variables)

    @functools.cached_property
    def eps(self) -> float:
        """The machine epsilon of the variable with the lowest precision."""
        return max(float(xp.finfo(dtype).eps) for dtype in {v.dtype for v in self.variables})

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """The dtype of the solver's arithmetic."""
        has_float64 = any(xp.finfo(v.dtype).bits == 64 for v in self.variables)
        return np.dtype(np.float64 if has_float64 else np.float32)

    @property
    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        """The shape, dtype and sharding of each variable."""
        # A result may have left the `shard_map` that created it.
        if not (axes := self.varying_axes & get_manual_axes()):
            return self._invariant_shapes
        return jax.eval_shape(lambda values: mark_varying(values, axes), self._invariant_shapes)

    @functools.cached_property
    def _invariant_shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=v.sharding) for v in self.variables]

    @functools.cached_property
    def _blocks(self) -> list[list[int]]:
        """For each block, the indices of the variables in it."""
        blocks: dict[Any, list[int]] = {}
        for index, variable in enumerate(self.variables):
            block_key = str(index) if variable.is_separate_block else variable.dtype
            blocks.setdefault(block_key, []).append(index)
        return list(blocks.values())

    @functools.cached_property
    def is_identity(self) -> bool:
        """Whether blocks and variables are the same arrays, in the same order."""
        has_one_block_each = len(self._blocks) == len(self.variables)
        return has_one_block_each and not any(variable.is_complex for variable in self.variables)

    def pack(self, values: Sequence[Any]) -> Vector:
        """Build a block vector from one array per variable."""
        blocks = []
        for indices in self._blocks:
            parts = [xp.reshard(xp.asarray(values[i]), self.variables[i].sharding) for i in indices]
            block = (
                parts[0] if len(parts) == 1 else xp.concatenate_leaves([p.ravel() for p in parts])
            )
            if self.variables[indices[0]].is_complex:
                # A real array, such as a mask, applies to both the real and imaginary part.
                pair = (block.real, block.imag) if xp.iscomplexobj(block) else (block, block)
                block = xp.stack(pair)
            blocks.append(block)
        return tuple(blocks)

    def cast(self, values: Sequence[Any]) -> list[Array]:
        """Cast one array per variable to the dtype of that variable."""
        pairs = zip(values, self.variables, strict=True)
        return [xp.asarray(value, variable.dtype) for value, variable in pairs]

    def cast_and_pack(self, values: Sequence[Any]) -> Vector:
        """Build a block vector in the dtypes of the variables."""
        return self.pack(self.cast(values))

    def unpack(self, vector: Vector, cast: bool = True) -> list[Array]:
        """Invert `pack`, keeping leading batch axes. `cast` restores the variables' dtypes."""
        values = {}
        for indices, block in zip(self._blocks, vector, strict=True):
            variables = [self.variables[index] for index in indices]
            first = variables[0]
            if cast:
                block = block.astype(xp.finfo(first.dtype).dtype)
            if first.is_complex:
                axis = -1 - (len(first.shape) if len(indices) == 1 else 1)
                block = xp.make_complex(*xp.unstack(block, axis=axis))
            if len(indices) == 1:
                values[indices[0]] = block
                continue
            sizes = [math.prod(variable.shape) for variable in variables]
            parts = xp.split_leaves(block, sizes)
            for index, variable, part in zip(indices, variables, parts, strict=True):
                values[index] = part.reshape(block.shape[:-1] + variable.shape)
        return [values[index] for index in range(len(self.variables))]

    def flatten(self, vector: Vector) -> Array:
        """Return `vector` as a 1-D array in leaf order, with real before imaginary parts."""
        parts = [
            xp.stack([value.real, value.imag]) if xp.iscomplexobj(value) else value
            for value in self.unpack(vector, cast=False)
        ]
        return concatenate_blocks(tuple(parts))

    def unflatten(self, flat: Array) -> Vector:
        """Invert `flatten`."""
        parts = xp.split_leaves(flat, [variable.size for variable in self.variables])
        return self.pack(
            [
                xp.make_complex(*part.reshape(2, *v.shape))
                if v.is_complex
                else part.reshape(v.shape)
                for part, v in zip(parts, self.variables, strict=True)
            ]
        )

    def build_tree(self, values: Sequence[Any], fixed_leaves: Sequence[Any]) -> PyTree:
        """Rebuild the caller's pytree from the `values` of its variables and its `fixed_leaves`."""
        values_by_index = dict(zip((v.leaf_index for v in self.variables), values, strict=True))
        remaining = iter(fixed_leaves)
        leaf_indices = (i for i, leaf in enumerate(self.static_tree.leaves) if leaf is None)
        return self.static_tree.fill(
            [values_by_index[i] if i in values_by_index else next(remaining) for i in leaf_indices]
        )

    def build_tangent(self, values: Sequence[Any], fixed_leaves: Sequence[Any]) -> PyTree:
        """Like `build_tree`, for a gradient or step: fixed leaves but PRNG keys become zero."""
        is_key = lambda leaf: jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)
        return self.build_tree(
            values, [leaf if is_key(leaf) else jnp.zeros_like(leaf) for leaf in fixed_leaves]
        )

    def read_variables(self, name: str, tree: PyTree) -> list[Any]:
        """Return the entry of each variable in `tree`, such as a gradient.

        Args:
            name: The name of `tree`, for error messages.
            tree: A pytree with the structure of `x0`.

        Raises:
            ValueError: If the structure or a shape differs from that of `x0`.
        """
        structure = self.static_tree.structure
        try:
            leaves = structure.flatten_up_to(tree)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{name} must have the structure of x0, {structure}, "
                f"but has {jax.tree.structure(tree)}."
            ) from error
        values = [convert_number_list(leaves[variable.leaf_index]) for variable in self.variables]
        values = list(map(convert_array_like, values))
        for value, variable in zip(values, self.variables, strict=True):
            if not (is_array(value) or is_number(value)) or np.shape(value) != variable.shape:
                actual = f"shape {value.shape}" if is_array(value) else repr(value)
                raise ValueError(
                    f"{name}{self.get_path(variable)} must be an array of shape {variable.shape}, "
                    f"like x0{self.get_path(variable)}, not {actual}."
                )
        return values

    def get_key_path(self, variable: Variable) -> jax.tree_util.KeyPath:
        """Return the path from the root of `x0` to `variable`."""
        return self._key_paths[variable.leaf_index]

    def get_path(self, variable: Variable) -> str:
        """Return the path of `variable` as Python indexing, for messages."""
        return self.get_leaf_path(variable.leaf_index)

    def get_leaf_path(self, leaf_index: int) -> str:
        """Return the path of a leaf of `x0` as Python indexing, for messages."""
        return jax.tree_util.keystr(self._key_paths[leaf_index])

    @functools.cached_property
    def _key_paths(self) -> list[jax.tree_util.KeyPath]:
        structure = self.static_tree.structure
        index_tree = structure.unflatten(range(structure.num_leaves))
        return [path for path, _ in jax.tree.leaves_with_path(index_tree)]

    def match_blocks(self, block_shapes: list[tuple[int, ...]]) -> Layout:
        """Return this layout or, if only that has `block_shapes`, the one for unsharded leaves."""
        variables = tuple(
            v._replace(
                is_separate_block=math.prod(v.shape) >= MIN_SEPARATE_BLOCK_SIZE
                or v.sharding is not None
            )
            for v in self.variables
        )
        candidates = self, dataclasses.replace(self, variables=variables)
        return next((c for c in candidates if c._compute_block_shapes() == block_shapes), self)

    def _compute_block_shapes(self) -> list[tuple[int, ...]]:
        return [block.shape for block in jax.eval_shape(self.pack, self.shapes)]

    def has_same_shapes(self, other: Layout) -> bool:
        """Return whether the variables of `other` have the same indices, shapes and dtypes."""
        return [v[:3] for v in self.variables] == [v[:3] for v in other.variables]

    @property
    def descriptions(self) -> list[str]:
        """The path, dtype and shape of each variable, for messages."""
        return [f"x{self.get_path(v)}: {v.dtype}{list(v.shape)}" for v in self.variables]

    def describe(self) -> str:
        """Return `descriptions` as one line."""
        return ", ".join(self.descriptions)


def is_number(leaf: Any) -> bool:
    """Return whether `leaf` is a Python number other than a bool."""
    return type(leaf) in (int, float, complex)


def is_number_list(tree: Any) -> bool:
    """Return whether `tree` is a non-empty plain list of Python or NumPy scalars."""
    scalar_types = (int, float, complex, np.number, np.bool_)
    return (
        type(tree) is list and bool(tree) and all(isinstance(item, scalar_types) for item in tree)
    )


def convert_number_list(tree: PyTree) -> PyTree:
    """Convert a plain list of numbers to an array, as SciPy does. Return other trees as is."""
    if not is_number_list(tree):
        return tree
    array = np.asarray(tree)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
