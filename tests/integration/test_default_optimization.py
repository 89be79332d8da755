"""Representative solves at XLA's default optimization level. conftest.py selects level 0."""

import os
import subprocess
import sys
from pathlib import Path

from tests.integration import default_optimization_solves


def test_solves_are_accurate_at_default_optimization_level():
    # XLA reads its flags once per process. Omit the cache too, so that every solve is compiled.
    excluded_variables = ("XLA_FLAGS", "JAX_COMPILATION_CACHE_DIR")
    process = subprocess.run(
        [sys.executable, "-m", default_optimization_solves.__name__],
        cwd=Path(__file__).parents[2],
        env={name: value for name, value in os.environ.items() if name not in excluded_variables},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    expected = [check.__name__ for check in default_optimization_solves.CHECKS]
    assert process.stdout.split() == expected
