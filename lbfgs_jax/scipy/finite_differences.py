"""Finite-difference gradients, and bounds on their error."""

from typing import NamedTuple

import numpy as np

from lbfgs_jax.scipy.calibration import STEP_TOLERANCE, Calibration, Calibrator, RequestedSteps
from lbfgs_jax.scipy.noise import compute_min_noise
from lbfgs_jax.scipy.stencil import Stencil

# Bounds in units of σ, at about four standard deviations: on the error of a difference of two
# values, and on that of hᵢgᵢ, which includes the error of cᵢ.
_VALUE_ERROR, _GRADIENT_ERROR = 6, 8
# A gradient must exceed the error that a new calibration could remove by this factor.
_MIN_GRADIENT_TO_ERROR = 10


class GradientEstimate(NamedTuple):
    """A finite-difference gradient.

    Attributes:
        gradient: g, with 0 for a variable whose bounds are equal.
        error: A bound on the error that noise causes in each component.
    """

    gradient: np.ndarray
    error: np.ndarray

    def is_contradicted_by(self, other: GradientEstimate) -> bool:
        """Return whether a component differs from that of `other` by more than is tolerable."""
        tolerance = self.error + other.error + np.abs(other.gradient) / _MIN_GRADIENT_TO_ERROR
        return bool(np.any(np.abs(self.gradient - other.gradient) > tolerance))


class FiniteDifferences:
    """Forward differences, corrected for the curvature c of the last calibration.

        gᵢ = (f(x + hᵢeᵢ) − f(x)) / hᵢ − hᵢcᵢ / 2

    Near the point of calibration this is as accurate as a central difference, for half the calls.
    The calibration is repeated when the gradient becomes comparable to the error in hᵢcᵢ / 2.

    Args:
        stencil: The objective and its bounds.
        requested_steps: The caller's steps.
    """

    def __init__(self, stencil: Stencil, requested_steps: RequestedSteps) -> None:
        self._stencil, self._calibrator = stencil, Calibrator(stencil, requested_steps)
        self._calibration: Calibration | None = None

    @property
    def value_error(self) -> float:
        """A bound on the error in a difference of two values near the last calibration."""
        return 0 if self._calibration is None else _VALUE_ERROR * self._calibration.noise

    def is_outdated(self, x: np.ndarray) -> bool:
        """Return whether the change of c on the way to `x` may cause more error than the noise."""
        calibration = self._calibration
        return (
            calibration is not None
            and calibration.estimate_drift(x) * calibration.signal_to_noise > _GRADIENT_ERROR
        )

    def is_out_of_range(self, x: np.ndarray) -> bool:
        """Return whether `x` is so far away that the calibration no longer bounds the error."""
        return self._calibration is not None and self._calibration.estimate_drift(x) == 1

    def estimate_scales(self) -> np.ndarray | None:
        """Return an `x_scale` if the last calibration shows the variables to be badly scaled."""
        return (
            None
            if self._calibration is None
            else self._calibrator.estimate_scales(self._calibration)
        )

    def calibrate(
        self, x: np.ndarray, value: float, first_slopes: np.ndarray | None = None
    ) -> GradientEstimate:
        """Calibrate at `x`, and return the gradient there. `value` must be finite."""
        calibration = self._calibrator.calibrate(x, value, self._calibration, first_slopes)
        self._calibration = calibration
        offsets = self._stencil.choose_offsets(x, calibration.steps)[0]
        return GradientEstimate(calibration.gradient, _compute_error(calibration.noise, offsets))

    def estimate_gradient(
        self, x: np.ndarray, value: float, may_calibrate: bool
    ) -> GradientEstimate:
        """Return the gradient at `x`, where the objective is `value`.

        Args:
            x: The point.
            value: The objective at `x`. If it is not finite, the gradient is NaN.
            may_calibrate: Whether `x` may become the next iterate, and so needs an accurate
                gradient.
        """
        if not np.isfinite(value):
            return GradientEstimate(np.full_like(x, np.nan), np.zeros_like(x))
        if np.array_equal(self._stencil.lower, self._stencil.upper):
            return GradientEstimate(np.zeros_like(x), np.zeros_like(x))
        calibration, may_calibrate = self._calibration, may_calibrate and self.is_outdated(x)
        # A value below the noise belongs to an exact fit, whose noise has decreased as well.
        if calibration is None or (
            may_calibrate and abs(value) < calibration.noise < 1e-3 * abs(calibration.value)
        ):
            return self.calibrate(x, value)

        steps, noise = calibration.steps, max(calibration.noise, compute_min_noise(value))
        # Rounding errors grow with |f|, as when a probe leaves a minimum at which f = 0.
        growth = noise**0.5 / calibration.noise**0.5
        if is_rescaled := growth > STEP_TOLERANCE:
            steps = self._calibrator.constrain_steps(x, growth * steps)
        offsets = self._stencil.choose_offsets(x, steps)[0]
        slopes = self._stencil.compute_slopes(x, value, offsets)
        if not np.isfinite(slopes).all():
            return self.calibrate(x, value)
        gradient = slopes - offsets * calibration.curvature / 2
        if may_calibrate and self._is_near_error(calibration, x, gradient):
            return self.calibrate(x, value, None if is_rescaled else slopes)
        return GradientEstimate(gradient, _compute_error(noise, offsets))

    def _is_near_error(self, calibration: Calibration, x: np.ndarray, gradient: np.ndarray) -> bool:
        """Compare the projected gradient with its error, both times h and so in the units of f."""
        stencil, steps = self._stencil, calibration.steps
        is_active = np.where(gradient > 0, x <= stencil.lower, x >= stencil.upper)
        signal = max(
            calibration.signal_to_noise * calibration.noise,
            np.max(np.abs(calibration.curvature * steps) * steps),
        )
        error = calibration.estimate_drift(x) * signal / 2 + _GRADIENT_ERROR * calibration.noise
        change = np.max(np.abs(gradient * steps), where=~is_active, initial=0)
        return bool(change < _MIN_GRADIENT_TO_ERROR * error)


def _compute_error(noise: float, offsets: np.ndarray) -> np.ndarray:
    lengths = np.abs(offsets)
    return np.divide(
        _GRADIENT_ERROR * noise, lengths, out=np.zeros_like(lengths), where=lengths > 0
    )
