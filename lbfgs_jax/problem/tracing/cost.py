"""Estimate the cost of a jaxpr from the shapes in its equations."""

import math

from jax.core import Atom
from jax.export import is_symbolic_dim
from jax.extend.core import Jaxpr, jaxprs_in_params

_FACTORIZATIONS = ("cholesky", "eigh", "lu", "qr", "svd", "triangular_solve")
_TRANSCENDENTAL = ("cos", "erf", "exp", "expm1", "log", "log1p", "logistic", "pow", "sin", "tanh")
_LOG_LINEAR = ("fft", "sort")
# The size that stands for a symbolic dimension of `jax.export`.
_ASSUMED_SYMBOLIC_SIZE = 1000
_ASSUMED_TRIP_COUNT = 20

# The run time of these primitives does not follow from their shapes.
UNKNOWN_COST_PRIMITIVES = ("ffi_call", "io_callback", "pure_callback", "while")


def estimate_cost(jaxpr: Jaxpr) -> float:
    """Estimate the elementwise operations in one evaluation of `jaxpr`.

    A multiply-add in a matrix product counts as ¼, and a transcendental function as 8.
    """
    total = 0.0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        output_sizes = [_count_elements(var) for var in equation.outvars]
        nested_costs = [estimate_cost(nested) for nested in jaxprs_in_params(params)]
        if name == "dot_general":
            (contracted_axes, _), _ = params["dimension_numbers"]
            term_count = math.prod(_get_shape(equation.invars[0])[a] for a in contracted_axes)
            total += output_sizes[0] * term_count / 4
        elif name in _FACTORIZATIONS:
            total += max(map(_count_elements, equation.invars)) ** 1.5 / 4
        elif name == "conv_general_dilated":
            kernel_shape = _get_shape(equation.invars[1])
            channel_count = max(kernel_shape[params["dimension_numbers"].rhs_spec[0]], 1)
            total += output_sizes[0] * math.prod(kernel_shape) / channel_count / 4
        elif name in _LOG_LINEAR:
            total += output_sizes[0] * math.log2(output_sizes[0] + 1)
        elif nested_costs:
            trip_count = params.get("length", _ASSUMED_TRIP_COUNT if name == "while" else 1)
            trip_count = _ASSUMED_SYMBOLIC_SIZE if is_symbolic_dim(trip_count) else trip_count
            total += trip_count * sum(nested_costs)
        else:
            total += sum(output_sizes) * (8 if name in _TRANSCENDENTAL else 1)
    return total


def _get_shape(atom: Atom) -> tuple[int, ...]:
    shape = getattr(atom.aval, "shape", ())
    return tuple(_ASSUMED_SYMBOLIC_SIZE if is_symbolic_dim(size) else size for size in shape)


def _count_elements(atom: Atom) -> int:
    return math.prod(_get_shape(atom))
