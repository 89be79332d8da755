"""Find the NumPy arrays that a function can read besides its arguments."""

import collections
import contextlib
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

# The search runs on every call outside `jit`, so it is limited to the nearest objects.
_MAX_OBJECT_COUNT = 128
_MAX_ITEM_COUNT = 32
_LEAF_TYPES = (types.ModuleType, type, str, int, float, types.NoneType, np.ndarray)
_LIBRARY_PREFIXES = ("jax.", "numpy.", "scipy.")


def find_reachable_arrays(roots: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each array and its name, searching breadth-first from the objects in `roots`.

    The search follows closure variables, referenced globals, default arguments, attributes and
    the items of containers. It evaluates no property.
    """
    pending = collections.deque(roots.items())
    visited: dict[int, Any] = {}
    while pending and len(visited) < _MAX_OBJECT_COUNT:
        name, value = pending.popleft()
        if id(value) in visited:
            continue
        visited[id(value)] = value
        if isinstance(value, np.ndarray):
            yield name, np.asarray(value)
        elif not isinstance(value, _LEAF_TYPES):
            pending.extend(_list_references(name, value))


def _list_references(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        is_library = str(value.__module__).startswith(_LIBRARY_PREFIXES)
        if not is_library:
            return list(_iterate_free_variables(value))
    if isinstance(value, types.MethodType):
        return [(name, value.__func__), ("self", value.__self__)]
    if isinstance(value, functools.partial):
        return [(name, value.func), (f"{name}.args", value.args), *value.keywords.items()]
    if hasattr(type(value), "to_numpy") and value.ndim == 1:  # a pandas Series
        return [(name, value.to_numpy())]
    if isinstance(value, dict) or (hasattr(type(value), "columns") and hasattr(value, "items")):
        items = itertools.islice(value.items(), _MAX_ITEM_COUNT)
        return [(f"{name}[{key!r}]", item) for key, item in items]
    if isinstance(value, list | tuple):
        return [(f"{name}[{index}]", item) for index, item in enumerate(value[:_MAX_ITEM_COUNT])]
    attributes = itertools.islice(getattr(value, "__dict__", {}).items(), _MAX_ITEM_COUNT)
    references = [(f"{name}.{key}", item) for key, item in attributes]
    return [*references, (name, type(value).__call__)] if callable(value) else references


def _iterate_free_variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable is not assigned yet
            yield name, cell.cell_contents
    for name in _iterate_names(code):
        if name in function.__globals__:
            yield name, function.__globals__[name]
    parameter_names = code.co_varnames[: code.co_argcount]
    yield from zip(parameter_names[::-1], (function.__defaults__ or ())[::-1], strict=False)
    yield from (function.__kwdefaults__ or {}).items()


def _iterate_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_names(constant)
