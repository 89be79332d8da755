"""Full-batch networks of 500 to 5,000 weights. Each `make_*` returns (objective, x0, data)."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

from benchmarks.models import standardize


def make_network(widths, activation=jnp.tanh, seed=0):
    """Return a multilayer perceptron as a function of flat weights, and its initial weights."""
    rng, shapes = np.random.default_rng(seed), list(itertools.pairwise(widths))
    initial = [
        part
        for rows, columns in shapes
        for part in (rng.normal(size=rows * columns) / np.sqrt(rows), np.zeros(columns))
    ]
    offsets = np.cumsum([part.size for part in initial])[:-1]

    def predict(weights, inputs):
        parts = jnp.split(weights, offsets)
        for index, shape in enumerate(shapes):
            inputs = activation(inputs) if index else inputs
            inputs = inputs @ parts[2 * index].reshape(shape) + parts[2 * index + 1]
        return inputs

    return predict, np.concatenate(initial)


def make_regression(widths, target, row_count, activation=jnp.tanh):
    predict, x0 = make_network(widths, activation)
    inputs = np.random.default_rng(1).uniform(-1, 1, (row_count, widths[0]))
    loss = lambda w, inputs, targets: jnp.mean((predict(w, inputs)[:, 0] - targets) ** 2)
    return loss, x0, (inputs, target(*inputs.T))


def make_digits_classifier(hidden_width, row_count):
    features, labels = datasets.load_digits(return_X_y=True)
    predict, x0 = make_network((64, hidden_width, 10))

    def loss(w, features, targets):
        cross_entropy = optax.softmax_cross_entropy(predict(w, features), targets)
        return jnp.mean(cross_entropy) + 1e-4 * jnp.sum(w**2)

    return loss, x0, (standardize(features[:row_count]), np.eye(10)[labels[:row_count]])


def make_autoencoder():
    features = standardize(datasets.load_wine().data)
    predict, x0 = make_network((13, 24, 3, 24, 13))
    loss = lambda w, rows: jnp.mean((predict(w, rows) - rows) ** 2) + 1e-4 * jnp.sum(w**2)
    return loss, x0, (features,)


def differentiate(function, points, axis):
    """Return the derivative along `axis` of a function that acts on each row of `points`."""
    return jax.jvp(function, (points,), (jnp.zeros_like(points).at[:, axis].set(1),))[1]


def make_poisson_network(width):
    """Δu = −2π²·sin(πx)·sin(πy) on [−1, 1]². The boundary condition holds by construction."""
    predict, x0 = make_network((2, width, width, 1))

    def loss(w, points):
        u = lambda p: jnp.prod(1 - p**2, axis=1) * predict(w, p)[:, 0]
        laplacian = sum(
            differentiate(lambda p, axis=axis: differentiate(u, p, axis), points, axis)
            for axis in (0, 1)
        )
        source = jnp.prod(jnp.sin(np.pi * points), axis=1)
        return jnp.mean((laplacian / (2 * np.pi**2) + source) ** 2)

    return loss, x0, (np.random.default_rng(1).uniform(-1, 1, (200, 2)),)


def make_burgers_network(width):
    """uₜ + u·uₓ = 0.1·uₓₓ with u(0, x) = −sin(πx) and u(t, ±1) = 0, which hold by construction."""
    predict, x0 = make_network((2, width, width, width, 1))

    def loss(w, points):
        def u(p):
            t, x = p.T
            return t * (1 - x**2) * predict(w, p)[:, 0] - jnp.sin(np.pi * x)

        u_x = lambda p: differentiate(u, p, 1)
        advection = differentiate(u, points, 0) + u(points) * u_x(points)
        return jnp.mean((advection - 0.1 * differentiate(u_x, points, 1)) ** 2)

    return loss, x0, (np.random.default_rng(1).uniform((0, -1), (1, 1), (200, 2)),)


def compute_wave(x, y):
    return np.sin(3 * x) * np.cos(2 * y) + x * y


def compute_bump(x, y, z):
    return np.exp(-2 * (x**2 + y**2)) * np.cos(2 * z) + 0.3 * np.sin(4 * x * y)


TUNING = {
    "regression, small": lambda: make_regression((2, 20, 20, 1), compute_wave, 256),
    "Poisson equation": lambda: make_poisson_network(30),
    "digits classifier": lambda: make_digits_classifier(16, 500),
    "regression, large": lambda: make_regression((2, 52, 52, 1), compute_wave, 400),
}
HELD_OUT = {
    "Burgers' equation": lambda: make_burgers_network(16),
    "autoencoder": make_autoencoder,
    "regression, SiLU": lambda: make_regression((3, 40, 40, 1), compute_bump, 400, jax.nn.silu),
    "regression, deep": lambda: make_regression((3, 46, 46, 46, 1), compute_bump, 300),
}
