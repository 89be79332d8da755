"""Hyperparameters of Gaussian processes, by maximum marginal likelihood."""

import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax.scipy.stats import multivariate_normal

from benchmarks.families.case import Family, Problem

ROW_COUNT = 50
# Above this, a length scale does not affect the loss in float64.
MAX_LOG_LENGTH_SCALE = 50


def compute_gaussian_process_loss(x, inputs, targets):
    """x holds the logarithms of a length scale per input, the amplitude and the noise level."""
    length_scales, amplitude, noise_level = jnp.exp(x[:-2]), jnp.exp(x[-2]), jnp.exp(x[-1])
    scaled = inputs / length_scales
    squared_distances = jnp.sum((scaled[:, None] - scaled[None]) ** 2, axis=-1)
    covariance = amplitude**2 * jnp.exp(-0.5 * squared_distances)
    factor = jnp.linalg.cholesky(covariance + (noise_level**2 + 1e-6) * jnp.eye(len(targets)))
    whitened = jax.scipy.linalg.solve_triangular(factor, targets, lower=True)
    return 0.5 * whitened @ whitened + jnp.sum(jnp.log(jnp.diag(factor)))


def compute_clipped_loss(x, inputs, targets):
    """The same loss, with derivatives that stay finite where exp(x) overflows."""
    return compute_gaussian_process_loss(jnp.minimum(x, MAX_LOG_LENGTH_SCALE), inputs, targets)


def generate_gaussian_process(rng):
    """The third input is irrelevant, so the estimate of its length scale is often infinite."""
    inputs = rng.uniform(-2, 2, (ROW_COUNT, 3))
    signal = np.sin(2 * inputs[:, 0]) + 0.5 * np.cos(1.5 * inputs[:, 1])
    return Problem(rng.normal(0, 0.3, 5), (inputs, rng.normal(signal, 0.1)))


GAUSSIAN_PROCESS = Family(
    "gaussian_process",
    compute_gaussian_process_loss,
    generate_gaussian_process,
    min_loss_scale=ROW_COUNT,
    reference_objective=compute_clipped_loss,
)


def compute_seasonal_process_loss(x, times, targets):
    """A Matérn 3/2 trend plus a periodic kernel. x holds the logarithms of the hyperparameters."""
    trend_amplitude, trend_scale, season_amplitude, season_scale, period, noise_level = jnp.exp(x)
    distances = jnp.abs(times[:, None] - times[None])
    scaled = 3**0.5 * distances / trend_scale
    trend = trend_amplitude**2 * (1 + scaled) * jnp.exp(-scaled)
    sines = jnp.sin(jnp.pi * distances / period)
    season = season_amplitude**2 * jnp.exp(-2 * (sines / season_scale) ** 2)
    covariance = trend + season + (noise_level**2 + 1e-6) * jnp.eye(len(times))
    return -multivariate_normal.logpdf(targets, jnp.zeros_like(targets), covariance)


def generate_seasonal_process(rng):
    """Six years of irregular observations of a trend and an annual cycle."""
    times = np.sort(rng.uniform(0, 6, ROW_COUNT))
    season = 3 * np.sin(2 * np.pi * times) + 0.8 * np.cos(4 * np.pi * times)
    targets = rng.normal(1.5 * times + np.sin(1.3 * times) + season, 0.3)
    return Problem(np.zeros(6), (times, targets - targets.mean()))


SEASONAL_PROCESS = Family(
    "seasonal_process",
    compute_seasonal_process_loss,
    generate_seasonal_process,
    min_loss_scale=ROW_COUNT,
)
