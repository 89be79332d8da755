"""The check that refuses an allocation before it is attempted."""

import contextlib
import math
from pathlib import Path, PurePosixPath

import jax
import psutil

from lbfgs_jax.backend.pytree import PyTree

# Asking for the memory starts JAX's backend, which a small solve on the host does not need.
_ALWAYS_AVAILABLE_BYTES = 2**20
_CGROUP_LIST, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def count_bytes(tree: PyTree) -> int:
    """Return the total size of the arrays or `ShapeDtypeStruct`s in `tree`."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def raise_if_out_of_memory(description: str, byte_count: int, advice: str) -> None:
    """Raise `MemoryError` if all the devices together cannot hold `byte_count` bytes."""
    if byte_count <= _ALWAYS_AVAILABLE_BYTES:
        return
    if jax.default_backend() == "cpu":
        available = _measure_usable_host_bytes() * jax.process_count()
    else:
        limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
        available = limit * jax.device_count()
    if byte_count > available:
        raise MemoryError(
            f"{description} needs {byte_count / 2**30:,.1f} GiB, and this process can use only "
            f"{available / 2**30:,.1f} GiB. {advice}"
        )


def _measure_usable_host_bytes() -> float:
    """Return the memory that other processes, the container and `ulimit -v` leave to this one.

    The process's own memory counts as usable, since it may already hold the array in question.
    """
    process, memory = psutil.Process(), psutil.virtual_memory()
    unused_bytes = memory.available + psutil.swap_memory().free
    limits = [memory.total, unused_bytes + process.memory_info().rss, _read_cgroup_limit()]
    if hasattr(psutil, "RLIMIT_AS"):
        address_limit, _ = process.rlimit(psutil.RLIMIT_AS)
        limits += [] if address_limit == psutil.RLIM_INFINITY else [address_limit]
    return min(limits)


def _read_cgroup_limit() -> float:
    """Return the lowest memory limit of this process's Linux control group and its ancestors."""
    limit = math.inf
    try:
        entries = [line.split(":", 2) for line in _CGROUP_LIST.read_text().splitlines()]
    except OSError:
        return limit
    for _, controllers, group in entries:
        if not controllers:  # version 2
            root, file_name = _CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            root, file_name = _CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        # A container mounts its own group as the root, which is the last ancestor.
        path = PurePosixPath(group.lstrip("/"))
        for ancestor in (path, *path.parents):
            with contextlib.suppress(OSError, ValueError):  # "max" means no limit
                limit = min(limit, int((root / ancestor / file_name).read_text()))
    return limit
