"""A subset of the random problems of `python -m benchmarks stress`."""

import collections

import pytest

from benchmarks.stress import Configuration, classify_solves


@pytest.mark.parametrize(
    "config",
    [
        Configuration("auto", "float64", 7),
        Configuration("auto", "float32", 7, "bounds and l1"),
        Configuration("lbfgs", "float32", 25, "bounds", has_gtol=True),
    ],
    ids=str,
)
def test_minimize_solves_random_problems_without_false_success(config):
    counts = collections.Counter(classify_solves(config, range(100)))
    assert counts["false success"] == 0 and counts["solved"] >= 95


def test_diagonal_scaling_does_not_stall_variables_in_long_solves():
    """These seeds need thousands of iterations, in which a biased diagonal stalls a variable."""
    seeds = [1618, 20275, 20884, 21688]
    outcomes = classify_solves(Configuration("lbfgs", "float64", 25), seeds)
    assert dict(zip(seeds, outcomes, strict=True)) == dict.fromkeys(seeds, "solved")


@pytest.mark.parametrize(
    ("config", "seeds"),
    [
        pytest.param(Configuration("lbfgs", "float64", 2, "bounds"), [4609, 7209], id="weak bound"),
        pytest.param(Configuration("lbfgs", "float32", 2), [1862], id="noisy value"),
    ],
)
def test_final_newton_step_reaches_solution(config, seeds):
    """The step frees a variable from its bound, or noise makes the value higher after it."""
    assert set(classify_solves(config, seeds)) == {"solved"}
