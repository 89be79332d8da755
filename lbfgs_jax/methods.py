"""The quasi-Newton methods, which a caller selects by name or configures as an object."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypedDict, Unpack

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from lbfgs_jax.backend import validation
from lbfgs_jax.backend.pytree import PyTree
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.core.hessian.adaptive_lbfgs import AdaptiveLimitedMemoryBFGS
from lbfgs_jax.core.hessian.broyden import InverseBroyden
from lbfgs_jax.core.hessian.cholesky import CholeskyBFGS
from lbfgs_jax.core.hessian.diagonal_bfgs import DiagonalBFGS
from lbfgs_jax.core.hessian.lbfgs import LimitedMemoryBFGS, Scaling
from lbfgs_jax.core.hessian.protocol import HessianApproximation
from lbfgs_jax.core.hessian.sr1 import SymmetricRankOne
from lbfgs_jax.core.line_search.protocol import StepStrategy
from lbfgs_jax.core.line_search.trust_region import TrustRegion
from lbfgs_jax.core.line_search.zoom import Zoom

# From this number of variables on, reading the history is a large part of an iteration.
_MIN_SIZE_FOR_FLOAT32_HISTORY = 2**11
# On the host, each of these takes as long as the rest of an evaluation: an update of this many
# elements of a dense matrix, and a copy of this many elements of a history.
_UPDATED_ELEMENTS_PER_EVALUATION, _COPIED_ELEMENTS_PER_EVALUATION = 2**15, 2**20


class InitialHessian(TypedDict, total=False):
    """The caller's initial Hessian, converted to act on block vectors. At most one key is set.

    Attributes:
        preconditioner: The linear map that replaces the identity in H₀.
        hess0: B₀, with its rows and columns in block order.
        hess_inv0: H₀, likewise.
    """

    preconditioner: Callable[[Vector], Vector]
    hess0: Array
    hess_inv0: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method(abc.ABC):
    """The options that all methods share.

    Args:
        line_search: `Zoom()`, `Backtracking()`, `Exact()` or `TrustRegion()`.
        damping: Whether to damp a pair of low curvature, which can occur if the line search does
            not ensure the curvature condition. If false, a pair without positive curvature is
            skipped, so the Hessian approximation may stop improving.

    Raises:
        TypeError: If `line_search` is not an instance of one of those classes.
    """

    _initial_hessian_fields: ClassVar[tuple[str, ...]] = ()
    line_search: StepStrategy = dataclasses.field(default_factory=Zoom)
    damping: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.line_search, type) or not isinstance(self.line_search, StepStrategy):
            raise TypeError(
                "line_search must be lbfgs_jax.Zoom(), Backtracking(), Exact() or TrustRegion(), "
                f"not {self.line_search!r}."
            )

    @abc.abstractmethod
    def build_hessian(
        self, size: int, dtype: np.dtype, **initial: Unpack[InitialHessian]
    ) -> HessianApproximation:
        """Return the Hessian approximation for one problem.

        Args:
            size: The number of variables.
            dtype: The working dtype.
            **initial: The options that `extract_initial_hessian` removed, after conversion.
        """

    @property
    @abc.abstractmethod
    def matrix_code(self) -> int:
        """A positive number for the stored matrix. It never changes, as checkpoints hold it."""

    @abc.abstractmethod
    def describe_state(self, size: int, dtype: np.dtype) -> str:
        """Describe the approximation's state. Methods with equal descriptions can share a state."""

    def estimate_host_cost(self, size: int) -> int:
        """Return the time of an evaluation on the host, as a multiple of that with L-BFGS."""
        return 1 + size**2 // _UPDATED_ELEMENTS_PER_EVALUATION

    def extract_initial_hessian(self) -> tuple[Method, dict[str, Any]]:
        """Separate the initial Hessian, which is traced data, from the static options.

        Returns:
            This method without its initial Hessian, and the removed options by name.
        """
        options = {name: getattr(self, name) for name in self._initial_hessian_fields}
        initial = {name: value for name, value in options.items() if value is not None}
        cleared: dict[str, Any] = dict.fromkeys(initial)
        return (dataclasses.replace(self, **cleared) if initial else self), initial


