"""Without 64-bit mode, data that 32 bits cannot represent is rejected, and other data is not."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import lbfgs_jax as lj

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in cast")

TIMESTAMPS = 1.7e9 + np.arange(4)
NORMAL = np.random.default_rng(0).normal(size=(1000, 3))
DESTROYED = {
    "int64": np.array([3_000_000_000, 5_000_000_000]),
    "uint64": np.array([1, 2**32 + 1], "uint64"),
    "timestamps": TIMESTAMPS,
    "timestamps with NaN": np.append(TIMESTAMPS, np.nan),
    "one column": np.column_stack([NORMAL, 1.7e9 + np.arange(1000)]),
    "one row": np.stack([np.arange(4.0), TIMESTAMPS]),
    "overflow": np.array([1, 1e40, np.inf]),
    "underflow": np.array([1e-50, 2e-50]),
    "complex overflow": np.array([1, 1e40j]),
}
PRESERVED = {
    "normal": NORMAL,
    "two long rows": np.random.default_rng(0).normal(size=(2, 200_000)) + 10,
    "constant": np.full(5, 1.7e9 + 1),
    "rounding noise": 1 + 1e-12 * NORMAL,
    "years": 2000 + np.arange(24) / 12,
    "daily timestamps": 1.7e9 + 86400 * np.arange(30),
    "exactly representable": 2.0**24 + 2 * np.arange(4),
    "one outlier": np.append(np.full(1000, 1e9 + 1), 0),
    "tail": np.exp(-np.arange(300.0)),
    "not finite": np.array([[np.nan, np.inf], [np.nan, -np.inf], [np.nan, 1]]),
    "int64": np.array([-(2**31), 2**31 - 1]),
    "empty": np.zeros((0, 3)),
}


@pytest.fixture(autouse=True)
def disable_x64():
    with jax.enable_x64(False):
        yield


def loss(x, data):
    return jnp.sum(jnp.abs(x - data))


def trace(fun, args=(), x0=0.0):
    return lj.Solver(fun, args).build_inputs(x0, None)


@pytest.mark.parametrize("data", DESTROYED.values(), ids=DESTROYED)
def test_destroyed_data_is_rejected(data):
    with pytest.raises(ValueError, match=r"args\[1\]\['t'\] does not survive.*jax_enable_x64"):
        trace(lambda x, _, batch: loss(x, batch["t"]), (1.0, {"t": data}))
    with pytest.raises(ValueError, match=r"array data, which fun closes over.*jax_enable_x64"):
        trace(lambda x: loss(x, data))
    with jax.enable_x64(True):
        trace(loss, data)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("data", PRESERVED.values(), ids=PRESERVED)
def test_ordinary_data_is_accepted(data):
    trace(loss, data)
    trace(lambda x: loss(x, data))


@pytest.mark.parametrize("data", [pd.Series(TIMESTAMPS), TIMESTAMPS.tolist(), 1e40])
def test_destroyed_data_is_rejected_in_other_formats(data):
    with pytest.raises(ValueError, match=r"args\[0\].* does not survive"):
        trace(lambda x, data: loss(x, jnp.asarray(data)), (data,))


class Model:
    def __init__(self):
        self.settings = types.SimpleNamespace(columns={"t": TIMESTAMPS})

    def __call__(self, x):
        return loss(x, self.settings.columns["t"])


FRAME = pd.DataFrame({"t": TIMESTAMPS, "y": np.arange(4.0)})
CLOSURES = {
    "global": lambda x: loss(x, TIMESTAMPS),
    "slice": lambda x: loss(x, TIMESTAMPS[1:]),
    "default": lambda x, data=TIMESTAMPS: loss(x, data),
    "partial": functools.partial(loss, data=TIMESTAMPS),
    "jit": jax.jit(lambda x: loss(x, TIMESTAMPS)),
    "callable": Model(),
    "method": Model().__call__,
    "DataFrame": lambda x: loss(x, FRAME["t"].to_numpy()),
}


@pytest.mark.parametrize("fun", CLOSURES.values(), ids=CLOSURES)
def test_destroyed_data_is_found_in_closure(fun):
    with pytest.raises(ValueError, match="which fun closes over"):
        trace(fun)


def test_data_that_jax_never_reads_is_accepted():
    trace(lambda x: loss(x, TIMESTAMPS - TIMESTAMPS[0]))
    trace(lambda x: loss(x, FRAME["y"].to_numpy()))
    trace(lambda x, batch: loss(x, batch["y"]), {"t": TIMESTAMPS, "y": np.ones(4)})
    trace(lambda x, t: loss(x, np.diff(t)), TIMESTAMPS)


def test_destroyed_fixed_leaf_is_rejected():
    with pytest.raises(ValueError, match=r"x0\['ids'\] does not survive"):
        trace(lambda p: loss(p["x"], p["ids"]), x0={"x": 0.0, "ids": DESTROYED["int64"]})
