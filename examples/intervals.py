"""Maximum likelihood and MAP estimates with 95% intervals, compared with statsmodels.

The model is a Poisson regression of physician visits in the RAND Health Insurance Experiment, a
dataset included in statsmodels.
"""

import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
from jax.scipy import stats

import lbfgs_jax as lj

jax.config.update("jax_enable_x64", True)

PRIOR_SCALE = 0.02


def log_likelihood(beta, design, visits):
    return jnp.sum(stats.poisson.logpmf(visits, jnp.exp(design @ beta)))


def log_posterior(beta, design, visits):
    """beta[0] is the intercept and has a flat prior. The other coefficients have normal priors."""
    prior = jnp.sum(stats.norm.logpdf(beta[1:], scale=PRIOR_SCALE))
    return log_likelihood(beta, design, visits) + prior


def estimate_intervals(log_density, names, *data):
    result = lj.maximize(log_density, jnp.zeros(len(names)), data)
    lower, upper = lj.laplace(log_density, result, data).interval(0.95)
    print(f"\n{log_density.__name__:16}{'estimate':>9}   95% interval")
    for row in zip(names, result.x, lower, upper, strict=True):
        print("{:16}{:9.4f}   {:7.4f} to {:7.4f}".format(*row))
    return np.column_stack([lower, upper])


def main():
    dataset = sm.datasets.randhie.load_pandas()
    frame, visits = sm.add_constant(dataset.exog), dataset.endog.to_numpy()
    design = frame.to_numpy()
    model = sm.GLM(visits, design, sm.families.Poisson())

    intervals = estimate_intervals(log_likelihood, frame.columns, design, visits)
    np.testing.assert_allclose(intervals, model.fit().conf_int(), atol=1e-6)

    # Newton's method on the statsmodels score and Hessian, plus those of the prior.
    precision, mode = np.diag([0] + [PRIOR_SCALE**-2] * 9), model.fit().params
    for _ in range(10):
        covariance = np.linalg.inv(precision - model.hessian(mode))
        mode = mode + covariance @ (model.score(mode) - precision @ mode)
    expected = mode[:, None] + np.outer(np.diag(covariance) ** 0.5, [-1.959964, 1.959964])
    intervals = estimate_intervals(log_posterior, frame.columns, design, visits)
    np.testing.assert_allclose(intervals, expected, atol=1e-6)
    print("\nBoth agree with statsmodels.")


if __name__ == "__main__":
    main()
