"""Low-rank matrix factorizations, whose minima are not isolated."""

import jax.numpy as jnp
import numpy as np

from benchmarks.families.case import Family, Problem

ROW_COUNT, COLUMN_COUNT, RANK = 20, 12, 3
VARIABLE_COUNT = (ROW_COUNT + COLUMN_COUNT) * RANK
ITEM_COUNT, FACTOR_COUNT = 12, 3


def compute_factorization_loss(x, matrix):
    left, right = jnp.split(x.reshape(-1, RANK), [ROW_COUNT])
    return jnp.sum((left @ right.T - matrix) ** 2)


def generate_factorization_from_zeros(rng):
    """The initial point is a saddle point with a zero gradient."""
    matrix = rng.normal(size=(ROW_COUNT, RANK)) @ rng.normal(size=(RANK, COLUMN_COUNT))
    return Problem(np.zeros(VARIABLE_COUNT), (rng.normal(matrix, 0.1),))


def generate_nonnegative_factorization(rng):
    """The true factors are sparse, so that bounds are active at the minimum."""
    factors = rng.exponential(size=VARIABLE_COUNT) * (rng.random(VARIABLE_COUNT) < 0.6)
    left, right = np.split(factors.reshape(-1, RANK), [ROW_COUNT])
    matrix = np.abs(rng.normal(left @ right.T, 0.1))
    return Problem(rng.random(VARIABLE_COUNT), (matrix,), lower=0)


FACTORIZATION_FROM_ZEROS = Family(
    "factorization_from_zeros", compute_factorization_loss, generate_factorization_from_zeros
)
NONNEGATIVE_FACTORIZATION = Family(
    "nonnegative_factorization", compute_factorization_loss, generate_nonnegative_factorization
)


def compute_factor_analysis_loss(x, sample_covariance):
    """x holds the loadings, which are determined up to a rotation, and the log unique variances."""
    loadings = x[:-ITEM_COUNT].reshape(ITEM_COUNT, FACTOR_COUNT)
    covariance = loadings @ loadings.T + jnp.diag(jnp.exp(x[-ITEM_COUNT:]))
    trace = jnp.trace(jnp.linalg.solve(covariance, sample_covariance))
    return 0.5 * (jnp.linalg.slogdet(covariance)[1] + trace)


def generate_factor_analysis(rng):
    """Test scores of 300 subjects, with standard deviations from about 1 to 30."""
    loadings = rng.normal(0, 0.6, (FACTOR_COUNT, ITEM_COUNT))
    scores = rng.normal(
        rng.normal(size=(300, FACTOR_COUNT)) @ loadings, rng.uniform(0.3, 0.9, ITEM_COUNT)
    )
    covariance = np.cov(scores * 30 ** rng.random(ITEM_COUNT), rowvar=False)
    x0 = np.append(rng.normal(0, 0.1, loadings.size), np.log(np.diag(covariance)))
    return Problem(x0, (covariance,))


FACTOR_ANALYSIS = Family(
    "factor_analysis", compute_factor_analysis_loss, generate_factor_analysis, min_loss_scale=1
)
