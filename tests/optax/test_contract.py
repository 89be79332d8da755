"""What optax's wrappers and callers expect of any transformation."""

from typing import TYPE_CHECKING

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from numpy.testing import assert_allclose

from lbfgs_jax import optax as quasi_newton

if TYPE_CHECKING:
    from jax import Array

OPTIMIZERS = {
    "lbfgs": quasi_newton.lbfgs(),
    "optax search": quasi_newton.lbfgs(linesearch=optax.scale_by_zoom_linesearch(5)),
    "bfgs": quasi_newton.bfgs(),
    "owlqn": quasi_newton.owlqn(0.1, bounds=(-1, 1)),
    "scale_by_lbfgs": quasi_newton.scale_by_lbfgs(),
    "online_lbfgs": quasi_newton.online_lbfgs(),
}
parametrize_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)


def loss(params: Array, center: Array = 1.0):
    return jnp.sum((params["w"] - center) ** 2)


@parametrize_optimizer
def test_init_accepts_abstract_params(optimizer):
    params = {"w": jnp.zeros(3, jnp.float32), "b": jnp.zeros(())}
    chex.assert_trees_all_equal(
        optimizer.init(jax.eval_shape(lambda: params)), optimizer.init(params), strict=True
    )


@parametrize_optimizer
def test_partition_accepts_unused_label(optimizer):
    params = {"w": jnp.zeros(3)}
    partition = optax.partition({"used": optax.sgd(0.5), "unused": optimizer}, {"w": "used"})
    value, grad = jax.value_and_grad(loss)(params)
    updates, _ = partition.update(
        *(grad, partition.init(params), params),
        value=value,
        grad=grad,
        value_fn=loss,
        full_params=params,
    )
    assert_allclose(updates["w"], 1)


def test_update_does_not_evaluate_annotations_of_value_fn():
    optimizer, params = OPTIMIZERS["lbfgs"], {"w": jnp.zeros(3)}
    value, grad = jax.value_and_grad(loss)(params, 2.0)
    _, state = optimizer.update(
        grad, optimizer.init(params), params, value=value, grad=grad, value_fn=loss, center=2.0
    )
    assert state.value < value
