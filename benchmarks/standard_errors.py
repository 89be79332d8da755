"""Standard errors and implicit derivatives of real fits, compared with float64 Newton solves.

The derivatives are with respect to two parameters that perturb the last argument of the objective.
"""

import collections
import enum
import functools
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import lbfgs_jax as lj
from benchmarks.families import classification, regression
from benchmarks.families.case import DTYPES, Case, Family, Problem, cast_arrays
from benchmarks.families.registry import FAMILIES
from benchmarks.timing import print_table

SEED_COUNT = 4
MAX_ERROR = 0.02
# Below this condition number of the Hessian, scaled to a unit diagonal, a refusal is a failure.
MAX_REQUIRED_CONDITION = 1e6
# Beyond this, float64 cannot tell the Hessian from a singular one.
MAX_REFERENCE_CONDITION = 1e13
QUANTITIES = ("standard errors", "forward mode", "reverse mode")
OUTPUT_INDICES = np.array([0, 1, -1], np.int32)


class Outcome(enum.StrEnum):
    CORRECT = "correct"
    REFUSED = "refused, κ ≥ 1e6 or no minimum"
    FALSE_REFUSAL = "refused, κ < 1e6"
    WRONG = "wrong"


class Reference(NamedTuple):
    """`standard_errors` and `jacobian` are None if there is no isolated minimum."""

    condition: float
    standard_errors: np.ndarray | None = None
    jacobian: np.ndarray | None = None


def compute_gaussian_loss(x, features, targets):
    """The last variable is the logarithm of the noise's standard deviation."""
    return jnp.mean((features @ x[:-1] - targets) ** 2) / 2 * jnp.exp(-2 * x[-1]) + x[-1]


@jax.custom_vjp
def compute_softplus_on_host(z):
    return jax.pure_callback(lambda z: np.logaddexp(0, z), z, z)


def compute_softplus_vjp(z, cotangent):
    return (cotangent * jax.pure_callback(lambda z: 0.5 + 0.5 * np.tanh(np.asarray(z) / 2), z, z),)


compute_softplus_on_host.defvjp(lambda z: (compute_softplus_on_host(z), z), compute_softplus_vjp)


def compute_callback_loss(x, features, labels):
    logits = features @ x
    return jnp.mean(compute_softplus_on_host(logits) - labels * logits)


def generate_trend(kind, row_count, first_year, covariate_count, rng):
    """Regress on calendar years. Odd seeds sort the rows, which biases a sequential sum."""
    years = rng.integers(first_year, 2025, row_count).astype(float)
    years = np.sort(years) if rng.bit_generator.seed_seq.entropy % 2 else years
    covariates = rng.normal(size=(row_count, covariate_count))
    signal = (years - years.mean()) / years.std() / 2 + covariates.sum(axis=1) / 20
    targets = {
        "logistic": lambda: classification.sample_labels(rng, signal),
        "poisson": lambda: 1.0 * rng.poisson(np.exp(signal)),
    }.get(kind, lambda: rng.normal(10 + signal))()
    problem = regression.build_linear_problem(np.column_stack([years, covariates]), targets)
    return Problem(np.zeros(problem.x0.size + (kind == "gaussian")), problem.args)


def build_trend_family(kind, row_count, first_year=1950, covariate_count=0):
    objective = {
        "linear": regression.compute_least_squares_loss,
        "gaussian": compute_gaussian_loss,
        "logistic": classification.compute_logistic_loss,
        "poisson": regression.compute_poisson_loss,
    }[kind]
    generate = functools.partial(generate_trend, kind, row_count, first_year, covariate_count)
    return Family(f"{kind} from {first_year}, {row_count:,} rows", objective, generate)


CALLBACK_FAMILY = Family(
    "logistic through a callback",
    compute_callback_loss,
    functools.partial(generate_trend, "logistic", 200, 1950, 2),
    reference_objective=classification.compute_logistic_loss,
)
MODEL_FAMILIES = [
    *(build_trend_family("linear", row_count) for row_count in (200, 20_000, 500_000)),
    *(build_trend_family("linear", row_count, 2010) for row_count in (20_000, 500_000)),
    build_trend_family("linear", 50_000, 2010, covariate_count=120),
    build_trend_family("gaussian", 100_000, covariate_count=2),
    build_trend_family("logistic", 500_000, covariate_count=2),
    build_trend_family("poisson", 20_000, 2000, covariate_count=5),
    CALLBACK_FAMILY,
    *(
        FAMILIES[name]
        for name in (
            *("collinear_coordinates", "quadratic_trend", "timestamps", "poisson_raw"),
            *("logistic_raw", "logistic_one_hot", "two_exponentials", "gaussian_process"),
            *("random_intercept", "garch", "lotka_volterra_1e-5"),
        )
    ),
]


def perturb_args(args, parameters):
    """Scale the last argument uniformly by one parameter, and irregularly by the other."""
    *others, last = args
    pattern = np.random.default_rng(0).normal(size=last.shape).astype(last.dtype)
    return *others, last * (1 + parameters[0] + parameters[1] * pattern)


@functools.cache
def compile_reference_derivatives(family):
    """Return a function that gives the gradient and its Jacobians in x and the parameters."""
    differentiate = jax.jacfwd if family.uses_forward_mode else jax.grad
    gradient = differentiate(family.reference_objective or family.objective)
    perturbed = lambda x, parameters, args: gradient(x, *perturb_args(args, parameters))
    jacobians = jax.jacfwd(perturbed, (0, 1))
    return jax.jit(lambda x, args: (gradient(x, *args), *jacobians(x, jnp.zeros(2), args)))


