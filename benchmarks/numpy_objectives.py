"""NumPy objectives with no gradient, for the SciPy adapter's finite differences."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import integrate, linalg, optimize, signal, special
from statsmodels.tsa.statespace.sarimax import SARIMAX


class Problem(NamedTuple):
    """An objective, its initial point and its bounds.

    Attributes:
        accurate_fun: The same objective in float64 or with tight tolerances, if `fun` is noisy.
    """

    fun: Callable[[np.ndarray], float]
    x0: Any
    bounds: Any = None
    accurate_fun: Callable[[np.ndarray], float] | None = None


def build_bounded_quadratic(rng):
    return Problem(lambda x: np.sum((x - 1) ** 2), [3, 4], [(1e-5, None)] * 2)


def build_rosenbrock(rng):
    return Problem(optimize.rosen, np.tile([-1.2, 1], 5) + rng.normal(size=10) / 10)


def build_arima(rng):
    series = np.cumsum(signal.lfilter([1, 0.4], [1, -0.6, 0.2], rng.normal(size=300)))
    model = SARIMAX(series, order=(2, 1, 1))
    x0 = model.untransform_params(model.start_params)
    return Problem(lambda x: -model.loglike(x, transformed=False) / len(series), x0)


def build_garch(rng):
    """GARCH(1,1) on daily returns, with ω near 5e-6 and the other parameters near 0.1 and 0.85."""
    returns, variance = np.zeros(2000), 1e-4
    for index, shock in enumerate(rng.normal(size=returns.size)):
        returns[index] = np.sqrt(variance) * shock
        variance = 5e-6 + 0.1 * returns[index] ** 2 + 0.85 * variance

    def compute_loss(x):
        omega, alpha, beta = x
        inputs = np.append(returns.var(), omega + alpha * returns[:-1] ** 2)
        variances = signal.lfilter([1], [1, -beta], inputs)
        return np.sum(np.log(variances) + returns**2 / variances) / 2

    return Problem(compute_loss, [1e-5, 0.05, 0.8], [(1e-12, None), (0, 1), (0, 1)])


def build_exponential_smoothing(rng):
    series = np.cumsum(np.cumsum(rng.normal(size=150)) / 10 + rng.normal(size=150))
    series += 50 + rng.normal(size=150)

    def compute_loss(x):
        alpha, beta, level, trend = x
        total = 0.0
        for observation in series:
            error = observation - level - trend
            level, trend = level + trend + alpha * error, trend + alpha * beta * error
            total += error**2
        return total

    bounds = [(0, 1), (0, 1), (None, None), (None, None)]
    return Problem(compute_loss, [0.5, 0.1, series[0], 0], bounds)


def build_weibull(rng):
    lifetimes = 1200 * rng.weibull(1.7, 300)

    def compute_loss(x):
        shape, ratios = x[0], lifetimes / x[1]
        return np.sum(ratios**shape - (shape - 1) * np.log(ratios) - np.log(shape / x[1]))

    return Problem(compute_loss, [1, 1000], [(1e-3, None)] * 2)


def build_gaussian_process(rng):
    inputs = rng.uniform(-2, 2, (60, 2))
    targets = np.sin(2 * inputs[:, 0]) + np.cos(inputs[:, 1]) + rng.normal(size=60) / 10
    squared_distances = (inputs[:, None] - inputs[None]) ** 2

    def compute_loss(x):
        kernel = np.exp(x[2] - squared_distances @ np.exp(-2 * x[:2]) / 2)
        factor = linalg.cholesky(kernel + np.exp(x[3]) * np.eye(60), lower=True)
        whitened = linalg.solve_triangular(factor, targets, lower=True)
        return whitened @ whitened / 2 + np.sum(np.log(np.diag(factor)))

    return Problem(compute_loss, np.zeros(4), [(-10, 10)] * 4)


def build_mixture(rng):
    samples = np.append(rng.normal(0, 1, 300), rng.normal(3, 0.7, 200))

    def compute_loss(x):
        log_weights, means, log_scales = special.log_softmax([0, x[0]]), x[1:3], x[3:]
        scores = (samples[:, None] - means) / np.exp(log_scales)
        return -np.sum(special.logsumexp(log_weights - log_scales - scores**2 / 2, axis=1))

    return Problem(compute_loss, [0, -1, 2, 0, 0])


def build_nonnegative_poisson(rng):
    features = rng.exponential(size=(400, 20))
    counts = rng.poisson(0.1 + features @ np.maximum(rng.normal(size=20), 0))

    def compute_loss(x):
        rates = 0.1 + features @ x
        return np.sum(rates - counts * np.log(rates))

    return Problem(compute_loss, np.ones(20), [(0, None)] * 20)


def build_predator_prey(rng):
    """Lotka–Volterra through an adaptive solver, whose choice of steps makes the loss rough."""
    times = np.linspace(0, 10, 30)

    def simulate(x, rtol):
        rates = lambda _, y: [(x[0] - x[1] * y[1]) * y[0], (x[3] * y[0] - x[2]) * y[1]]
        return integrate.solve_ivp(rates, (0, 10), [2, 1], t_eval=times, rtol=rtol, atol=rtol).y

    observations = simulate([1.1, 0.4, 0.8, 0.3], 1e-9) + rng.normal(size=(2, 30)) / 10
    compute_loss = lambda x, rtol=1e-5: np.mean((simulate(x, rtol) - observations) ** 2)
    accurate_loss = functools.partial(compute_loss, rtol=1e-10)
    return Problem(compute_loss, [1, 0.5, 0.9, 0.25], [(0, None)] * 4, accurate_loss)


def build_float32_logistic(rng):
    features = rng.normal(size=(500, 10)) + rng.normal(size=(500, 1))
    signs = np.sign(features @ rng.normal(size=10) / 2 + rng.logistic(size=500))

    def compute_loss(x, dtype=np.float32):
        margins = dtype(signs) * (dtype(features) @ dtype(x))
        return float(np.mean(np.logaddexp(0, -margins)))

    return Problem(compute_loss, np.zeros(10), None, lambda x: compute_loss(x, np.float64))


def build_float32_decay(rng):
    times = np.linspace(0, 50, 100)
    observations = 80 * np.exp(-0.08 * times) + 5 + rng.normal(size=100)

    def compute_loss(x, dtype=np.float32):
        amplitude, rate, offset = dtype(x)
        residuals = amplitude * np.exp(-rate * dtype(times)) + offset - dtype(observations)
        return float(np.mean(residuals**2))

    bounds = [(0, None)] * 3
    return Problem(compute_loss, [50, 0.2, 0], bounds, lambda x: compute_loss(x, np.float64))


PROBLEM_BUILDERS = {
    "bounded quadratic": build_bounded_quadratic,
    "Rosenbrock": build_rosenbrock,
    "ARIMA(2,1,1)": build_arima,
    "GARCH(1,1)": build_garch,
    "exponential smoothing": build_exponential_smoothing,
    "Weibull": build_weibull,
    "Gaussian process": build_gaussian_process,
    "Gaussian mixture": build_mixture,
    "nonnegative Poisson": build_nonnegative_poisson,
    "predator-prey ODE": build_predator_prey,
    "float32 logistic": build_float32_logistic,
    "float32 decay curve": build_float32_decay,
}
