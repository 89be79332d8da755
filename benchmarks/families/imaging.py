"""Image restoration with bounded pixel values."""

import jax.numpy as jnp
import numpy as np

from benchmarks.families.case import Family, Problem

IMAGE_SIZE = 100
TOTAL_VARIATION_WEIGHT = 5e-3
SMOOTHING = 0.05


def compute_deblurring_loss(x, blur_matrix, observed_image):
    """Least squares for a separable blur, plus a smoothed total variation."""
    image = x.reshape(observed_image.shape)
    residuals = blur_matrix @ image @ blur_matrix.T - observed_image
    squares = jnp.diff(image, axis=0)[:, :-1] ** 2 + jnp.diff(image, axis=1)[:-1] ** 2
    total_variation = jnp.sum(jnp.sqrt(squares + SMOOTHING**2))
    return 0.5 * jnp.sum(residuals**2) + TOTAL_VARIATION_WEIGHT * total_variation


def generate_image_deblurring(rng):
    """Overlapping disks on a black background, so that both bounds are active."""
    indices = np.arange(IMAGE_SIZE)
    image = np.zeros((IMAGE_SIZE, IMAGE_SIZE))
    for row, column in rng.uniform(0, IMAGE_SIZE, (10, 2)):
        distances = np.hypot(indices[:, None] - row, indices - column)
        image += rng.uniform(0.3, 1) * (distances < rng.uniform(6, 20))
    blur_matrix = np.exp(-0.5 * ((indices[:, None] - indices) / 1.5) ** 2)
    blur_matrix[blur_matrix < 1e-4] = 0
    blur_matrix /= blur_matrix.sum(axis=1, keepdims=True)
    observed_image = rng.normal(blur_matrix @ np.minimum(image, 1) @ blur_matrix.T, 0.03)
    x0 = np.clip(observed_image, 0, 1).ravel()
    return Problem(x0, (blur_matrix, observed_image), lower=0, upper=1)


IMAGE_DEBLURRING = Family("image_deblurring", compute_deblurring_loss, generate_image_deblurring)