@dataclasses.dataclass(frozen=True)
class LBFGS(Method):
    """Limited-memory BFGS, in O(memory·n) time and space. It also takes the options of `Method`.

    Args:
        memory: The number of pairs (s, y) to store.
        scaling: The initial inverse Hessian H₀. `"diagonal"` learns a scale for each variable;
            `"scalar"` is γ·I with γ = sᵀy / yᵀy from the newest pair; `"none"` is constant. The
            default is `"diagonal"`, or `"scalar"` with a preconditioner.
        preconditioner: A symmetric positive definite linear map on pytrees like `x0`, which
            approximates the inverse Hessian. It replaces I in H₀.
        history_dtype: The dtype of the stored pairs. The default is float32, except for float64
            problems of fewer than 2,048 variables.

    Raises:
        TypeError: If `preconditioner` is not callable.
        ValueError: If an option is out of range, or `preconditioner` is combined with
            `scaling="diagonal"` or a `TrustRegion`.
    """

    _initial_hessian_fields: ClassVar[tuple[str, ...]] = ("preconditioner",)
    memory: int = 10
    scaling: Scaling | None = None
    preconditioner: Callable[[PyTree], PyTree] | None = None
    history_dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "memory", validation.validate_integer("memory", self.memory, 1))
        validation.validate_choice("scaling", self.scaling, ("diagonal", "scalar", "none", None))
        if self.history_dtype is not None:
            name = np.dtype(self.history_dtype).name
            validation.validate_choice("history_dtype", name, ("float32", "float64"))
        if self.preconditioner is None:
            return
        if not callable(self.preconditioner):
            raise TypeError("preconditioner must be a function, such as lambda v: matrix @ v.")
        if self.scaling == "diagonal" or self.line_search.restricts_step:
            raise ValueError(
                'preconditioner cannot be combined with scaling="diagonal" or a TrustRegion. '
                "Omit one of them."
            )

    def build_hessian(
        self, size: int, dtype: np.dtype, **initial: Unpack[InitialHessian]
    ) -> LimitedMemoryBFGS:
        preconditioner = initial.get("preconditioner")
        scaling = self.scaling or ("diagonal" if preconditioner is None else "scalar")
        history_dtype = self._resolve_history_dtype(size, dtype)
        return LimitedMemoryBFGS(preconditioner, self.memory, scaling, history_dtype)

    @property
    def matrix_code(self) -> int:
        return 1

    def describe_state(self, size: int, dtype: np.dtype) -> str:
        return f"{self.memory} pairs in {self._resolve_history_dtype(size, dtype)}"

    def estimate_host_cost(self, size: int) -> int:
        return 1

    def _resolve_history_dtype(self, size: int, dtype: np.dtype) -> np.dtype:
        if self.history_dtype is not None:
            return np.dtype(jax.dtypes.canonicalize_dtype(self.history_dtype))
        return np.dtype(np.float32) if size >= _MIN_SIZE_FOR_FLOAT32_HISTORY else dtype


@dataclasses.dataclass(frozen=True)
class AdaptiveLBFGS(Method):
    """Internal: L-BFGS with a growing history and self-scaling, which `method="auto"` selects.

    Args:
        group_count: The number of groups of pairs that the history can hold.
        group_size: The number of pairs in a group.
        onset_count: The number of pairs from which the whole history and self-scaling apply.
    """

    group_count: int
    group_size: int
    onset_count: int

    def build_hessian(
        self, size: int, dtype: np.dtype, **initial: Unpack[InitialHessian]
    ) -> AdaptiveLimitedMemoryBFGS:
        return AdaptiveLimitedMemoryBFGS(self.group_count, self.group_size, self.onset_count)

    @property
    def matrix_code(self) -> int:
        return 6

    def describe_state(self, size: int, dtype: np.dtype) -> str:
        return f"{self.group_count} groups of {self.group_size} pairs, from pair {self.onset_count}"

    def estimate_host_cost(self, size: int) -> int:
        """The loop over the groups takes three times as long, and each row write is a copy."""
        return 4 + 2 * self.group_count * self.group_size * size // _COPIED_ELEMENTS_PER_EVALUATION


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DenseMethod(Method):
    """The options of the methods that store a positive definite n × n matrix."""

    _initial_hessian_fields: ClassVar[tuple[str, ...]] = ("hess0", "hess_inv0")
    hess0: ArrayLike | None = None
    hess_inv0: ArrayLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hess0 is not None and self.hess_inv0 is not None:
            raise ValueError("Pass the initial Hessian as hess0 or as hess_inv0, not both.")

    @property
    def matrix_code(self) -> int:
        return 2

    def describe_state(self, size: int, dtype: np.dtype) -> str:
        return "a dense H"


