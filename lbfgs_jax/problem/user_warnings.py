"""Warnings that are attributed to the caller's line."""

import os
import warnings
from pathlib import Path

_PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the first stack frame outside this package."""
    warnings.warn(message, category, stacklevel=1, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
