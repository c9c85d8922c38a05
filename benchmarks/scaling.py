"""Compiles for abstract H100s, and tabulates and plots the traffic and the memory. It needs `compile-h100`."""

import argparse

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from matplotlib.figure import Figure

from shardgraph.parallel import fwl2
from shardgraph.parallel.abstract_mesh import make_compile_only_mesh
from shardgraph.parallel.hlo_collectives import count_sent_bytes
from shardgraph.parallel.machine import parse_target
from shardgraph.train import read_config
from shardgraph.train.diagnostics.aot import compile_step
from shardgraph.train.planning import select_plan
from shardgraph.train.training.setup import TrainingSetup

DEVICE_COUNTS = (4, 16, 64, 256)
GIB = 2**30


def compile_product(device_count: int, node_count: int = 8192, channel_count: int = 64) -> tuple[float, float]:
    """Returns the traffic and the scratch memory of a device in shards, forward and backward in float32."""
    mesh = make_compile_only_mesh(parse_target(f"h100-{device_count}"), 1, device_count)
    sharding = NamedSharding(mesh, P("data", None, "pair"))
    x = jax.ShapeDtypeStruct((1, channel_count, node_count, node_count), jnp.float32, sharding=sharding)

    def compute_vjp(a: jax.Array, b: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, ...]:
        result, vjp_fn = jax.vjp(lambda a, b: fwl2(a, b, mesh=mesh), a, b)
        return result, *vjp_fn(cotangent)

    compiled = jax.jit(compute_vjp).lower(x, x, x).compile()
    shard_bytes = 4 * x.size / device_count
    return count_sent_bytes(
        compiled.as_text()
    ) / shard_bytes, compiled.memory_analysis().temp_size_in_bytes / shard_bytes


def compile_training_step(setup: TrainingSetup, device_count: int) -> tuple[float, float]:
    """Returns the peak memory of a device in GiB, according to the compiler and to the planner."""
    plan = select_plan(setup.config, setup.workload, parse_target(f"h100-{device_count}"))
    return compile_step(setup, plan).peak_bytes / GIB, plan.peak_bytes / GIB


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("plot", help="the image to write")
options = parser.parse_args()

print("| devices | sent | plain ring | 2D ring | scratch |\n| --- | --- | --- | --- | --- |")
products = {device_count: compile_product(device_count) for device_count in DEVICE_COUNTS}
for device_count, (sent, scratch) in products.items():
    print(f"| {device_count} | {sent:.1f} | {2 * (device_count - 1)} | {6 * device_count**0.5:.0f} | {scratch:.1f} |")

print("\n| nodes | devices | compiled, GiB | plan, GiB |\n| --- | --- | --- | --- |")
peaks: dict[int, dict[int, float]] = {}
for node_count, device_counts in {16384: (16, 64, 256), 32768: (64, 256)}.items():
    setup = TrainingSetup.from_config(read_config("pod", [f"--data.path=example:triangles-{node_count}"]))
    for device_count in device_counts:
        compiled, planned = compile_training_step(setup, device_count)
        peaks.setdefault(node_count, {})[device_count] = compiled
        print(f"| {node_count:,} | {device_count} | {compiled:.1f} | {planned:.1f} |", flush=True)

figure = Figure(figsize=(9, 3.6), layout="constrained")
traffic, memory = figure.subplots(1, 2)
traffic.loglog(
    DEVICE_COUNTS,
    [2 * (device_count - 1) for device_count in DEVICE_COUNTS],
    "--",
    color="0.3",
    label="plain ring (formula)",
)
traffic.loglog(
    DEVICE_COUNTS,
    [6 * device_count**0.5 for device_count in DEVICE_COUNTS],
    ":",
    color="0.3",
    label="2D ring (formula)",
)
traffic.loglog(DEVICE_COUNTS, [sent for sent, _ in products.values()], "o-", label="Shardgraph (compiled)")
traffic.set(title="Traffic of one product, forward and backward", ylabel="shards sent by a device")
for node_count, peak_by_device_count in peaks.items():
    memory.loglog(
        list(peak_by_device_count), list(peak_by_device_count.values()), "o-", label=f"{node_count:,} nodes (compiled)"
    )
memory.set(title="Memory of the pod model's training step", ylabel="GiB on a device")
for axes, x_ticks, y_ticks in [
    (traffic, DEVICE_COUNTS, (4, 16, 64, 256)),
    (memory, DEVICE_COUNTS[1:], (2, 4, 8, 16, 32, 64)),
]:
    axes.minorticks_off()
    axes.set_xticks(x_ticks, x_ticks)
    axes.set_yticks(y_ticks, y_ticks)
    axes.set_xlabel("H100s")
    axes.legend(frameon=False)
figure.savefig(options.plot, dpi=110)
