"""Run the named benchmarks (default: all), and print each measurement with its target."""

import argparse
import importlib

import jax

from benchmarks.timing import print_table

PARTS = (
    "iteration",
    "large",
    "first_call",
    "interfaces",
    "fits",
    "unseen_fits",
    "networks",
    "bounds",
    "l1",
    "constraints",
    "adapter",
    "batches",
    "online",
    "derivatives",
    "standard_errors",
    "cutest",
    "hock_schittkowski",
    "stress",
    "families",
)

# This part needs the CUDA plugin, so it runs only when named.
ALL_PARTS = (*PARTS, "accelerator")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="part", help=", ".join(ALL_PARTS))
parts = parser.parse_args().parts or PARTS
if not set(parts) <= set(ALL_PARTS):
    parser.error(f"each part must be one of {', '.join(ALL_PARTS)}")

print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
for part in parts:
    print(f"\n## {part}")
    print_table(
        ["metric", "target", "measured"], list(importlib.import_module(f"benchmarks.{part}").run())
    )
