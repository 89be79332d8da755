"""A physics-informed network: Adam, then self-scaled BFGS or `optax.lbfgs`.

It solves u″ + u² = f on [−1, 1] with u(±1) = 0, where f is chosen so that u = sin(2πx).
"""

import argparse
import functools
import itertools
import time

import jax
import jax.numpy as jnp
import optax

import lbfgs_jax.optax

jax.config.update("jax_enable_x64", True)


def exact_solution(x):
    return jnp.sin(2 * jnp.pi * x)


def network(layers, x):
    """The factor 1 − x² enforces the boundary conditions u(±1) = 0."""
    hidden = x[None]
    for weights, bias in layers[:-1]:
        hidden = jnp.tanh(hidden @ weights + bias)
    return (hidden @ layers[-1][0] + layers[-1][1])[0] * (1 - x**2)


def apply_operator(u, x):
    return jax.grad(jax.grad(u))(x) + u(x) ** 2


def loss(layers):
    residual = lambda x: (
        apply_operator(functools.partial(network, layers), x) - apply_operator(exact_solution, x)
    )
    return jnp.mean(jax.vmap(residual)(jnp.linspace(-1, 1, 128)) ** 2)


def compute_max_error(layers):
    points = jnp.linspace(-1, 1, 1001)
    return jnp.max(jnp.abs(jax.vmap(network, (None, 0))(layers, points) - exact_solution(points)))


def train(name, optimizer, layers, step_count, *, has_line_search):
    def step(_, carry):
        layers, state = carry
        if has_line_search:
            value, grad = optax.value_and_grad_from_state(loss)(layers, state=state)
        else:
            value, grad = jax.value_and_grad(loss)(layers)
        updates, state = optimizer.update(
            grad, state, layers, value=value, grad=grad, value_fn=loss
        )
        return optax.apply_updates(layers, updates), state

    run = jax.jit(
        lambda layers: jax.lax.fori_loop(0, step_count, step, (layers, optimizer.init(layers)))[0]
    )
    compiled, start_time = run.lower(layers).compile(), time.perf_counter()
    layers = jax.block_until_ready(compiled(layers))
    seconds = time.perf_counter() - start_time
    print(f"{name:28}{step_count:6}{seconds:9.2f}{compute_max_error(layers):15.1e}")
    return layers


def main(step_count):
    shapes = list(itertools.pairwise([1, 16, 16, 1]))
    keys = jax.random.split(jax.random.key(0), len(shapes))
    layers = [
        (jax.random.normal(key, (m, n)) / m**0.5, jnp.zeros(n))
        for key, (m, n) in zip(keys, shapes, strict=True)
    ]
    print(f"{'':28}{'steps':>6}{'seconds':>9}{'max error':>15}")
    layers = train("Adam", optax.adam(1e-2), layers, step_count // 2, has_line_search=False)
    bfgs_layers = train(
        "then self-scaled BFGS", lbfgs_jax.optax.bfgs(), layers, step_count, has_line_search=True
    )
    optax_layers = train(
        "or then optax.lbfgs", optax.lbfgs(), layers, step_count, has_line_search=True
    )
    assert compute_max_error(bfgs_layers) < min(1e-4, compute_max_error(optax_layers))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="take fewer steps")
    main(500 if parser.parse_args().quick else 2000)
