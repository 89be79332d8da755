"""Convert the arrays of a format 1 checkpoint to format 2.

Format 1 differs in its field names, in its signature, and in the few values that are converted
below. Its convergence check has no counterpart, so a migrated solve starts a new one.
"""

import re
import zlib

import jax
import numpy as np

from lbfgs_jax.api.checkpoint import NamedArrays, read_signature
from lbfgs_jax.problem.layout import Layout
from lbfgs_jax.problem.state import compute_signature

# Each table maps a pattern for the start of a name to its replacement, and is applied in order.
_HESSIAN_NAMES = {
    r"((?:memory\.)?model)\.unit": r"\1.cast_scale",
    r"((?:memory\.)?model)\.start": r"\1.initial_diagonal",
    r"((?:memory\.)?model)\.matrix\.unexplored": r"\1.matrix.initial_transform",
    r"((?:memory\.)?model)\.matrix\.explored": r"\1.matrix.secant_term",
}
_SOLVER_NAMES = _HESSIAN_NAMES | {
    r"line\.search\.step": "line.search.trial_step",
    r"line\.search\.slope": "line.search.initial_slope",
    r"line\.search\.noise_limit": "line.search.max_noise",
    r"line\.search\.limit": "line.search.max_step_size",
    r"line\.search\.trials": "line.search.trial_count",
    r"line\.search\.repeats": "line.search.repeat_count",
    r"line\.search": "line.bracket",
    r"line\.bent": "line.hessian_direction",
    r"line\.length": "line.step_size",
    r"line\.unbounded": "line.is_unbounded",
    r"progress\.gained": "progress.total_decrease",
    r"progress\.record_value": "progress.best_value",
    r"progress\.record_descent": "progress.min_descent",
    r"progress\.idle": "progress.stalled_iteration_count",
    r"progress\.stalls": "progress.stall_count",
    r"progress\.stalled": "progress.is_stalled",
    r"trace\.fun": "trace.value",
    r"trace\.grad_norm": "trace.gradient_inf_norm",
    r"trace\.step": "trace.step_norm",
    "progress": "stall",
    "model": "hessian",
    "radius": "step_strategy",
    "held": "fixed_leaves",
    "(line|hessian|step_strategy|stall|counts|counts_at_refresh|status|trace)": r"iteration.\1",
}
_OPTAX_NAMES = _HESSIAN_NAMES | {
    r"memory\.model": "memory.hessian",
    r"memory\.bent": "memory.hessian_direction",
    r"searches\.gained": "searches.total_decrease",
    r"searches\.failures": "searches.failure_count",
    r"searches\.vouched": "searches.satisfies_curvature_condition",
    r"averaging\.steepness": "averaging.gradient_norm",
    r"pace\.misfit": "pace.secant_mismatch",
    r"pace\.stiffness": "pace.curvature_ratio",
    r"pace\.setbacks": "pace.ascent_count",
    r"pace\.reach": "pace.recent_step_norm",
    "memory": "secant",
    "searches": "search_history",
    "averaging": "gradient_average",
    "pace": "step_size_state",
}


def migrate_solver_state(arrays: NamedArrays, layout: Layout) -> NamedArrays:
    """Return the arrays of a saved `State` in the current format.

    `layout` supplies the variables for the new signature. The checksum of a variable that it
    lacks stays unchanged, so that validation reports the mismatch.
    """
    version, sign, *checksums = read_signature(arrays)
    if version != 1:
        return arrays
    arrays = {
        _rename(name, _SOLVER_NAMES): array
        for name, array in arrays.items()
        if not name.startswith("evidence.")
    }
    slope = np.asarray(arrays["iteration.line.slope"])
    # Format 1 did not record the method.
    arrays["method_code"] = np.zeros(slope.shape, np.int32)
    for name in ("iteration.stall.noise", "iteration.line.bracket.max_persistent_noise"):
        arrays[name] = np.zeros_like(slope)
    arrays.setdefault("iteration.line.bracket.max_step_size", np.full_like(slope, np.inf))
    if "iteration.trace.value" in arrays:  # It had the caller's sign.
        arrays["iteration.trace.value"] = sign * arrays["iteration.trace.value"]
    converted = dict(
        zip(_compute_checksums(layout), compute_signature(layout, sign)[2:], strict=True)
    )
    signature = np.array([2, sign, *(converted.get(c, c) for c in checksums)], np.int32)
    return arrays | {"signature": np.broadcast_to(signature, np.shape(arrays["signature"]))}


def migrate_optax_state(arrays: NamedArrays, prefix: str, template: NamedArrays) -> NamedArrays:
    """Convert the transformation state whose names start with `prefix`, if it has format 1.

    Format 1 had no version field, so that is taken from `template`.
    """
    version = {k: v for k, v in template.items() if k.startswith(f"{prefix}secant.format_version")}
    if version.keys() <= arrays.keys():
        return arrays

    def rename(name: str) -> str:
        is_inside = name.startswith(prefix)
        return prefix + _rename(name.removeprefix(prefix), _OPTAX_NAMES) if is_inside else name

    versions = {name: np.full(leaf.shape, 2, np.int32) for name, leaf in version.items()}
    return {rename(name): array for name, array in arrays.items()} | versions


def _rename(name: str, table: dict[str, str]) -> str:
    for pattern, replacement in table.items():
        name = re.sub(rf"^{pattern}\b", replacement, name)
    return name


def _compute_checksums(layout: Layout) -> list[int]:
    """Format 1 hashed this text. It must not follow changes to the wording of messages."""
    texts = (
        f"x{jax.tree_util.keystr(layout.get_key_path(v))}: {v.dtype}{list(v.shape)}"
        for v in layout.variables
    )
    return [zlib.crc32(text.encode()) >> 1 for text in texts]
