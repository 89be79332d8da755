"""The caller's objective: its accepted output formats, and its call counts."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, SupportsFloat

import numpy as np

from lbfgs_jax.scipy.workers import MapFunction


class CallLimitError(Exception):
    """Raised instead of a call of the objective that would exceed `maxfun`."""


class CountedObjective:
    """Calls `fun` and `jac` on copies of x, and converts their outputs to float64.

    Args:
        fun: The objective, `fun(x, *args)`.
        jac: The gradient function, `True` if `fun` returns (value, gradient), or `None`.
        args: The extra arguments of both.
        map_function: Evaluates independent points, possibly in parallel.

    Attributes:
        has_gradient: Whether the caller provides the gradient.
        call_count: The number of calls of `fun` so far.
        max_call_count: The value of `call_count` at which a call raises `CallLimitError`.
        is_probing: Whether the calls belong to the stopping test. It looks far along flat
            directions, so NumPy's warnings about overflow there are turned off.
        value_dtype: float32 if `fun` has returned a float32 value, and otherwise float64.
    """

    def __init__(
        self, fun: Callable[..., Any], jac: Any, args: tuple[Any, ...], map_function: MapFunction
    ) -> None:
        self._fun, self._jac, self._args, self._map = fun, jac, args, map_function
        self.is_probing = False
        self._error_handling = np.geterr()
        self.has_gradient = callable(jac) or jac is True
        self.call_count = 0
        self.max_call_count: float = np.inf
        self.value_dtype: np.dtype = np.dtype(np.float64)

    def compute_value(self, x: np.ndarray) -> float:
        """Return the value at `x`.

        Raises:
            ValueError: If `fun` does not return one real number.
        """
        return self._convert_value(self._call_fun(x))

    def compute_values(self, points: Iterable[np.ndarray]) -> list[float]:
        """Return the value at each of `points`, which `fun` may overwrite."""
        remaining_count = max(self.max_call_count - self.call_count, 0)
        points = iter(points)
        allowed = itertools.islice(
            points, None if np.isinf(remaining_count) else int(remaining_count)
        )
        # A process pool needs a function that it can pickle.
        call_fun = functools.partial(_call, self._fun, self._args, self._get_error_handling())
        values = [self._convert_value(value) for value in self._map(call_fun, allowed)]
        self.call_count += len(values)
        if next(points, None) is not None:
            raise CallLimitError
        return values

    def compute_value_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the value and the caller's gradient at `x`.

        Raises:
            ValueError: If the value is not one real number, or the gradient has the wrong size.
        """
        if callable(self._jac):
            value = self._call_fun(x)
            gradient = _call(self._jac, self._args, self._get_error_handling(), x.copy())
        else:
            value, gradient = self._call_fun(x)
        gradient = np.array(gradient, np.float64)  # A copy, as the caller may reuse its buffer.
        if gradient.size != x.size:
            raise ValueError(
                f"The gradient must have {x.size} elements, like x0, not shape {gradient.shape}."
            )
        return self._convert_value(value), gradient.ravel()

    def _call_fun(self, x: np.ndarray) -> Any:
        if self.call_count >= self.max_call_count:
            raise CallLimitError
        self.call_count += 1
        return _call(self._fun, self._args, self._get_error_handling(), x.copy())

    def _get_error_handling(self) -> dict[str, Any]:
        return {
            error: "ignore" if self.is_probing and action == "warn" else action
            for error, action in self._error_handling.items()
        }

    def _convert_value(self, value: Any) -> float:
        if isinstance(value, tuple):
            raise ValueError("fun returned a tuple. If that is (value, gradient), pass jac=True.")
        array = np.asarray(value)
        if array.size == 1 and array.dtype == object and _is_real_number(array.item()):
            array = np.asarray(float(array.item()))
        if array.size != 1 or array.dtype.kind not in "fiu":
            raise ValueError(
                f"fun must return one real number, not {array.dtype} of shape {array.shape}."
            )
        if array.dtype == np.float32:
            self.value_dtype = array.dtype
        return float(array.item())


def _call(
    function: Callable[..., Any], args: tuple[Any, ...], error_handling: Any, x: np.ndarray
) -> Any:
    # Finite differences turn NumPy's floating-point warnings off, but not for the caller.
    with np.errstate(**error_handling):
        return function(x, *args)


def _is_real_number(value: Any) -> bool:
    """Whether `value` converts to a float, as a `Fraction` or a `Decimal` does."""
    return not np.iscomplexobj(value) and isinstance(value, SupportsFloat)
