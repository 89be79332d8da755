"""Restore an optax state from a checkpoint of any release."""

from typing import Any

import numpy as np

from lbfgs_jax.api import checkpoint
from lbfgs_jax.api.migration import migrate_optax_state

_VERSION_FIELD = "secant.format_version"


def restore_state[T](saved: Any, template: T) -> T:
    """Rebuild an optimizer state from a checkpoint of this or an earlier release.

    Args:
        saved: The nested dicts and lists that the checkpointer returns when it has no target.
        template: `optimizer.init(params)`. The optimizer may chain or wrap any number of
            transformations, from this package or from optax.

    Returns:
        The saved arrays, in the structure and shardings of `template`.

    Raises:
        ValueError: If `saved` belongs to other parameters, to another optimizer, or to a later
            release. The message names the first array that differs.
    """
    arrays, expected = (checkpoint.flatten_with_names(tree) for tree in (saved, template))
    for name in expected:
        prefix, separator, _ = name.partition(_VERSION_FIELD)
        if separator:
            arrays = migrate_optax_state(arrays, prefix, expected)
    for name, array in arrays.items():
        if _VERSION_FIELD in name:
            checkpoint.raise_if_newer_format(int(np.max(array)))
    return checkpoint.fill_template(template, arrays)
