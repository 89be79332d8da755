import contextlib
import os
import tempfile

import pytest

# Compilation dominates the run time, so disable XLA's optimizations and share one compilation cache
# among the workers and subprocesses of a run. These variables must be set before JAX is imported.
_cache_directory = tempfile.TemporaryDirectory()
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _cache_directory.name)
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
# Disable preallocation, because the workers share one GPU if one is present.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax  # noqa: E402

jax.config.update("jax_enable_x64", True)

_compilation_events = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **__: _compilation_events.append(event) if "backend_compile" in event else None
)


@pytest.fixture
def no_compilation():
    @contextlib.contextmanager
    def assert_no_compilation():
        initial_count = len(_compilation_events)
        yield
        assert len(_compilation_events) == initial_count, (
            "expected no XLA compilation in this block"
        )

    count_before_jit = len(_compilation_events)
    jax.jit(lambda x: x + 1)(1.0)
    assert len(_compilation_events) > count_before_jit, "the compilation listener is inactive"
    return assert_no_compilation
