"""Model-fitting problems. Each `make_*` function returns (objective, x0, data)."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.linalg import solve_triangular
from scipy.ndimage import gaussian_filter
from sklearn import datasets


def standardize(features):
    std = features.std(axis=0)
    return (features - features.mean(axis=0)) / np.where(std > 0, std, 1)


def add_intercept(features):
    return np.column_stack([features, np.ones(len(features))])


def make_logistic(raw):
    features, labels = datasets.load_breast_cancer(return_X_y=True)
    features = add_intercept(features if raw else standardize(features))

    def loss(w, features, labels):
        z = features @ w
        return jnp.mean(jnp.logaddexp(0, z) - labels * z) + 1e-3 * jnp.sum(w**2)

    return loss, np.zeros(features.shape[1]), (features, 1.0 * labels)


def make_softmax(load, raw):
    features, labels = load(return_X_y=True)
    features = add_intercept(features if raw else standardize(features))

    def loss(w, features, targets):
        logits = features @ w.reshape(features.shape[1], -1)
        return jnp.mean(optax.softmax_cross_entropy(logits, targets)) + 1e-3 * jnp.sum(w**2)

    targets = np.eye(labels.max() + 1)[labels]
    return loss, np.zeros(features.shape[1] * targets.shape[1]), (features, targets)


def make_poisson():
    features, counts = datasets.load_diabetes(return_X_y=True, scaled=False)

    def loss(w, features, counts):
        z = features @ w
        return jnp.mean(jnp.exp(z) - counts * z) / 100

    return loss, np.zeros(11), (add_intercept(features), counts)


def make_student_t():
    features, targets = datasets.load_diabetes(return_X_y=True)

    def loss(p, features, targets):
        z = (targets - features @ p[:-1]) * jnp.exp(-p[-1])
        return jnp.mean(2.5 * jnp.log1p(z**2 / 4)) + p[-1]

    return loss, np.zeros(12), (add_intercept(features), targets)


def make_gaussian_process():
    features, targets = datasets.load_diabetes(return_X_y=True)

    def loss(p, squared_differences, targets):
        kernel = jnp.exp(p[0] - squared_differences @ jnp.exp(p[2:])) + jnp.exp(p[1]) * jnp.eye(
            len(targets)
        )
        factor = jnp.linalg.cholesky(kernel)
        data_term = jnp.sum(solve_triangular(factor, targets, lower=True) ** 2) / 2
        return (data_term + jnp.sum(jnp.log(jnp.diag(factor))) + jnp.sum(p**2) / 50) / len(targets)

    features = standardize(features[:150])
    return (
        loss,
        np.full(12, -1.0),
        ((features[:, None] - features) ** 2, standardize(targets[:150])),
    )


def make_physics_informed():
    """Fit a two-hidden-layer network to u″ = −π²·sin(πx). u(±1) = 0 holds by construction."""
    width = 12

    def u(p, x):
        w1, b1, w2, b2, w3 = jnp.split(p, np.cumsum([width, width, width**2, width]))
        return (1 - x**2) * (jnp.tanh(jnp.tanh(w1 * x + b1) @ w2.reshape(width, -1) + b2) @ w3)

    def loss(p, points):
        curvature = jax.vmap(jax.grad(jax.grad(u, 1), 1), (None, 0))(p, points)
        return jnp.mean((curvature / np.pi**2 + jnp.sin(np.pi * points)) ** 2)

    x0 = np.random.default_rng(0).normal(size=width * (width + 4)) / 2
    return loss, x0, (np.linspace(-1, 1, 64),)


def make_deblurring(side_length=128):
    rng = np.random.default_rng(0)
    image = 1.0 * (gaussian_filter(rng.normal(size=(side_length, side_length)), 4) > 0)
    blur = gaussian_filter(np.eye(side_length), (2, 0))
    observed = blur @ image @ blur.T + 0.01 * rng.normal(size=image.shape)

    def loss(x, blur, observed):
        x = x.reshape(observed.shape)
        total_variation = sum(
            jnp.sum(jnp.sqrt(1e-2 + jnp.diff(x, axis=axis) ** 2)) for axis in (0, 1)
        )
        return jnp.sum((blur @ x @ blur.T - observed) ** 2) + 2e-3 * total_variation

    return loss, observed.ravel(), (blur, observed)


def make_factorization(row_count=300, column_count=200, rank=6):
    """Low-rank matrix completion, in which the observed fraction varies by row from 5% to 80%."""
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(row_count, rank)) @ rng.normal(size=(rank, column_count))
    mask = rng.random(matrix.shape) < np.geomspace(0.05, 0.8, row_count)[:, None]

    def loss(p, matrix, mask):
        left, right = jnp.split(p.reshape(-1, rank), [row_count])
        return (jnp.sum(mask * (left @ right.T - matrix) ** 2) + jnp.sum(p**2)) / row_count

    noisy = matrix + 0.1 * rng.normal(size=matrix.shape)
    return loss, 0.1 * rng.normal(size=(row_count + column_count) * rank), (noisy, 1.0 * mask)


def make_damped_wave():
    wave = lambda p, t: p[0] * jnp.exp(-p[1] * t) * jnp.cos(p[2] * t + p[3]) + p[4]
    times = np.linspace(0, 20, 200)
    targets = wave([30, 0.15, 1.3, 0.5, 100], times) + np.random.default_rng(0).normal(size=200)
    loss = lambda p, times, targets: jnp.mean((wave(p, times) - targets) ** 2)
    return loss, np.array([10, 0.3, 1.2, 0, 90]), (times, targets)


def make_bag_of_words(vocabulary_size=100_000, document_count=20_000):
    """Logistic regression on sparse features whose frequencies follow Zipf's law."""
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, vocabulary_size + 1)
    indices = rng.choice(vocabulary_size, (document_count, 20), p=frequencies / frequencies.sum())
    labels = (
        rng.normal(size=vocabulary_size)[indices].sum(axis=1) + rng.logistic(size=document_count)
        > 0
    )

    def loss(w, indices, labels):
        z = w[indices].sum(axis=1)
        return (jnp.sum(jnp.logaddexp(0, z) - labels * z) + jnp.sum(w**2) / 2) / 100

    return loss, np.zeros(vocabulary_size), (indices.astype(np.int32), 1.0 * labels)


TUNING = {
    "logistic, raw features": lambda: make_logistic(raw=True),
    "digits, standardized": lambda: make_softmax(datasets.load_digits, raw=False),
    "Poisson, raw features": make_poisson,
    "Gaussian process": make_gaussian_process,
    "physics-informed network": make_physics_informed,
    "deblurring": make_deblurring,
}
HELD_OUT = {
    "damped wave": make_damped_wave,
    "Student's t regression": make_student_t,
    "logistic, standardized": lambda: make_logistic(raw=False),
    "wine, raw features": lambda: make_softmax(datasets.load_wine, raw=True),
    "digits, raw features": lambda: make_softmax(datasets.load_digits, raw=True),
    "matrix factorization": make_factorization,
    "bag of words": make_bag_of_words,
}
