"""Multiple devices (simulated on the CPU) and accelerators (checked by cross-platform export)."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import lbfgs_jax as lj
from tests.problems import rosenbrock


def test_sharding_suite_passes_on_four_cpu_devices():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-n0",
        Path(__file__).with_name("on_four_devices.py"),
    ]
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    "options", [{"method": "lbfgs", "bounds": (0, 1), "l1": 0.1}, {"method": "sr1"}, {}], ids=str
)
def test_minimize_lowers_at_highest_precision_without_host_callback(platform, options):
    solve = jax.jit(lambda x: lj.minimize(rosenbrock, x, **options).x)
    text = jax.export.export(solve, platforms=[platform])(jnp.zeros(4, "float32")).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
    assert not any(call in text for call in ("python_gpu_callback", "stablehlo.send"))
