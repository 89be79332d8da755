"""Solver factories for each library. Each builds `solve(x0, *args) -> (x, iteration_count)`.

Every solver runs until the infinity norm of the gradient is at most `gtol`, or for `maxiter`
iterations, using the library's fastest calling convention.
"""

import warnings

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import scipy.optimize
from jax import lax

import lbfgs_jax as lj
import lbfgs_jax.optax

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    import jaxopt


def compute_inf_norm(tree):
    return optax.tree.norm(tree, ord="inf")


def compute_projected_gradient_norm(x, gradient, bounds=None):
    """Return the infinity norm of the projected gradient, as SciPy defines it."""
    if bounds is None:
        return compute_inf_norm(gradient)
    return compute_inf_norm(jnp.clip(gradient, x - bounds[1], x - bounds[0]))


def make_minimize(fun, gtol, maxiter, **options):
    def solve(x0, *args):
        result = lj.minimize(fun, x0, args, gtol=gtol, maxiter=maxiter, **options)
        return result.x, result.nit

    return jax.jit(solve)


def make_step_loop(fun, gtol, maxiter, **options):
    def solve(x0, *args):
        solver = lj.Solver(fun, args, gtol=gtol, maxiter=maxiter, **options)
        state = lax.while_loop(lambda state: ~state.done, solver.step, solver.init(x0))
        return state.x, state.nit

    return jax.jit(solve)


def make_optax_loop(optimizer, fun, gtol, maxiter):
    def solve(x0, *args):
        loss = lambda x: fun(x, *args)
        value_and_grad = optax.value_and_grad_from_state(loss)

        def step(carry):
            x, state = carry
            value, grad = value_and_grad(x, state=state)
            updates, state = optimizer.update(grad, state, x, value=value, grad=grad, value_fn=loss)
            return optax.apply_updates(x, updates), state

        def should_continue(carry):
            count = optax.tree.get(carry[1], "count")
            if not gtol:
                return count < maxiter
            exceeds_gtol = compute_inf_norm(optax.tree.get(carry[1], "grad")) > gtol
            return (count == 0) | ((count < maxiter) & exceeds_gtol)

        x, state = lax.while_loop(should_continue, step, (x0, optimizer.init(x0)))
        return x, optax.tree.get(state, "count")

    return jax.jit(solve)


def make_lbfgs_jax_optax(fun, gtol, maxiter):
    return make_optax_loop(lbfgs_jax.optax.lbfgs(), fun, gtol, maxiter)


def make_optax_lbfgs(fun, gtol, maxiter):
    return make_optax_loop(optax.lbfgs(), fun, gtol, maxiter)


def make_optimistix_loop(solver, fun, gtol, maxiter):
    """Call `solver.step` until `gtol` is met, because optimistix tests steps and values."""

    def solve(x0, *args):
        fn = lambda x, _: (fun(x, *args), None)
        value = jax.ShapeDtypeStruct((), x0.dtype)
        state = solver.init(fn, x0, None, {}, value, None, frozenset())
        state, static = equinox.partition(state, equinox.is_array)

        def step(carry):
            x, state, trial_count = carry
            x, state, _ = solver.step(fn, x, None, {}, equinox.combine(state, static), frozenset())
            return x, equinox.filter(state, equinox.is_array), trial_count + 1

        def should_continue(carry):
            _, state, trial_count = carry
            is_within_limit = (state.num_accepted_steps <= maxiter) & (trial_count < 10 * maxiter)
            return (
                is_within_limit
                & ((trial_count == 0) | (compute_inf_norm(state.f_info.grad) > gtol))
                if gtol
                else is_within_limit
            )

        x, state, _ = lax.while_loop(should_continue, step, (x0, state, 0))
        return x, state.num_accepted_steps - 1

    return jax.jit(solve)


def make_optimistix_lbfgs(fun, gtol, maxiter):
    return make_optimistix_loop(optimistix.LBFGS(rtol=0, atol=0), fun, gtol, maxiter)


def make_optimistix_bfgs(fun, gtol, maxiter):
    return make_optimistix_loop(optimistix.BFGS(rtol=0, atol=0), fun, gtol, maxiter)


def make_jaxopt_loop(solver, gtol, maxiter):
    """Call `solver.update` until `gtol` is met, because jaxopt tests the stricter 2-norm."""

    def solve(x0, *args):
        def should_continue(carry):
            is_within_limit = carry.state.iter_num < maxiter
            return (
                is_within_limit & (compute_inf_norm(carry.state.grad) > gtol)
                if gtol
                else is_within_limit
            )

        initial_step = jaxopt.OptStep(x0, solver.init_state(x0, *args))
        x, state = lax.while_loop(
            should_continue, lambda carry: solver.update(*carry, *args), initial_step
        )
        return x, state.iter_num

    return jax.jit(solve)


def make_jaxopt_lbfgs(fun, gtol, maxiter):
    return make_jaxopt_loop(jaxopt.LBFGS(fun, history_size=10, verbose=False), gtol, maxiter)


def make_jaxopt_bfgs(fun, gtol, maxiter):
    return make_jaxopt_loop(jaxopt.BFGS(fun, verbose=False), gtol, maxiter)


def make_jaxopt_lbfgsb(fun, gtol, maxiter, bounds):
    """Use `solver.run`, which already tests the infinity norm of the projected gradient."""
    solver = jaxopt.LBFGSB(fun, history_size=10, tol=gtol, maxiter=maxiter, verbose=False)

    def solve(x0, *args):
        x, state = solver.run(x0, bounds, *args)
        return x, state.iter_num

    return jax.jit(solve)


def make_scipy_solve(method, fun, bounds=None, **options):
    value_and_grad = jax.jit(jax.value_and_grad(fun))

    def solve(x0, *args):
        def evaluate(x):
            value, grad = value_and_grad(x, *args)
            return float(value), np.asarray(grad)

        result = scipy.optimize.minimize(
            evaluate, np.asarray(x0), jac=True, method=method, bounds=bounds, options=options
        )
        return result.x, result.nit

    return solve


def make_scipy_lbfgsb(fun, gtol, maxiter, bounds=None):
    options = {"gtol": gtol, "ftol": 0, "maxiter": maxiter, "maxfun": 10 * maxiter}
    return make_scipy_solve("L-BFGS-B", fun, bounds and scipy.optimize.Bounds(*bounds), **options)


def make_scipy_bfgs(fun, gtol, maxiter):
    return make_scipy_solve("BFGS", fun, gtol=gtol, maxiter=maxiter)


LIMITED_MEMORY = {
    "optax": make_optax_lbfgs,
    "optimistix": make_optimistix_lbfgs,
    "jaxopt": make_jaxopt_lbfgs,
    "SciPy": make_scipy_lbfgsb,
}
DENSE = {
    "optimistix BFGS": make_optimistix_bfgs,
    "jaxopt BFGS": make_jaxopt_bfgs,
    "SciPy BFGS": make_scipy_bfgs,
}
