"""Models with general constraints, of any size, and SLSQP with jitted functions as their peer."""

import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

# One call per point for values and derivatives, or derivatives only where SLSQP asks for them.
# Which is faster depends on the model, so the benchmarks time both.
SLSQP_FORMS = ("joint", "separate")


class Model(NamedTuple):
    """Minimize `fun(x, parameter)` in `bounds`, with `equalities` = 0 and `inequalities` ≥ 0."""

    fun: Callable
    equalities: Callable
    inequalities: Callable
    x0: np.ndarray
    bounds: tuple | None
    parameter: float = 1.0

    def build_constraints(self, parameter):
        functions = {"eq": self.equalities, "ineq": self.inequalities}
        return [
            {"type": kind, "fun": function, "args": (parameter,)}
            for kind, function in functions.items()
            if jax.eval_shape(function, self.x0, parameter).size
        ]

    def compute_violation(self, x):
        violations = (
            self.equalities(x, self.parameter),
            jnp.minimum(self.inequalities(x, self.parameter), 0),
        )
        return float(jnp.max(jnp.abs(jnp.concatenate(violations)), initial=0))


def build_portfolio(n):
    rng = np.random.default_rng(n)
    loadings, variances = rng.normal(size=(3, n)), rng.uniform(1, 9, n)
    returns = rng.permutation(np.linspace(0, 1.8, n))
    return Model(
        lambda x, _: n * (jnp.sum((loadings @ x) ** 2) + variances @ x**2),
        lambda x, _: jnp.sum(x, keepdims=True) - 1,
        lambda x, target: (returns @ x - target)[None],
        np.full(n, 1 / n),
        (np.zeros(n), np.ones(n)),
        1.2,
    )


def build_maximum_entropy(n):
    grid = np.linspace(-1, 1, n)
    powers = grid ** np.arange(3)[:, None]
    return Model(
        lambda x, _: jnp.mean(x * jnp.log(x)),
        lambda x, mean: powers[:2] @ x / n - jnp.array([1, mean]),
        lambda x, _: 0.25 - powers[2:] @ x / n,
        np.ones(n),
        (np.full(n, 1e-9), np.full(n, np.inf)),
        0.2,
    )


def build_regression_in_ball(n):
    rng = np.random.default_rng(n)
    features = rng.normal(size=(4 * n + 50, n))
    labels = np.sign(features @ rng.normal(size=n) + rng.normal(size=len(features)))
    return Model(
        lambda x, _: jnp.mean(jax.nn.softplus(-labels * (features @ x))),
        lambda x, _: jnp.sum(x, keepdims=True),
        lambda x, radius: (radius**2 - x @ x)[None],
        np.zeros(n),
        None,
    )


def build_hanging_rope(n):
    """The heights of a rope of given length, above a floor."""
    pad = lambda x: jnp.pad(x, 1)
    lengths = lambda x: jnp.sqrt(jnp.diff(pad(x)) ** 2 + (n + 1.0) ** -2)
    return Model(
        lambda x, _: lengths(x) @ (pad(x)[1:] + pad(x)[:-1]) / 2,
        lambda x, length: jnp.sum(lengths(x), keepdims=True) - length,
        lambda x, _: x[:0],
        -0.2 * np.sin(np.linspace(0, np.pi, n + 2)[1:-1]),
        (np.full(n, -0.3), np.ones(n)),
        1.3,
    )


def build_denoising(n, row_count=20):
    rng = np.random.default_rng(0)
    signal = np.sin(np.arange(n) / 50) + 0.5 * rng.normal(size=n)
    projections = rng.normal(size=(row_count - 1, n))
    measurements = projections @ np.clip(signal, 0, 1) / 2
    return Model(
        lambda x, _: jnp.sum(jnp.logaddexp(x - signal, signal - x)) + 3 * jnp.sum(jnp.diff(x) ** 2),
        lambda x, _: projections @ x - measurements,
        lambda x, power: (power * n - x @ x)[None],
        np.zeros(n),
        (np.zeros(n), np.ones(n)),
        0.1,
    )


MODELS = {
    "portfolio": build_portfolio,
    "maximum entropy": build_maximum_entropy,
    "regression in a ball": build_regression_in_ball,
    "hanging rope": build_hanging_rope,
}


def make_slsqp(model, tol=1e-6, timeout=np.inf, form="joint"):
    """Return `solve(parameter)`, with jitted functions in one of the `SLSQP_FORMS`."""
    functions = model.fun, model.equalities, model.inequalities
    compute_values = lambda *point: [f(*point) for f in functions]
    compute_jacobians = lambda *point: [jax.jacrev(f)(*point) for f in functions]
    compute_jointly = jax.jit(
        lambda *point: {0: compute_values(*point), 1: compute_jacobians(*point)}
    )
    # For each order of derivative, the function whose outputs include it.
    evaluators = {
        "joint": [compute_jointly] * 2,
        "separate": [
            jax.jit(lambda *point: {0: compute_values(*point)}),
            jax.jit(lambda *point: {1: compute_jacobians(*point)}),
        ],
    }[form]
    kinds = [constraint["type"] for constraint in model.build_constraints(model.parameter)]

    def solve(parameter):
        cache, deadline = {}, time.perf_counter() + timeout

        def check_deadline(_):
            if time.perf_counter() > deadline:
                raise StopIteration

        def read_output(index, order):
            def read(x):
                outputs = cache.setdefault(x.tobytes(), {})
                if order not in outputs:
                    for key, arrays in evaluators[order](x, parameter).items():
                        outputs[key] = [np.array(array) for array in arrays]
                return outputs[order][index]

            return read

        result = scipy.optimize.minimize(
            read_output(0, 0),
            model.x0,
            jac=read_output(0, 1),
            method="SLSQP",
            bounds=model.bounds and scipy.optimize.Bounds(*model.bounds),
            constraints=[
                {"type": kind, "fun": read_output(index, 0), "jac": read_output(index, 1)}
                for index, kind in enumerate(("eq", "ineq"), 1)
                if kind in kinds
            ],
            tol=tol,
            callback=check_deadline,
            options={"maxiter": 2000},
        )
        result.point_count = len(cache)
        return result

    return solve
