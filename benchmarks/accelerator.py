"""What one evaluation costs on a GPU, in counts that can be obtained without one.

Host synchronizations are counted by running the accelerator executor on the CPU. Kernels and memory
traffic are read from the program compiled for an H100, which needs the `cuda` extra but no GPU.
"""

import functools
import math
import re
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies

import lbfgs_jax as lj
import lbfgs_jax.optax
from benchmarks.emulation import count_synchronizations, use_accelerator_executor
from benchmarks.timing import print_table

H100_DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 84978434048 memory_bandwidth: 3352320000000
}
"""
LARGE_SIZE, DENSE_SIZE, BATCH_SHAPE = 10**6, 100, (10**4, 4)
CASES = {
    "L-BFGS": {"method": "lbfgs"},
    "L-BFGS, `gtol`": {"method": "lbfgs", "gtol": 1e-4},
    "L-BFGS, `gtol`, m = 30": {"method": lj.LBFGS(memory=30), "gtol": 1e-4},
    "BFGS": {"method": "bfgs"},
    "L-BFGS, bounds": {"method": "lbfgs", "bounds": (-0.8, 0.8)},
    "L-BFGS, L1": {"method": "lbfgs", "l1": 1e-2},
}


def compute_loss(x):
    """A pseudo-Huber loss on the errors x − targets, plus a penalty on their differences."""
    targets = jnp.sin(jnp.arange(x.size, dtype=x.dtype))
    return jnp.sum(jnp.sqrt(1 + (x - targets) ** 2)) + 30 * jnp.sum(jnp.diff(x - targets) ** 2)


class Instruction(NamedTuple):
    name: str
    element_count: int
    opcode: str
    operands: list[str]
    callees: list[str]


def parse_instruction(line):
    name, types, opcode, operands, attributes = re.match(
        r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)", line
    ).groups()
    shapes = re.findall(r"\[([\d,]*)\]", types)
    element_count = sum(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)
    callees = re.findall(r"(?:body|calls)=%([\w.-]+)", attributes)
    return Instruction(name, element_count, opcode, re.findall(r"%([\w.-]+)", operands), callees)


def compile_for_h100(function, shape):
    """Return the instructions of each computation by name, the entry computation last."""
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100_DESCRIPTION, topology="1x1x1"
    )
    sharding = jax.sharding.make_single_device_sharding(topology.devices[0])
    lowered = jax.jit(function).lower(jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding))
    text = lowered.compile({"xla_gpu_autotune_level": 0}).as_text()
    blocks = re.findall(r"(?ms)^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text)
    return {
        name: [parse_instruction(line) for line in body.splitlines() if " = " in line]
        for name, body in blocks
    }


def count_traffic(kernel, computations, element_counts):
    """Return the elements read and written. Of a sliced operand, only the slice counts."""
    traffic = kernel.element_count + sum(element_counts[name] for name in kernel.operands)
    fused = {i.name: i for callee in kernel.callees for i in computations[callee]}
    sliced_parameters = {}
    for instruction in fused.values():
        if instruction.opcode in ("dynamic-slice", "dynamic-update-slice"):
            source = fused[instruction.operands[0]]
            if source.opcode != "parameter":
                continue
            sliced_parameters[source.name] = source.element_count
            if instruction.opcode == "dynamic-slice":
                traffic += instruction.element_count
            else:
                traffic += fused[instruction.operands[1]].element_count - source.element_count
    return traffic - sum(sliced_parameters.values())


def measure_computation(computations, name):
    """Return the kernel count and the traffic of one computation, without its inner loops."""
    element_counts = {i.name: i.element_count for i in computations[name]}
    kernels = [i for i in computations[name] if i.opcode in ("fusion", "copy", "custom-call")]
    traffic = sum(count_traffic(kernel, computations, element_counts) for kernel in kernels)
    return np.array([len(kernels), traffic])


def measure_passes(solve, evaluate, shape):
    """Return (kernels, traffic) of a hot pass without the objective, and of an outer pass."""
    objective = compile_for_h100(evaluate, shape)
    computations = compile_for_h100(solve, shape)

    def get_loop_body(name):
        return next(i.callees[0] for i in computations[name] if i.opcode == "while")

    outer = get_loop_body(list(computations)[-1])
    hot_cost = measure_computation(computations, get_loop_body(outer))
    objective_cost = measure_computation(objective, list(objective)[-1])
    return hot_cost - objective_cost, measure_computation(computations, outer)


def run_steps(solver, state):
    while not state.done:
        state = solver.step(state)
    return state


def run_optax_updates(x, update_count=50):
    optimizer, evaluation_count = lbfgs_jax.optax.lbfgs(), 0
    state, evaluate = optimizer.init(x), jax.value_and_grad(compute_loss)
    for _ in range(update_count):
        value, grad = evaluate(x)
        step, state = optimizer.update(
            grad, state, x, value=value, grad=grad, value_fn=compute_loss
        )
        x, evaluation_count = x + step, evaluation_count + state.info.num_linesearch_steps
    return evaluation_count


def measure_case(solve, evaluate, shape, x0):
    """Average over a solve from `x0`, with the cost of each pass at `shape`.

    A batch counts the evaluations of its longest solve, and every pass in which a lane waits.
    """
    with count_synchronizations() as counts:
        evaluation_count = int(jax.jit(solve)(x0).nfev.max())
    hot, outer = measure_passes(lambda x: solve(x).x, evaluate, shape)
    hot_count = counts.pass_counts[1] if len(shape) > 1 else evaluation_count
    kernel_count, traffic = (hot * hot_count + outer * counts.pass_counts[0]) / evaluation_count
    size = math.prod(shape)
    return (
        evaluation_count,
        f"{counts.synchronization_count / evaluation_count:.2f}",
        f"{kernel_count:.0f} ({hot[0]})",
        f"{traffic / size:.0f}·n ({hot[1] / size:.0f}·n)",
    )


def generate_rows():
    rng, evaluate = np.random.default_rng(0), jax.value_and_grad(compute_loss)
    for name, options in CASES.items():
        is_dense = options["method"] == "bfgs"
        x0 = jnp.asarray(rng.uniform(-3, 3, DENSE_SIZE if is_dense else 5000))
        solve = functools.partial(lj.minimize, compute_loss, **options)
        yield name, *measure_case(solve, evaluate, x0.shape if is_dense else (LARGE_SIZE,), x0)
    x0s = jnp.asarray(rng.uniform(-3, 3, BATCH_SHAPE))
    for name, gtol in ("batch", None), ("batch, `gtol`", 1e-4):
        solve_batch = functools.partial(lj.minimize_batch, compute_loss, gtol=gtol)
        yield name, *measure_case(solve_batch, jax.vmap(evaluate), BATCH_SHAPE, x0s)


def run():
    x0 = np.random.default_rng(0).uniform(-3, 3, 5000).astype(np.float32)
    with (
        jax.enable_x64(False),
        use_accelerator_executor(),
        warnings.catch_warnings(action="ignore"),
    ):
        header = ["solve", "evaluations", "synchronizations", "kernels (hot)", "traffic (hot)"]
        print_table(header, generate_rows())
        solver = lj.Solver(compute_loss)
        with count_synchronizations() as counts:
            nfev = int(run_steps(solver, solver.init(x0)).nfev)
        step_ratio = counts.synchronization_count / nfev
        with count_synchronizations() as counts:
            nfev = int(run_optax_updates(jnp.asarray(x0)))
    yield "Synchronizations per evaluation through `step`", "at most 3", f"{step_ratio:.2f}"
    yield "The same through optax", "at most 3", f"{counts.synchronization_count / nfev:.2f}"
