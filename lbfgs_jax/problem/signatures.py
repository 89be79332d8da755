"""The parameters of the caller's functions."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any


def get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of `function` by name, or none for a built-in without a signature."""
    try:
        return inspect.signature(function).parameters
    except ValueError:
        return {}
    except NameError:  # An annotation names a type that is imported only under `TYPE_CHECKING`.
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
