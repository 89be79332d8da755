"""Pseudo-random vectors that are the same in every executor."""

import numpy as np

from lbfgs_jax.backend import xp
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array


def generate_random_vector(like: Vector, seed: Array) -> Vector:
    """Return pseudo-random numbers of magnitude ½ to 1 and either sign, by Knuth's hash."""
    blocks, offset = [], seed.astype(np.uint32) * np.uint32(7919) + np.uint32(1)
    for block in like:
        bits = xp.arange(block.size, dtype=np.uint32).reshape(block.shape) + offset
        for _ in range(2):
            bits = (bits ^ (bits >> 15)) * np.uint32(2654435769)
        magnitude = 0.5 + (bits >> 16).astype(block.dtype) / 2**17
        blocks.append(xp.where((bits >> 15) & 1 == 1, -magnitude, magnitude))
        offset += np.uint32(block.size % 2**32)
    return tuple(blocks)
