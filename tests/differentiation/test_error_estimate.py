"""The stopping rule of the refinement, on simulated measurements of the number 1."""

import numpy as np
import pytest

from lbfgs_jax.backend import host
from lbfgs_jax.differentiation.error_estimate import MAX_ERROR, ErrorEstimate


def refine_estimate(noise, rng):
    with host.use_numpy():
        estimate, accuracy = 2.0, ErrorEstimate.create_initial(np.dtype(float))
        while accuracy.should_continue:
            measurement = rng.normal(1, noise)
            accuracy = accuracy.record_pass(np.abs(measurement / estimate - 1), True)
            estimate += accuracy.weight * (measurement - estimate)
        return bool(accuracy.is_accurate), abs(estimate - 1), int(accuracy.pass_count)


@pytest.mark.parametrize("noise", [1e-6, 1e-3, 0.02, 0.05, 0.3])
def test_refinement_is_accurate_or_refuses(noise):
    rng = np.random.default_rng(0)
    is_accepted, errors, pass_counts = np.transpose(
        [refine_estimate(noise, rng) for _ in range(300)]
    )
    assert np.mean(is_accepted * errors > MAX_ERROR) <= 0.02
    assert is_accepted.all() or noise > MAX_ERROR
    assert pass_counts.max() <= (2 if noise < 1e-5 else 35)
