"""Linear mixed models, by maximum marginal likelihood."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import multivariate_normal

from benchmarks.families.case import Family, Problem

GROUP_COUNT, GROUP_SIZE = 30, 8
SUBJECT_COUNT, DAY_COUNT = 18, 10


def compute_random_intercept_loss(x, covariates, targets):
    """x holds the intercept, the slope, and the log variances of the groups and the residuals."""
    group_variance, residual_variance = jnp.exp(x[2:])
    residuals = targets - x[0] - x[1] * covariates
    group_means = jnp.mean(residuals, axis=1)
    between_variance = residual_variance + GROUP_SIZE * group_variance
    within_term = jnp.sum((residuals - group_means[:, None]) ** 2) / residual_variance
    between_term = GROUP_SIZE * jnp.sum(group_means**2) / between_variance
    log_determinant = GROUP_COUNT * ((GROUP_SIZE - 1) * x[3] + jnp.log(between_variance))
    return 0.5 * (within_term + between_term + log_determinant)


def generate_random_intercept(rng):
    """The group means are underdispersed, so the estimate of the group variance is 0."""
    covariates, noise = rng.normal(size=(2, GROUP_COUNT, GROUP_SIZE))
    noise -= 0.4 * noise.mean(axis=1, keepdims=True)
    return Problem(np.zeros(4), (covariates, 1 + 2 * covariates + noise))


RANDOM_INTERCEPT = Family(
    "random_intercept",
    compute_random_intercept_loss,
    generate_random_intercept,
    min_loss_scale=GROUP_COUNT * GROUP_SIZE,
)


def compute_random_slope_loss(x, design_matrix, targets):
    """x holds fixed effects, a log-Cholesky factor of the random effects and a log noise level."""
    factor = jnp.array([[jnp.exp(x[2]), 0], [x[3], jnp.exp(x[4])]])
    loadings = design_matrix @ factor
    covariance = loadings @ loadings.T + jnp.exp(2 * x[5]) * jnp.eye(DAY_COUNT)
    return -jnp.sum(multivariate_normal.logpdf(targets, design_matrix @ x[:2], covariance))


def generate_random_slope(rng):
    """Daily reaction times in milliseconds, with an intercept and a slope per subject."""
    design_matrix = np.column_stack([np.ones(DAY_COUNT), np.arange(DAY_COUNT)])
    effects = rng.multivariate_normal([250, 10], [[600, 10], [10, 35]], SUBJECT_COUNT)
    targets = rng.normal(effects @ design_matrix.T, 25)
    x0 = np.array([targets.mean(), 0, 0, 0, 0, np.log(targets.std())])
    return Problem(x0, (design_matrix, targets))


RANDOM_SLOPE = Family(
    "random_slope",
    compute_random_slope_loss,
    generate_random_slope,
    min_loss_scale=SUBJECT_COUNT * DAY_COUNT,
)
