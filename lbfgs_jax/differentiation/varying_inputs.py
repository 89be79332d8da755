"""The leaves of a pytree that have a tangent, in a `custom_jvp` rule with symbolic zeros."""

import jax
from jax import Array

from lbfgs_jax.backend.pytree import PyTree, pytree_dataclass, static_field


@pytree_dataclass
class VaryingInputs[T]:
    """Leaving out the constant leaves saves their work, and any infinite derivative they have.

    Attributes:
        tree: All inputs.
        tangents: The tangents of the leaves that vary.
        indices: The indices of those leaves in `jax.tree.leaves(tree)`.
    """

    tree: T
    tangents: list[Array]
    indices: tuple[int, ...] = static_field()

    @staticmethod
    def from_tangent[U](tree: U, tangent: PyTree) -> VaryingInputs[U]:
        """Select the leaves of `tree` whose entry in `tangent` is not a symbolic zero."""
        tangents = {
            index: leaf
            for index, leaf in enumerate(jax.tree.leaves(tangent))
            if not isinstance(leaf, jax.custom_derivatives.SymbolicZero)
            and leaf.dtype != jax.dtypes.float0
        }
        return VaryingInputs(tree, list(tangents.values()), tuple(tangents))

    @property
    def values(self) -> list[Array]:
        """The leaves that vary."""
        leaves = jax.tree.leaves(self.tree)
        return [leaves[index] for index in self.indices]

    def build_tree(self, values: list[Array]) -> T:
        """Return `tree` with `values` for the leaves that vary."""
        leaves, structure = jax.tree.flatten(self.tree)
        for index, value in zip(self.indices, values, strict=True):
            leaves[index] = value
        return jax.tree.unflatten(structure, leaves)
