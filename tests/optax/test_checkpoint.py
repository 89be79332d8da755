"""`restore_state`, on the optax states of this code and of each release."""

import json

import chex
import jax
import numpy as np
import optax
import pytest

from lbfgs_jax.optax import lbfgs, restore_state
from tests.checkpoint_cases import (
    FIXTURE_DIRECTORY,
    OPTIMIZERS,
    PARAMS,
    STEP_COUNT,
    convert_to_lists,
    load_checkpoint,
    run_updates,
    save_checkpoint,
)

FORMAT_1 = FIXTURE_DIRECTORY / "format_1"
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_restore_state_continues_the_released_iterates_from_either_format(name, tmp_path):
    template, expected = OPTIMIZERS[name]().init(PARAMS), EXPECTED[f"optax_{name}"]
    migrated = restore_state(load_checkpoint(FORMAT_1 / f"optax_{name}"), template)
    save_checkpoint(tmp_path / "state", migrated)
    restored = restore_state(load_checkpoint(tmp_path / "state"), template)
    chex.assert_trees_all_equal(restored, migrated)

    params = {key: np.array(values) for key, values in expected["params"].items()}
    next_params, _ = run_updates(name, params, restored, STEP_COUNT)
    chex.assert_trees_all_close(convert_to_lists(next_params), expected["next_params"], rtol=1e-8)


def test_restore_state_migrates_each_transformation_of_a_chain():
    names = "lbfgs", "online_bfgs"
    template = optax.chain(*(OPTIMIZERS[name]() for name in names)).init(PARAMS)
    saved = [load_checkpoint(FORMAT_1 / f"optax_{name}") for name in names]
    assert [state.count for state in restore_state(saved, template)] == [STEP_COUNT] * 2


def test_restore_state_names_a_mismatch():
    with pytest.raises(
        ValueError, match=r"float64\[3, 3\] for secant.hessian.s.0, where float64\[10"
    ):
        restore_state(load_checkpoint(FORMAT_1 / "optax_lbfgs"), lbfgs().init(PARAMS))


def test_restore_state_refuses_a_later_format():
    template = lbfgs().init(PARAMS)
    with pytest.raises(ValueError, match=r"has format 3.*Upgrade"):
        restore_state(jax.tree.map(lambda leaf: leaf + 1, template), template)
