"""The accepted formats of `bounds`, and the errors for invalid or ambiguous values."""

import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_array_equal

import lbfgs_jax as lj
from lbfgs_jax import Status

INF, OFFSET = np.inf, 99.0
X0_2D, X0_3D, X0_FLOAT32 = np.zeros(2), np.zeros(3), np.zeros(3, "float32")
X0_PYTREE = {"b": 0.0, "w": np.zeros(2)}
LOWER, UPPER = [0, -INF, 2], [1, 5, INF]
PAIRS = [(0, 1), (None, 5), (2, None)]
Params = collections.namedtuple("Params", "mean scale")


def infer_parsed_bounds(x0, bounds):
    """Return the bounds that the solver parsed, by clipping x0 − OFFSET and x0 + OFFSET."""
    solver = lj.Solver(bounds=bounds)
    x0s = (jax.tree.map(lambda x, offset=offset: x + offset, x0) for offset in (-OFFSET, OFFSET))
    return [np.concatenate([np.ravel(x) for x in jax.tree.leaves(solver.init(s).x)]) for s in x0s]


def assert_parsed_bounds(x0, bounds, lower, upper):
    for actual, expected in zip(infer_parsed_bounds(x0, bounds), (lower, upper), strict=True):
        assert_array_equal(actual, np.clip(expected, -OFFSET, OFFSET))


BOUNDS_FORMATS = {
    "lists": (LOWER, UPPER),
    "a list of two tuples": [tuple(LOWER), tuple(UPPER)],
    "lists with None": ([0, None, 2], [1, 5, None]),
    "arrays": (np.array(LOWER), jnp.array(UPPER)),
    "arrays with None": (np.array([0, None, 2]), np.array([1, 5, None])),
    "two rows": np.array([LOWER, UPPER]),
    "Bounds": lj.Bounds(lower=LOWER, upper=UPPER),
    "SciPy's Bounds": scipy.optimize.Bounds(LOWER, UPPER),
    "SciPy's Bounds with None": scipy.optimize.Bounds([0, None, 2], [1, 5, None]),
    "pairs": PAIRS,
    "a tuple of pairs": tuple(PAIRS),
    "pairs as lists": [list(pair) for pair in PAIRS],
    "pairs as an array": np.array([LOWER, UPPER]).T,
    "pairs as an array with None": np.array(PAIRS),
    "zip": zip(LOWER, UPPER, strict=True),
    "generator": (pair for pair in PAIRS),
    "dict values": dict(enumerate(PAIRS)).values(),
}


@pytest.mark.parametrize("bounds", BOUNDS_FORMATS.values(), ids=BOUNDS_FORMATS)
def test_bounds_formats_are_equivalent(bounds):
    assert_parsed_bounds(X0_3D, bounds, LOWER, UPPER)


@pytest.mark.parametrize(
    ("bounds", "lower", "upper"),
    [
        ((0, 1), 0, 1),
        ([0, 1], 0, 1),
        ((0, None), 0, INF),
        ((None, None), -INF, INF),
        ((-INF, UPPER), -INF, UPPER),
        (lj.Bounds(upper=1), -INF, 1),
        (scipy.optimize.Bounds(0, 1), 0, 1),
        (scipy.optimize.Bounds(0, None), 0, INF),
    ],
)
def test_bounds_broadcast_scalar_or_none(bounds, lower, upper):
    assert_parsed_bounds(X0_3D, bounds, lower, upper)


@pytest.mark.parametrize(
    ("bounds", "lower", "upper"),
    [
        (({"b": None, "w": 0}, 1), [-INF, 0, 0], 1),
        (lj.Bounds(upper={"b": 1, "w": [5, None]}), -INF, UPPER),
        (scipy.optimize.Bounds(LOWER, UPPER), LOWER, UPPER),
    ],
)
def test_bounds_apply_to_pytree(bounds, lower, upper):
    assert_parsed_bounds(X0_PYTREE, bounds, lower, upper)


def test_bounds_pairs_apply_to_tuple_and_are_rejected_for_dict():
    assert_parsed_bounds(tuple(jax.tree.leaves(X0_PYTREE)), PAIRS, LOWER, UPPER)
    with pytest.raises(ValueError, match="which key of x0"):
        lj.Solver(bounds=PAIRS).init(X0_PYTREE)


def test_bounds_prefix_applies_to_module():
    x0 = {"layer": eqx.nn.Linear(2, 1, key=jax.random.key(0)), "scale": 0.0}
    bounds = ({"layer": -1, "scale": 0}, {"layer": 1, "scale": 7})
    assert_parsed_bounds(x0, bounds, [-1, -1, -1, 0], [1, 1, 1, 7])


