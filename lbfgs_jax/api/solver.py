"""A solve that the caller drives, one iteration or one evaluation at a time."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from lbfgs_jax.api import checkpoint
from lbfgs_jax.api.migration import migrate_solver_state
from lbfgs_jax.api.result import Result
from lbfgs_jax.backend import sharding
from lbfgs_jax.backend.pytree import PyTree, is_traced
from lbfgs_jax.core import iteration
from lbfgs_jax.execution import compiled
from lbfgs_jax.execution.stepwise import Stepper
from lbfgs_jax.methods import LBFGS, SR1, AdaptiveLBFGS, Method
from lbfgs_jax.problem.inputs import SolveInputs
from lbfgs_jax.problem.layout import Layout
from lbfgs_jax.problem.objective import (
    Objective,
    ObjectiveFunction,
    PartitionedTree,
    validate_real_scalar,
)
from lbfgs_jax.problem.options import Options
from lbfgs_jax.problem.partition import HashableWrapper
from lbfgs_jax.problem.resolved_options import ResolvedOptions
from lbfgs_jax.problem.state import State

# The identity of this object tells the default from an explicit "lbfgs".
_DEFAULT_METHOD = LBFGS()


@jax.tree_util.register_pytree_node_class
class Solver:
    """An objective, its data and the options of `minimize`. It is itself a pytree.

    >>> solver = Solver(lambda x: jnp.sum((x - 2) ** 2))
    >>> state = solver.init(jnp.zeros(3))
    >>> while not state.done:
    ...     state = solver.step(state)
    >>> print(state.x.round(3))
    [2. 2. 2.]

    Args:
        fun: The objective, or `None` if the caller makes every evaluation through `ask` and `tell`.
        args: Further arguments of `fun`.
        method: As in `minimize`. By default a new solve uses `"lbfgs"`, or `"auto"` if there
            are `constraints`. One that continues from a state or a result keeps its method.
        bounds: As in `minimize`. So are all the other options, except the last.
        maximize: Whether to find a local maximum.

    Raises:
        TypeError: If `fun` is not callable, or an option has the wrong type.
        ValueError: If an option has an invalid value.
    """

    def __init__(
        self,
        fun: Callable[..., Any] | None = None,
        args: Any = (),
        method: str | Method = _DEFAULT_METHOD,
        *,
        bounds: Any = None,
        constraints: Any = None,
        l1: PyTree = None,
        has_aux: bool = False,
        value_and_grad: bool = False,
        frozen: PyTree = None,
        x_scale: PyTree = None,
        gtol: Any = None,
        ftol: Any = None,
        xtol: Any = None,
        maxiter: Any = None,
        maxfun: Any = None,
        trace: bool = False,
        maximize: bool = False,
    ) -> None:
        if fun is not None and not callable(fun):
            raise TypeError(f"fun must be a function of x, not a {type(fun).__name__}.")
        if fun is None and has_aux:
            raise ValueError("has_aux=True needs fun, to learn the shape of aux. Pass fun.")
        tolerances = {"gtol": gtol, "ftol": ftol, "xtol": xtol}
        self._has_default_method = method is _DEFAULT_METHOD
        self._options = Options.from_arguments(
            "auto" if self._has_default_method else method,
            tolerances,
            maxiter,
            maxfun,
            bounds=bounds,
            constraints=constraints,
            l1=l1,
            frozen=frozen,
            x_scale=x_scale,
            trace=trace,
        )
        # As in SciPy, anything but a plain tuple is one argument.
        self._args = PartitionedTree.from_tree(args if type(args) is tuple else (args,))
        self._function = ObjectiveFunction(
            HashableWrapper(fun), bool(has_aux), bool(value_and_grad)
        )
        self._sign = -1 if maximize else 1
        self._cache: dict[Hashable, Stepper] = {}

    def init(self, x0: PyTree, *, warm_start: Result | State | None = None) -> State:
        """Start a solve.

        Args:
            x0: The initial point.
            warm_start: An earlier solve, whose Hessian approximation this one starts with. That
                of another method is converted.

        Returns:
            The state at `x0`, which has been evaluated if the solver has a `fun`.

        Raises:
            ValueError: If an option or `warm_start` does not match `x0`.
        """
        return compiled.init(self.build_inputs(x0, warm_start))

    def step(self, state: State) -> State:
        """Run one compiled iteration.

        Args:
            state: A state of this solver.

        Returns:
            The next state, or `state` itself if it is done. A state that spent a smaller budget
            than this solver's continues.

        Raises:
            ValueError: If the solver has no `fun`, or `state` has another method or constraints.
        """
        stepper = self._get_stepper(state)
        if stepper.objective is None:
            raise ValueError("This Solver has no fun to evaluate. Use ask and tell, or pass fun.")
        return stepper.step(state)

    def refresh(self, state: State) -> State:
        """Continue from a state after the data or the options have changed.

        Args:
            state: A state with the same variables. Another method's approximation is converted.

        Returns:
            A running state that is evaluated again and keeps the approximation. `nit` and `nfev`
            continue to count, and the budgets start from zero.

        Raises:
            ValueError: If `state` has other variables, or is that of SR1 and this solver is not.
        """
        _validate_state_type(state)
        method = self._get_inherited_method(state)
        options, objective = self._resolve(state.layout, state.fixed_leaves, method)
        _validate_warm_start(options, state, "The state")
        return compiled.refresh(options, objective, dataclasses.replace(state, sign=self._sign))

    def restore(self, saved: Any, x0: PyTree) -> State:
        """Rebuild a state from a checkpoint of this or an earlier release.

        Args:
            saved: The nested dicts and lists that the checkpointer returns when it has no target.
            x0: Supplies the structure, and the mesh if it is sharded. For a batch of states, pass
                the `x0` of one problem.

        Returns:
            The saved state. With `method="auto"` or no `method`, it keeps the method that was
            chosen. If it spent a smaller budget than this solver's, it is running again.

        Raises:
            ValueError: If `saved` has other variables, another method, other constraints or a
                later format. The message names the difference.
        """
        layout, variables, fixed_leaves = self._options.build_layout(x0, self._args.data)
        arrays = migrate_solver_state(checkpoint.flatten_with_names(saved), layout)
        checkpoint.validate_signature(arrays, layout, self._sign)
        layout = layout.match_blocks(checkpoint.get_block_shapes(arrays))
        options, objective = self._resolve(layout, fixed_leaves, checkpoint.infer_method(arrays))
        inputs = SolveInputs(options, objective, variables, fixed_leaves, sign=self._sign)
        # On a mesh, the compiler infers the sharding of each array from the first evaluation.
        is_on_mesh = sharding.find_mesh(inputs) is not None
        template = (compiled.init if is_on_mesh else compiled.create_state)(inputs)
        state = checkpoint.fill_state(template, arrays)
        resumed = iteration.resume_state(options.build_algorithm(), state.iteration)
        return state.replace_iteration(status=resumed.status)

    def ask(self, state: State) -> PyTree:
        """Return the point to evaluate next.

        Args:
            state: A state of this solver.

        Returns:
            A pytree like `x0`. If `state` is done, it is `state.x`.
        """
        variables = self._get_stepper(state).ask(state)
        return state.layout.build_tree(variables, state.fixed_leaves)

    def tell(self, state: State, value: Any, grad: PyTree, aux: PyTree = None) -> State:
        """Pass the evaluation at `ask(state)` to the solver.

        Args:
            state: A state of this solver.
            value: The value of the objective, without any L1 penalty.
            grad: Its gradient, as a pytree like `x0`.
            aux: Its auxiliary output, if the solver has `has_aux=True`.

        Returns:
            The next state, or `state` itself if it is done.

        Raises:
            ValueError: If `value`, `grad` or `aux` has the wrong structure or shape.
        """
        stepper = self._get_stepper(state)
        gradients, aux = state.layout.read_variables("grad", grad), PartitionedTree.from_tree(aux)
        return stepper.tell(state, validate_real_scalar(value, "value"), gradients, aux)

    def result(self, state: State) -> Result:
        """Describe a state as `minimize` would.

        Args:
            state: A state of this solver, which need not be done.

        Returns:
            The `Result`, with `success`, `message` and `hess_inv`.
        """
        return self.build_result(state, self._get_stepper(state).options)

    def build_result(self, state: State, options: ResolvedOptions) -> Result:
        """Internal: return the result for `state`, which was solved with `options`."""
        return Result(state, options, self._function.has_aux, self._function.value_and_grad)

    def build_inputs(self, x0: PyTree, warm_start: Result | State | None) -> SolveInputs[Any]:
        """Internal: return the inputs of a solve from `x0`, with `fun` traced again."""
        layout, variables, fixed_leaves = self._options.build_layout(x0, self._args.data)
        previous = warm_start.state if isinstance(warm_start, Result) else warm_start
        if not isinstance(previous, State | None):
            raise TypeError(
                f"warm_start must be a Result or a State, not a {type(previous).__name__}. "
                "To start from a point, pass it as x0."
            )
        if previous is not None and previous.layout.has_same_shapes(layout):
            # The Hessian approximation is stored in blocks, which must stay as they were.
            layout = dataclasses.replace(layout, variables=previous.layout.variables)
        method = self._get_inherited_method(previous) if previous else None
        options, objective = self._resolve(layout, fixed_leaves, method)
        if previous is not None:
            _validate_warm_start(options, previous, "warm_start")
        return SolveInputs(options, objective, variables, fixed_leaves, previous, self._sign)

    def _get_inherited_method(self, previous: State) -> Method | None:
        """A method that was chosen without constraints may be too slow with them."""
        adds_constraints = self._options.is_constrained and not previous.is_constrained
        # The adaptive history has a cheap bounded step, and a conversion would lose most of it.
        adds_constraints &= not isinstance(previous.method, AdaptiveLBFGS)
        adds_constraints |= self._options.has_general_constraints and not previous.constraint_count
        return None if adds_constraints else previous.method

    def _resolve(
        self, layout: Layout, fixed_leaves: list[Any], previous_method: Method | None
    ) -> tuple[ResolvedOptions, Objective | None]:
        """Trace `fun` and match the options to `layout`."""
        objective = None
        if self._function.fun.value is not None:
            objective = self._function.trace(self._args, layout, fixed_leaves)
        is_default = self._has_default_method and not self._options.has_general_constraints
        if previous_method is None and is_default:
            previous_method = _DEFAULT_METHOD
        options = self._options.resolve(layout, fixed_leaves, objective, previous_method)
        key = _compute_cache_key(layout, fixed_leaves, options.method)
        self._cache = {} if is_traced((options, objective)) else {key: Stepper(options, objective)}
        return options, objective

    def _get_stepper(self, state: State) -> Stepper:
        """Outside any transformation, reuse the last trace, which often costs more than a step."""
        _validate_state_type(state)
        key = _compute_cache_key(state.layout, state.fixed_leaves, state.method)
        stepper = self._cache.get(key)
        if stepper is None or isinstance(state.nit, jax.core.Tracer):
            resolved = self._resolve(state.layout, state.fixed_leaves, state.method)
            stepper = self._cache.get(key) or Stepper(*resolved)
        options = stepper.options
        expected = options.method, options.is_constrained, options.constraint_count, self._sign
        if (state.method, state.is_constrained, state.constraint_count, state.sign) != expected:
            raise ValueError(
                "This state comes from a solver with another method, constraints or maximize. "
                "Convert it first, with state = solver.refresh(state)."
            )
        return stepper

    def __getstate__(self) -> dict[str, Any]:
        # The cache holds jaxprs, which cannot be pickled.
        return vars(self) | {"_cache": {}}

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Return the data and the static part, for `jax.tree_util`."""
        return (self._args, self._options), (self._function, self._sign, self._has_default_method)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], data: tuple[Any, ...]) -> Solver:
        """Invert `tree_flatten`."""
        solver = object.__new__(cls)
        solver._args, solver._options = data
        solver._function, solver._sign, solver._has_default_method = static
        solver._cache = {}
        return solver


def _compute_cache_key(layout: Layout, fixed_leaves: list[Any], method: Method) -> Hashable:
    return layout, method, tuple(jnp.shape(leaf) for leaf in fixed_leaves)


def _validate_state_type(state: Any) -> None:
    if not isinstance(state, State):
        raise TypeError(
            f"state must be a State, not a {type(state).__name__}. Get one from solver.init(x0) "
            "or result.state."
        )


def _validate_warm_start(options: ResolvedOptions, previous: State, name: str) -> None:
    """Raise `ValueError` unless `options` can use or convert the approximation of `previous`."""
    layout = options.layout
    if previous.layout.variables != layout.variables:
        raise ValueError(
            f"{name} has the variables ({previous.layout.describe()}), but this problem has "
            f"({layout.describe()}). Solve this problem without it."
        )
    if isinstance(previous.method, SR1) and not isinstance(options.method, SR1):
        raise ValueError(
            f"{name} holds the matrix of SR1, which may be indefinite, but this method needs a "
            "positive definite one. Use the same method for both."
        )
