"""Logistic and softmax regressions."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from benchmarks.families.case import Family, Problem
from benchmarks.families.datasets import load_digits, load_statsmodels_dataset, sample_rows
from benchmarks.families.regression import build_linear_problem

SPARSE_VARIABLE_COUNT = 100_000
DIGIT_CLASS_COUNT = 10


def compute_cross_entropy(logits, labels):
    return jnp.mean(jnp.logaddexp(0, logits) - labels * logits)


def compute_logistic_loss(x, features, labels):
    return compute_cross_entropy(features @ x, labels)


def compute_sparse_logistic_loss(x, column_indices, values, labels):
    logits = jnp.sum(x[column_indices] * values, axis=1)
    return compute_cross_entropy(logits, labels) + 0.5 * jnp.sum(x**2) / len(labels)


def compute_softmax_loss(x, features, labels):
    """The intercepts are not penalized, so their sum is a null direction."""
    coefficients = x.reshape(-1, DIGIT_CLASS_COUNT)
    log_probabilities = jax.nn.log_softmax(features @ coefficients[1:] + coefficients[0])
    log_likelihood = jnp.mean(jnp.take_along_axis(log_probabilities, labels[:, None], axis=1))
    return 0.5 * jnp.sum(coefficients[1:] ** 2) / len(labels) - log_likelihood


def sample_labels(rng, logits):
    return (rng.random(logits.shape) < scipy.special.expit(logits)).astype(float)


def generate_logistic_raw(rng):
    """Fair's survey of extramarital affairs."""
    features, durations = sample_rows(rng, 1500, *load_statsmodels_dataset("fair"))
    return build_linear_problem(features, (durations > 0).astype(float))


def generate_logistic_one_hot(rng):
    """All eight indicator columns beside the intercept (a singular Hessian), and a raw income."""
    features = np.column_stack([np.eye(8)[rng.integers(8, size=2000)], rng.normal(size=(2000, 2))])
    labels = sample_labels(rng, features @ rng.normal(0, 0.7, 10))
    features[:, -1] = 5e4 + 2e4 * features[:, -1]
    return build_linear_problem(features, labels)


def generate_logistic_separable(rng):
    features = rng.normal(size=(100, 3))
    return build_linear_problem(features, (features @ rng.normal(size=3) > 0.2).astype(float))


def generate_logistic_sparse(rng):
    """5,000 documents of 20 tokens, with token frequencies that follow Zipf's law."""
    shape = (5000, 20)
    column_indices = (SPARSE_VARIABLE_COUNT ** rng.random(shape)).astype(int) - 1
    values = rng.uniform(0.2, 1, shape)
    logits = np.sum(rng.normal(size=SPARSE_VARIABLE_COUNT)[column_indices] * values, axis=1)
    args = (column_indices, values, sample_labels(rng, logits))
    return Problem(np.zeros(SPARSE_VARIABLE_COUNT), args)


def generate_softmax_digits(rng):
    pixels, labels = sample_rows(rng, 400, *load_digits())
    return Problem(np.zeros((pixels.shape[1] + 1) * DIGIT_CLASS_COUNT), (pixels / 16, labels))


LOGISTIC_RAW = Family(
    "logistic_raw", compute_logistic_loss, generate_logistic_raw, min_loss_scale=1
)
LOGISTIC_ONE_HOT = Family(
    "logistic_one_hot", compute_logistic_loss, generate_logistic_one_hot, min_loss_scale=1
)
LOGISTIC_SEPARABLE = Family(
    "logistic_separable",
    compute_logistic_loss,
    generate_logistic_separable,
    min_loss_scale=1,
    infimum=0,
    has_minimum=False,
)
LOGISTIC_SPARSE = Family(
    "logistic_sparse", compute_sparse_logistic_loss, generate_logistic_sparse, min_loss_scale=1
)
SOFTMAX_DIGITS = Family(
    "softmax_digits", compute_softmax_loss, generate_softmax_digits, min_loss_scale=1
)
