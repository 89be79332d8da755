"""The memory limit of a process, read from mock control groups."""

import types

import psutil
import pytest

from lbfgs_jax.backend import memory

MIB = 2**20


def assert_limit(byte_count):
    memory.raise_if_out_of_memory("An array", byte_count, "")
    with pytest.raises(MemoryError, match="this process can use only"):
        memory.raise_if_out_of_memory("An array", byte_count + 1, "")


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/", {"memory.max": 64 * MIB}),
        ("0::/pod/job", {"pod/memory.max": 64 * MIB, "pod/job/memory.max": "max"}),
        ("0::/pod/job", {"pod/memory.max": 128 * MIB, "pod/job/memory.max": 64 * MIB}),
        ("5:cpu:/\n4:memory:/docker/id\n0::/", {"memory/memory.limit_in_bytes": 64 * MIB}),
    ],
)
def test_memory_limit_follows_control_group(groups, limits, tmp_path, monkeypatch):
    for name, text in {"cgroup": groups, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_CGROUP_LIST", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert_limit(64 * MIB)


def test_memory_limit_excludes_other_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP_LIST", tmp_path / "missing")
    usage = types.SimpleNamespace(total=1000 * MIB, available=30 * MIB, free=2 * MIB, rss=8 * MIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: usage)
    monkeypatch.setattr(psutil, "swap_memory", lambda: usage)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: usage)
    assert_limit(40 * MIB)


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="needs prlimit")
def test_memory_limit_follows_address_space_limit(monkeypatch):
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (16 * MIB, psutil.RLIM_INFINITY))
    assert_limit(16 * MIB)
