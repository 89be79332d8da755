"""The caller's objective, traced and validated, and its gradient as a block vector."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lbfgs_jax.backend import vector
from lbfgs_jax.backend.pytree import PyTree, pytree_dataclass, static_field
from lbfgs_jax.backend.vector import Vector
from lbfgs_jax.problem.array_likes import convert_array_likes
from lbfgs_jax.problem.closures import find_reachable_arrays
from lbfgs_jax.problem.integer_leaves import validate_integer_leaves
from lbfgs_jax.problem.layout import Layout, is_number
from lbfgs_jax.problem.narrowing import validate_closure_narrowing, validate_narrowing
from lbfgs_jax.problem.partition import HashableWrapper, StaticTree, is_array, partition_tree
from lbfgs_jax.problem.tracing.traced_function import Trace, TracedFunction

_CONCRETIZATION_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@pytree_dataclass
class PartitionedTree:
    """Any pytree in a form that `jit` accepts.

    Attributes:
        data: The arrays and the Python floats and complex numbers.
        static_tree: The structure and all other leaves.
    """

    data: list[Any]
    static_tree: StaticTree = static_field()

    @staticmethod
    def from_tree(tree: PyTree) -> PartitionedTree:
        """Partition `tree`."""
        return PartitionedTree(*partition_tree(tree, _is_dynamic))

    @property
    def tree(self) -> PyTree:
        """The original pytree."""
        return self.static_tree.fill(self.data)


@pytree_dataclass
class Objective:
    """A traced objective and its data.

    Two objectives with equal treedefs compute the same value, gradient and aux from their leaves.
    Call `prepare_for_differentiation` before differentiating any of those.

    Attributes:
        traced_function: Maps `(variables, fixed_leaves, data)` to `(value, aux)`, or to
            `((value, aux), gradients)` if `returns_gradient`.
        data: The dynamic leaves of `args`.
        returns_gradient: Whether `traced_function` computes the gradient itself.
    """

    traced_function: TracedFunction
    data: list[Any]
    returns_gradient: bool = static_field()

    def evaluate(
        self, variables: list[Array], fixed_leaves: list[Any]
    ) -> tuple[Array, list[Array], PartitionedTree]:
        """Return the value, the gradient of each variable in JAX's convention, and aux."""
        value_and_grad: Callable[..., Any] = self.traced_function
        if not self.returns_gradient:
            value_and_grad = jax.value_and_grad(value_and_grad, has_aux=True)
        with _explain_reverse_mode_error():
            (value, aux), gradients = value_and_grad(variables, fixed_leaves, self.data)
        return value, gradients, aux

    def prepare_for_differentiation(self) -> Objective:
        """Return an objective whose treedef also determines all derivatives of `evaluate`.

        Call this before the objective passes through `jit`, whose cache substitutes an earlier
        objective with an equal treedef, and with it that objective's custom derivative rules.
        """
        traced_function = self.traced_function.include_rules_in_key()
        return dataclasses.replace(self, traced_function=traced_function)

    @property
    def cost(self) -> float:
        """The estimated elementwise operations in one evaluation of the value and gradient."""
        return self.traced_function.cost * (1 if self.returns_gradient else 3)

    def get_output_shapes(self) -> tuple[jax.ShapeDtypeStruct, PartitionedTree]:
        """Return the shapes and dtypes of the value and of aux."""
        shapes = self.traced_function.get_output_shapes()
        return shapes[0] if self.returns_gradient else shapes


@dataclasses.dataclass(frozen=True)
class ObjectiveFunction:
    """The caller's function and the form of its output. Unlike an `Objective`, it can be pickled.

    Attributes:
        fun: The function.
        has_aux: Whether it returns `(value, aux)`.
        value_and_grad: Whether it also returns its gradient.
    """

    fun: HashableWrapper
    has_aux: bool
    value_and_grad: bool

    def trace(self, args: PartitionedTree, layout: Layout, fixed_leaves: list[Any]) -> Objective:
        """Trace `fun` at `args`, for variables with `layout`."""
        return trace_objective(
            self.fun.value,
            args.tree,
            layout,
            fixed_leaves,
            has_aux=self.has_aux,
            value_and_grad=self.value_and_grad,
        )


