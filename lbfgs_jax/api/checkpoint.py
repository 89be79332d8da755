"""Match the arrays of a checkpoint to a state. The caller's checkpointer reads the files."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lbfgs_jax.backend.pytree import PyTree
from lbfgs_jax.methods import BFGS, LBFGS, AdaptiveLBFGS, Method
from lbfgs_jax.problem.layout import Layout
from lbfgs_jax.problem.state import FORMAT_VERSION, State, compute_signature

type NamedArrays = dict[str, Any]

_ADVICE = "Restore it with the variables, method and options that it was saved with."


def flatten_with_names(tree: PyTree) -> NamedArrays:
    """Return the leaves by dotted paths, the same for dataclasses and tuples as for dicts."""
    format_path = lambda path: jax.tree_util.keystr(path, simple=True, separator=".")
    return {format_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def read_signature(arrays: NamedArrays) -> list[int]:
    """Return the signature of a saved `State`. All the states of a batch have the same one."""
    if "signature" not in arrays:
        raise ValueError("saved is not a State. Save state, or result.state, on its own.")
    signature = np.asarray(arrays["signature"])
    return signature.reshape(-1, signature.shape[-1])[0].tolist()


def raise_if_newer_format(version: int) -> None:
    """Refuse a state that a later release has saved."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The state has format {version}, and this release reads formats up to "
            f"{FORMAT_VERSION}. Upgrade lbfgs_jax."
        )


def validate_signature(arrays: NamedArrays, layout: Layout, sign: int) -> None:
    """Raise `ValueError` unless the saved state has this `sign` and the variables of `layout`."""
    version, saved_sign, *saved = read_signature(arrays)
    raise_if_newer_format(version)
    if saved_sign != sign:
        raise ValueError(f"The state was saved with maximize={saved_sign < 0}. {_ADVICE}")
    expected = compute_signature(layout, sign)[2:].tolist()
    for checksum, description in zip(expected, layout.descriptions, strict=True):
        if checksum not in saved:
            raise ValueError(f"The saved state has no variable {description}. {_ADVICE}")
    if saved != expected:
        raise ValueError(
            f"The saved state has {len(saved)} arrays of variables, and x0 has {len(expected)}. "
            + _ADVICE
        )


def get_block_shapes(arrays: NamedArrays) -> list[tuple[int, ...]]:
    """Return the shapes of the blocks in which a saved `State` holds its variables."""
    has_constraints = "iteration.penalties" in arrays
    prefix = "iteration.current.point.x." if has_constraints else "iteration.line.best.x."
    batch_ndim = np.ndim(arrays["iteration.status"])
    count = sum(name.startswith(prefix) for name in arrays)
    return [np.shape(arrays[f"{prefix}{index}"])[batch_ndim:] for index in range(count)]


def infer_method(arrays: NamedArrays) -> Method:
    """Return the method of a state that `"auto"` created, which chooses only the approximation."""
    if (weights := arrays.get("iteration.hessian.weights")) is not None:
        group_count, group_size = np.shape(weights)[-2:]
        onset_count = int(np.ravel(arrays["iteration.hessian.onset_count"])[0])
        return AdaptiveLBFGS(group_count, group_size, onset_count)
    sg = arrays.get("iteration.hessian.sg")
    return BFGS(scaling="diagonal") if sg is None else LBFGS(np.shape(sg)[-1])


def fill_state(template: State, arrays: NamedArrays) -> State:
    """Return `template` with the `arrays` of a saved state, or of a batch of states.

    The termination state of `template` is kept if `arrays` has none, or that of another test.
    """
    if batch_shape := np.shape(arrays["signature"])[:-1]:
        add_axes = lambda leaf: jnp.broadcast_to(leaf, batch_shape + jnp.shape(leaf))
        template = jax.tree.map(add_axes, template)
    is_termination = lambda name: name.startswith("iteration.termination.")
    initial = {k: v for k, v in flatten_with_names(template).items() if is_termination(k)}
    if set(filter(is_termination, arrays)) != initial.keys():
        arrays = {k: v for k, v in arrays.items() if not is_termination(k)} | initial
    state = fill_template(template, arrays | _extend_trace(template, arrays))
    saved_code = np.asarray(state.method_code)
    if np.any((saved_code != 0) & (saved_code != np.asarray(template.method_code))):
        raise ValueError(f"The state was saved with another method, bounds or l1. {_ADVICE}")
    return dataclasses.replace(state, method_code=template.method_code)


def _extend_trace(template: State, arrays: NamedArrays) -> NamedArrays:
    """Append unused entries to a saved trace, if a larger budget gives `template` a longer one."""
    return {
        name: jnp.concatenate([arrays[name], unused[..., np.shape(arrays[name])[-1] :]], axis=-1)
        for name, unused in flatten_with_names(template).items()
        if name.startswith("iteration.trace.") and name in arrays
    }


def fill_template[T](template: T, arrays: NamedArrays) -> T:
    """Return `template` with `arrays` as its leaves, each sharded like the leaf that it replaces.

    Raises:
        ValueError: If the two differ in a name, a shape or a dtype.
    """
    expected = flatten_with_names(template)
    for name in sorted(expected.keys() | arrays.keys()):
        found, required = _describe_array(arrays.get(name)), _describe_array(expected.get(name))
        if found != required:
            raise ValueError(
                f"The saved state has {found} for {name}, where {required} is expected. {_ADVICE}"
            )
    leaves = [_place_like(arrays[name], leaf) for name, leaf in expected.items()]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def _place_like(array: Any, template: Any) -> jax.Array:
    sharding = getattr(template, "sharding", None)
    is_on_mesh = sharding is not None and sharding.num_devices > 1
    return jax.device_put(array, sharding) if is_on_mesh else jnp.asarray(array)


def _describe_array(leaf: Any) -> str:
    return "nothing" if leaf is None else f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}"
