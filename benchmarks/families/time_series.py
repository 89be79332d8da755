"""Time-series models whose likelihood is a recurrence."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.families.case import Family, Problem

FILTER_STEP_COUNT = 150


def compute_garch_loss(x, returns):
    mean, omega, alpha, beta = x
    squares = (returns - mean) ** 2
    update_variance = lambda variance, square: (omega + alpha * square + beta * variance, variance)
    _, variances = jax.lax.scan(update_variance, jnp.var(returns), squares)
    return 0.5 * jnp.mean(jnp.log(variances) + squares / variances)


def generate_garch(rng):
    """GARCH(1,1) on unscaled daily returns: omega is near 5e-6, and beta is near 0.85."""
    variance, residuals = 1e-4, []
    for innovation in rng.normal(size=1000):
        residuals.append(np.sqrt(variance) * innovation)
        variance = 5e-6 + 0.1 * residuals[-1] ** 2 + 0.85 * variance
    returns = 3e-4 + np.array(residuals)
    return Problem(
        np.array([0, 0.1 * returns.var(), 0.05, 0.8]),
        (returns,),
        lower=np.array([-np.inf, 1e-12, 0, 0]),
        upper=np.array([np.inf, np.inf, 1, 1]),
    )


GARCH = Family("garch", compute_garch_loss, generate_garch, min_loss_scale=1)


def compute_local_trend_loss(x, observations):
    """The Kalman filter's likelihood. x holds log variances of the noise, level and slope."""
    variances = jnp.exp(x)
    transition = jnp.array([[1.0, 1.0], [0.0, 1.0]])

    def update_filter(state, observation):
        mean, covariance = state
        innovation, variance = observation - mean[0], covariance[0, 0] + variances[0]
        gain = covariance[:, 0] / variance
        mean, covariance = mean + gain * innovation, covariance - jnp.outer(gain, covariance[0])
        covariance = transition @ covariance @ transition.T + jnp.diag(variances[1:])
        return (transition @ mean, covariance), 0.5 * (jnp.log(variance) + innovation**2 / variance)

    initial_state = jnp.array([observations[0], 0]), 1e6 * jnp.eye(2)
    return jnp.sum(jax.lax.scan(update_filter, initial_state, observations)[1])


def generate_local_trend(rng):
    """The slope varies so little that the estimate of its variance is sometimes 0."""
    slopes = 2 + np.cumsum(rng.normal(0, 0.7, FILTER_STEP_COUNT))
    observations = rng.normal(1100 + np.cumsum(rng.normal(slopes, 35)), 120)
    return Problem(np.full(3, np.log(np.diff(observations).var())), (observations,))


LOCAL_TREND = Family(
    "local_trend", compute_local_trend_loss, generate_local_trend, min_loss_scale=FILTER_STEP_COUNT
)
