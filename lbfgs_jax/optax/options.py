"""The options of a transformation, as `init` and `update` each see them."""

import dataclasses

from jax import Array
from jax.typing import ArrayLike

from lbfgs_jax.backend import validation
from lbfgs_jax.backend.pytree import is_traced, pytree_dataclass, static_field
from lbfgs_jax.core.hessian.lbfgs import LBFGSState
from lbfgs_jax.methods import LBFGS
from lbfgs_jax.optax.secant_state import SecantState
from lbfgs_jax.problem.layout import Layout
from lbfgs_jax.problem.options import Options


@pytree_dataclass
class TransformationOptions:
    """Options that are the same in `init` and `update`.

    They are a pytree, so that Equinox can split the closure of `update` into hashable parts.

    Attributes:
        options: The solver options.
    """

    options: Options

    def get_init_options(self) -> Options:
        """Return the options that determine the shape of a new state."""
        return self.options

    def get_update_options(self, secant: SecantState) -> Options:
        """Return the options that match the existing state `secant`."""
        return self.options

    def create_secant_state(
        self, layout: Layout, variables: list[ArrayLike], fixed_leaves: list[ArrayLike]
    ) -> SecantState:
        """Return the state before the first call, given the output of `build_layout(params)`."""
        algorithm = self.get_init_options().resolve(layout, fixed_leaves).build_algorithm()
        return SecantState.create_empty(algorithm, layout.cast_and_pack(variables))


@pytree_dataclass
class LimitedMemoryOptions(TransformationOptions):
    """L-BFGS options whose memory size is set by `init`, and read from the state afterward.

    `optax.inject_hyperparams` rebuilds a transformation in each update, with a traced size.

    Attributes:
        method: The method of `options`.
        memory_size: The number of pairs, or `None` for that of `method`.
    """

    memory_size: int | Array | None
    method: LBFGS = static_field()

    @staticmethod
    def from_method(
        method: LBFGS, memory_size: int | Array | None, *, bounds: object = None, l1: object = None
    ) -> LimitedMemoryOptions:
        """Validate the arguments. Raises `ValueError` if `memory_size` is not a positive count."""
        options = Options.from_arguments(method, bounds=bounds, l1=l1)
        if memory_size is not None and not is_traced(memory_size):
            memory_size = validation.validate_integer("memory_size", memory_size, 1)
            method = dataclasses.replace(method, memory=memory_size)
            options = dataclasses.replace(options, method=method)
        return LimitedMemoryOptions(options, memory_size, method)

    def get_init_options(self) -> Options:
        if is_traced(self.memory_size):
            raise TypeError(
                "memory_size determines the shape of the state, so it cannot be traced in init. "
                "Call init outside jit, or use "
                "optax.inject_hyperparams(..., static_args='memory_size')."
            )
        return self.options

    def get_update_options(self, secant: SecantState[LBFGSState]) -> Options:
        memory = len(secant.hessian.sg)
        if memory == self.method.memory:
            return self.options
        method = dataclasses.replace(self.method, memory=memory)
        return dataclasses.replace(self.options, method=method)
