import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lbfgs_jax as lj
from lbfgs_jax.core.line_search.bracket import BracketState
from tests.helpers import collect_states
from tests.problems import ROSENBROCK_2D_X0, make_quadratic_problem, rosenbrock_2d

EPS = float(np.finfo(float).eps)


def run_line_search(line_search, phi):
    initial_value, slope = jax.value_and_grad(phi)(0.0)

    def evaluate_trial(state):
        return line_search.record_trial(
            state, initial_value, *jax.value_and_grad(phi)(state.trial_step), EPS
        )

    initial_state = BracketState.from_slope(jnp.float64(slope), *jnp.zeros(3))
    return jax.lax.while_loop(lambda state: state.is_running, evaluate_trial, initial_state)


def test_zoom_brackets_minimum_after_overshoot():
    state = run_line_search(lj.Zoom(c2=0.1), lambda a: (a - 1.7) ** 2)
    assert state.is_accepted
    assert 1.53 <= state.trial_step <= 1.87


@jax.jit
def _search_oscillating_function(minimizer, power, amplitude):
    phi = lambda t: (
        jnp.abs(t / minimizer - 1) ** power + amplitude * jnp.sin(9 * t / minimizer) ** 2
    )
    state = run_line_search(lj.Zoom(c2=0.3), phi)
    return state, phi(state.trial_step) - phi(0.0), jax.grad(phi)(state.trial_step)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.floats(-12, 12), st.floats(1.5, 8), st.floats(0, 0.2))
def test_zoom_satisfies_strong_wolfe_conditions_at_any_scale(exponent, power, amplitude):
    state, change, slope = _search_oscillating_function(10**exponent, power, amplitude)
    assert state.is_accepted
    assert change <= 1e-4 * state.trial_step * state.initial_slope
    assert abs(slope) <= 0.3 * abs(state.initial_slope)


def test_zoom_uses_derivatives_when_values_are_equal():
    state = run_line_search(lj.Zoom(c2=0.1), lambda a: 1e30 + (a - 0.01) ** 2)
    assert_allclose(state.trial_step, 0.01, rtol=0.1)


@pytest.mark.parametrize("c2", [0.9, 0.1])
def test_zoom_satisfies_strong_wolfe_conditions_in_every_iteration(c2):
    solver = lj.Solver(rosenbrock_2d, method=lj.LBFGS(line_search=lj.Zoom(c2=c2)), gtol=1e-9)
    states = collect_states(solver, ROSENBROCK_2D_X0)
    assert_allclose(states[-1].x, [2, 4], atol=1e-6)
    for old, new in itertools.pairwise(states):
        s = new.x - old.x
        assert new.fun <= old.fun + 1e-4 * old.jac @ s
        assert abs(new.jac @ s) <= c2 * abs(old.jac @ s)


def test_exact_line_search_solves_quadratic_in_n_iterations():
    problem = make_quadratic_problem(6, 100, np.arange(6.0))
    method = lj.LBFGS(scaling="none", line_search=lj.Exact())
    result = lj.minimize(problem.fun, problem.x0, method=method, gtol=1e-9)
    assert result.nit == 6
    assert_allclose(result.x, problem.solution, atol=1e-8)


def test_exact_line_search_solves_rosenbrock():
    result = lj.minimize(rosenbrock_2d, ROSENBROCK_2D_X0, method=lj.LBFGS(line_search=lj.Exact()))
    assert_allclose(result.x, [2, 4], atol=1e-6)
