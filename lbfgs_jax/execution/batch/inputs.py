"""The inputs of a batch of solves, as one pytree."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lbfgs_jax.backend.pytree import PyTree, pytree_dataclass, static_field
from lbfgs_jax.problem.inputs import SolveInputs


@pytree_dataclass
class BatchInputs:
    """The `SolveInputs` of every problem in a batch. Shared leaves are stored once.

    Attributes:
        batched_leaves: The leaves that differ between problems. Axis 0 is the batch axis.
        shared_leaves: The leaves that all problems share.
        is_batched: For each leaf of a `SolveInputs`, whether it is in `batched_leaves`.
        structure: The tree structure of a `SolveInputs`.
    """

    batched_leaves: list[Array]
    shared_leaves: list[Any]
    is_batched: tuple[bool, ...] = static_field()
    structure: Any = static_field()

    @staticmethod
    def from_inputs(inputs: SolveInputs, is_batched: PyTree) -> BatchInputs:
        """Partition the leaves of `inputs` by `is_batched`, which has one boolean per leaf."""
        leaves, structure = jax.tree.flatten(inputs)
        flags = tuple(jax.tree.leaves(is_batched))
        pairs = list(zip(leaves, flags, strict=True))
        return BatchInputs(
            batched_leaves=[leaf for leaf, flag in pairs if flag],
            shared_leaves=[leaf for leaf, flag in pairs if not flag],
            is_batched=flags,
            structure=structure,
        )

    @property
    def size(self) -> int:
        """The number of problems."""
        return len(self.batched_leaves[0])

    def gather_leaves(self, indices: Array | int) -> list[Array]:
        """Return `batched_leaves` at `indices`. An index out of range selects the last problem."""
        return [
            leaf.at[indices].get(mode="clip", wrap_negative_indices=False)
            for leaf in self.batched_leaves
        ]

    def slice(self, start_index: Array | int, size: int) -> BatchInputs:
        """Return `size` consecutive problems, padded with copies of the last problem."""
        leaves = self.gather_leaves(start_index + jnp.arange(size))
        return dataclasses.replace(self, batched_leaves=leaves)

    def build_inputs(self, problem_leaves: list[Array]) -> SolveInputs:
        """Merge one problem's slice of `batched_leaves` with `shared_leaves`."""
        batched, shared = iter(problem_leaves), iter(self.shared_leaves)
        return self.structure.unflatten(
            next(batched if flag else shared) for flag in self.is_batched
        )

    def map[T](self, function: Callable[[SolveInputs], T]) -> T:
        """Apply `function` to the inputs of every problem, with `jax.vmap`."""
        return jax.vmap(lambda leaves: function(self.build_inputs(leaves)))(self.batched_leaves)
