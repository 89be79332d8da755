"""Mini-batch training: the online methods with defaults, against Adam and SGD with tuned rates.

The metric is the number of batch gradients until the full-data loss is first within 1% of its
minimum. An online step counts as two gradients. Every method uses the same batches, in float32.
"""

import functools
import math
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import expit
from sklearn import datasets

from benchmarks import models
from benchmarks.timing import format_duration, measure_best_times, print_table
from lbfgs_jax.optax import online_bfgs, online_lbfgs

RELATIVE_GAP = 0.01
MAX_GRADIENT_COUNT = 20_000
STEPS_PER_CHECK = 10
SEED_COUNT = 3
ONLINE = {"online_lbfgs": online_lbfgs, "online_bfgs": online_bfgs}
BASELINES = {"Adam": optax.adam, "SGD": optax.sgd}
# On the convex problems, the SGD rates are divided by the largest eigenvalue of XᵀX / row_count.
LEARNING_RATES = {"Adam": 2.0 ** np.arange(-10, 3), "SGD": 2.0 ** np.arange(-5, 8)}


def least_squares(w, batch):
    features, targets = batch
    return jnp.mean((features @ w - targets) ** 2) / 2


def logistic_loss(w, batch, l2=0.0):
    features, labels = batch
    z = features @ w
    return jnp.mean(jnp.logaddexp(0, z) - labels * z) + l2 / 2 * w @ w


def solve_logistic(features, labels, l2=0.0):
    w, ridge = np.zeros(features.shape[1]), l2 * len(labels) * np.eye(features.shape[1])
    for _ in range(30):
        p = expit(features @ w)
        hessian = features.T * (p * (1 - p)) @ features + ridge
        w -= np.linalg.solve(hessian, features.T @ (p - labels) + ridge @ w)
    return w


def make_synthetic_problem(loss, n, condition, correlated, seed=100, row_count=5000):
    """Every eigenvector carries signal. If not `correlated`, the features differ only in scale."""
    rng = np.random.default_rng(seed)
    whitened = rng.normal(size=(row_count, n))
    features = whitened * np.geomspace(1, condition**-0.5, n)
    if correlated:
        features = features @ np.linalg.qr(rng.normal(size=(n, n)))[0]
    signal = 4 * whitened @ rng.normal(size=n) / math.sqrt(n)
    if loss is least_squares:
        targets = signal + rng.normal(size=row_count)
        return loss, (features, targets), np.linalg.lstsq(features, targets)[0]
    labels = signal + rng.logistic(size=row_count) > 0
    return loss, (features, labels), solve_logistic(features, labels)


def make_diabetes_problem():
    features, targets = datasets.load_diabetes(return_X_y=True, scaled=False)
    features = np.c_[features, np.ones(len(features))]
    return least_squares, (features, targets), np.linalg.lstsq(features, targets)[0]


def make_breast_cancer_problem(l2=1e-4):
    features, labels = datasets.load_breast_cancer(return_X_y=True)
    data = models.standardize(features), labels
    return functools.partial(logistic_loss, l2=l2), data, solve_logistic(*data, l2)


CASES = [
    (
        "least squares, correlated, κ = 1e3",
        32,
        lambda: make_synthetic_problem(least_squares, 30, 1e3, True),
    ),
    (
        "least squares, correlated, κ = 1e4",
        256,
        lambda: make_synthetic_problem(least_squares, 80, 1e4, True),
    ),
    (
        "least squares, scaled, κ = 1e4",
        64,
        lambda: make_synthetic_problem(least_squares, 40, 1e4, False),
    ),
    ("least squares, raw diabetes data", 32, make_diabetes_problem),
    (
        "logistic, correlated, κ = 1e3",
        32,
        lambda: make_synthetic_problem(logistic_loss, 30, 1e3, True),
    ),
    (
        "logistic, correlated, κ = 1e4",
        256,
        lambda: make_synthetic_problem(logistic_loss, 80, 1e4, True),
    ),
    (
        "logistic, scaled, κ = 1e4",
        128,
        lambda: make_synthetic_problem(logistic_loss, 40, 1e4, False),
    ),
    ("logistic, breast cancer data", 32, make_breast_cancer_problem),
]