@pytest.mark.parametrize(
    ("x0", "bounds", "lower", "upper"),
    [
        (X0_2D, (np.array([0, 1]), np.array([2, 3])), [0, 1], [2, 3]),
        (X0_2D, lj.Bounds([0, 1], [2, 3]), [0, 1], [2, 3]),
        (X0_2D, [(0, 1), (2, 3)], [0, 2], [1, 3]),
        (X0_2D, ((0, 5), (2, 3)), [0, 2], [5, 3]),
        (X0_2D, ([0, 1], [5, 2]), [0, 1], [5, 2]),
        (X0_2D, [[0, 1], [1, 2]], [0, 1], [1, 2]),
        (Params(0.0, 0.0), (Params(0, 1), Params(2, 3)), [0, 1], [2, 3]),
    ],
    ids=[
        "arrays",
        "Bounds",
        "tuples",
        "only pairs",
        "only (lower, upper)",
        "both equivalent",
        "named tuples",
    ],
)
def test_bounds_accept_unambiguous_two_variable_formats(x0, bounds, lower, upper):
    assert_parsed_bounds(x0, bounds, lower, upper)


@pytest.mark.parametrize(
    "bounds",
    [
        ((0, 1), (2, 3)),
        ([0, 0], [1, 1]),
        [[0, 1], [0, 1]],
        np.array([[0, 1], [2, 3]]),
        [X0_2D, X0_2D + 1],
    ],
)
def test_bounds_reject_ambiguous_two_variable_formats(bounds):
    with pytest.raises(ValueError, match=r"two ways.*Bounds\(lower=.*list of tuples"):
        lj.Solver(bounds=bounds).init(X0_2D)


def test_bounds_accept_traced_pairs():
    clip = lambda lower, upper: (
        lj.Solver(bounds=[(lower, None), (0, 1), (None, upper)]).init(X0_3D).x
    )
    assert_array_equal(jax.jit(clip)(2.0, -3.0), [2, 0, -3])


@pytest.mark.parametrize("bound", [0.1, 0.7])
def test_equal_bounds_fix_variable_at_nearest_float32(bound):
    assert_parsed_bounds(X0_FLOAT32, (bound, bound), np.float32(bound), np.float32(bound))


@pytest.mark.parametrize("x64", [True, False])
def test_equal_traced_bounds_fix_variable(x64):
    with jax.enable_x64(x64):
        state = jax.jit(lambda upper: lj.Solver(bounds=(0.7, upper)).init(X0_FLOAT32))(0.7)
    assert state.status == Status.RUNNING
    assert_array_equal(state.x, np.float32(0.7))


def test_bounds_below_float32_range_exclude_zero():
    tiny = np.finfo("float32").tiny
    assert_parsed_bounds(X0_FLOAT32, (1e-300, 1), tiny, 1)
    assert_parsed_bounds(X0_FLOAT32, (-1, -1e-40), -1, -tiny)
    assert_array_equal(jax.jit(lambda b: lj.Solver(bounds=(b, 1)).init(X0_FLOAT32).x)(1e-300), tiny)


@pytest.mark.parametrize(
    ("x0", "bounds", "message"),
    [
        (X0_FLOAT32, (0.3, 0.1), r"bounds on x are \(0.3, 0.1\)\. The lower must not exceed"),
        (X0_3D, [(0, 1), (3, 2), (0, 1)], r"bounds on x\[1\] are \(3.0, 2.0\)"),
        (X0_PYTREE, (0, {"b": 1, "w": [1, np.nan]}), r"bounds on x\['w'\]\[1\] are \(0.0, nan\)"),
        (X0_3D, (INF, None), "contain no finite float64 value"),
        (X0_FLOAT32, (0.1, 0.1 + 1e-12), "contain no finite float32 value"),
        (X0_3D, (X0_2D, 1), r"lower bound on x has shape \(2,\), but x0 has shape \(3,\)"),
        (X0_3D, (0, np.ones((3, 1))), r"upper bound on x has shape \(3, 1\)"),
        (X0_PYTREE, ({"w": 0}, None), "lower bound on x must be one value, or a pytree prefix"),
        (X0_3D, [(0, 1)], "has 1 entries.*each of the 3 variables"),
        (X0_3D, [(0, 1)] * 2, "has 2 entries.*each of the 3 variables"),
        ((X0_3D, X0_2D), [(0, 1)] * 2, "has 2 entries.*each of the 5 variables"),
        (X0_3D, [(0, 1), None, (0, 1)], r"bounds\[1\] is None.*\(None, None\)"),
        (X0_2D, [(0, 1), None], r"bounds\[1\] is None"),
        (np.zeros(3, complex), (0, 1), "complex, so it cannot have bounds"),
    ],
)
def test_bounds_reject_invalid_values_and_shapes(x0, bounds, message):
    with pytest.raises(ValueError, match=message):
        lj.Solver(bounds=bounds).init(x0)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        (5, r"must be \(lower, upper\).*not int"),
        ({"b": (0, 1), "w": (0, 1)}, "not dict. For a pytree x0"),
        (("0", "1"), "must be real"),
        ((0, 1j), "must be real"),
        (scipy.optimize.LinearConstraint(np.ones(3), 0, 1), "cannot be a LinearConstraint"),
        (scipy.optimize.NonlinearConstraint(sum, 0, 1), "cannot be a NonlinearConstraint"),
        (lj.LinearConstraint(np.ones(3), 0, 1), "Pass that as constraints"),
    ],
)
def test_bounds_reject_invalid_types(bounds, message):
    with pytest.raises(TypeError, match=message):
        lj.Solver(bounds=bounds).init(X0_PYTREE)
