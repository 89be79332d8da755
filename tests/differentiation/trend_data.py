"""A regression whose float32 sums have far more rounding error than machine epsilon."""

import numpy as np


def make_trend_data(row_count, first_year, seed):
    """Return float32 features (1, year) and targets. Odd seeds sort the rows by year."""
    rng = np.random.default_rng(seed)
    years = rng.integers(first_year, 2025, row_count)
    years = np.sort(years) if seed % 2 else years
    targets = rng.normal(10 + 0.05 * (years - 2000))
    return np.column_stack([np.ones(row_count), years]).astype("float32"), np.float32(targets)