def train(optimizer, loss, data, carry, batches, first_step, end_step):
    def step(k, carry):
        params, state = carry
        batch = jax.tree.map(lambda array: array[batches[k]], data)
        grads = jax.grad(loss)(params, batch)
        updates, state = optimizer.update(grads, state, params, value_fn=loss, batch=batch)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(first_step, end_step, step, carry)


def sample_batches(seed, steps, batch_size, data):
    rng = np.random.default_rng(seed)
    return jax.device_put(rng.integers(len(data[0]), size=(steps, batch_size), dtype=np.int32))


def make_trainer(factory, loss, data, x0):
    """Return a function that trains at each of `rates` for at most `steps` steps.

    It evaluates the loss every `check_interval` steps, stops when any rate reaches `target_loss`,
    and returns the step count and the losses.
    """

    @jax.jit
    def run(rates, batches, steps, check_interval, target_loss):
        map_over_rates = jax.vmap if rates.ndim else lambda function: function

        def run_chunk(carry):
            k, train_states, _ = carry
            advance = lambda rate, train_state: train(
                factory(rate), loss, data, train_state, batches, k, k + check_interval
            )
            train_states = map_over_rates(advance)(rates, train_states)
            return (
                k + check_interval,
                train_states,
                map_over_rates(lambda params: loss(params, data))(train_states[0]),
            )

        train_states = map_over_rates(lambda rate: (x0, factory(rate).init(x0)))(rates)
        should_continue = lambda carry: (carry[0] < steps) & ~jnp.any(carry[2] <= target_loss)
        k, _, losses = jax.lax.while_loop(
            should_continue, run_chunk, (0, train_states, jnp.full_like(rates, jnp.inf))
        )
        return k, losses

    return run


def generate_methods(names, loss, data, x0, max_eigenvalue=1):
    """Yield each method's name, trainer, candidate learning rates and gradients per step."""
    for name in names:
        if name in ONLINE:
            factory, rates = lambda _, name=name: ONLINE[name](), 1
        else:
            factory, rates = (
                BASELINES[name],
                LEARNING_RATES[name] / (max_eigenvalue if name == "SGD" else 1),
            )
        yield name, make_trainer(factory, loss, data, x0), np.float32(rates), 1 + (name in ONLINE)


def select_best_rate(rates, losses):
    return rates[np.nanargmin(losses)] if rates.ndim else rates


def measure_case(batch_size, loss, data, minimizer):
    """Return the median gradient counts, and the times of the online methods and best baseline."""
    max_eigenvalue = np.linalg.norm(data[0], 2) ** 2 / len(data[0])
    data = tuple(jax.device_put(np.float32(array)) for array in data)
    x0 = np.zeros(len(minimizer), np.float32)
    target_loss = (1 + RELATIVE_GAP) * float(jax.jit(loss)(np.float32(minimizer), data))
    batch_sequences = [
        sample_batches(seed, MAX_GRADIENT_COUNT, batch_size, data) for seed in range(SEED_COUNT)
    ]
    gradient_counts, runs = {}, {}
    for name, run, rates, gradients_per_step in generate_methods(
        ONLINE | BASELINES, loss, data, x0, max_eigenvalue
    ):
        results = []
        for batches in batch_sequences:
            steps, losses = jax.device_get(
                run(
                    rates,
                    batches,
                    MAX_GRADIENT_COUNT // gradients_per_step,
                    STEPS_PER_CHECK,
                    target_loss,
                )
            )
            has_converged = np.any(losses <= target_loss)
            results.append(
                (int(steps), select_best_rate(rates, losses)) if has_converged else (math.inf, 0)
            )
        steps, rate = statistics.median_low(results)
        gradient_counts[name] = gradients_per_step * steps
        if math.isfinite(steps):
            runs[name] = functools.partial(run, rate, batch_sequences[0], steps, steps, target_loss)
    timed_names = (*ONLINE, min(BASELINES, key=gradient_counts.get))
    times = measure_best_times(
        {name: runs[name] for name in timed_names if name in runs}, budget=0.2
    )
    return gradient_counts, [times.get(name, math.inf) for name in timed_names]


