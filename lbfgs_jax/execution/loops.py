"""The loops around the iteration, written once for all executors."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from lbfgs_jax.backend import xp
from lbfgs_jax.backend.control_flow import while_loop
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.backend.xp import Array
from lbfgs_jax.core import iteration
from lbfgs_jax.core.algorithm import Algorithm
from lbfgs_jax.core.line_search.state import LineSearchState, Point
from lbfgs_jax.core.sqp import iteration as sqp
from lbfgs_jax.core.sqp.algorithm import SQPAlgorithm
from lbfgs_jax.core.sqp.linearization import Linearization
from lbfgs_jax.core.sqp.state import Phase, SQPState
from lbfgs_jax.core.state import Counts, IterationState
from lbfgs_jax.execution import accelerator
from lbfgs_jax.problem.inputs import SolveInputs
from lbfgs_jax.problem.layout import Layout
from lbfgs_jax.problem.objective import Objective, PartitionedTree, pack_gradient
from lbfgs_jax.problem.resolved_options import ResolvedOptions
from lbfgs_jax.problem.state import State, compute_signature
from lbfgs_jax.problem.traced_constraints import TracedConstraints


class Evaluation(NamedTuple):
    """The smooth objective at one point, with the sign that is minimized.

    Attributes:
        value: The value, in the working dtype.
        gradient: The gradient, in the working dtype.
        aux: The auxiliary output.
        constraints: The general constraints at the same point, if there are any.
    """

    value: Array
    gradient: Vector
    aux: PartitionedTree
    constraints: Linearization | None = None


type AnyAlgorithm = Algorithm | SQPAlgorithm
type AnyState = Any  # an `IterationState` or an `SQPState`, to match the algorithm
type Evaluator = Callable[[Vector], Evaluation]


def pack_evaluation(
    layout: Layout, sign: int, value: Array, gradients: list[Any], aux: PartitionedTree
) -> Evaluation:
    """Convert the outputs of the caller's objective."""
    return Evaluation(
        sign * value.astype(layout.dtype), pack_gradient(layout, gradients, sign), aux
    )


def evaluate_objective(
    layout: Layout,
    sign: int,
    objective: Objective,
    constraints: TracedConstraints | None,
    fixed_leaves: list[Any],
    x: Vector,
) -> Evaluation:
    """Evaluate `objective` and linearize `constraints` at the block vector `x`."""
    evaluation = pack_evaluation(layout, sign, *objective.evaluate(layout.unpack(x), fixed_leaves))
    return add_constraints(layout, constraints, fixed_leaves, evaluation, x)


def add_constraints(
    layout: Layout,
    constraints: TracedConstraints | None,
    fixed_leaves: list[Any],
    evaluation: Evaluation,
    x: Vector,
) -> Evaluation:
    """Return `evaluation` with the linearization of `constraints` at `x`."""
    if constraints is None:
        return evaluation
    return evaluation._replace(constraints=constraints.linearize(layout, fixed_leaves, x))


def build_algorithm(options: ResolvedOptions, objective: Objective | None) -> AnyAlgorithm:
    """Build the algorithm for the precision in which `objective` returns its value."""
    value_dtype = None if objective is None else objective.get_output_shapes()[0].dtype
    return options.build_any_algorithm(value_dtype)


def create_state(algorithm: AnyAlgorithm, inputs: SolveInputs[Objective | None]) -> State:
    """Return a state that has not been evaluated yet."""
    options, objective, layout = inputs.options, inputs.objective, inputs.options.layout
    aux = PartitionedTree.from_tree(None) if objective is None else objective.get_output_shapes()[1]
    iteration_state = _init_iteration(
        algorithm,
        layout.cast_and_pack(inputs.variables),
        jax.tree.map(lambda shape: xp.zeros(shape.shape, shape.dtype), aux),
        options,
        inputs.warm_start,
    )
    return State(
        iteration=iteration_state,
        fixed_leaves=inputs.fixed_leaves,
        signature=xp.asarray(compute_signature(layout, inputs.sign)),
        method_code=xp.int32(options.method_code),
        layout=layout,
        method=options.method,
        sign=inputs.sign,
        is_constrained=options.is_constrained,
        constraint_count=options.constraint_count,
    )


def _init_iteration(
    algorithm: AnyAlgorithm, x: Vector, aux: Any, options: ResolvedOptions, previous: State | None
) -> AnyState:
    base = algorithm.base if isinstance(algorithm, SQPAlgorithm) else algorithm
    length = options.trace_length
    warm_start = None if previous is None else _convert_warm_start(base, options, previous)
    if isinstance(algorithm, SQPAlgorithm):
        return sqp.init_state(algorithm, x, aux, length, warm_start and warm_start.hessian)
    if isinstance(warm_start, SQPState):
        state: IterationState = iteration.init_state(algorithm, x, aux, length)
        return dataclasses.replace(state, hessian=warm_start.hessian)
    return iteration.init_state(algorithm, x, aux, length, warm_start)