def trace_objective(
    fun: Callable[..., Any],
    args: tuple[Any, ...],
    layout: Layout,
    fixed_leaves: list[Any],
    *,
    has_aux: bool = False,
    value_and_grad: bool = False,
) -> Objective:
    """Trace `fun(x, *args)` with the current values of its closure, and validate its output.

    Args:
        fun: The caller's objective.
        args: Its remaining positional arguments.
        layout: The layout of `x`.
        fixed_leaves: The arrays of `x` that are not variables.
        has_aux: Whether `fun` returns `(value, aux)`.
        value_and_grad: Whether `fun` also returns its gradient.

    Returns:
        The traced objective.

    Raises:
        TypeError: If JAX cannot trace `fun`, its output has the wrong type, or it uses an
            integer in `x0` like a float.
        ValueError: If the value or the gradient has the wrong shape, or if conversion to 32 bits
            destroys data that `fun` reads.
    """
    validate_output = functools.partial(_validate_output, layout, has_aux, value_and_grad)
    trace, args, data = trace_call("fun", fun, args, layout, fixed_leaves, validate_output)
    compute_value = lambda x: jax.tree.leaves(validate_output(fun(x, *args)))[0]
    validate_integer_leaves(compute_value, layout, fixed_leaves)

    returns_gradient = value_and_grad or trace.has_custom_derivatives
    if returns_gradient and not value_and_grad:
        # A custom rule is not part of the fingerprint, but the gradient that it computes is.
        differentiated = jax.value_and_grad(trace, has_aux=True)
        with _explain_reverse_mode_error():
            trace = Trace.from_function(differentiated, layout.shapes, fixed_leaves, data)
    return Objective(build_traced_function(trace, fun, args), data, returns_gradient)


def build_traced_function(trace: Trace, fun: Callable[..., Any], args: Any) -> TracedFunction:
    """Fingerprint `trace`, and check that 32 bits can represent what `fun` closes over."""
    traced_function = TracedFunction.from_trace(trace)
    reachable_arrays = find_reachable_arrays({"fun": fun, "args": args})
    validate_closure_narrowing(traced_function.constants, reachable_arrays)
    return traced_function


def trace_call(
    name: str,
    fun: Callable[..., Any],
    args: tuple[Any, ...],
    layout: Layout,
    fixed_leaves: list[Any],
    validate_output: Callable[[Any], PyTree],
) -> _TracedCall:
    """Trace `validate_output(fun(x, *args))` as a function of (variables, fixed_leaves, data)."""

    def trace_with(args: tuple[Any, ...], is_dynamic: Callable[[Any], bool]) -> _TracedCall:
        data, static_tree = partition_tree(args, is_dynamic)

        def call_fun(variables: list[Array], fixed_leaves: list[Any], data: list[Any]) -> PyTree:
            x = layout.build_tree(variables, fixed_leaves)
            return validate_output(fun(x, *static_tree.fill(data)))

        trace = Trace.from_function(call_fun, layout.shapes, fixed_leaves, data)
        return _TracedCall(trace, args, data)

    trace, args, data = _trace_with_fallbacks(name, trace_with, args)

    def is_used(leaf: Any) -> bool:
        offset = len(layout.variables) + len(fixed_leaves)
        return any(trace.depends_on_input(offset + i) for i, d in enumerate(data) if d is leaf)

    if data:
        validate_narrowing("args", args, is_used)
    return _TracedCall(trace, args, data)


@contextlib.contextmanager
def _explain_reverse_mode_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "lax.while_loop" in str(error):
            error.add_note(
                "To keep the loop in fun, compute its gradient in forward mode: pass "
                "lambda x: (fun(x), jax.jacfwd(fun)(x)) as the objective, with value_and_grad=True."
            )
        raise


class _TracedCall(NamedTuple):
    trace: Trace
    args: tuple[Any, ...]
    data: list[Any]


