"""`Result`: indexing a batch, and reading the status by name."""

import collections.abc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lbfgs_jax as lj

X0S = np.array([[-2.0], [2.0], [np.nan], [0.5]])


def double_well(x):
    return jnp.sum((x**2 - 1) ** 2 + 0.3 * x)


@pytest.fixture(scope="module")
def batch():
    with pytest.warns(lj.ConvergenceWarning):
        return lj.minimize_batch(
            double_well, X0S, bounds=([-3.0], [3.0]), gtol=1e-9, method="lbfgs"
        )


def test_getitem_selects_best_of_multi_start(batch, no_compilation):
    index = jnp.nanargmin(batch.fun)
    with no_compilation():
        best = batch[index]
    expected = np.roots([4, 0, -4, 0.3]).min()
    assert_allclose(best.x, [expected], rtol=1e-8)
    assert best.status_name == "GTOL"
    assert_allclose(lj.laplace(double_well, best).covariance(), [[1 / (12 * expected**2 - 4)]])
    assert best.hess_inv.todense().shape == (1, 1)


@pytest.mark.parametrize(
    "index", [-1, slice(1, None, 2), [3, 0], np.array([True, False, False, True]), None, (..., 1)]
)
def test_getitem_matches_numpy_indexing_of_problems(batch, index):
    expected = jax.tree.map(lambda leaf: np.asarray(leaf)[np.arange(4)[index]], batch)
    chex.assert_trees_all_equal(batch[index], expected)


def test_getitem_supports_traced_index_and_two_batch_axes(batch):
    chex.assert_trees_all_equal(jax.jit(lambda result, i: result[i])(batch, 3), batch[3])
    assert_array_equal(jax.jit(lambda: batch[1].x)(), batch.x[1])
    grid = batch[np.array([[0, 1], [3, 0], [1, 1]])]
    assert (len(grid), len(grid[0])) == (3, 2)
    assert_array_equal(grid[1, 0].x, batch.x[3])
    assert_array_equal(grid[:, 1].x, batch.x[np.array([1, 0, 1])])


def test_getitem_keeps_options_that_stacked_states_share():
    solver = lj.Solver(double_well, bounds=([-3.0, -2.0], [3.0, 2.0]))
    state = solver.init(np.ones(2))
    result = solver.result(jax.tree.map(lambda leaf: np.stack([leaf, leaf]), state))
    chex.assert_trees_all_equal(result[1], solver.result(state))


def test_batch_is_iterable_and_rejects_invalid_index(batch):
    assert [result.status_name for result in batch] == ["GTOL", "GTOL", "NON_FINITE", "GTOL"]
    assert_array_equal(batch.status_name == "GTOL", batch.success)
    assert len(batch[batch.success]) == 3
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        batch[jnp.int32(4)]
    with pytest.raises(IndexError, match="too many indices"):
        batch[0, 0]
    with pytest.raises(TypeError, match=r"Use result\.x"):
        batch["x"]


def test_single_result_is_truthy_and_not_a_sequence(batch):
    result = batch[0]
    assert result
    assert not np.iterable(result)
    assert not isinstance(result, collections.abc.Sequence)
    assert np.array([result, result]).shape == (2,)
    for operation in (len, list, lambda result: result[0]):
        with pytest.raises(TypeError, match="one solve, not a batch"):
            operation(result)
