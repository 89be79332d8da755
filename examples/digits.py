"""Fit a multinomial logistic regression to scikit-learn's digits through three entry points."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import lbfgs_jax as lj
from lbfgs_jax.optax import lbfgs

jax.config.update("jax_enable_x64", True)


def compute_logits(params, images):
    return images @ params["weights"] + params["bias"]


def loss(params, images, labels):
    """scikit-learn's objective at C = 1."""
    cross_entropies = optax.softmax_cross_entropy_with_integer_labels(
        compute_logits(params, images), labels
    )
    return jnp.sum(cross_entropies) + jnp.sum(params["weights"] ** 2) / 2


def fit_with_minimize(x0, data):
    return lj.minimize(loss, x0, args=data).x


@jax.jit
def fit_with_step(x0, data):
    solver = lj.Solver(loss, args=data)
    return jax.lax.while_loop(lambda state: ~state.done, solver.step, solver.init(x0)).x


@jax.jit
def fit_with_optax(x0, data):
    optimizer, value_fn = lbfgs(), lambda params: loss(params, *data)

    def step(_, carry):
        params, state = carry
        value, grad = optax.value_and_grad_from_state(value_fn)(params, state=state)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=value_fn
        )
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, 400, step, (x0, optimizer.init(x0)))[0]


def main():
    images, labels = load_digits(return_X_y=True)
    images = images / 16
    reference = LogisticRegression(solver="newton-cg", tol=1e-12).fit(images, labels)
    x0 = {"weights": jnp.zeros((64, 10)), "bias": jnp.zeros(10)}

    print(f"{'':18}{'loss':>12}{'accuracy':>10}   max weight difference from scikit-learn")
    for fit in (fit_with_minimize, fit_with_step, fit_with_optax):
        params = fit(x0, (images, labels))
        accuracy = np.mean(compute_logits(params, images).argmax(axis=1) == labels)
        max_difference = np.max(np.abs(params["weights"] - reference.coef_.T))
        value = loss(params, images, labels)
        print(f"{fit.__name__:18}{value:12.6f}{accuracy:10.2%}   {max_difference:.0e}")
        np.testing.assert_allclose(params["weights"], reference.coef_.T, atol=1e-4)


if __name__ == "__main__":
    main()
