"""The `trace` and `progress` options, and SIGINT (Ctrl-C) handling."""

import signal
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal

import lbfgs_jax as lj
from lbfgs_jax.execution import chunked
from lbfgs_jax.monitoring import interrupt
from tests.problems import ROSENBROCK_2D_X0, rosenbrock_2d

parametrize_jit = pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])


def sum_cosh(x, center):
    return jnp.sum(jnp.cosh(x - center))


@parametrize_jit
def test_trace_matches_callback_iterates(transform):
    iterates, negated_rosenbrock = [], lambda x: -rosenbrock_2d(x)
    result = transform(
        lambda x: lj.maximize(negated_rosenbrock, x, trace=True, callback=iterates.append)
    )(ROSENBROCK_2D_X0)
    trace, path = result.trace, np.array([ROSENBROCK_2D_X0, *(iterate.x for iterate in iterates)])
    assert len(trace.fun) == result.nit + 1
    assert_allclose(trace.fun, [negated_rosenbrock(x) for x in path], rtol=1e-6, atol=1e-18)
    assert_allclose(trace.grad_norm[1:], [np.abs(it.jac).max() for it in iterates], rtol=1e-6)
    assert_allclose(trace.step, [0, *np.linalg.norm(np.diff(path, axis=0), axis=1)], rtol=1e-6)
    assert_array_equal(trace.nfev, [1, *(iterate.nfev for iterate in iterates)])


def test_batch_trace_is_padded_and_uses_projected_gradient():
    result = lj.minimize_batch(
        sum_cosh, np.zeros(2), np.array([0.0, 3.0]), bounds=(-1, 1), trace=True
    )
    assert result.trace.fun.shape == (2, result.nit[1] + 1)
    assert np.isnan(result.trace.fun[0, 1:]).all()
    assert result.trace.grad_norm[1, -1] == 0
    assert len(result.trace.plot().axes[0].lines) == 2
    pyplot.close()


def test_minimize_batch_rejects_traces_exceeding_memory():
    with pytest.raises(MemoryError, match=r"1,000,000 solves.*lower maxiter"):
        lj.minimize_batch(sum_cosh, np.zeros(10**6), 1.0, trace=True, maxiter=10**6)


def test_trace_plot_reuses_figure():
    result = lj.minimize(rosenbrock_2d, ROSENBROCK_2D_X0, trace=True)
    figure = result.trace.plot(result.trace.plot(label="first"), label="second")
    assert_array_equal(figure.axes[0].lines[1].get_ydata(), result.trace.fun)
    assert [text.get_text() for text in figure.axes[-1].get_legend().texts] == ["first", "second"]
    pyplot.close()


@parametrize_jit
def test_progress_shows_one_bar_per_solve(transform, capsys):
    solve = transform(lambda x: lj.minimize(rosenbrock_2d, x, progress=True))
    for _ in range(2):
        result = jax.block_until_ready(solve(ROSENBROCK_2D_X0))
        stderr = capsys.readouterr().err
        assert stderr.count("\n") == 1
        assert f"\r{result.nit}it " in stderr and f"value={result.fun:.8g}, gradient=" in stderr
    assert_allclose(result.x, [2, 4], rtol=1e-6)


@parametrize_jit
def test_progress_shows_one_bar_per_batch(transform, capsys):
    centers = np.linspace(-1, 1, 150)
    result = transform(lambda c: lj.minimize_batch(sum_cosh, np.zeros(150), c, progress=True))(
        centers
    )
    assert_allclose(result.x, centers, atol=1e-6)
    jax.effects_barrier()
    stderr = capsys.readouterr().err
    assert stderr.count("\n") == 1 and "150/150" in stderr and "value=1," in stderr


def test_minimize_with_progress_is_differentiable():
    solve = lambda center: lj.minimize(sum_cosh, 0.0, center, progress=True).x
    assert_allclose(jax.jit(jax.grad(solve))(2.0), 1)


@pytest.fixture
def schedule_sigint(monkeypatch):
    """Raise SIGINT after the first chunk of a solve, with a mocked elapsed time of `seconds`."""

    def schedule(seconds):
        clock, report = iter([0, seconds]), chunked.Monitor.__call__

        def interrupt_and_report(*arguments):
            signal.raise_signal(signal.SIGINT)
            return report(*arguments)

        monkeypatch.setattr(interrupt, "time", types.SimpleNamespace(monotonic=clock.__next__))
        monkeypatch.setattr(chunked.Monitor, "__call__", interrupt_and_report)
        monkeypatch.setattr(chunked, "_MAX_FIRST_CHUNK_NFEV", 10)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield schedule
    assert signal.signal(signal.SIGINT, previous_handler) is signal.default_int_handler


def test_sigint_returns_best_point_of_long_solve(schedule_sigint, monkeypatch):
    schedule_sigint(seconds=5)
    with pytest.warns(lj.ConvergenceWarning, match="Ctrl-C"):
        result = lj.minimize(rosenbrock_2d, ROSENBROCK_2D_X0)
    assert (result.status, result.success) == (lj.Status.INTERRUPTED, False)
    assert_allclose(result.fun, rosenbrock_2d(result.x))
    assert result.fun < rosenbrock_2d(ROSENBROCK_2D_X0)
    monkeypatch.undo()
    assert_allclose(lj.minimize(rosenbrock_2d, result.x, warm_start=result).x, [2, 4], atol=1e-5)


def test_sigint_in_last_chunk_is_reported(schedule_sigint):
    schedule_sigint(seconds=5)
    with pytest.warns(lj.ConvergenceWarning, match="Ctrl-C"):
        result = lj.minimize(sum_cosh, 1.0, 1.0, gtol=1e-6)
    assert (result.status, result.x) == (lj.Status.INTERRUPTED, 1)


def test_sigint_raises_keyboard_interrupt_in_short_solve(schedule_sigint):
    schedule_sigint(seconds=0.1)
    with pytest.raises(KeyboardInterrupt):
        lj.minimize(rosenbrock_2d, ROSENBROCK_2D_X0)


def test_minimize_supports_constant_inputs_under_jit():
    def solve():
        single_result = lj.minimize(sum_cosh, 0.0, 1.0)
        return single_result.x, *lj.minimize_batch(sum_cosh, np.zeros(2), np.array([2.0, 3.0])).x

    assert_allclose(jax.jit(solve)(), [1, 2, 3], atol=1e-6)


def test_first_chunk_is_one_evaluation_for_objective_of_unknown_cost(schedule_sigint):
    def objective_with_while_loop(x):
        return rosenbrock_2d(x) * jax.lax.while_loop(
            lambda size: size > 1, lambda size: size / 2, 8.0
        )

    schedule_sigint(seconds=5)
    with pytest.warns(lj.ConvergenceWarning, match="Ctrl-C"):
        assert lj.minimize(objective_with_while_loop, ROSENBROCK_2D_X0).nfev == 1
