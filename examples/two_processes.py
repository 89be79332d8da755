"""Solve one problem across two processes, each of which stores half of the variables.

Without arguments, the script starts both processes on the local CPU. On a cluster, start each with
the coordinator address and its process ID: `python two_processes.py HOST:PORT PROCESS_ID`.
"""

import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

import lbfgs_jax as lj

PROCESS_COUNT = 2


def loss(x, signal):
    return jnp.sum(jnp.cosh(x - signal)) + jnp.sum(x * signal) ** 2 / x.size


def run_worker(address, process_id):
    jax.config.update("jax_enable_x64", True)
    jax.distributed.initialize(address, PROCESS_COUNT, process_id, coordinator_bind_address=address)
    mesh = jax.make_mesh((jax.device_count(),), ("variables",))
    sharding = NamedSharding(mesh, PartitionSpec("variables"))

    # Each process creates only the shards on its addressable devices.
    signal = np.sin(np.arange(10_000) / 100)
    sharded_signal = jax.make_array_from_callback(signal.shape, sharding, signal.__getitem__)
    result = lj.minimize(loss, jnp.zeros_like(sharded_signal), sharded_signal)

    local_size = sum(shard.data.size for shard in result.x.addressable_shards)
    print(f"Process {process_id} stores {local_size:,} variables; nit = {result.nit}.")
    expected = lj.minimize(loss, np.zeros_like(signal), signal)
    gathered = multihost_utils.process_allgather(result.x, tiled=True)
    np.testing.assert_allclose(gathered, expected.x, atol=1e-6)
    jax.distributed.shutdown()


def main():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    command = [sys.executable, __file__, address]
    # Use the CPU, because each process would need a separate GPU.
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    workers = [subprocess.Popen([*command, str(k)], env=environment) for k in range(PROCESS_COUNT)]
    try:
        exit_codes = [worker.wait(timeout=120) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    if any(exit_codes):
        sys.exit(f"The worker processes exited with codes {exit_codes}.")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        run_worker(sys.argv[1], int(sys.argv[2]))
