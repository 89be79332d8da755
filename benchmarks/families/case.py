"""A model family, and one instance of it for a seed and a dtype."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

DTYPES = ("float32", "float64")


class Problem(NamedTuple):
    """Generated inputs. `x0` is a vector, and every shape is the same for all seeds."""

    x0: np.ndarray
    args: tuple[np.ndarray, ...]
    lower: np.ndarray | float = -np.inf
    upper: np.ndarray | float = np.inf


@dataclasses.dataclass(frozen=True)
class Family:
    """An objective and a generator of its inputs.

    Attributes:
        objective: `objective(x, *args)`, which computes in the dtype of its inputs.
        generate_problem: Generates the inputs for one seed, in float64.
        min_loss_scale: The lower limit of the loss scale that `reference.py` defines.
        reference_objective: Replaces `objective` in the reference solve.
        is_noisy: Whether `objective` only approximates `reference_objective`. The measured
            difference between them is then added to the allowed gap.
        uses_forward_mode: Whether the reference objective supports only forward-mode derivatives.
        infimum: The known infimum of an objective without other local minima. It replaces the
            reference solve.
        has_minimum: False if no finite point attains the infimum.
    """

    name: str
    objective: Callable[..., jax.Array]
    generate_problem: Callable[[np.random.Generator], Problem]
    min_loss_scale: float = 0.0
    reference_objective: Callable[..., jax.Array] | None = None
    is_noisy: bool = False
    uses_forward_mode: bool = False
    infimum: float | None = None
    has_minimum: bool = True


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """The inputs of one solve, as NumPy arrays rounded to `dtype`."""

    family: Family
    seed: int
    dtype: str
    x0: np.ndarray = dataclasses.field(repr=False)
    args: tuple[np.ndarray, ...] = dataclasses.field(repr=False)
    lower: np.ndarray = dataclasses.field(repr=False)
    upper: np.ndarray = dataclasses.field(repr=False)

    @classmethod
    def from_family(cls, family, seed, dtype):
        dtype = np.dtype(dtype).name
        if dtype not in DTYPES:
            raise ValueError(f"dtype must be one of {DTYPES}, got {dtype!r}.")
        problem = family.generate_problem(np.random.default_rng(seed))
        x0 = np.asarray(problem.x0, dtype)
        lower, upper = (np.full(x0.shape, bound, dtype) for bound in (problem.lower, problem.upper))
        return cls(family, seed, dtype, x0, cast_arrays(problem.args, dtype), lower, upper)

    @property
    def has_bounds(self):
        return bool(np.isfinite([self.lower, self.upper]).any())

    def use_precision(self):
        """Return a context manager that sets `jax_enable_x64` to match `dtype`."""
        return jax.enable_x64(self.dtype == "float64")


def cast_arrays(arrays, dtype):
    """Cast floating-point arrays to `dtype`, and all others to int32."""
    return tuple(
        array.astype(dtype if array.dtype.kind == "f" else np.int32)
        for array in map(np.asarray, arrays)
    )
