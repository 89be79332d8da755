"""Measurement of the noise in an objective, from its values along a short line segment."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_EPS, _TINY = float(np.finfo(np.float64).eps), float(np.finfo(np.float64).tiny)
# Irregular, because the rounding errors on a uniform grid can be a polynomial themselves.
_POSITIONS = np.array([0, 0.2679, 0.4641, 0.7854, 1, 0.1231, 0.3606, 0.6180, 0.8990])
# Fewer samples suffice to show that the noise is only rounding.
_MIN_SAMPLE_COUNT = 5
_POLYNOMIAL_DEGREE = 2
_RESIZE_FACTOR = 10
_MAX_RESIZE_COUNT = 16


class _SegmentFit(NamedTuple):
    """The noise on one segment.

    Attributes:
        noise: Its standard deviation: NaN if a value is not finite, and 0 if all are equal.
        rounding_noise: The noise that rounding x and the value to float64 would explain.
        has_equal_values: Whether the segment is so short that it shows the resolution of f.
    """

    noise: float
    rounding_noise: float = 0
    has_equal_values: bool = False


def measure_noise(
    fun: Callable[[np.ndarray], float],
    x: np.ndarray,
    value: float,
    offset: np.ndarray,
    max_offset: np.ndarray,
    expected_noise: float,
) -> float:
    """Return the standard deviation of the residuals of a quadratic fit to `fun` near `x`.

    This is a least-squares form of the difference table of Moré and Wild (2011), "Estimating
    computational noise". It usually takes 4 calls, or 8 if the noise exceeds float64 rounding.

    Args:
        fun: The objective.
        x: The start of the sampled segment.
        value: `fun(x)`.
        offset: The initial segment, which is resized if it is too short or too long.
        max_offset: The largest absolute offset of each variable.
        expected_noise: A result far above this is confirmed on a shorter segment.
    """
    fit = _fit_segment(fun, x, value, offset)
    for _ in range(_MAX_RESIZE_COUNT):
        if fit.noise == 0:
            # The segment is below the resolution of f, as it can be for a float32 model.
            longer_offset = np.clip(_RESIZE_FACTOR * offset, -max_offset, max_offset)
            if np.array_equal(longer_offset, offset):
                break
            offset, fit = longer_offset, _fit_segment(fun, x, value, longer_offset)
            continue
        if fit.has_equal_values or fit.noise <= 10 * max(expected_noise, 100 * fit.rounding_noise):
            break
        # Residuals that a smooth function causes decrease with the length. Noise does not.
        offset, max_offset = offset / _RESIZE_FACTOR, np.abs(offset) / _RESIZE_FACTOR
        shorter_fit = _fit_segment(fun, x, value, offset)
        if not (np.isnan(fit.noise) or 0 < shorter_fit.noise < fit.noise / 4):
            break
        fit = shorter_fit
    return float(np.fmax(fit.noise, compute_min_noise(value)))


def compute_min_noise(value: float) -> float:
    """Return the error from rounding `value` to float64. It is positive even if `value` is 0."""
    return max(_EPS * abs(value) / 2, _TINY)


def _fit_segment(
    fun: Callable[[np.ndarray], float], x: np.ndarray, value: float, offset: np.ndarray
) -> _SegmentFit:
    is_moved = offset != 0
    x_to_offset_ratio = float(np.max(np.abs(x[is_moved] / offset[is_moved]), initial=1))
    changes = [0.0]
    for sample_count in (_MIN_SAMPLE_COUNT, _POSITIONS.size):
        changes += [fun(x + t * offset) - value for t in _POSITIONS[len(changes) : sample_count]]
        if not np.isfinite(changes).all():
            return _SegmentFit(np.nan)
        distinct_changes = np.unique(changes)
        if distinct_changes.size == 1:
            return _SegmentFit(0)
        design_matrix = np.vander(_POSITIONS[:sample_count], _POLYNOMIAL_DEGREE + 1)
        residuals = changes @ np.linalg.svd(design_matrix)[0][:, _POLYNOMIAL_DEGREE + 1 :]
        noise = float(np.hypot.reduce(residuals)) / residuals.size**0.5
        rounding_noise = _EPS * (abs(value) + float(np.ptp(changes)) * x_to_offset_ratio)
        if noise <= rounding_noise:
            break
    has_equal_values = distinct_changes.size < len(changes)
    if has_equal_values:  # Quantization to multiples of q has a standard deviation of q / √12.
        noise = max(noise, float(np.diff(distinct_changes).min()) / 12**0.5)
    return _SegmentFit(max(noise, _TINY), rounding_noise, has_equal_values)