def compute_reference(case, x):
    """Run Newton's method in float64 from `x`, on the variables that are not on a bound."""
    x = np.array(x, np.float64)
    is_free = (case.lower < x) & (x < case.upper)
    with jax.enable_x64(True):
        args = jax.device_put(cast_arrays(case.args, np.float64))
        variances = []
        for _ in range(6):
            derivatives = compile_reference_derivatives(case.family)(x, args)
            gradient, hessian, mixed = (np.asarray(array)[is_free] for array in derivatives)
            hessian = hessian[:, is_free]
            if not (np.isfinite(hessian).all() and (np.diag(hessian) > 0).all()):
                return Reference(np.inf)
            scales = np.outer(*2 * [np.diag(hessian) ** -0.5])
            smallest, largest = np.linalg.eigvalsh(scales * hessian)[[0, -1]]
            if smallest * MAX_REFERENCE_CONDITION < largest:
                return Reference(np.inf)
            covariance = scales * np.linalg.inv(scales * hessian)
            x[is_free] -= covariance @ gradient
            variances.append(np.diag(covariance))
    if not np.allclose(*variances[-2:], rtol=1e-3, atol=0):
        # A variable is on its way to infinity, as the logarithm of a zero variance is.
        return Reference(np.inf)
    standard_errors, jacobian = np.full(x.size, np.nan), np.zeros((x.size, 2))
    standard_errors[is_free], jacobian[is_free] = np.sqrt(np.diag(covariance)), -covariance @ mixed
    return Reference(largest / smallest, standard_errors, jacobian)


def solve(family, x0, bounds, args):
    with warnings.catch_warnings(action="ignore", category=lj.ConvergenceWarning):
        return lj.minimize(family.objective, x0, args, bounds=bounds)


@functools.cache
def compile_jacobian(family, differentiate):
    """Return a function that gives the Jacobian of three variables, and the result of its solve."""

    def compute_outputs(parameters, x0, bounds, args):
        result = solve(family, x0, bounds, perturb_args(args, parameters))
        return result.x[OUTPUT_INDICES], result

    return jax.jit(differentiate(compute_outputs, has_aux=True))


def measure_errors(case):
    """Yield (quantity, reference, error) per successful solve. A refusal's error is NaN."""
    family, args = case.family, case.args
    inputs = case.x0, (case.lower, case.upper) if case.has_bounds else None, args
    for quantity, differentiate in zip(QUANTITIES[1:], (jax.jacfwd, jax.jacrev), strict=True):
        with case.use_precision():
            compute_jacobian = compile_jacobian(family, differentiate)
            jacobian, result = compute_jacobian(np.zeros(2, case.dtype), *inputs)
            if not result.success:
                continue
            x, jacobian = np.asarray(result.x), np.asarray(jacobian)
        reference = compute_reference(case, x)
        yield quantity, reference, compare_jacobian(jacobian, reference)
        if quantity == QUANTITIES[1]:
            yield QUANTITIES[0], reference, compare_standard_errors(case, result, reference)


def compare_standard_errors(case, result, reference):
    with case.use_precision():
        try:
            fit = lj.laplace(case.family.objective, result, case.args, len(case.args[-1]))
        except ValueError:
            return np.nan
        standard_errors = np.asarray(fit.standard_errors) * np.sqrt(len(case.args[-1]))
    if reference.standard_errors is None:
        return np.inf
    return np.nanmax(np.abs(standard_errors / reference.standard_errors - 1))


def compare_jacobian(jacobian, reference):
    """Return the error relative to the largest entry of each column, in standard errors."""
    if np.isnan(jacobian).any():
        return np.nan
    if reference.jacobian is None:
        return np.inf
    weights = np.nan_to_num(1 / reference.standard_errors)[:, None]
    errors = np.abs(jacobian - reference.jacobian[OUTPUT_INDICES]) * weights[OUTPUT_INDICES]
    return np.max(errors / np.abs(weights * reference.jacobian).max(axis=0))


def classify_error(reference, error):
    if not np.isnan(error):
        return Outcome.CORRECT if error <= MAX_ERROR else Outcome.WRONG
    is_required = reference.condition < MAX_REQUIRED_CONDITION
    return Outcome.FALSE_REFUSAL if is_required else Outcome.REFUSED


def run(families=MODEL_FAMILIES, seed_count=SEED_COUNT, dtypes=DTYPES):
    totals = collections.Counter()

    def measure_row(family, dtype):
        cases = [Case.from_family(family, seed, dtype) for seed in range(seed_count)]
        records = [record for case in cases for record in measure_errors(case)]
        counts = collections.Counter(classify_error(*record[1:]) for record in records)
        totals.update(counts)
        conditions = [reference.condition for _, reference, _ in records] or [np.nan]
        largest_errors = (
            np.fmax.reduce([np.nan, *(error for name, _, error in records if name == quantity)])
            for quantity in QUANTITIES
        )
        return (
            *(family.name, dtype, cases[0].x0.size, f"{np.median(conditions):.0e}"),
            *(counts[outcome] for outcome in Outcome),
            *(f"{error:.0e}" for error in largest_errors),
        )

    print_table(
        ["family", "dtype", "n", "κ", *Outcome, *(f"largest error, {name}" for name in QUANTITIES)],
        (measure_row(family, dtype) for family in families for dtype in dtypes),
    )
    yield (
        f"Of {totals.total():,} standard errors and derivatives, more than 2% off",
        "0",
        totals[Outcome.WRONG],
    )
    yield "Refused at a scaled condition number under 1e6", "0", totals[Outcome.FALSE_REFUSAL]
