"""The array namespace of the algorithm: `xp.where`, `xp.sqrt` and so on.

Each name resolves to `jax_primitives`, to `numpy_primitives` inside `host.use_numpy`, or to
`accelerator_primitives` inside `platform.trace_for_accelerator`. All have NumPy's functions under
NumPy's names, and the same few additions.
"""

import contextlib
import operator
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from jax import Array as Array

from lbfgs_jax.backend import jax_primitives


class _ThreadState(threading.local):
    primitives: ModuleType = jax_primitives


class _Namespace(ModuleType):
    """The class of this module, which gets a property for each name on its first use."""


_thread_state = _ThreadState()
sys.modules[__name__].__class__ = _Namespace


@contextlib.contextmanager
def use_primitives(primitives: ModuleType) -> Iterator[None]:
    """Resolve every other name of this module in `primitives`, for this thread."""
    previous, _thread_state.primitives = _thread_state.primitives, primitives
    try:
        yield
    finally:
        _thread_state.primitives = previous


def __getattr__(name: str) -> Any:
    value = getattr(_thread_state.primitives, name)
    # An iteration on the host looks up hundreds of names. The property runs no Python code.
    if not name.startswith("_"):
        getter = operator.attrgetter(f"_thread_state.primitives.{name}")
        setattr(_Namespace, name, property(getter))
    return value
