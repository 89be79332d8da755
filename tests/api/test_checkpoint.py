"""Solver states saved with Orbax, by this code and by each release."""

import json
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lbfgs_jax as lj
from lbfgs_jax.problem import method_selection
from lbfgs_jax.problem.layout import Layout
from tests.checkpoint_cases import (
    FIXTURE_DIRECTORY,
    SOLVER_OPTIONS,
    X0,
    create_solver,
    create_solver_state,
    load_checkpoint,
    run_steps,
    save_checkpoint,
    summarize_state,
)

FORMAT_1 = FIXTURE_DIRECTORY / "format_1"
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())


def test_restore_in_another_process_continues_bit_for_bit(tmp_path):
    command = [sys.executable, "-m", "tests.api.test_checkpoint", tmp_path]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    for name in SOLVER_OPTIONS:
        solver, uninterrupted = create_solver(name), create_solver_state(name)
        restored = solver.restore(load_checkpoint(tmp_path / name), X0)
        chex.assert_trees_all_equal(restored, uninterrupted)
        for state in (restored, load_checkpoint(tmp_path / name, uninterrupted)):
            chex.assert_trees_all_equal(
                run_steps(solver, state, 10), run_steps(solver, uninterrupted, 10)
            )


@pytest.mark.parametrize("name", SOLVER_OPTIONS)
def test_restore_format_1_keeps_every_value_and_converges(name):
    solver = create_solver(name)
    state = solver.restore(load_checkpoint(FORMAT_1 / name), X0)
    chex.assert_trees_all_close(summarize_state(solver, state), EXPECTED[name], rtol=1e-12)
    state = run_steps(solver, state, 150)
    assert np.isin(state.status, [lj.Status.CONVERGED, lj.Status.GTOL]).all()
    assert_allclose(state.x["w"] - np.array([2, 4]), 0, atol=1e-5)


def test_restore_format_1_keeps_the_sign_of_a_maximized_trace():
    saved = load_checkpoint(FORMAT_1 / "trace")
    saved["signature"] = saved["signature"].at[1].set(-1)
    solver = create_solver("trace", maximize=True)
    trace = solver.result(solver.restore(saved, X0)).trace
    assert_allclose(trace.fun, EXPECTED["trace"]["trace"][0], rtol=1e-15)


@pytest.mark.parametrize(("name", "gtol"), [("lbfgs", 1e-9), ("bfgs", None)])
def test_restore_and_step_accept_another_termination_test(name, gtol):
    solver, state = create_solver(name, gtol=gtol), create_solver_state(name)
    for adopted in (state, solver.restore(state, X0)):
        final = run_steps(solver, adopted, 150)
        assert final.status == (lj.Status.GTOL if gtol else lj.Status.CONVERGED)


def test_restore_keeps_the_method_that_auto_chose(monkeypatch):
    monkeypatch.setattr(method_selection, "select_method", lambda *_: lj.LBFGS(7))
    state = create_solver("auto").restore(load_checkpoint(FORMAT_1 / "auto"), X0)
    assert state.method == lj.BFGS(scaling="diagonal")


def test_signature_does_not_depend_on_message_wording(monkeypatch):
    monkeypatch.setattr(Layout, "descriptions", ["reworded", "too"])
    state = create_solver("lbfgs").restore(load_checkpoint(FORMAT_1 / "lbfgs"), X0)
    assert state.signature.tolist() == [2, 1, 1193858472, 598587161]


@pytest.mark.parametrize(
    ("message", "x0", "overrides"),
    [
        (r"no variable x\['b'\]: float64\[2\]", X0 | {"b": np.ones(2)}, {}),
        (r"no variable x\['b'\]: float32", X0 | {"b": np.ones(1, "f")}, {}),
        (
            r"float64\[3, 3\] for iteration.hessian.s.0, where float64\[10, 3\]",
            X0,
            {"method": "lbfgs"},
        ),
        ("nothing for iteration.line.hessian_direction", X0, {"bounds": (0, 1)}),
        ("saved with maximize=False", X0, {"maximize": True}),
    ],
)
def test_restore_names_a_mismatch(message, x0, overrides):
    with pytest.raises(ValueError, match=message):
        create_solver("lbfgs", **overrides).restore(load_checkpoint(FORMAT_1 / "lbfgs"), x0)


def test_restore_refuses_another_matrix_of_the_same_shape():
    with pytest.raises(ValueError, match="saved with another method"):
        create_solver("bfgs").restore(create_solver_state("cholesky"), X0)


def test_step_refuses_a_state_of_the_other_sign():
    with pytest.raises(ValueError, match="maximize"):
        create_solver("bfgs", maximize=True).step(create_solver_state("bfgs"))


def test_restore_refuses_a_later_format():
    saved = load_checkpoint(FORMAT_1 / "lbfgs")
    saved["signature"] = jnp.asarray(saved["signature"]).at[0].set(3)
    with pytest.raises(ValueError, match=r"has format 3.*Upgrade"):
        create_solver("lbfgs").restore(saved, X0)


def test_step_detects_a_checkpoint_of_other_variables_of_the_same_size(tmp_path):
    solver = create_solver("lbfgs")
    save_checkpoint(tmp_path / "state", create_solver_state("lbfgs"))
    target = solver.init(X0 | {"w": np.ones(1), "b": np.ones(2)})
    state = load_checkpoint(tmp_path / "state", target)
    assert solver.step(state).status == lj.Status.INVALID_INPUT


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for name in SOLVER_OPTIONS:
        save_checkpoint(Path(sys.argv[1]).resolve() / name, create_solver_state(name))
