"""Finite mixtures, by maximum likelihood."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jax.scipy.stats import t as student_t

from benchmarks.families.case import Family, Problem


def compute_gaussian_mixture_loss(x, samples):
    """Every component has a logit, so their sum is a null direction."""
    logits, means, log_scales = x.reshape(3, -1)
    log_densities = norm.logpdf(samples[:, None], means, jnp.exp(log_scales))
    return -jnp.mean(jax.nn.logsumexp(jax.nn.log_softmax(logits) + log_densities, axis=1))


def generate_gaussian_mixture(rng):
    components = rng.choice(3, 400, p=[0.5, 0.3, 0.2])
    samples = rng.normal(np.take([-2, 1, 5], components), np.take([1, 0.6, 1.5], components))
    means = np.quantile(samples, [0.2, 0.5, 0.8])
    return Problem(np.concatenate([np.zeros(3), means, np.zeros(3)]), (samples,))


GAUSSIAN_MIXTURE = Family(
    "gaussian_mixture", compute_gaussian_mixture_loss, generate_gaussian_mixture, min_loss_scale=1
)


def compute_student_mixture_loss(x, samples):
    """x holds one logit, and a location, a log scale and log degrees of freedom per component."""
    locations, log_scales, log_degrees = x[1:].reshape(3, 2)
    log_weights = jax.nn.log_sigmoid(jnp.array([x[0], -x[0]]))
    log_densities = student_t.logpdf(
        samples[:, None], jnp.exp(log_degrees), locations, jnp.exp(log_scales)
    )
    return -jnp.mean(jax.nn.logsumexp(log_weights + log_densities, axis=1))


def generate_student_mixture(rng):
    """Waiting times in minutes, from two components with heavy tails."""
    samples = np.where(
        rng.random(600) < 0.35, 54 + 5 * rng.standard_t(3, 600), 80 + 6 * rng.standard_t(5, 600)
    )
    locations = np.quantile(samples, [0.25, 0.75])
    x0 = np.concatenate([[0], locations, np.log([samples.std(), samples.std(), 10, 10])])
    return Problem(x0, (samples,))


STUDENT_MIXTURE = Family(
    "student_mixture", compute_student_mixture_loss, generate_student_mixture, min_loss_scale=1
)
