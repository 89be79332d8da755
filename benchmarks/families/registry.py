"""The families by name. The default termination test is tuned on `TUNING` only."""

from benchmarks.families import (
    classification,
    curve_fits,
    dynamics,
    epidemics,
    factorizations,
    gaussian_processes,
    imaging,
    mixed_models,
    mixtures,
    networks,
    regression,
    survival,
    time_series,
)
from benchmarks.families.case import Case


def index_families(*families):
    return {family.name: family for family in families}


TUNING = index_families(
    regression.COLLINEAR_COORDINATES,
    regression.QUADRATIC_TREND,
    regression.TIMESTAMPS,
    regression.TALL_REGRESSION,
    regression.POISSON_RAW,
    classification.LOGISTIC_RAW,
    classification.LOGISTIC_ONE_HOT,
    classification.LOGISTIC_SEPARABLE,
    classification.LOGISTIC_SPARSE,
    classification.SOFTMAX_DIGITS,
    curve_fits.TWO_EXPONENTIALS,
    curve_fits.COMPOUND_INTEREST,
    curve_fits.SQUARED_NORM,
    factorizations.FACTORIZATION_FROM_ZEROS,
    factorizations.NONNEGATIVE_FACTORIZATION,
    gaussian_processes.GAUSSIAN_PROCESS,
    mixed_models.RANDOM_INTERCEPT,
    mixtures.GAUSSIAN_MIXTURE,
    time_series.GARCH,
    networks.TANH_NETWORK,
    dynamics.LOTKA_VOLTERRA_RTOL_1E3,
    dynamics.LOTKA_VOLTERRA_RTOL_1E5,
)
HELD_OUT = index_families(
    regression.NEGATIVE_BINOMIAL_RAW,
    survival.COX_REGRESSION,
    mixed_models.RANDOM_SLOPE,
    gaussian_processes.SEASONAL_PROCESS,
    mixtures.STUDENT_MIXTURE,
    time_series.LOCAL_TREND,
    epidemics.SIR_EPIDEMIC,
    factorizations.FACTOR_ANALYSIS,
    curve_fits.SPECTRAL_PEAKS,
    networks.AUTOENCODER,
    imaging.IMAGE_DEBLURRING,
)
FAMILIES = TUNING | HELD_OUT


def build_case(name, seed, dtype):
    """Return the `Case` of the family `name` for `seed` and `dtype` ("float32" or "float64")."""
    return Case.from_family(FAMILIES[name], seed, dtype)
