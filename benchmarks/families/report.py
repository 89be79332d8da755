"""Tables of outcomes per family and dtype, and the summary beside its targets."""

import collections

from benchmarks.families.case import DTYPES
from benchmarks.families.evaluation import Outcome, evaluate_case
from benchmarks.families.registry import FAMILIES, HELD_OUT, TUNING, build_case
from benchmarks.timing import compute_geometric_mean, print_table

DEFAULT_SEED_COUNT = 4


def compute_mean_nfev_ratio(evaluations):
    ratios = [item.nfev_ratio for item in evaluations if item.nfev_ratio is not None]
    return compute_geometric_mean(ratios) if ratios else None


def compute_solved_fraction(evaluations):
    return sum(item.outcome is Outcome.SOLVED for item in evaluations) / len(evaluations)


def format_ratio(ratio):
    return "n/a" if ratio is None else f"{ratio:.2f}×"


def evaluate_families(names, seed_count, dtypes, options):
    """Print a row per family and dtype as it completes, and return the evaluations by family."""
    by_family = collections.defaultdict(list)

    def evaluate_row(name, dtype):
        cases = (build_case(name, seed, dtype) for seed in range(seed_count))
        evaluations = [evaluate_case(case, **options) for case in cases]
        by_family[name] += evaluations
        counts = collections.Counter(item.outcome for item in evaluations)
        return (
            name,
            dtype,
            f"{evaluations[0].case.x0.size:,}",
            len(evaluations),
            *(counts[outcome] for outcome in Outcome),
            sum(item.scipy.judgment.is_solution for item in evaluations),
            format_ratio(compute_mean_nfev_ratio(evaluations)),
        )

    print_table(
        ["family", "dtype", "n", "cases", *Outcome, "SciPy correct", "evaluations / SciPy's"],
        (evaluate_row(name, dtype) for name in names for dtype in dtypes),
    )
    return by_family


def print_unsolved_cases(evaluations):
    rows = [
        (
            *(case.family.name, case.dtype, case.seed, ours.outcome, ours.status, ours.nfev),
            *(f"{ours.judgment.gap:.1e}", f"{ours.judgment.allowed_gap:.1e}"),
            *(scipy.nfev, f"{scipy.judgment.gap:.1e}"),
        )
        for case, ours, scipy in evaluations
        if ours.outcome is not Outcome.SOLVED
    ]
    if rows:
        header = ["family", "dtype", "seed", "outcome", "status", "nfev", "gap", "allowed gap"]
        print_table([*header, "SciPy nfev", "SciPy gap"], rows)


def summarize_evaluations(label, evaluations, by_family):
    """Yield (measure, target, measured) rows."""
    yield (
        f"False successes in {len(evaluations):,} {label} fits",
        "0",
        sum(item.outcome is Outcome.FALSE_SUCCESS for item in evaluations),
    )
    fractions = {name: compute_solved_fraction(items) for name, items in by_family.items()}
    worst_name = min(fractions, key=fractions.get)
    yield (
        f"Solved and reported as solved, {label} fits",
        "99%, every family at least 90%",
        f"{compute_solved_fraction(evaluations):.1%}, "
        f"lowest {fractions[worst_name]:.0%} ({worst_name})",
    )
    ratios = {name: compute_mean_nfev_ratio(items) for name, items in by_family.items()}
    worst_name = max(ratios, key=lambda name: ratios[name] or 0)
    yield (
        f"Evaluations over SciPy's where both are correct, {label} fits",
        "1.5×, no family above 3×",
        f"{format_ratio(compute_mean_nfev_ratio(evaluations))}, "
        f"highest {format_ratio(ratios[worst_name])} ({worst_name})",
    )


def run(names=FAMILIES, seed_count=DEFAULT_SEED_COUNT, dtypes=DTYPES, **options):
    """Print the tables of each registry and yield its summary rows."""
    for label, registry in (("tuning", TUNING), ("held-out", HELD_OUT)):
        if selected_names := [name for name in registry if name in names]:
            by_family = evaluate_families(selected_names, seed_count, dtypes, options)
            evaluations = [item for items in by_family.values() for item in items]
            print_unsolved_cases(evaluations)
            yield from summarize_evaluations(label, evaluations, by_family)


def print_report(names, seed_count, dtypes, **options):
    print_table(["measure", "target", "measured"], list(run(names, seed_count, dtypes, **options)))