def _convert_warm_start(
    algorithm: Algorithm, options: ResolvedOptions, previous: State
) -> AnyState:
    """Return the arrays of `previous`, with the kind of Hessian approximation of `algorithm`."""
    size, dtype = options.layout.size, options.layout.dtype
    if previous.method.describe_state(size, dtype) == options.method.describe_state(size, dtype):
        return previous.iteration
    source = previous.method.build_hessian(size, dtype)
    hessian_state = algorithm.convert_hessian(source, previous.iteration.hessian)
    return dataclasses.replace(previous.iteration, hessian=hessian_state)


def compute_trial_point(algorithm: AnyAlgorithm, state: AnyState) -> Vector:
    """Return the point to evaluate next."""
    if isinstance(algorithm, SQPAlgorithm):
        return sqp.compute_trial_point(algorithm, state)
    return iteration.compute_trial_point(algorithm, state.line)


def run_evaluation(algorithm: AnyAlgorithm, evaluate: Evaluator, state: AnyState) -> AnyState:
    """Advance by one evaluation, and finish the iteration if that ends its line search."""
    if isinstance(algorithm, SQPAlgorithm):
        x = sqp.compute_trial_point(algorithm, state)
        evaluation = evaluate(x)
        assert evaluation.constraints is not None
        point = _build_point(algorithm.base, x, evaluation, state.point)
        return sqp.advance_state(
            algorithm, state, algorithm.build_point(point, evaluation.constraints)
        )
    trial = _evaluate_trial(algorithm, evaluate, state.line)
    return iteration.advance_state(algorithm, state, trial)


def run_iteration(
    algorithm: Algorithm, evaluate: Evaluator, state: IterationState
) -> IterationState:
    """Run one line search and finish the iteration. The Hessian stays out of the search's carry."""

    def run_trial(
        carry: tuple[LineSearchState, Counts, Point],
    ) -> tuple[LineSearchState, Counts, Point]:
        line, counts, _ = carry
        trial = _evaluate_trial(algorithm, evaluate, line)
        current = dataclasses.replace(state, line=line, counts=counts)
        current = iteration.record_evaluation(algorithm, current, trial)
        return current.line, current.counts, trial

    initial = state.line, state.counts, state.line.best
    line, counts, trial = while_loop(lambda carry: carry[0].bracket.is_running, run_trial, initial)
    return iteration.finish_iteration(
        algorithm, dataclasses.replace(state, line=line, counts=counts), trial
    )


def run_step(algorithm: AnyAlgorithm, evaluate: Evaluator, state: AnyState) -> AnyState:
    """Move once. Restarts before the move and probes after it belong to the same step."""

    def is_unfinished(new: AnyState) -> Array:
        if isinstance(algorithm, SQPAlgorithm):
            is_probing = new.is_in_phase(Phase.PROBE)
        else:
            is_probing = algorithm.termination.is_probing(new.termination)
        return ~new.done & ((new.counts.nit == state.counts.nit) | is_probing)

    return _run_while(is_unfinished, algorithm, evaluate, state, should_peel=True)


def run_until(
    algorithm: AnyAlgorithm, evaluate: Evaluator, state: AnyState, max_nfev: Any = None
) -> AnyState:
    """Iterate until the solve ends, or an iteration ends with `nfev` at `max_nfev` or above."""

    def is_unfinished(state: AnyState) -> Array:
        if max_nfev is None:
            return ~state.done
        is_searching = isinstance(algorithm, Algorithm) and state.line.bracket.trial_count > 0
        return ~state.done & ((state.counts.nfev < max_nfev) | is_searching)

    return _run_while(is_unfinished, algorithm, evaluate, state, should_peel=False)


def _run_while(
    should_continue: Callable[[AnyState], Array],
    algorithm: AnyAlgorithm,
    evaluate: Evaluator,
    state: AnyState,
    should_peel: bool,
) -> AnyState:
    if isinstance(algorithm, SQPAlgorithm):
        return while_loop(
            should_continue, functools.partial(run_evaluation, algorithm, evaluate), state
        )
    # An indefinite approximation needs an inner loop for every direction.
    if xp.MASKS_BRANCHES and algorithm.hessian.is_definite:
        evaluate_trial = functools.partial(_evaluate_trial, algorithm, evaluate)
        return accelerator.run_while(should_continue, algorithm, evaluate_trial, state, should_peel)
    return while_loop(should_continue, functools.partial(run_iteration, algorithm, evaluate), state)


def _evaluate_trial(algorithm: Algorithm, evaluate: Evaluator, line: LineSearchState) -> Point:
    x = iteration.compute_trial_point(algorithm, line)
    return _build_point(algorithm, x, evaluate(x), line.best)


def _build_point(algorithm: Algorithm, x: Vector, evaluation: Evaluation, like: Point) -> Point:
    aux = jax.tree.map(lambda new, old: xp.asarray(new, old.dtype), evaluation.aux, like.aux)
    return algorithm.build_point(x, evaluation.value, evaluation.gradient, aux)