@dataclasses.dataclass(frozen=True, kw_only=True)
class BFGS(_DenseMethod):
    """Dense BFGS, in O(n²) time and space. It also takes the options of `Method`.

    Args:
        scaling: H₀, if no initial Hessian is given. `"scalar"` is (sᵀy / yᵀy)·I from the first
            pair. `"diagonal"` learns a scale for each variable from every pair, as `LBFGS` does.
            That stores a second matrix, and needs fewer evaluations.
        self_scaling: Whether to enlarge H before an update, if the pair shows it to be too small.
        form: `"inverse"` stores H. `"cholesky"` stores a factor of B, which is slower but stays
            positive definite despite rounding.
        hess0: The initial Hessian B₀: symmetric, positive definite, and ordered as in `Operator`.
        hess_inv0: The initial inverse Hessian H₀, as an alternative to `hess0`.

    Raises:
        ValueError: If `scaling` or `form` is unknown, `scaling="diagonal"` is combined with
            `form="cholesky"`, or both `hess0` and `hess_inv0` are given.
    """

    scaling: Literal["scalar", "diagonal"] = "scalar"
    self_scaling: bool = True
    form: Literal["inverse", "cholesky"] = "inverse"

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.validate_choice("form", self.form, ("inverse", "cholesky"))
        validation.validate_choice("scaling", self.scaling, ("scalar", "diagonal"))
        if self.scaling == "diagonal" and self.form == "cholesky":
            raise ValueError(
                'scaling="diagonal" cannot be combined with form="cholesky". Omit one of them.'
            )

    def build_hessian(
        self, size: int, dtype: np.dtype, **initial: Unpack[InitialHessian]
    ) -> HessianApproximation:
        hess0, hess_inv0 = initial.get("hess0"), initial.get("hess_inv0")
        if self.scaling == "diagonal":
            return DiagonalBFGS(hess0, hess_inv0, self.self_scaling)
        if self.form == "cholesky":
            return CholeskyBFGS(hess0, hess_inv0, self.self_scaling)
        return InverseBroyden(hess0, hess_inv0, phi=1.0, self_scaling=self.self_scaling)

    @property
    def matrix_code(self) -> int:
        return 4 if self.scaling == "diagonal" else 3 if self.form == "cholesky" else 2

    def describe_state(self, size: int, dtype: np.dtype) -> str:
        if self.scaling == "diagonal":
            return "a dense H with diagonal scaling"
        if self.form == "cholesky":
            return "a Cholesky factor of B"
        return super().describe_state(size, dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Broyden(_DenseMethod):
    """The Broyden family. It takes the options of `BFGS`, except `scaling` and `form`.

    Args:
        phi: The parameter of the family, from 0 (DFP) to 1 (BFGS). By default Al-Baali's rule
            chooses it for each pair, which is the self-scaled Broyden method.

    Raises:
        ValueError: If `phi` is out of range, or both `hess0` and `hess_inv0` are given.
    """

    phi: float | None = None
    self_scaling: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.phi is not None and self.phi not in (0, 1):
            validation.validate_interval("phi", self.phi, 0, 1)

    def build_hessian(
        self, size: int, dtype: np.dtype, **initial: Unpack[InitialHessian]
    ) -> InverseBroyden:
        hess0, hess_inv0 = initial.get("hess0"), initial.get("hess_inv0")
        return InverseBroyden(hess0, hess_inv0, self.phi, self.self_scaling)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DFP(Broyden):
    """The Davidon–Fletcher–Powell update. It takes the options of `Broyden`, except `phi`.

    It needs an accurate line search, so the default is `Zoom(c2=0.1)`. With `self_scaling=False`
    it is the classic method, which corrects an H that is too small very slowly.
    """

    phi: float | None = dataclasses.field(default=0.0, init=False)
    line_search: StepStrategy = dataclasses.field(default_factory=lambda: Zoom(c2=0.1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SR1(Method):
    """The symmetric rank-one update with a trust region, in O(n²) space.

    Args:
        hess0: The initial Hessian B₀. It must be symmetric, and may be indefinite.
        line_search: A `TrustRegion`.

    Raises:
        ValueError: If `line_search` is not a `TrustRegion`.
    """

    _initial_hessian_fields: ClassVar[tuple[str, ...]] = ("hess0",)
    hess0: ArrayLike | None = None
    line_search: StepStrategy = dataclasses.field(default_factory=TrustRegion)
    damping: bool = dataclasses.field(default=False, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.line_search.restricts_step:
            raise ValueError("SR1's B can be indefinite, so line_search must be a TrustRegion.")

    def build_hessian(
        self, size: int, dtype: np.dtype, **initial: Unpack[InitialHessian]
    ) -> SymmetricRankOne:
        return SymmetricRankOne(initial.get("hess0"), hess_inv0=None)

    @property
    def matrix_code(self) -> int:
        return 5

    def describe_state(self, size: int, dtype: np.dtype) -> str:
        return "a dense B"


_METHODS_BY_NAME = {
    "auto": None,
    "lbfgs": LBFGS(),
    "lbfgsb": LBFGS(),
    "owlqn": LBFGS(),
    "bfgs": BFGS(),
    "bfgsb": BFGS(),
    "broyden": Broyden(),
    "dfp": DFP(),
    "sr1": SR1(),
}


def resolve_method(method: str | Method) -> Method | None:
    """Convert the `method` argument of an entry point.

    Args:
        method: A `Method`, or its name. Case and punctuation are ignored.

    Returns:
        The method, or `None` for `"auto"`.

    Raises:
        TypeError: If `method` is neither a string nor a `Method`.
        ValueError: If the name is unknown.
    """
    if isinstance(method, Method):
        return method
    if not isinstance(method, str):
        raise TypeError(
            f"method must be a name or an instance such as lbfgs_jax.LBFGS(), not {method!r}."
        )
    name = "".join(filter(str.isalnum, method.lower()))
    if name not in _METHODS_BY_NAME:
        raise ValueError(
            f'Unknown method {method!r}. Use "auto", "lbfgs", "bfgs", "broyden", "dfp", "sr1", '
            "or an instance such as lbfgs_jax.LBFGS(memory=20)."
        )
    return _METHODS_BY_NAME[name]
