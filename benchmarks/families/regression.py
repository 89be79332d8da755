"""Linear and count regressions on collinear or unscaled columns. x[0] is the intercept."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from benchmarks.families.case import Family, Problem
from benchmarks.families.datasets import load_statsmodels_dataset, sample_rows

CLAIM_ROW_COUNT = 1000


def compute_least_squares_loss(x, features, targets):
    return jnp.mean((features @ x - targets) ** 2) / 2


def compute_poisson_loss(x, features, counts):
    log_rates = features @ x
    return jnp.mean(jnp.exp(log_rates) - counts * log_rates)


def build_linear_problem(features, targets):
    """Prepend a column of ones to `features`, and start from zeros."""
    design_matrix = np.column_stack([np.ones(len(features)), features])
    return Problem(np.zeros(design_matrix.shape[1]), (design_matrix, targets))


def generate_collinear_coordinates(rng):
    """Latitudes and longitudes in one city, both almost collinear with the intercept."""
    a, b, noise = rng.normal(size=(3, 200))
    features = np.column_stack([37.77 + 0.03 * a, -122.42 + 0.03 * b])
    return build_linear_problem(features, 10 + 2 * a + 2 * b + noise)


def generate_quadratic_trend(rng):
    """Quarterly observations regressed on year and year²."""
    years = np.repeat(np.arange(1959.0, 2010.0), 4)
    centered = (years - 1984) / 25
    targets = 10 + 5 * centered + 7 * centered**2 + rng.normal(size=years.size)
    return build_linear_problem(np.column_stack([years, years**2]), targets)


def generate_timestamps(rng):
    """A column of Unix times beside a standard normal column."""
    elapsed = np.linspace(0, 1e7, 200)
    covariate, noise = rng.normal(size=(2, 200))
    targets = 3 + 6e-7 * elapsed + 2 * covariate + noise
    return build_linear_problem(np.column_stack([1.7e9 + elapsed, covariate]), targets)


def generate_tall_regression(rng):
    """500,000 rows, so that the rounding error of a float32 sum far exceeds machine epsilon."""
    heights = rng.normal(170, 10, 500_000)
    return build_linear_problem(heights[:, None], rng.normal(0.9 * heights - 80, 8))


def generate_poisson_raw(rng):
    """Physician visits in the RAND Health Insurance Experiment."""
    return build_linear_problem(*sample_rows(rng, 2000, *load_statsmodels_dataset("randhie")))


COLLINEAR_COORDINATES = Family(
    "collinear_coordinates", compute_least_squares_loss, generate_collinear_coordinates
)
QUADRATIC_TREND = Family("quadratic_trend", compute_least_squares_loss, generate_quadratic_trend)
TIMESTAMPS = Family("timestamps", compute_least_squares_loss, generate_timestamps)
TALL_REGRESSION = Family("tall_regression", compute_least_squares_loss, generate_tall_regression)
POISSON_RAW = Family("poisson_raw", compute_poisson_loss, generate_poisson_raw, min_loss_scale=1)


def compute_negative_binomial_loss(x, features, counts):
    """The NB2 model with a log link. x[-1] is the logarithm of the inverse dispersion."""
    means, size = jnp.exp(features @ x[:-1]), jnp.exp(x[-1])
    log_coefficients = gammaln(counts + size) - gammaln(size) - gammaln(counts + 1)
    log_kernels = size * jnp.log(size / (size + means)) + counts * jnp.log(means / (size + means))
    return -jnp.sum(log_coefficients + log_kernels)


def generate_negative_binomial_raw(rng):
    """Insurance claims against age, annual mileage, vehicle price and an urban indicator."""
    features = np.column_stack(
        [
            rng.uniform(18, 80, CLAIM_ROW_COUNT),
            rng.lognormal(9.3, 0.5, CLAIM_ROW_COUNT),
            rng.lognormal(10, 0.4, CLAIM_ROW_COUNT),
            rng.random(CLAIM_ROW_COUNT) < 0.4,
        ]
    )
    means = np.exp(0.3 + features @ [-0.015, 4e-5, 1e-5, 0.4])
    counts = rng.negative_binomial(1.5, 1.5 / (1.5 + means)).astype(float)
    problem = build_linear_problem(features, counts)
    return problem._replace(x0=np.append(problem.x0, 0))


NEGATIVE_BINOMIAL_RAW = Family(
    "negative_binomial_raw",
    compute_negative_binomial_loss,
    generate_negative_binomial_raw,
    min_loss_scale=CLAIM_ROW_COUNT,
)
