"""Fit 10,000 decay curves in one batch, and compare a subset with SciPy's `curve_fit`."""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import curve_fit

import lbfgs_jax as lj

jax.config.update("jax_enable_x64", True)

REFERENCE_COUNT = 100


def decay(times, amplitude, rate, offset, exp=jnp.exp):
    return amplitude * exp(-rate * times) + offset


def loss(params, times, values):
    return jnp.sum((decay(times, *params) - values) ** 2)


def main(curve_count):
    rng, times = np.random.default_rng(0), np.linspace(0, 5, 40)
    true_params = rng.uniform([1, 0.5, -1], [5, 3, 1], (curve_count, 3))
    values = decay(times, *true_params.T[..., None]) + 0.05 * rng.normal(
        size=(curve_count, len(times))
    )

    for label in ("with compilation", "without compilation"):
        start_time = time.perf_counter()
        result = lj.minimize_batch(
            loss, np.ones((curve_count, 3)), (times, values), in_axes=(None, 0)
        )
        print(f"{result}, in {time.perf_counter() - start_time:.2f} s {label}")

    start_time, model = (
        time.perf_counter(),
        lambda times, *params: decay(times, *params, exp=np.exp),
    )
    expected = [
        curve_fit(model, times, row, np.ones(3))[0] for row in np.asarray(values[:REFERENCE_COUNT])
    ]
    seconds = (time.perf_counter() - start_time) * curve_count / REFERENCE_COUNT
    max_difference = np.max(np.abs(result.x[:REFERENCE_COUNT] - np.array(expected)))
    print(f"Maximum difference from curve_fit on {REFERENCE_COUNT} curves: {max_difference:.0e}")
    print(f"Extrapolated curve_fit time for {curve_count:,} curves: {seconds:.1f} s")
    assert result.success.all() and max_difference < 1e-4


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fit 200 curves")
    main(200 if parser.parse_args().quick else 10_000)
