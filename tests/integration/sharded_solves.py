"""Solves inside `jax.shard_map`. `test_jax_features.py` runs this on four CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec
from numpy.testing import assert_allclose

import lbfgs_jax as lj
from lbfgs_jax.backend import platform

jax.config.update("jax_enable_x64", True)
DATA = np.random.default_rng(0).normal(size=(2, 6, 3))


def map_problems(solve, in_specs):
    mesh = jax.make_mesh((2, 2), ("problem", "row"), (AxisType.Auto,) * 2)
    out_specs = PartitionSpec("problem")
    return jax.jit(jax.shard_map(solve, mesh=mesh, in_specs=in_specs, out_specs=out_specs))


def check_rows_shared_within_each_problem(**options):
    def solve(rows):
        loss = lambda x: jax.lax.psum(jnp.sum((x - rows[0]) ** 2), "row")
        return jax.tree.map(
            lambda leaf: jnp.asarray(leaf)[None], lj.minimize(loss, np.zeros(3), **options)
        )

    result = map_problems(solve, PartitionSpec("problem", "row"))(DATA)
    assert result.success.all()
    assert_allclose(result.x, DATA.mean(axis=1), atol=1e-6)


def check_initial_point_per_shard():
    loss = lambda x: jnp.sum((x**2 - np.array([1.0, 4.0])) ** 2)
    solve = lambda x0: lj.minimize(loss, x0[0], method="lbfgs", gtol=1e-8).x[None]
    x = map_problems(solve, PartitionSpec("problem"))(np.array([[0.9, -1.8], [-0.9, 1.8]]))
    assert_allclose(x, [[1, -2], [-1, 2]], atol=1e-8)


def check_bounds_per_shard():
    loss = lambda x: jnp.sum((x - 3) ** 2)
    solve = lambda upper: lj.minimize(loss, 0.0, bounds=(None, upper[0]), gtol=1e-8).x[None]
    assert_allclose(map_problems(solve, PartitionSpec("problem"))(np.array([1.0, 5.0])), [1, 3])


def check_solver_never_sums_gradients_of_separate_problems():
    def solve(center):
        return lj.Solver(lambda x: (x - center[0]) ** 2).init(0.0).jac[None]

    with pytest.raises((TypeError, ValueError), match=r"varying|pvary"):
        map_problems(solve, PartitionSpec("problem"))(np.array([1.0, 5.0]))


if __name__ == "__main__":
    check_rows_shared_within_each_problem()
    check_initial_point_per_shard()
    check_bounds_per_shard()
    check_solver_never_sums_gradients_of_separate_problems()
    platform._dispatch = platform.trace_for_accelerator
    check_rows_shared_within_each_problem(method="lbfgs", gtol=1e-8)