def measure_network_training(batch_size=64, gradient_count=3000):
    """Return the loss and time of a 64-16-10 tanh digit classifier after `gradient_count`."""
    images, labels = datasets.load_digits(return_X_y=True)
    data, rng = (
        (jnp.asarray(images / 16, jnp.float32), jnp.asarray(labels)),
        np.random.default_rng(5),
    )
    layers = [(rng.normal(size=(m, n)) / m**0.5, np.zeros(n)) for m, n in [(64, 16), (16, 10)]]
    x0 = jax.tree.map(lambda array: jnp.asarray(array, jnp.float32), layers)

    def loss(layers, batch):
        (w1, b1), (w2, b2) = layers
        logits = jnp.tanh(batch[0] @ w1 + b1) @ w2 + b2
        cross_entropies = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])
        return cross_entropies.mean() + 5e-5 * (jnp.sum(w1**2) + jnp.sum(w2**2))

    batches, runs = sample_batches(0, gradient_count, batch_size, data), {}
    for name, run, rates, gradients_per_step in generate_methods(
        ["online_lbfgs", *BASELINES], loss, data, x0
    ):
        args = (
            batches,
            gradient_count // gradients_per_step,
            gradient_count // gradients_per_step,
            0.0,
        )
        runs[name] = functools.partial(run, select_best_rate(rates, run(rates, *args)[1]), *args)
    times = measure_best_times(runs, rounds=2)
    return {name: (float(run()[1]), times[name]) for name, run in runs.items()}


def run():
    rows, ratios = [], {name: [] for name in ONLINE}
    for case, batch_size, load in CASES:
        loss, data, minimizer = load()
        gradient_counts, times = measure_case(batch_size, loss, data, minimizer)
        # An unconverged baseline counts as MAX_GRADIENT_COUNT, which understates the ratio.
        baseline = min(MAX_GRADIENT_COUNT, *(gradient_counts[name] for name in BASELINES))
        for name in ONLINE:
            ratios[name].append(baseline / gradient_counts[name])
        counts = (
            f"{g:,.0f}" if g <= MAX_GRADIENT_COUNT else f"> {MAX_GRADIENT_COUNT:,}"
            for g in gradient_counts.values()
        )
        rows.append((case, len(minimizer), batch_size, *counts, *map(format_duration, times)))
    time_headers = (f"time, {name}" for name in (*ONLINE, "best baseline"))
    print_table(["problem", "variables", "batch", *ONLINE, *BASELINES, *time_headers], rows)

    results = measure_network_training()
    print_table(
        ["digits network, 3,000 gradients", "loss", "time"],
        [(name, f"{value:.4f}", format_duration(time)) for name, (value, time) in results.items()],
    )
    for name, method_ratios in ratios.items():
        met_count = sum(ratio >= 2 for ratio in method_ratios)
        measured = (
            f"median {statistics.median(method_ratios):.1f}×, min {min(method_ratios):.1f}×; "
            f"met on {met_count} of {len(method_ratios)}"
        )
        yield f"{name}, fewer gradients than tuned Adam or SGD", "2×", measured
    baseline = min(results[name][0] for name in BASELINES)
    measured = f"{results['online_lbfgs'][0]:.4f} against {baseline:.4f}"
    yield "online_lbfgs, loss of a small network against tuned Adam or SGD", "none", measured
