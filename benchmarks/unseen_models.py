"""Fits that no default was tuned on. Each `make_*` function returns (objective, x0, data)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, logsumexp
from scipy.spatial.distance import cdist
from sklearn import datasets

from benchmarks.models import add_intercept, standardize


def make_weibull_regression():
    """Survival times with right censoring, on the raw columns of the diabetes data."""
    rng, features = np.random.default_rng(0), datasets.load_diabetes(scaled=False).data
    times = np.exp(standardize(features) @ rng.normal(0, 0.2, 10)) * rng.weibull(1.5, len(features))

    def loss(p, features, log_times, is_observed):
        z = (log_times - features @ p[:-1]) * jnp.exp(p[-1])
        return jnp.mean(jnp.exp(z) - is_observed * (z + p[-1]))

    data = add_intercept(features), np.log(np.minimum(times, 2)), 1.0 * (times < 2)
    return loss, np.zeros(12), data


def make_beta_regression():
    rng = np.random.default_rng(0)
    features = add_intercept(rng.normal(size=(1500, 20)).cumsum(axis=1))
    mean = 1 / (1 + np.exp(-features @ rng.normal(0, 0.08, 21)))

    def loss(p, features, y):
        precision = jnp.exp(p[-1])
        a = precision * jax.nn.sigmoid(features @ p[:-1])
        b = precision - a
        log_beta = gammaln(a) + gammaln(b) - gammaln(precision)
        return jnp.mean(log_beta - (a - 1) * jnp.log(y) - (b - 1) * jnp.log1p(-y))

    return loss, np.zeros(22), (features, rng.beta(30 * mean, 30 * (1 - mean)))


def make_dose_response():
    curve = lambda p, x: p[0] + (p[1] - p[0]) * jax.nn.sigmoid(p[3] * (x - p[2]))
    log_doses = np.repeat(np.linspace(-9, -3, 24), 4)
    responses = curve([5, 95, -6.3, 1.8], log_doses) + np.random.default_rng(0).normal(0, 3, 96)
    loss = lambda p, x, y: jnp.mean((curve(p, x) - y) ** 2)
    return loss, np.array([0.0, 100, -5, 1]), (log_doses, responses)


def make_hidden_markov_model(state_count=3):
    rng = np.random.default_rng(0)
    states = np.cumsum(rng.random(400) < 0.1) % state_count

    def loss(p, observations):
        means, log_scales, logits = jnp.split(p, [state_count, 2 * state_count])
        log_transition = jax.nn.log_softmax(logits.reshape(state_count, -1))
        z = (observations[:, None] - means) * jnp.exp(-log_scales)
        step = lambda alpha, row: (logsumexp(alpha[:, None] + log_transition, 0) + row, None)
        alpha, _ = jax.lax.scan(step, jnp.zeros(state_count), -(z**2) / 2 - log_scales)
        return (jnp.sum(logits**2) / 20 - logsumexp(alpha)) / len(observations)

    x0 = np.concatenate([[-1, 2, 3], np.zeros(state_count + state_count**2)])
    return loss, x0, (rng.normal(2.0 * states, 0.7),)


def make_item_response(person_count=300, item_count=30):
    """A two-parameter logistic model, at the mode of its posterior."""
    rng = np.random.default_rng(0)
    logits = rng.uniform(0.5, 2, item_count) * (
        rng.normal(size=(person_count, 1)) - rng.normal(size=item_count)
    )

    def loss(p, answers):
        log_slopes, difficulties, abilities = jnp.split(p, [item_count, 2 * item_count])
        z = jnp.exp(log_slopes) * (abilities[:, None] - difficulties)
        return (jnp.sum(jnp.logaddexp(0, z) - answers * z) + jnp.sum(p**2) / 2) / person_count

    answers = 1.0 * (rng.logistic(size=logits.shape) < logits)
    return loss, np.zeros(person_count + 2 * item_count), (answers,)


def make_kernel_classifier():
    features, labels = datasets.load_breast_cancer(return_X_y=True)
    features = standardize(features)
    kernel = np.exp(-cdist(features, features[:200], "sqeuclidean") / 60)

    def loss(w, kernel, labels):
        z = kernel @ w
        return jnp.mean(jnp.logaddexp(0, z) - labels * z) + 1e-4 * w @ z[:200]

    return loss, np.zeros(200), (kernel, 1.0 * labels)


def make_spline_regression(knot_count=150):
    """Poisson counts with a smooth log-rate, and a penalty on its second differences."""
    rng = np.random.default_rng(0)
    times = rng.random(1000)
    basis = np.exp(-(((times[:, None] - np.linspace(0, 1, knot_count)) * knot_count) ** 2) / 2)

    def loss(w, basis, counts):
        z = basis @ w
        return jnp.mean(jnp.exp(z) - counts * z) + 0.1 * jnp.sum(jnp.diff(w, 2) ** 2)

    return loss, np.zeros(knot_count), (basis, 1.0 * rng.poisson(np.exp(1 + np.sin(9 * times))))


def make_multidimensional_scaling():
    features = standardize(datasets.load_wine().data)

    def loss(p, distances):
        points = p.reshape(-1, 2)
        squared = jnp.sum((points[:, None] - points) ** 2, axis=2)
        return jnp.sum((jnp.sqrt(squared + 1e-9) - distances) ** 2) / len(points)

    return loss, features[:, [0, 6]].ravel(), (cdist(features, features),)


def make_optimal_transport(point_count=250):
    """The semi-dual of entropic transport between two point clouds."""
    rng = np.random.default_rng(0)
    costs = cdist(rng.normal(size=(point_count, 2)), rng.random((point_count, 2)), "sqeuclidean")
    loss = lambda v, costs: jnp.sum(0.02 * logsumexp((v - costs) / 0.02, axis=1) - v)
    return loss, np.zeros(point_count), (costs,)


def make_tomography(side_length=32):
    """Emission counts along random rays, with the image on a log scale."""
    rng, grid = np.random.default_rng(0), np.linspace(-1, 1, side_length)
    x, y = (axis.ravel() for axis in np.meshgrid(grid, grid))
    angles, offsets = rng.uniform(0, np.pi, (700, 1)), rng.uniform(-1, 1, (700, 1))
    rays = np.exp(-(((x * np.cos(angles) + y * np.sin(angles) - offsets) * side_length / 2) ** 2))

    def loss(p, rays, counts):
        rates, image = rays @ jnp.exp(p), p.reshape(side_length, -1)
        roughness = sum(jnp.sum(jnp.diff(image, axis=axis) ** 2) for axis in (0, 1))
        return (jnp.sum(rates - counts * jnp.log(rates)) + roughness) / len(counts)

    counts = rng.poisson(rays @ (1 + 9 * (x**2 + 2 * y**2 < 0.4)))
    return loss, np.zeros(side_length**2), (rays, 1.0 * counts)


def make_pairwise_ranking(player_count=5000, game_count=40_000):
    """A Bradley–Terry model in which a few players have most of the games."""
    rng, frequencies = np.random.default_rng(0), 1 / np.arange(10, player_count + 10)
    players = rng.choice(player_count, (2, game_count), p=frequencies / frequencies.sum())
    margins = np.subtract(*rng.normal(size=player_count)[players])

    def loss(skills, players, outcomes):
        z = skills[players[0]] - skills[players[1]]
        return (jnp.sum(jnp.logaddexp(0, z) - outcomes * z) + jnp.sum(skills**2) / 2) / 100

    outcomes = 1.0 * (rng.logistic(size=game_count) < margins)
    return loss, np.zeros(player_count), (players.astype(np.int32), outcomes)


UNSEEN = {
    "dose response": make_dose_response,
    "Weibull regression": make_weibull_regression,
    "hidden Markov model": make_hidden_markov_model,
    "beta regression": make_beta_regression,
    "spline regression": make_spline_regression,
    "kernel classifier": make_kernel_classifier,
    "optimal transport": make_optimal_transport,
    "multidimensional scaling": make_multidimensional_scaling,
    "item response": make_item_response,
    "tomography": make_tomography,
    "pairwise ranking": make_pairwise_ranking,
}
