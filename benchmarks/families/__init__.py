"""Default settings on families of real models, judged by an independent float64 Newton solve.

    case = build_case("gaussian_process", seed=0, dtype="float64")
    result = solve_case(case, method="lbfgs")
    judge_point(case, result.x).is_solution, solve_with_scipy(case).nfev
    evaluate_case(case).outcome  # Solves with both solvers and judges both.

To add a family, define a `Family` in the module of its group and list it in `registry.py`.
"""

from benchmarks.families.case import Case, Family, Problem
from benchmarks.families.evaluation import Outcome, evaluate_case, solve_case, solve_with_scipy
from benchmarks.families.reference import judge_point
from benchmarks.families.registry import HELD_OUT, TUNING, build_case
from benchmarks.families.report import run

__all__ = [
    "HELD_OUT",
    "TUNING",
    "Case",
    "Family",
    "Outcome",
    "Problem",
    "build_case",
    "evaluate_case",
    "judge_point",
    "run",
    "solve_case",
    "solve_with_scipy",
]
