"""The states that each release saves as fixtures, with the values that they held.

`python -m tests.checkpoint_cases DIRECTORY` saves those that DIRECTORY lacks. The fixtures of a
released format are never written again.
"""

import functools
import itertools
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import lbfgs_jax as lj
import lbfgs_jax.optax as transformations

FIXTURE_DIRECTORY = Path(__file__).with_name("saved_states")
STEP_COUNT = 6
X0 = {"w": np.array([-1.5, 0.5]), "b": np.ones(1), "index": np.arange(2)}
BATCH_X0 = jax.tree.map(lambda leaf: np.stack([leaf] * 3), X0) | {
    "w": np.array([[-1.5, 0.5], [0.0, 1.0], [3.0, 3.0]])
}
PARAMS = {"w": X0["w"], "b": X0["b"]}
L1_WEIGHTS = {"w": 0, "b": 0.5}

SOLVER_OPTIONS = {
    "lbfgs": {"method": lj.LBFGS(memory=3)},
    "owlqn": {"method": "lbfgs", "bounds": (-5, 5), "l1": L1_WEIGHTS | {"index": None}},
    "auto": {"method": "auto", "gtol": 1e-9},
    "bfgs": {"method": "bfgs", "gtol": 1e-9},
    "cholesky": {"method": lj.BFGS(form="cholesky")},
    "sr1": {"method": "sr1"},
    "trace": {"method": "lbfgs", "trace": True, "maxiter": 200},
    "batch": {"method": "lbfgs"},
    "finished": {"method": "auto"},
    "line_search": {"method": "lbfgs", "bounds": (-5, 5)},
    "convergence_check": {"method": "lbfgs"},
}
OPTIMIZERS = {
    "lbfgs": lambda: transformations.lbfgs(memory_size=3),
    "bfgs": transformations.bfgs,
    "lbfgsb": lambda: transformations.lbfgsb((-5, 5)),
    "owlqn": lambda: transformations.owlqn(L1_WEIGHTS),
    "scale_by_lbfgs": lambda: optax.chain(transformations.scale_by_lbfgs(), optax.scale(-0.5)),
    "optax_line_search": lambda: transformations.lbfgs(
        linesearch=optax.scale_by_zoom_linesearch(20)
    ),
    "online_lbfgs": lambda: transformations.online_lbfgs(memory_size=5),
    "online_bfgs": transformations.online_bfgs,
    "online_res": lambda: transformations.online_bfgs(min_curvature=1e-3),
    "wrapped": lambda: optax.chain(
        optax.clip(1e9), optax.inject_hyperparams(transformations.lbfgs)(learning_rate=1.0)
    ),
}


def compute_loss(params):
    x = params["w"]
    return (x[0] - 2) ** 2 + 30 * (x[1] - x[0] ** 2) ** 2 + params["b"][0] ** 2


def compute_loss_and_aux(params):
    x = params["w"][params["index"]]
    return compute_loss(params | {"w": x}), x[0]


def create_solver(name, **overrides):
    return lj.Solver(compute_loss_and_aux, has_aux=True, **SOLVER_OPTIONS[name] | overrides)


def run_steps(solver, state, step_count):
    step = jax.jit(jax.vmap(solver.step)) if state.status.ndim else solver.step
    for _ in range(step_count):
        state = step(state)
    return state


def run_evaluations(solver, state):
    """Yield the state after each evaluation."""
    evaluate = jax.jit(jax.value_and_grad(compute_loss_and_aux, has_aux=True, allow_int=True))
    while not state.done:
        (value, aux), gradient = evaluate(solver.ask(state))
        state = solver.tell(state, value, gradient, aux)
        yield state


def create_solver_state(name):
    solver = create_solver(name)
    if name == "batch":
        return run_steps(solver, jax.vmap(solver.init)(BATCH_X0), STEP_COUNT)
    state = run_steps(solver, solver.init(X0), 200 if name == "finished" else STEP_COUNT)
    if name == "line_search":  # after a rejected trial step
        states = [state, *run_evaluations(solver, state)]
        return next(new for old, new in itertools.pairwise(states) if new.nit == old.nit)
    if name == "convergence_check":  # before the last evaluation
        return list(run_evaluations(solver, state))[-2]
    return state


@functools.partial(jax.jit, static_argnums=(0, 3))
def run_updates(name, params, state, update_count):
    optimizer = optax.with_extra_args_support(OPTIMIZERS[name]())

    def update(_, carry):
        params, state = carry
        value, grad = jax.value_and_grad(compute_loss)(params)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=compute_loss
        )
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, update_count, update, (params, state))


def summarize_state(solver, state):
    """The public values of a state, as nested lists."""
    compute_matrix = lambda state: solver.result(state).hess_inv.todense()
    values = {name: getattr(state, name) for name in ("x", "fun", "jac", "aux", "nit", "nfev")}
    values["status"] = state.status
    values["hess_inv"] = (jax.vmap(compute_matrix) if state.status.ndim else compute_matrix)(state)
    if state.status.ndim == 0 and (trace := solver.result(state).trace) is not None:
        values["trace"] = [trace.fun, trace.grad_norm, trace.step, trace.nfev]
    return convert_to_lists(values)


def convert_to_lists(tree):
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).tolist(), tree)


def load_checkpoint(path, *target):
    return ocp.StandardCheckpointer().restore(path, *target)


def save_checkpoint(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def save_fixtures(directory):
    expected = {}
    for name in SOLVER_OPTIONS:
        solver, state = create_solver(name), create_solver_state(name)
        if (directory / name).exists():
            state = load_checkpoint(directory / name, state)
        else:
            save_checkpoint(directory / name, state)
        expected[name] = summarize_state(solver, state)
    for name, create_optimizer in OPTIMIZERS.items():
        params, state = run_updates(name, PARAMS, create_optimizer().init(PARAMS), STEP_COUNT)
        save_checkpoint(directory / f"optax_{name}", state)
        next_params, _ = run_updates(name, params, state, STEP_COUNT)
        expected[f"optax_{name}"] = convert_to_lists({"params": params, "next_params": next_params})
    lines = (f"{json.dumps(name)}: {json.dumps(values)}" for name, values in expected.items())
    (directory / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    save_fixtures(Path(sys.argv[1]).resolve())
