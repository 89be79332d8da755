"""The accepted formats of `constraints`, and the errors for all others."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse

import lbfgs_jax as lj
from lbfgs_jax import LinearConstraint, NonlinearConstraint

TARGET, X0 = np.array([3.0, 1, 0]), np.zeros(3)
# The projection of TARGET onto x₀ + x₁ + x₂ ≤ 1 and x₂ ≥ 0.
MATRIX, LOWER, UPPER = np.array([[1.0, 1, 1], [0, 0, 1]]), [-np.inf, 0], [1, np.inf]
SOLUTION, MULTIPLIERS = [1.5, -0.5, 0], [-1.5, 1.5]


def distance(x):
    return jnp.sum((x - TARGET) ** 2) / 2


FORMATS = {
    "matrix": LinearConstraint(MATRIX, LOWER, UPPER),
    "lists": [LinearConstraint([[1, 1, 1], [0, 0, 1]], [None, 0], [1, None])],
    "rows": LinearConstraint(list(MATRIX), LOWER, UPPER),
    "vectors": (LinearConstraint(MATRIX[0], upper=1), LinearConstraint(MATRIX[1], 0)),
    "pandas": LinearConstraint(pd.DataFrame(MATRIX), pd.Series(LOWER), pd.Series(UPPER)),
    "sparse": scipy.optimize.LinearConstraint(scipy.sparse.csr_array(MATRIX), LOWER, UPPER),
    "args": NonlinearConstraint(lambda x, a: a @ x, LOWER, UPPER, args=MATRIX),
    "scipy_list": scipy.optimize.NonlinearConstraint(
        lambda x: [x.sum(), x[2]], np.array(LOWER), UPPER
    ),
    "scipy_dicts": [
        {
            "type": "ineq",
            "fun": lambda x, b: b - np.sum(x),
            "args": (1,),
            "jac": lambda x, b: -np.ones(3),
        },
        {"type": "ineq", "fun": lambda x: x[2]},
    ],
    "pytree_output": NonlinearConstraint(
        lambda x: {"a": x.sum(), "b": x[2:]}, {"a": None, "b": 0}, {"a": 1, "b": None}
    ),
    "named": {
        "budget": LinearConstraint(MATRIX[0], upper=1),
        "floor": LinearConstraint(MATRIX[1], 0),
    },
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_same_solution(name):
    result = lj.minimize(distance, X0, constraints=FORMATS[name])
    np.testing.assert_allclose(result.x, SOLUTION, atol=1e-8)
    expected = np.abs(MULTIPLIERS) if name == "scipy_dicts" else MULTIPLIERS
    np.testing.assert_allclose(np.hstack(jax.tree.leaves(result.multipliers)), expected, rtol=1e-7)


def test_multipliers_have_structure_of_constraints_and_outputs():
    constraints = {
        "limits": [FORMATS["pytree_output"]],
        "inactive": LinearConstraint(np.eye(3), -9),
    }
    multipliers = lj.minimize(distance, X0, constraints=constraints).multipliers
    assert jax.tree.map(jnp.shape, multipliers) == {
        "limits": [{"a": (), "b": (1,)}],
        "inactive": (3,),
    }
    np.testing.assert_array_equal(multipliers["inactive"], 0)


@pytest.mark.parametrize(
    "matrix", [MATRIX, {"a": MATRIX[:, :2], "b": MATRIX[:, 2], "count": None}], ids=["flat", "tree"]
)
def test_linear_constraint_applies_to_pytree(matrix):
    fun = lambda x: distance(jnp.append(x["a"], x["b"]))
    x0 = {"a": np.zeros(2), "b": 0.0, "count": np.arange(2)}
    result = lj.minimize(fun, x0, constraints=LinearConstraint(matrix, LOWER, UPPER))
    np.testing.assert_allclose([*result.x["a"], result.x["b"]], SOLUTION, atol=1e-8)


def test_frozen_variables_keep_their_columns():
    fun = lambda x: distance(jnp.stack([x["a"], *x["b"]]))
    frozen = {"a": True, "b": np.array([False, True])}
    constraint = LinearConstraint([1, 1, 1], 1, 1)
    result = lj.minimize(
        fun, {"a": 2.0, "b": np.array([0, 4.0])}, constraints=constraint, frozen=frozen
    )
    np.testing.assert_allclose([result.x["a"], *result.x["b"]], [2, -5, 4])


def test_complex_variable_takes_real_constraint():
    circle = NonlinearConstraint(lambda z: jnp.abs(z) ** 2, 1, 1)
    result = lj.minimize(lambda z: jnp.abs(z - (3 + 4j)) ** 2, 1 + 0j, constraints=circle)
    np.testing.assert_allclose(result.x, 0.6 + 0.8j, rtol=1e-7)


def test_maximize_keeps_multiplier_as_derivative_of_value():
    result = lj.maximize(lambda x: -distance(x), X0, constraints=FORMATS["matrix"])
    np.testing.assert_allclose(result.multipliers, np.negative(MULTIPLIERS), rtol=1e-7)


@pytest.mark.parametrize("constraints", [None, (), [], LinearConstraint(np.zeros((0, 3)), 0)])
def test_empty_constraints_give_unconstrained_solve(constraints):
    result = lj.minimize(distance, X0, constraints=constraints)
    np.testing.assert_array_equal(result.x, lj.minimize(distance, X0).x)
    assert result.multipliers is None and result.constraint_violation == 0


def test_new_limits_matrices_and_arguments_do_not_recompile(no_compilation):
    def solve(factor):
        ball = NonlinearConstraint(
            lambda x, c: jnp.sum((x - c) ** 2), upper=9 * factor, args=(factor,)
        )
        return lj.minimize(
            distance,
            X0,
            constraints=[LinearConstraint(factor * MATRIX, LOWER, [2 * factor, 9]), ball],
        )

    solve(1.5)
    with no_compilation():
        result = solve(2.5)
    np.testing.assert_allclose(result.x, [2, 0, 0], atol=1e-8)


def test_result_can_be_pickled_and_copied():
    result = lj.minimize(distance, X0, constraints=FORMATS["args"])
    restored = pickle.loads(pickle.dumps(result))
    np.testing.assert_array_equal(restored.multipliers, result.multipliers)
    assert lj.laplace(distance, copy.deepcopy(result)).success
    with pytest.raises(ValueError, match="pickle does not store"):
        lj.laplace(distance, restored)


BAD_INPUTS = {
    "columns": (LinearConstraint(np.ones((2, 4)), 0), ValueError, r"shape \(2, 4\).*3 variables"),
    "limit_shape": (
        LinearConstraint(MATRIX, np.zeros(3)),
        ValueError,
        r"lower limit.*shape \(3,\)",
    ),
    "limit_tree": (NonlinearConstraint(lambda x: {"a": x}, {"b": 0}), ValueError, "pytree prefix"),
    "crossed": (LinearConstraint(MATRIX, [0, 2], 1), ValueError, "2.0 and 1.0 in row 1"),
    "nan": (LinearConstraint(MATRIX, np.nan), ValueError, "nan"),
    "no_limit": (NonlinearConstraint(jnp.sum), ValueError, "no limit"),
    "text_limit": (NonlinearConstraint(jnp.sum, "1"), TypeError, "must be real"),
    "comparison": (NonlinearConstraint(lambda x: x[0] > 0, 0), TypeError, "not a comparison"),
    "no_output": (NonlinearConstraint(lambda x: None, 0), TypeError, "at least one array"),
    "numpy": (NonlinearConstraint(lambda x: np.dot(TARGET, x), 0), TypeError, "cannot trace"),
    "type": ({"type": "le", "fun": jnp.sum}, ValueError, '"eq" or "ineq"'),
    "key": ({"type": "eq", "fun": jnp.sum, "lb": 1}, ValueError, "unknown keys"),
    "function": (jnp.sum, TypeError, "must be a LinearConstraint"),
    "keep_feasible": (
        scipy.optimize.LinearConstraint(MATRIX, 0, keep_feasible=True),
        ValueError,
        "keep_feasible",
    ),
}


@pytest.mark.parametrize("name", BAD_INPUTS)
def test_bad_constraint_raises_with_its_name(name):
    constraint, error_type, pattern = BAD_INPUTS[name]
    with pytest.raises(error_type, match=pattern) as raised:
        lj.minimize(distance, X0, constraints=[FORMATS["matrix"], constraint])
    assert "constraints[1]" in str(raised.value)


@pytest.mark.parametrize(
    "options", [{"l1": 0.1}, {"method": "sr1"}, {"method": lj.LBFGS(preconditioner=lambda v: v)}]
)
def test_unsupported_combination_raises(options):
    with pytest.raises(ValueError, match=r"cannot be combined with constraints\[0\]"):
        lj.minimize(distance, X0, constraints=FORMATS["lists"], **options)


def test_too_many_rows_are_refused_before_evaluation():
    huge = NonlinearConstraint(lambda x: jnp.ones((10**6, 10**6)) * x[0], 0)
    with pytest.raises(ValueError, match="1,000,000,000,000 rows, and the limit is 2,000"):
        lj.minimize(distance, X0, constraints=huge)
