"""Distribution of a batch over CPU cores or devices."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lbfgs_jax.backend import sharding
from lbfgs_jax.backend.memory import count_bytes
from lbfgs_jax.backend.pytree import is_inside_jit, is_traced
from lbfgs_jax.execution import compiled
from lbfgs_jax.execution.batch.inputs import BatchInputs
from lbfgs_jax.execution.batch.output_buffer import raise_if_result_too_large
from lbfgs_jax.execution.batch.schedules import get_state_shapes, solve_range
from lbfgs_jax.execution.batch.thread_pool import solve_in_thread_pool
from lbfgs_jax.problem.executable_cache import jit_per_objective
from lbfgs_jax.problem.state import State


def solve_batch(batch: BatchInputs) -> State:
    """Solve every problem of `batch`.

    Inputs on a mesh are solved on that mesh. Other inputs, unless they are traced, are
    distributed over all local devices or CPU cores.

    Returns:
        The final states, stacked along axis 0.

    Raises:
        MemoryError: If the states do not fit in memory. There is no such check under `jit`, where
            the parts of the states that the caller does not use are never stored.
    """
    if batch.size == 0:
        return batch.map(compiled.create_state)
    if uses_thread_pool(batch):
        return solve_in_thread_pool(batch)
    if not _is_staged(batch):
        raise_if_result_too_large(batch.size, batch.size * count_bytes(get_state_shapes(batch)))
    if (mesh := sharding.find_mesh(batch)) is not None:
        # Sharded data that the problems share needs collectives, which the compiler inserts.
        if any(map(sharding.is_sharded, batch.shared_leaves)):
            return batch.map(compiled.solve)
        return _solve_on_mesh(batch, mesh)
    if jax.local_device_count() > 1 and not _is_staged(batch):
        return _solve_on_local_devices(batch)
    return solve_range(batch, 0, batch.size)


def uses_thread_pool(batch: BatchInputs) -> bool:
    """Return whether `solve_batch` runs `batch` on threads: outside `jit`, on one CPU device."""
    is_on_cpu = jax.default_backend() == "cpu" and jax.local_device_count() == 1
    return is_on_cpu and not _is_staged(batch) and sharding.find_mesh(batch) is None


def _is_staged(batch: BatchInputs) -> bool:
    return is_traced(batch) or is_inside_jit()


def _solve_on_local_devices(batch: BatchInputs) -> State:
    mesh = Mesh(np.array(jax.local_devices()), "batch")
    batch_spec = PartitionSpec(None if batch.size % mesh.size else "batch")
    batch = dataclasses.replace(
        batch,
        batched_leaves=jax.device_put(batch.batched_leaves, NamedSharding(mesh, batch_spec)),
        shared_leaves=jax.device_put(batch.shared_leaves, NamedSharding(mesh, PartitionSpec())),
    )
    return _solve_on_mesh(batch, mesh)


@functools.partial(jit_per_objective, static_argnames="mesh")
def _solve_on_mesh(batch: BatchInputs, mesh: Any) -> State:
    """Solve one shard of the batch on each device, with no collectives."""
    shard_size = math.ceil(batch.size / mesh.size)
    batch_spec = PartitionSpec(mesh.axis_names)

    @functools.partial(
        jax.shard_map,
        mesh=mesh,
        in_specs=(batch_spec, PartitionSpec()),
        out_specs=batch_spec,
        check_vma=False,
    )
    def solve_shard(batched: list[Array], shared: list[Any]) -> State:
        shard = dataclasses.replace(batch, batched_leaves=batched, shared_leaves=shared)
        return solve_range(shard, 0, shard_size)

    padded_size = shard_size * mesh.size
    if padded_size == batch.size:
        return solve_shard(batch.batched_leaves, batch.shared_leaves)
    states = solve_shard(batch.gather_leaves(jnp.arange(padded_size)), batch.shared_leaves)
    return jax.tree.map(lambda leaf: leaf[: batch.size], states)
