"""The choice of finite-difference steps, from the measured noise and curvature.

With noise σ in f and second derivative cᵢ in variable i, the step hᵢ is chosen so that

    |cᵢ|·hᵢ² = K·σ

which does not depend on the units of f or xᵢ. Gill, Murray, Saunders and Wright (1983) search for
such a step in "Computing forward-difference intervals for numerical optimization".
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from lbfgs_jax.scipy.noise import measure_noise
from lbfgs_jax.scipy.stencil import Stencil, compute_min_steps

# The largest K. Longer steps lower the error from noise, but raise that from a change in c.
_MAX_SIGNAL_TO_NOISE = 1000
# A step within this factor of the ideal one is kept.
STEP_TOLERANCE = 3
_MAX_STEP_GROWTH = 100
# Relative to the variable's magnitude. This limits the step where a variable has no effect on f.
_MAX_RELATIVE_STEP = 0.1
# Relative to |xᵢ|. The first segment for measuring noise spans about 1,000 float32 numbers.
_INITIAL_NOISE_OFFSET = 1e-4
# More noise than a float32 model has is always confirmed, as steps that are too long imitate it.
_MAX_EXPECTED_RELATIVE_NOISE = 1e-6
_MAX_TRIAL_COUNT = 12
# The iteration quickly learns scales that differ by less than this factor.
_MAX_LEARNED_SCALE_RATIO = 100


class RequestedSteps(NamedTuple):
    """The caller's steps. Each is a scalar, an array or `None`.

    They are lower limits, because a step that is lost in the noise would give a zero gradient.

    Attributes:
        absolute: hᵢ.
        relative: hᵢ / |xᵢ|, which takes precedence.
    """

    absolute: Any = None
    relative: Any = None

    def compute_steps(self, x: np.ndarray) -> np.ndarray:
        """Return the steps at `x`, or 0 if the caller passed none."""
        if self.relative is not None:
            return np.abs(self.relative * np.where(x == 0, 1, x))
        return np.zeros_like(x) if self.absolute is None else np.abs(self.absolute)


@dataclasses.dataclass(frozen=True)
class Calibration:
    """The measurements at one point.

    Attributes:
        x: The point.
        value: f(x).
        noise: σ.
        signal_to_noise: K.
        steps: h.
        gradient: The gradient at `x`, from the parabola through three points per variable.
        curvature: c, with 0 where the noise hides it.
    """

    x: np.ndarray
    value: float
    noise: float
    signal_to_noise: float
    steps: np.ndarray
    gradient: np.ndarray
    curvature: np.ndarray

    def estimate_drift(self, x: np.ndarray) -> float:
        """Return a bound, at most 1, on the relative change of c between `self.x` and `x`.

        The steps presume that a third derivative causes no more error than the noise does:
        h²·|f‴| / 6 ≤ σ / h. Then |f‴ / c| ≤ 6 / (K·h).
        """
        step_count = np.max(np.abs(x - self.x) / self.steps)
        return min(6 * float(step_count) / self.signal_to_noise, 1)


class Calibrator:
    """Makes the calibrations of one solve, each starting from the last.

    Args:
        stencil: The objective and its bounds.
        requested_steps: The caller's steps.
    """

    def __init__(self, stencil: Stencil, requested_steps: RequestedSteps) -> None:
        self._stencil, self._requested_steps = stencil, requested_steps
        self._rng = np.random.default_rng(0)
        self._initial_value, self._min_magnitudes = np.nan, np.ones(stencil.lower.shape)
        self._noise_x, self._noise_value = np.zeros(0), np.nan  # Where σ was last measured.

    def calibrate(
        self,
        x: np.ndarray,
        value: float,
        previous: Calibration | None = None,
        first_slopes: np.ndarray | None = None,
    ) -> Calibration:
        """Measure the noise and the curvature at `x`, and choose the steps.

        This usually takes 2n calls, and 4 or 8 more if the noise must be measured again.

        Args:
            x: The point.
            value: The finite value at `x`.
            previous: The last calibration.
            first_slopes: The forward differences at `x` with `previous.steps`, if they are known.
        """
        if previous is None:
            self._initial_value = value
        size = max(abs(value), self._initial_value - value)
        if previous is None:
            noise = self._measure_noise(x, value, _INITIAL_NOISE_OFFSET * _guess_scales(x), 0)
        elif self._is_noise_current(previous, x, value):
            noise = previous.noise
        else:
            expected_noise = min(previous.noise, _MAX_EXPECTED_RELATIVE_NOISE * size)
            noise = self._measure_noise(x, value, previous.steps / 3, expected_noise)

        # If f varies by `size` over the length on which c changes, K ∝ ∛(size / σ) is optimal.
        size = max(size, noise)
        signal_to_noise = min(4 * max(size / noise, 64) ** (1 / 3), _MAX_SIGNAL_TO_NOISE)
        signal, known_slopes = signal_to_noise * noise, np.full_like(x, np.nan)
        if previous is None:
            steps = self.constrain_steps(x, _guess_scales(x) * np.sqrt(signal / size))
        else:
            steps = self._compute_ideal_steps(x, previous.steps, previous.curvature, signal)
            if first_slopes is not None:
                is_kept = _is_near_ideal(previous.steps, steps)
                steps = np.where(is_kept, previous.steps, steps)
                known_slopes = np.where(is_kept, first_slopes, np.nan)
        zeros = np.zeros_like(x)
        guess = Calibration(x, value, noise, signal_to_noise, steps, zeros, zeros)
        return self._refine_steps(guess, known_slopes)

    def constrain_steps(self, x: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return `steps`, clipped to their limits at `x`."""
        min_steps = np.maximum(self._requested_steps.compute_steps(x), compute_min_steps(x))
        return np.maximum(np.minimum(steps, self._compute_max_steps(x)), min_steps)

    def estimate_scales(self, calibration: Calibration) -> np.ndarray | None:
        """Return scales ∝ 1 / √|c| of about the size of x, or `None` if they are all similar."""
        is_resolved, magnitudes = (
            calibration.curvature != 0,
            self._compute_magnitudes(calibration.x),
        )
        lengths = np.abs(calibration.curvature[is_resolved]) ** -0.5
        if lengths.size == 0 or lengths.max() < _MAX_LEARNED_SCALE_RATIO * lengths.min():
            return None
        lengths *= np.median(magnitudes[is_resolved] / lengths)
        # A small c can also mean an inflection point, so it justifies only a limited scale.
        magnitudes[is_resolved] = np.minimum(lengths, 10 * magnitudes[is_resolved])
        return magnitudes

    def _compute_magnitudes(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(np.abs(x), self._min_magnitudes)

    def _compute_max_steps(self, x: np.ndarray) -> np.ndarray:
        return _MAX_RELATIVE_STEP * self._compute_magnitudes(x)

    def _is_noise_current(self, previous: Calibration, x: np.ndarray, value: float) -> bool:
        drift = dataclasses.replace(previous, x=self._noise_x).estimate_drift(x)
        return drift < 1 and abs(value - self._noise_value) < abs(value) / 2

    def _measure_noise(
        self, x: np.ndarray, value: float, offsets: np.ndarray, expected_noise: float
    ) -> float:
        stencil, self._noise_x, self._noise_value = self._stencil, x, value
        weights = self._rng.uniform(0.5, 1, x.size) / np.sqrt(x.size)
        offset = stencil.choose_offsets(x, weights * offsets)[0]
        distance_to_bound = np.where(offset > 0, stencil.upper - x, x - stencil.lower)
        max_offset = np.minimum(distance_to_bound, self._compute_max_steps(x))
        fun = lambda point: stencil.fun(np.clip(point, stencil.lower, stencil.upper))
        return measure_noise(fun, x, value, offset, max_offset, expected_noise)

    def _refine_steps(self, guess: Calibration, known_slopes: np.ndarray) -> Calibration:
        """Fit a parabola along each variable, and repeat for those whose step is far from ideal."""
        x, value, noise, stencil = guess.x, guess.value, guess.noise, self._stencil
        signal, is_pending = guess.signal_to_noise * noise, stencil.lower < stencil.upper
        steps, trial_steps, curvature = guess.steps, guess.steps, guess.curvature
        gradient = np.where(is_pending, np.nan, 0)
        for _ in range(_MAX_TRIAL_COUNT):
            first, second = (is_pending * h for h in stencil.choose_offsets(x, trial_steps))
            is_known = is_pending & np.isfinite(known_slopes)
            first_slopes = stencil.compute_slopes(x, value, ~is_known * first)
            first_slopes[is_known], known_slopes = known_slopes[is_known], np.full_like(x, np.nan)
            second_slopes = stencil.compute_slopes(x, value, second)

            fitted = 2 * (first_slopes - second_slopes) / (first - second)
            fitted = np.where(np.abs(fitted * first) * np.abs(first) > 4 * noise, fitted, 0)
            is_finite = is_pending & np.isfinite(first_slopes + second_slopes + fitted)
            gradient = np.where(is_finite, first_slopes - first * fitted / 2, gradient)
            curvature = np.where(is_finite, fitted, curvature)
            # A variable at 0 has no known magnitude. A weak effect on f shows it to be large.
            is_weak = (x == 0) & (fitted == 0) & (gradient != 0) & (abs(gradient * first) < signal)
            magnitudes = (is_finite & is_weak) * _MAX_STEP_GROWTH * trial_steps / _MAX_RELATIVE_STEP
            self._min_magnitudes = np.maximum(self._min_magnitudes, magnitudes)

            ideal_steps = self._compute_ideal_steps(x, trial_steps, curvature, signal)
            steps = np.where(is_finite, np.minimum(trial_steps, ideal_steps), steps)
            is_accurate = _is_accurate(guess, gradient, np.abs(first), trial_steps, ideal_steps)
            is_pending &= ~(is_finite & is_accurate)
            if not is_pending.any():
                break

            # At the edge of the objective's domain, sample only the side where it is finite.
            is_first_finite = np.isfinite(first_slopes)
            is_edge = (first * second < 0) & (is_first_finite != np.isfinite(second_slopes))
            stencil = stencil.block_offsets(x, is_edge * np.where(is_first_finite, second, first))
            shortened_steps = np.where(is_edge, trial_steps, trial_steps / _MAX_STEP_GROWTH)
            trial_steps = np.where(is_finite, ideal_steps, shortened_steps)
        return dataclasses.replace(guess, steps=steps, gradient=gradient, curvature=curvature)

    def _compute_ideal_steps(
        self, x: np.ndarray, steps: np.ndarray, curvature: np.ndarray, signal: float
    ) -> np.ndarray:
        """Return the h at which |c|·h² = `signal`, or a multiple of `steps` where c is unknown."""
        ideal_steps = np.sqrt(signal) / np.sqrt(np.abs(curvature))
        return self.constrain_steps(x, np.minimum(ideal_steps, _MAX_STEP_GROWTH * steps))


def _is_accurate(
    guess: Calibration,
    gradient: np.ndarray,
    lengths: np.ndarray,
    steps: np.ndarray,
    ideal_steps: np.ndarray,
) -> np.ndarray:
    """Return where a fit with `steps`, which the bounds shortened to `lengths`, is good enough."""
    # Where f is steep, the error of a step that is too short or too long is negligible.
    error = guess.noise * np.maximum(lengths / ideal_steps, 1) ** 3
    is_steep = np.abs(gradient * lengths) > guess.signal_to_noise**2 * error
    is_blocked = (lengths < steps / 2) & (lengths < ideal_steps)
    return _is_near_ideal(steps, ideal_steps) | is_steep | is_blocked


def _is_near_ideal(steps: np.ndarray, ideal_steps: np.ndarray) -> np.ndarray:
    return np.maximum(steps, ideal_steps) <= STEP_TOLERANCE * np.minimum(steps, ideal_steps)


def _guess_scales(x: np.ndarray) -> np.ndarray:
    """Return |x|, or 1 where xᵢ is 0 or effectively 0, as on a bound of 1e-300."""
    return np.where(np.abs(x) < 1e-15, 1, np.abs(x))
