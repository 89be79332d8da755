"""Compute an efficient frontier as one batch, with its sensitivities, and compare with SLSQP."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import lbfgs_jax as lj

jax.config.update("jax_enable_x64", True)

ASSET_COUNT, MAX_WEIGHT = 12, 0.3
rng = np.random.default_rng(0)
# A synthetic market with three risk factors.
LOADINGS = 0.1 * rng.normal(size=(ASSET_COUNT, 3))
COVARIANCE = LOADINGS @ LOADINGS.T + np.diag(rng.uniform(0.01, 0.06, ASSET_COUNT))
MEAN_RETURNS = np.linspace(0.02, 0.12, ASSET_COUNT)
EQUAL_WEIGHTS = np.full(ASSET_COUNT, 1 / ASSET_COUNT)


def compute_variance(weights):
    return weights @ COVARIANCE @ weights


def solve_frontier(mean_returns, targets):
    """Minimize the variance for each of the target returns."""
    constraints = {
        "budget": lj.LinearConstraint(np.ones(ASSET_COUNT), 1, 1),
        "return": lj.LinearConstraint(mean_returns, lower=targets),
    }
    x0s = np.tile(EQUAL_WEIGHTS, (len(targets), 1))
    return lj.minimize_batch(compute_variance, x0s, bounds=(0, MAX_WEIGHT), constraints=constraints)


def solve_with_slsqp(mean_returns, target):
    matrix = np.stack([np.ones(ASSET_COUNT), mean_returns])
    return scipy.optimize.minimize(
        compute_variance,
        EQUAL_WEIGHTS,
        jac=lambda weights: 2 * COVARIANCE @ weights,
        method="SLSQP",
        bounds=scipy.optimize.Bounds(0, MAX_WEIGHT),
        constraints=[
            scipy.optimize.LinearConstraint(matrix[0], 1, 1),
            scipy.optimize.LinearConstraint(matrix[1], target),
        ],
        tol=1e-15,
    )


def main(point_count):
    targets = np.linspace(0.085, 0.105, point_count)

    def compute_total_risk(mean_returns, targets):
        frontier = solve_frontier(mean_returns, targets)
        return jnp.sum(jnp.sqrt(frontier.fun)), frontier

    differentiate = jax.jit(jax.grad(compute_total_risk, argnums=(0, 1), has_aux=True))
    (return_sensitivities, slopes), frontier = differentiate(MEAN_RETURNS, targets)
    print("return   risk  d(risk)/d(return)")
    for index in np.linspace(0, point_count - 1, 5, dtype=int):
        print(f"{targets[index]:6.1%} {frontier.fun[index] ** 0.5:6.1%} {slopes[index]:8.2f}")
    print(f"The risk depends most on the return of asset {np.argmin(return_sensitivities)}.")

    references = [solve_with_slsqp(MEAN_RETURNS, target) for target in targets]
    weight_error = np.max(np.abs(frontier.x - np.array([result.x for result in references])))
    expected_slopes = [result.multipliers[1] / (2 * result.fun**0.5) for result in references]
    slope_error = np.max(np.abs(slopes / np.array(expected_slopes) - 1))
    print(f"Differences from SLSQP: {weight_error:.0e} in a weight, {slope_error:.0e} in a slope")
    assert frontier.success.all() and weight_error < 1e-5 and slope_error < 1e-4


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="compute 10 points, not 200")
    main(10 if parser.parse_args().quick else 200)
