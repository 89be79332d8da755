"""The stopping rule for refining a quantity whose every evaluation has rounding error.

Each pass evaluates the quantity again, with other rounding errors, and measures its relative
deviation from the current estimate. The first passes replace the estimate, which removes any
error that shrinks from pass to pass. What remains is noise: the later passes average it, and
their sample variance gives the error of the mean (Welford 1962).
"""

import numpy as np

from lbfgs_jax.backend import xp
from lbfgs_jax.backend.pytree import pytree_dataclass
from lbfgs_jax.backend.xp import Array

# The largest relative error of a covariance or a derivative that is reported.
MAX_ERROR = 0.02
_REPLACING_PASS_COUNT = 4
_MIN_SAMPLE_COUNT = 5
_MAX_SAMPLE_COUNT = 32
# Noise of size MAX_ERROR gives one deviation, or two in a row, this small in under 1% of cases.
_NEGLIGIBLE_DEVIATION = 1e-4
_NEGLIGIBLE_REPEATED_DEVIATION = 2e-3


@pytree_dataclass
class ErrorEstimate:
    """What the passes so far say about the relative error of the estimate.

    Attributes:
        pass_count: The number of finished passes.
        deviation: The deviation that the last pass measured.
        sum_of_squares: The sum of the samples' squared deviations from their mean.
        has_converged: Whether the deviations became negligible before averaging began.
    """

    pass_count: Array
    deviation: Array
    sum_of_squares: Array
    has_converged: Array

    @staticmethod
    def create_initial(dtype: np.dtype) -> ErrorEstimate:
        """Return the estimate before the first pass."""
        return ErrorEstimate(
            xp.int32(0), xp.zeros((), dtype), xp.zeros((), dtype), xp.zeros((), bool)
        )

    def record_pass(self, deviation: Array, is_resolved: Array | bool) -> ErrorEstimate:
        """Return the estimate after one more pass.

        Args:
            deviation: The relative distance of this pass's result from the current estimate.
            is_resolved: Whether the quantity is far above floating-point resolution. If not, it
                has few possible values, two passes can agree by chance, and averaging is required.
        """
        # The first pass has no estimate to deviate from.
        deviation = xp.where(self.pass_count == 0, xp.maximum(deviation, 1), deviation)
        is_negligible = (deviation <= _NEGLIGIBLE_DEVIATION) | (
            xp.maximum(deviation, self.deviation) <= _NEGLIGIBLE_REPEATED_DEVIATION
        )
        is_replacing = self.pass_count < _REPLACING_PASS_COUNT
        sample_count = self._sample_count
        increment = xp.where(is_replacing, 0, deviation**2 * sample_count / (sample_count + 1))
        return ErrorEstimate(
            pass_count=self.pass_count + 1,
            deviation=deviation,
            sum_of_squares=self.sum_of_squares + increment,
            has_converged=is_replacing & is_negligible & is_resolved,
        )

    @property
    def weight(self) -> Array:
        """The weight of the last pass in the estimate."""
        return 1 / self._sample_count

    @property
    def error(self) -> Array:
        """A bound on the relative error of the estimate, or NaN if a pass failed."""
        bound = self._bound_error(xp.maximum(self._sample_count, 2))
        return xp.where(self._sample_count > 1, bound, self.deviation)

    @property
    def is_accurate(self) -> Array:
        """Whether the error is known to be at most `MAX_ERROR`."""
        is_mean_accurate = (self._sample_count >= _MIN_SAMPLE_COUNT) & (self.error <= MAX_ERROR)
        return self.has_converged | is_mean_accurate

    @property
    def should_continue(self) -> Array:
        """Whether the estimate is not accurate yet, and more passes could make it so."""
        can_succeed = self._bound_error(_MAX_SAMPLE_COUNT) <= MAX_ERROR
        return ~self.is_accurate & can_succeed & ~xp.isnan(self.deviation)

    @property
    def _sample_count(self) -> Array:
        count = xp.maximum(self.pass_count - (_REPLACING_PASS_COUNT - 1), 1)
        return count.astype(self.deviation.dtype)

    def _bound_error(self, sample_count: Array | int) -> Array:
        """The standard error of the mean, times about the 99.5% quantile of Student's t."""
        standard_error = xp.sqrt(self.sum_of_squares / (sample_count * (sample_count - 1)))
        return (2.4 + 11 / sample_count) * standard_error
