"""Turn the `jax.Ref`s that a function closes over into arrays, by reading them once."""

from typing import Any

import jax
from jax.extend.core import Jaxpr


def snapshot_refs(jaxpr: Jaxpr) -> Jaxpr:
    """Return an equivalent of `jaxpr` whose constants are the current values of its refs.

    Raises:
        TypeError: If `jaxpr` writes to a ref that it closes over.
    """
    is_ref = [isinstance(var.aval, jax.ref.AbstractRef) for var in jaxpr.constvars]
    if not any(is_ref):
        return jaxpr
    # JAX does not export the classes of these effects.
    if any(type(effect).__name__ in ("WriteEffect", "AccumEffect") for effect in jaxpr.effects):
        raise TypeError(
            "fun writes to a jax.Ref, but the solver needs a function without side effects. Return "
            "the new value as aux with has_aux=True, and write result.aux to the ref afterward."
        )
    values = [c[...] if flag else c for c, flag in zip(jaxpr.consts, is_ref, strict=True)]

    def evaluate(*inputs: Any) -> list[Any]:
        constants = [jax.new_ref(v) if flag else v for v, flag in zip(values, is_ref, strict=True)]
        return jax.core.eval_jaxpr(jaxpr, constants, *inputs)

    return jax.make_jaxpr(evaluate)(*(var.aval for var in jaxpr.invars))
