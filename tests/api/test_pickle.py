"""Pickles and deep copies of the public objects."""

import copy
import os
import pickle
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lbfgs_jax as lj


def weighted_distance(x, weights):
    return jnp.sum(weights * (x["w"] - 1) ** 2) / 2


@pytest.mark.parametrize("size", [3, 2001])
def test_laplace_survives_pickle_and_deepcopy(size):
    weights, v = np.linspace(1, 2, size), {"w": np.ones(size), "name": "model"}
    result = lj.minimize(weighted_distance, {"w": np.zeros(size), "name": "model"}, weights)
    fit = lj.laplace(weighted_distance, result, weights)
    for restored in (pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit), copy.copy(fit)):
        assert_allclose(restored.covariance_times(v)["w"], 1 / weights, rtol=1e-6)


def test_result_from_another_process_has_equal_structure():
    code = (
        "import pickle, sys, lbfgs_jax as lj\n"
        "result = lj.minimize(lambda x: (x['w'] - 1) ** 2, {'w': 0.0, 'name': 'model'})\n"
        "hash(result.state.layout)\n"
        "sys.stdout.buffer.write(pickle.dumps(result))"
    )
    environment = os.environ | {"JAX_ENABLE_X64": "1", "PYTHONHASHSEED": "random"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment)
    layout = pickle.loads(output).state.layout
    expected = lj.minimize(lambda x: (x["w"] - 1) ** 2, {"w": 0.0, "name": "model"}).state.layout
    assert (layout, hash(layout)) == (expected, hash(expected))


def test_solver_survives_pickle_and_deepcopy_after_use():
    solver = lj.Solver(weighted_distance, np.array([1.0, 2.0]), gtol=1e-9)
    state = solver.init({"w": np.zeros(2)})
    for restored in (pickle.loads(pickle.dumps(solver)), copy.deepcopy(solver)):
        assert_allclose(restored.step(state).x["w"], solver.step(state).x["w"])