def _trace_with_fallbacks(
    name: str,
    trace_with: Callable[[tuple[Any, ...], Callable[[Any], bool]], _TracedCall],
    args: tuple[Any, ...],
) -> _TracedCall:
    """Return the first successful `trace_with(args, is_dynamic)`.

    Arrays and floats in `args` are traced, so that new values do not recompile. If `fun` needs them
    to be concrete, for a boolean mask or an `if`, they are passed as given. An array-like is
    converted only as a last resort, since `fun` may use its labels or methods.
    """
    if args:
        with contextlib.suppress(TypeError, IndexError, ValueError, AssertionError):
            return trace_with(args, _is_dynamic)
    try:
        return trace_with(args, lambda leaf: False)
    except Exception as error:
        with contextlib.suppress(Exception):
            if (converted := convert_array_likes(args)) is not args:
                return _trace_with_fallbacks(name, trace_with, converted)
        if not isinstance(error, _CONCRETIZATION_ERRORS):
            raise
        raise TypeError(
            f"JAX cannot trace {name}: it uses NumPy, pandas, float() or a Python `if` on its "
            "inputs. Write it with jax.numpy and jnp.where, or call "
            "scipy.optimize.minimize(fun, x0, method=lbfgs_jax.scipy.lbfgsb)."
        ) from error


def _validate_output(layout: Layout, has_aux: bool, value_and_grad: bool, output: Any) -> PyTree:
    """Convert the output of `fun` to `(value, aux)` or `((value, aux), gradients)`."""
    if not value_and_grad:
        return _unpack_value_and_aux(output, has_aux)
    expected = "((value, aux), gradient)" if has_aux else "(value, gradient)"
    output, gradient = _unpack_pair(output, "value_and_grad", expected)
    gradients = layout.cast(layout.read_variables("The gradient", gradient))
    return _unpack_value_and_aux(output, has_aux), gradients


def validate_real_scalar(value: Any, source: str) -> Array:
    """Return `value` as a floating-point scalar array. `source` names it in error messages.

    Raises:
        TypeError: If `value` is not a real floating-point array or a real Python number.
        ValueError: If `value` does not have exactly one element.
    """
    if isinstance(value, Array) and value.shape == () and value.dtype in (np.float32, np.float64):
        return value
    if not (is_array(value) or is_number(value)):
        raise TypeError(
            f"{source} must be a real scalar, not a {type(value).__name__}. Pass has_aux=True "
            "if fun returns (value, aux), or value_and_grad=True for (value, gradient)."
        )
    if np.size(value) != 1:
        raise ValueError(
            f"{source} must be a real scalar, not an array of shape {np.shape(value)}. "
            "Reduce it, for example with jnp.sum."
        )
    value = jnp.asarray(float(value) if type(value) is int else value).reshape(())
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(
            f"{source} must be a real floating-point scalar, not {value.dtype}. Integers have no "
            "gradient; for a complex value, take jnp.real or jnp.abs."
        )
    return value


def pack_gradient(layout: Layout, gradients: Sequence[Any], sign: int) -> Vector:
    """Return the real gradient of sign·f as a block vector, given JAX's ∂f/∂x − i·∂f/∂y."""
    packed = vector.promote_dtype(layout.pack([g.conj() for g in layout.cast(gradients)]))
    return packed if sign > 0 else vector.negate(packed)


def unpack_gradient(layout: Layout, gradient: Vector, sign: int) -> list[Array]:
    """Invert `pack_gradient`."""
    signed = gradient if sign > 0 else vector.negate(gradient)
    return [g.conj() for g in layout.unpack(signed)]


def _is_dynamic(leaf: Any) -> bool:
    """Python integers are static: traced, they could overflow, and 10**-k would be 0."""
    return is_array(leaf) or isinstance(leaf, float | complex)


def _unpack_pair(output: Any, option: str, expected: str) -> tuple[Any, Any]:
    is_sequence = isinstance(output, tuple | list)
    if not is_sequence or len(output) != 2:
        actual = f"a sequence of length {len(output)}" if is_sequence else "a single value"
        raise TypeError(
            f"With {option}=True, fun must return {expected}, but it returned {actual}. "
            f"Change its output, or pass {option}=False."
        )
    return output[0], output[1]


def _unpack_value_and_aux(output: Any, has_aux: bool) -> tuple[Array, PartitionedTree]:
    value, aux = _unpack_pair(output, "has_aux", "(value, aux)") if has_aux else (output, None)
    aux = PartitionedTree.from_tree(aux)
    arrays = [jnp.asarray(leaf) for leaf in aux.data]
    return validate_real_scalar(value, "The value of fun"), PartitionedTree(arrays, aux.static_tree)
