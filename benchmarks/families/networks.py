"""Small neural networks with weight decay."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.families.case import Family, Problem
from benchmarks.families.datasets import load_digits, sample_rows

INPUT_SIZE, HIDDEN_SIZE = 2, 8
WEIGHT_DECAY = 1e-3
PIXEL_COUNT, CODE_SIZE = 16, 4


def compute_network_loss(x, inputs, targets):
    parameters, output_bias = x[:-1].reshape(-1, HIDDEN_SIZE), x[-1]
    input_weights, hidden_biases, output_weights = parameters[:-2], parameters[-2], parameters[-1]
    predictions = jnp.tanh(inputs @ input_weights + hidden_biases) @ output_weights + output_bias
    return jnp.mean((predictions - targets) ** 2) + WEIGHT_DECAY * jnp.sum(parameters**2)


def generate_tanh_network(rng):
    inputs = rng.uniform(-2, 2, (150, INPUT_SIZE))
    signal = np.sin(1.5 * inputs[:, 0]) + 0.3 * inputs[:, 0] * inputs[:, 1]
    x0 = rng.normal(0, 0.5, (INPUT_SIZE + 2) * HIDDEN_SIZE + 1)
    return Problem(x0, (inputs, rng.normal(signal, 0.1)))


TANH_NETWORK = Family("tanh_network", compute_network_loss, generate_tanh_network)


def compute_autoencoder_loss(x, pixels):
    """The cross-entropy of the reconstruction. The last row of each layer holds its biases."""
    encoder, decoder = jnp.split(x, [(PIXEL_COUNT + 1) * CODE_SIZE])
    encoder, decoder = encoder.reshape(-1, CODE_SIZE), decoder.reshape(-1, PIXEL_COUNT)
    logits = jax.nn.silu(pixels @ encoder[:-1] + encoder[-1]) @ decoder[:-1] + decoder[-1]
    cross_entropy = jnp.sum(jax.nn.softplus(logits) - pixels * logits) / len(pixels)
    return cross_entropy + WEIGHT_DECAY * jnp.sum(x**2)


def generate_autoencoder(rng):
    """Handwritten digits, averaged down to 4 × 4 pixels."""
    images, _ = sample_rows(rng, 200, *load_digits())
    pixels = images.reshape(-1, 4, 2, 4, 2).mean(axis=(2, 4)).reshape(-1, PIXEL_COUNT) / 16
    variable_count = 2 * PIXEL_COUNT * CODE_SIZE + CODE_SIZE + PIXEL_COUNT
    return Problem(rng.normal(0, 0.25, variable_count), (pixels,))


AUTOENCODER = Family("autoencoder", compute_autoencoder_loss, generate_autoencoder)
