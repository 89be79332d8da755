"""Run the named model families, or all of them, and list each case that is not solved."""

import argparse

from benchmarks.families.case import DTYPES
from benchmarks.families.registry import FAMILIES
from benchmarks.families.report import DEFAULT_SEED_COUNT, print_report

parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
parser.add_argument("names", nargs="*", metavar="name", help=", ".join(FAMILIES))
parser.add_argument("--seeds", type=int, default=DEFAULT_SEED_COUNT, help="seeds per dtype")
parser.add_argument("--dtype", choices=DTYPES, help="default: both")
parser.add_argument("--method", default="auto", help="passed to minimize")
parser.add_argument("--maxfun", type=int, help="passed to minimize")
arguments = parser.parse_args()
if unknown_names := [name for name in arguments.names if name not in FAMILIES]:
    parser.error(f"unknown families {unknown_names}; the families are {', '.join(FAMILIES)}")
if arguments.seeds < 1:
    parser.error(f"--seeds must be at least 1, got {arguments.seeds}")

print_report(
    arguments.names or FAMILIES,
    arguments.seeds,
    [arguments.dtype] if arguments.dtype else DTYPES,
    method=arguments.method,
    maxfun=arguments.maxfun,
)
