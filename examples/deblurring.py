"""Recover a star field from a blurred, noisy image, with non-negative pixel values."""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from scipy.ndimage import gaussian_filter

import lbfgs_jax as lj

jax.config.update("jax_enable_x64", True)

GTOL = 1e-8


def loss(image, blur, observed):
    residual = blur @ image @ blur.T - observed
    return jnp.sum(residual**2) + 1e-4 * jnp.sum(image**2)


def solve_with_lbfgs_jax(*data):
    return lj.minimize(loss, jnp.zeros_like(data[1]), data, bounds=(0, None), gtol=GTOL).x


value_and_grad = jax.jit(jax.value_and_grad(loss))


def solve_with_scipy(blur, observed):
    def evaluate(flat):
        value, gradient = value_and_grad(flat.reshape(observed.shape), blur, observed)
        return float(value), np.ravel(np.asarray(gradient))

    options = {"bounds": scipy.optimize.Bounds(0), "options": {"gtol": GTOL, "ftol": 0}}
    result = scipy.optimize.minimize(evaluate, np.zeros(observed.size), jac=True, **options)
    return result.x.reshape(observed.shape)


def main(side_length):
    rng = np.random.default_rng(0)
    stars = gaussian_filter(
        30
        * rng.random((side_length, side_length))
        * (rng.random((side_length, side_length)) < 0.01),
        0.7,
    )
    blur = gaussian_filter(np.eye(side_length), (2, 0))
    observed = blur @ stars @ blur.T + 0.005 * rng.normal(size=stars.shape)
    relative_error = lambda image: np.linalg.norm(image - stars) / np.linalg.norm(stars)

    print(f"{'':22}{'error':>6}{'zeros':>8}{'seconds':>9}")
    print(f"{'observed':22}{relative_error(observed):6.0%}")
    images, data = [], jax.device_put((blur, observed))
    for solve in (solve_with_lbfgs_jax, solve_with_scipy):
        solve(*data)  # Warm-up call, to exclude compilation from the timing.
        start_time = time.perf_counter()
        image = np.asarray(solve(*data))
        seconds = time.perf_counter() - start_time
        error, zero_fraction = relative_error(image), np.mean(image == 0)
        print(f"{solve.__name__:22}{error:6.0%}{zero_fraction:8.0%}{seconds:9.2f}")
        images.append(image)
    np.testing.assert_allclose(*images, atol=2e-3)
    assert images[0].min() == 0 and relative_error(images[0]) < relative_error(observed) / 2


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use a small image")
    main(32 if parser.parse_args().quick else 128)
