"""B and H as operators, against plain dense matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import lbfgs_jax as lj
from tests.helpers import dense_inverse, pairs_of, states
from tests.problems import rosenbrock, spd_matrix

START = np.linspace(-1.2, 1.0, 4)
V = np.array([1.0, -2.0, 0.5, 3.0])


def close(actual, expected):
    assert_allclose(actual, expected, atol=1e-8 * abs(expected).max())


def assert_is(operator, matrix):
    """Check every operation of an operator, and of its inverse."""
    for op, dense in [(operator, matrix), (operator.inverse(), np.linalg.inv(matrix))]:
        close(op.todense(), dense)
        close(op @ V, dense @ V)
        close(op.solve(V), np.linalg.solve(dense, V))
        close(op.diagonal(), np.diag(dense))
        assert_allclose(op.logdet(), np.linalg.slogdet(dense)[1], atol=1e-7)


def random_pairs(seed, scale=1.0):
    """More pairs than variables, each from another Hessian."""
    s = np.random.default_rng(seed).normal(size=(6, 4))
    return s, scale * np.array([spd_matrix(4, 10, seed + k) @ s[k] for k in range(6)])


def scalar_start(s, y):
    return np.eye(len(s)) * (s @ y) / (y @ y)


def at_start(method, x0=START, **options):
    """The result of a solve that has made no evaluation, and so holds the start matrix."""
    solver = lj.Solver(method=method, **options)
    return solver.result(solver.init(x0))


def test_the_compact_form_matches_the_dense_one_as_the_history_wraps():
    solver = lj.Solver(rosenbrock, method=lj.LBFGS(memory=3, scaling="scalar"), maxiter=8)
    found = states(solver, START)
    for k in range(1, 9):
        pairs = pairs_of(found[: k + 1])
        h = dense_inverse(scalar_start(*pairs[-1]), pairs[-3:])
        assert_is(solver.result(found[k]).hess_inv, h)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.floats(-30, 30))
def test_any_pairs_give_the_dense_matrix(seed, exponent):
    s, y = random_pairs(seed, 10**exponent)
    h = dense_inverse(scalar_start(s[-1], y[-1]), zip(s, y, strict=True))
    assert_is(lj.compact_hessian(s, y), np.linalg.inv(h))


@pytest.mark.parametrize("diagonal", [0.5, [1.0, 2.0, 3.0, 4.0]])
def test_compact_hessian_starts_from_the_given_diagonal(diagonal):
    s, y = random_pairs(0)
    h = dense_inverse(np.eye(4) * diagonal, zip(s, y, strict=True))
    assert_allclose(lj.compact_hessian(s, y, diagonal).inverse().todense(), h, rtol=1e-9)


def test_compact_hessian_skips_pairs_without_curvature():
    s, y = random_pairs(0)
    y[1], y[3], y[5] = np.nan, 0, -y[5]
    h = dense_inverse(scalar_start(s[4], y[4]), zip(s[::2], y[::2], strict=True))
    assert_is(lj.compact_hessian(s, y), np.linalg.inv(h))
    assert_is(lj.compact_hessian(s, -s), np.eye(4))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((V, V), r"s\[None\]"),
        (([V, V], [V]), "one shape"),
        (([V], [1j * V]), "real"),
        (([V], [V], -1.0), "hess_inv0"),
        (([V], [V], np.inf), "hess_inv0"),
        (([V], [V], np.eye(4)), "hess_inv0"),
    ],
)
def test_compact_hessian_refuses_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        lj.compact_hessian(*arguments)


@pytest.mark.parametrize("form", ["inverse", "cholesky"])
def test_dense_operators(form):
    matrix = spd_matrix(4, 100)
    assert_is(at_start(lj.BFGS(form=form, hess0=matrix)).hess, matrix)


def test_an_indefinite_operator():
    matrix = spd_matrix(4, 100) - 0.1 * np.eye(4)
    assert_is(at_start(lj.SR1(hess0=matrix)).hess, matrix)


def test_the_diagonal_of_a_dense_h_needs_no_factorisation():
    h = spd_matrix(4, 1e12)
    hess_inv = at_start(lj.BFGS(hess_inv0=h), START.astype("float32")).hess_inv
    assert_allclose(hess_inv.diagonal(), np.diag(h), rtol=1e-6)


def test_an_operator_multiplies_from_either_side():
    hess = lj.compact_hessian(*random_pairs(0))
    dense, rows = np.asarray(hess.todense()), np.stack([V, START])
    assert_allclose(V @ hess @ V, V @ dense @ V)
    assert_allclose(jnp.asarray(rows) @ hess, rows @ dense)
    assert_allclose(np.asarray(hess), dense)


def test_pytrees_are_flattened_in_the_order_of_their_leaves():
    matrix, x0 = spd_matrix(4, 100), {"a": np.zeros(1, complex), "b": np.zeros((2, 1)), "n": 3}
    hess = at_start(lj.SR1(hess0=matrix), x0).hess
    product = hess @ {"a": V[:1] + 1j * V[1:2], "b": V[2:, None], "n": 3}
    assert_allclose([*product["a"].real, *product["a"].imag, *product["b"][:, 0]], matrix @ V)
    assert_allclose(hess.todense(), matrix)


def test_frozen_variables_have_zero_rows_and_columns():
    matrix, free = spd_matrix(4, 100), np.array([True, False, True, True])
    hess = at_start(lj.BFGS(hess0=matrix), frozen=~free).hess
    assert_allclose(hess.todense(), matrix * np.outer(free, free), atol=1e-12)
    assert_array_equal(hess.inverse().diagonal() == 0, ~free)
    assert_allclose(hess.logdet(), np.linalg.slogdet(matrix[free][:, free])[1])


def test_operators_are_negative_after_maximising():
    hess_inv = at_start("bfgs", maximize=True).hess_inv
    assert_array_equal(hess_inv @ V, -V)
    assert_array_equal(hess_inv.diagonal(), -1)


def test_a_batch_of_operators_must_be_mapped_over():
    s, y = random_pairs(0)
    batch = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), lj.compact_hessian(s, y))
    with pytest.raises(ValueError, match="vmap"):
        batch @ V
    assert_allclose(jax.vmap(lambda b: b @ s[-1])(batch), [y[-1], y[-1]])


def test_bad_operands_are_refused():
    hess = lj.compact_hessian(*random_pairs(0))
    with pytest.raises(ValueError, match=r"cannot multiply shape \(3,\)"):
        hess @ np.ones(3)
    for operand in (1j * V, 1j * np.eye(4)):
        with pytest.raises(TypeError, match="complex"):
            hess @ operand


def test_a_preconditioned_model_has_only_h():
    matrix = spd_matrix(4, 100)
    result = at_start(lj.LBFGS(preconditioner=lambda v: matrix @ v))
    assert_allclose(result.hess_inv.diagonal(), np.diag(matrix))
    with pytest.raises(ValueError, match="hess_inv @ v"):
        result.hess @ V


def test_a_huge_dense_matrix_is_refused():
    hess_inv = at_start(lj.LBFGS(memory=1), np.zeros(10**6, "float32")).hess_inv
    with pytest.raises(MemoryError, match="operator @ v"):
        hess_inv.todense()
