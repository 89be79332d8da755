"""ODE fits through an adaptive integrator, whose error makes the objective noisy."""

import diffrax
import jax.numpy as jnp
import numpy as np
import scipy.integrate

from benchmarks.families.case import Family, Problem

INITIAL_POPULATIONS = (10.0, 5.0)
TRUE_RATES = np.array([1.1, 0.4, 0.4, 0.1])


def compute_growth_rates(time, populations, rates):
    prey, predators = populations
    prey_growth, predation, predator_death, predator_growth = rates
    return (
        prey * (prey_growth - predation * predators),
        predators * (predator_growth * prey - predator_death),
    )


def build_lotka_volterra_loss(rtol, adjoint):
    def compute_loss(x, times, observations):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda *inputs: jnp.stack(compute_growth_rates(*inputs))),
            diffrax.Tsit5(),
            t0=times[0],
            t1=times[-1],
            dt0=0.1,
            y0=jnp.array(INITIAL_POPULATIONS),
            args=x,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=rtol, atol=1e-3 * rtol),
            adjoint=adjoint,
            # Exceeding max_steps at a trial point gives an infinite loss instead of an exception.
            throw=False,
        )
        return jnp.mean((solution.ys - observations) ** 2)

    return compute_loss


def generate_lotka_volterra(rng):
    times = np.linspace(0, 15, 30)
    populations = scipy.integrate.odeint(
        compute_growth_rates, INITIAL_POPULATIONS, times, (TRUE_RATES,), tfirst=True
    )
    x0 = TRUE_RATES * rng.uniform(0.8, 1.2, 4)
    return Problem(x0, (times, rng.normal(populations, 0.3)), lower=0)


compute_accurate_loss = build_lotka_volterra_loss(1e-10, diffrax.ForwardMode())


def build_lotka_volterra_family(name, rtol):
    return Family(
        name,
        build_lotka_volterra_loss(rtol, diffrax.RecursiveCheckpointAdjoint()),
        generate_lotka_volterra,
        reference_objective=compute_accurate_loss,
        is_noisy=True,
        uses_forward_mode=True,
    )


LOTKA_VOLTERRA_RTOL_1E3 = build_lotka_volterra_family("lotka_volterra_1e-3", 1e-3)
LOTKA_VOLTERRA_RTOL_1E5 = build_lotka_volterra_family("lotka_volterra_1e-5", 1e-5)
