"""NumPy reference implementations, and helpers that record the progress of a solve."""

import warnings

import jax
import numpy as np

import lbfgs_jax as lj


def minimize_without_warnings(*args, **options):
    """Call `minimize` with `ConvergenceWarning` suppressed, for a solve expected to fail."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lj.ConvergenceWarning)
        return lj.minimize(*args, **options)


def collect_states(solver, x0):
    """Return every state of the solve, from `solver.init(x0)` to termination."""
    states = [solver.init(x0)]
    while not states[-1].done:
        states.append(solver.step(states[-1]))
    return states


def record_evaluations(fun, x0, **options):
    """Solve with `ask` and `tell`. Return the result, the evaluated points and their values."""
    solver, value_and_grad = lj.Solver(**options), jax.jit(jax.value_and_grad(fun))
    state, points, values = solver.init(x0), [], []
    while not state.done:
        points.append(solver.ask(state))
        value, grad = value_and_grad(points[-1])
        values.append(value)
        state = solver.tell(state, value, grad)
    return solver.result(state), np.array(points), np.array(values)


def compute_secant_pairs(states):
    steps, gradient_changes = (
        np.diff([getattr(s, name) for s in states], axis=0) for name in ("x", "jac")
    )
    return list(zip(steps, gradient_changes, strict=True))


def compute_bfgs_inverse(initial_inverse, pairs):
    """Apply the BFGS update H₊ = (I − ρsyᵀ)H(I − ρysᵀ) + ρssᵀ for each (s, y) in `pairs`."""
    h = np.array(initial_inverse, float)
    for s, y in pairs:
        v = np.eye(len(s)) - np.outer(s, y) / (s @ y)
        h = v @ h @ v.T + np.outer(s, s) / (s @ y)
    return h
