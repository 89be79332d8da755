"""The resolution of `xp`, and the host's shortcuts for scalars against NumPy's functions."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from lbfgs_jax.backend import host, numpy_primitives, xp
from lbfgs_jax.backend.pytree import is_inside_jit

FLOATS = [
    scalar_type(value)
    for scalar_type in (np.float32, np.float64, float)
    for value in (-np.inf, -1.5, 0, 2, np.inf, np.nan)
]


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_scalar_extremum_matches_numpy(name):
    for a, b in itertools.product(FLOATS, repeat=2):
        assert_identical(getattr(numpy_primitives, name)(a, b), getattr(np, name)(a, b))


def test_scalar_isfinite_matches_numpy():
    for value in FLOATS:
        assert_identical(numpy_primitives.isfinite(value), np.isfinite(value))


def test_rem_has_the_sign_of_the_dividend():
    for a, b in itertools.product(np.int32([-7, 0, 7]), np.int32([-3, 3])):
        assert_identical(numpy_primitives.rem(a, b), np.fmod(a, b))


def test_take_index_clamps_an_index_that_is_out_of_range():
    array = np.arange(24.0).reshape(2, 3, 4)
    for index, axis in itertools.product(np.int32([-1, 0, 1, 9]), [0, 1, 2, -1]):
        expected = array.take(index, axis, mode="clip")
        assert_identical(numpy_primitives.take_index(array, index, axis), expected)


def test_use_numpy_affects_only_its_thread_and_block():
    with ThreadPoolExecutor(1) as executor, host.use_numpy():
        assert xp.zeros is np.zeros
        assert executor.submit(lambda: xp.zeros).result() is jnp.zeros
        with pytest.raises(ZeroDivisionError), host.use_jax():
            assert xp.zeros is jnp.zeros
            raise ZeroDivisionError
        assert xp.zeros is np.zeros
    assert xp.zeros is jnp.zeros


def test_is_inside_jit_ignores_other_transformations():
    results = []

    def record_result(x):
        results.append(is_inside_jit())
        return x

    for transform in lambda f: f, jax.vmap, jax.jit, lambda f: jax.jit(jax.vmap(f)):
        transform(lambda x: record_result(x))(np.zeros(1))
    assert results == [False, False, True, True]
