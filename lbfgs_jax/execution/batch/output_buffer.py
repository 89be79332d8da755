"""The stacked outputs of a batch on a CPU, written in place as its tasks finish."""

from typing import Any

import jax
import numpy as np

from lbfgs_jax.backend.memory import count_bytes, raise_if_out_of_memory
from lbfgs_jax.backend.pytree import PyTree

# XLA uses a host array without a copy if its address is a multiple of this.
_ALIGNMENT = 64


def raise_if_result_too_large(batch_size: int, byte_count: int) -> None:
    """Raise `MemoryError` if a result of `byte_count` bytes does not fit in memory."""
    raise_if_out_of_memory(
        f"The result of {batch_size:,} solves",
        byte_count,
        "Call it under jax.jit and return only what you need, such as result.x. Or use a smaller "
        "batch, method='lbfgs' or, with trace=True, a lower maxiter.",
    )


class OutputBuffer:
    """A pytree of arrays with one row per problem.

    Args:
        row_shapes: The shape and dtype of each leaf for one problem.
        row_count: The number of problems.

    Raises:
        MemoryError: If the arrays do not fit in memory.
    """

    def __init__(self, row_shapes: PyTree, row_count: int) -> None:
        self._shapes, self._structure = jax.tree.flatten(row_shapes)
        self._row_count = row_count
        sizes = [row_count * count_bytes(shape) for shape in self._shapes]
        raise_if_result_too_large(row_count, sum(sizes))
        self._storage = list(map(_allocate_aligned, sizes))

    def write(self, start_index: int, rows: PyTree) -> None:
        """Store `rows` from `start_index` on. Rows past the end are padding, and are dropped."""
        for storage, leaf in zip(self._storage, jax.tree.leaves(rows), strict=True):
            array = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
            offset = start_index * (array.nbytes // len(array))
            data = array[: self._row_count - start_index].ravel().view(np.uint8)
            storage[offset : offset + data.size] = data

    def build_tree(self) -> PyTree:
        """Return the JAX arrays, which share the storage. Every row must have been written."""
        arrays = []
        for storage, shape in zip(self._storage, self._shapes, strict=True):
            row = jax.eval_shape(jax.random.key_data, shape) if _is_key(shape) else shape
            arrays.append(storage.view(row.dtype).reshape(self._row_count, *row.shape))
        return jax.tree.unflatten(
            self._structure,
            [
                jax.random.wrap_key_data(array, dtype=shape.dtype) if _is_key(shape) else array
                for array, shape in zip(
                    jax.device_put(arrays, may_alias=True), self._shapes, strict=True
                )
            ],
        )


def _allocate_aligned(byte_count: int) -> np.ndarray:
    buffer = np.empty(byte_count + _ALIGNMENT, np.uint8)
    offset = -buffer.ctypes.data % _ALIGNMENT
    return buffer[offset : offset + byte_count]


def _is_key(leaf: Any) -> bool:
    return not isinstance(leaf.dtype, np.dtype)
