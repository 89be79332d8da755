"""Data sets that ship with statsmodels and scikit-learn, with unscaled columns."""

import functools

import numpy as np
import sklearn.datasets
import statsmodels.datasets


@functools.cache
def load_statsmodels_dataset(name):
    dataset = getattr(statsmodels.datasets, name).load_pandas()
    return np.asarray(dataset.exog, float), np.asarray(dataset.endog, float)


@functools.cache
def load_digits():
    return sklearn.datasets.load_digits(return_X_y=True)


def sample_rows(rng, row_count, features, targets):
    indices = rng.choice(len(targets), row_count, replace=False)
    return features[indices], targets[indices]
