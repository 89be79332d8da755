"""Nonlinear least squares, with and without a residual at the minimum."""

import jax.numpy as jnp
import numpy as np

from benchmarks.families.case import Family, Problem


def compute_two_exponentials_loss(x, times, observations):
    a, b, c, d = x
    return jnp.mean((a * jnp.exp(-b * times) + c * jnp.exp(-d * times) - observations) ** 2)


def generate_two_exponentials(rng):
    """The initial point is symmetric in the two terms, so gradient steps lead to a saddle point."""
    times = np.linspace(0, 10, 100)
    signal = 2 * np.exp(-0.3 * times) + 3 * np.exp(-3 * times)
    return Problem(np.ones(4), (times, rng.normal(signal, 0.05)))


def sample_multiplier(rng):
    """Return 1 for seed 0, which keeps the round constants, and a random factor otherwise."""
    return 1.0 if rng.bit_generator.seed_seq.entropy == 0 else rng.uniform(0.7, 1.5)


def compute_compound_interest_loss(x, growth_factor):
    """The power amplifies the rounding error of 1 + x / 12 by a factor of 120."""
    return ((1 + x[0] / 12) ** 120 - growth_factor) ** 2


def generate_compound_interest(rng):
    return Problem(np.array([0.01]), (2 * sample_multiplier(rng),))


def compute_squared_norm(x, target):
    """The gradient is NaN exactly at the minimum."""
    return jnp.linalg.norm(x - target) ** 2


def generate_squared_norm(rng):
    return Problem(np.zeros(3), (np.array([0.1, -0.1, 0.6]) * sample_multiplier(rng),))


TWO_EXPONENTIALS = Family(
    "two_exponentials", compute_two_exponentials_loss, generate_two_exponentials
)
COMPOUND_INTEREST = Family(
    "compound_interest",
    compute_compound_interest_loss,
    generate_compound_interest,
    min_loss_scale=1,
    infimum=0,
)
SQUARED_NORM = Family(
    "squared_norm", compute_squared_norm, generate_squared_norm, min_loss_scale=1, infimum=0
)


def compute_spectrum(x, wavenumbers):
    """A linear baseline, and a height, center, width and Lorentzian fraction for each peak."""
    heights, centers, widths, fractions = x[2:].reshape(4, -1)
    squares = ((wavenumbers[:, None] - centers) / widths) ** 2
    profiles = fractions / (1 + squares) + (1 - fractions) * 0.5**squares
    return x[0] + x[1] * wavenumbers + profiles @ heights


def compute_spectral_peaks_loss(x, wavenumbers, intensities):
    return jnp.sum((compute_spectrum(x, wavenumbers) - intensities) ** 2)


def generate_spectral_peaks(rng):
    """Three pseudo-Voigt peaks. Two overlap, and two have a true fraction on a bound."""
    wavenumbers, centers = np.linspace(1200, 1800, 300), np.array([1350, 1580, 1620])
    true_x = np.concatenate([[200, 0.1], [3000, 5000, 1200], centers, [30, 18, 12], [1, 0.6, 0]])
    intensities = rng.normal(compute_spectrum(true_x, wavenumbers), 40)
    initial_centers = centers + rng.uniform(-8, 8, 3)
    heights = np.interp(initial_centers, wavenumbers, intensities)
    return Problem(
        np.concatenate([[intensities.min(), 0], heights, initial_centers, [20] * 3, [0.5] * 3]),
        (wavenumbers, intensities),
        lower=np.repeat([-np.inf, 0, 1200, 1, 0], [2, 3, 3, 3, 3]),
        upper=np.repeat([np.inf, np.inf, 1800, 100, 1], [2, 3, 3, 3, 3]),
    )


SPECTRAL_PEAKS = Family("spectral_peaks", compute_spectral_peaks_loss, generate_spectral_peaks)
