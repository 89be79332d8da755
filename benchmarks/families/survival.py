"""Survival models with right censoring."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.families.case import Family, Problem

PATIENT_COUNT = 400


def compute_cox_loss(x, features, event_indicators):
    """The negative log partial likelihood. The rows are sorted by decreasing time."""
    log_hazards = features @ x
    return -jnp.sum(event_indicators * (log_hazards - jax.lax.cumlogsumexp(log_hazards)))


def generate_cox_regression(rng):
    """Age, systolic and diastolic pressure, platelet count, creatinine and a treatment."""
    ages = rng.normal(62, 11, PATIENT_COUNT)
    systolic_pressures = rng.normal(100 + 0.6 * ages, 15)
    features = np.column_stack(
        [
            ages,
            systolic_pressures,
            rng.normal(15 + 0.5 * systolic_pressures, 5),
            rng.normal(260_000, 70_000, PATIENT_COUNT),
            rng.lognormal(0.1, 0.35, PATIENT_COUNT),
            rng.random(PATIENT_COUNT) < 0.5,
        ]
    )
    log_hazards = (features - features.mean(axis=0)) @ [0.04, 0.015, 0, -2e-6, 0.6, -0.5]
    event_times = rng.exponential(np.exp(-log_hazards))
    censoring_times = rng.uniform(0, 3, PATIENT_COUNT)
    order = np.argsort(-np.minimum(event_times, censoring_times))
    event_indicators = (event_times <= censoring_times).astype(float)
    return Problem(np.zeros(features.shape[1]), (features[order], event_indicators[order]))


COX_REGRESSION = Family(
    "cox_regression", compute_cox_loss, generate_cox_regression, min_loss_scale=PATIENT_COUNT
)
