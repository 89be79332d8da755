"""Compartmental epidemic models, fitted through a fixed-step integrator."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate
from jax.scipy.stats import poisson

from benchmarks.families.case import Family, Problem

POPULATION = 100_000
DAY_COUNT = 80


def compute_sir_rates(state, transmission_rate, recovery_rate):
    susceptible, infected = state
    infections = transmission_rate * susceptible * infected / POPULATION
    return -infections, infections - recovery_rate * infected


def compute_sir_loss(x, counts):
    """x holds the logarithms of both rates and of the initial cases, and a reporting logit."""
    transmission_rate, recovery_rate, initial_count = jnp.exp(x[:3])

    def compute_rates(state):
        return jnp.stack(compute_sir_rates(state, transmission_rate, recovery_rate))

    def step_runge_kutta(state, _):
        k1 = compute_rates(state)
        k2 = compute_rates(state + k1 / 2)
        k3 = compute_rates(state + k2 / 2)
        k4 = compute_rates(state + k3)
        return state + (k1 + 2 * k2 + 2 * k3 + k4) / 6, state[1]

    initial_state = jnp.array([POPULATION - initial_count, initial_count])
    _, infected = jax.lax.scan(step_runge_kutta, initial_state, length=DAY_COUNT)
    return -jnp.sum(poisson.logpmf(counts, jax.nn.sigmoid(x[3]) * infected))


def generate_sir_epidemic(rng):
    """Daily Poisson counts of 30% of the infected."""
    states = scipy.integrate.odeint(
        lambda state, _: compute_sir_rates(state, 0.4, 0.15),
        [POPULATION - 20, 20],
        np.arange(DAY_COUNT),
    )
    x0 = np.append(np.log([0.5, 0.2, 10] * rng.uniform(0.8, 1.2, 3)), 0)
    return Problem(x0, (rng.poisson(0.3 * states[:, 1]).astype(float),))


SIR_EPIDEMIC = Family(
    "sir_epidemic", compute_sir_loss, generate_sir_epidemic, min_loss_scale=DAY_COUNT
)
