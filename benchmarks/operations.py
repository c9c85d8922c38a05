"""Times single operations, forward and backward, against other libraries in one process."""

import argparse
import importlib
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from measuring import Workload, format_duration, measure_limits, measure_median_seconds

from shardgraph.kernels import edge_attention, pair_feed_forward
from shardgraph.kernels.pairwise.api import select_pair_layer
from shardgraph.kernels.pairwise.layer import GatedUpdate
from shardgraph.kernels.pairwise.spec import PairwiseSpec
from shardgraph.parallel import fwl2

HEADER = """\
| operation | Shardgraph | peers | ratio to the best | of arithmetic | of bandwidth |
| --- | --- | --- | --- | --- | --- |"""
SHARDGRAPH = "Shardgraph"

type Run = Callable[[], Any]


def make_vjp_run(function: Callable[..., jax.Array], *arguments: Any) -> Run:
    """Returns a call of `function` and its VJP. The result is the cotangent, so XLA cannot skip the forward pass."""

    @jax.jit
    def compute_vjp(*arguments: Any) -> Any:
        result, vjp_fn = jax.vjp(function, *arguments)
        return result, *vjp_fn(result)

    return partial(compute_vjp, *arguments)


def compare_runs(name: str, runs: dict[str, Run], workload: Workload, precision: str, call_count: int = 1) -> None:
    """Times `runs` and prints a table row. A peer that is missing or rejects the sizes is listed with its error."""
    failures = []
    for peer in [peer for peer in runs if peer != SHARDGRAPH]:
        try:
            jax.block_until_ready(runs[peer]())
        except Exception as error:  # Each library raises different types.
            failures.append(f"{peer}: {type(error).__name__}")
            print(f"{peer}: {error}"[:500], file=sys.stderr)
            del runs[peer]
    queued = {peer: partial(_call_repeatedly, run, call_count) for peer, run in runs.items()}
    seconds = {peer: total / call_count for peer, total in measure_median_seconds(queued, round_count=5).items()}
    shardgraph_seconds = seconds.pop(SHARDGRAPH)
    peers = ", ".join(
        [*(f"{peer} {format_duration(peer_seconds)}" for peer, peer_seconds in seconds.items()), *failures]
    )
    ratio = f"{min(seconds.values()) / shardgraph_seconds:.1f}×" if seconds else ""
    utilization = workload.format_utilization(shardgraph_seconds, precision)
    print(f"| {name} | {format_duration(shardgraph_seconds)} | {peers} | {ratio} | {utilization} |", flush=True)


def _call_repeatedly(run: Run, call_count: int) -> Any:
    for _ in range(call_count - 1):
        run()
    return run()


def import_hamiltonzero_ring() -> Callable[..., jax.Array]:
    """Returns HamiltonZero's ring product. The package pins another JAX, so only this module of it is imported."""
    if not (spec := find_spec("hamiltonzero")):
        sys.exit("Install the peer: pip install --no-deps hamiltonzero==0.1.1")
    for name, subdirectory in (("hamiltonzero", ""), ("hamiltonzero.evaluation", "evaluation")):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(Path(spec.origin).parent / subdirectory)]
    # Its attention, which the ring does not use, needs Pallas's Triton backend. JAX 0.12 has none.
    sys.modules["hamiltonzero.evaluation.pallas_mha"] = Mock()
    return importlib.import_module("hamiltonzero.evaluation.sequence_parallel").ring_learned_fwl2_local


def compare_product(ring: Callable[..., jax.Array], node_count: int, channel_count: int) -> None:
    """Compares `fwl2`, whose operands have the channels first, with `ring`, whose operands have them last."""
    mesh = Mesh(np.array(jax.devices())[None], ("data", "pair"))
    operands = list(
        np.random.default_rng(0).standard_normal((2, 1, channel_count, node_count, node_count), np.float32)
        / node_count**0.5
    )
    channels_first = jax.device_put(operands, NamedSharding(mesh, P("data", None, "pair")))
    channels_last = jax.device_put([np.moveaxis(x[0], 0, -1) for x in operands], NamedSharding(mesh, P("pair")))
    local_ring = partial(ring, axis_name="pair", axis_size=mesh.size)
    sharded_ring = jax.shard_map(local_ring, mesh=mesh, in_specs=P("pair"), out_specs=P("pair"), check_vma=False)
    runs = {
        SHARDGRAPH: make_vjp_run(partial(fwl2, mesh=mesh), *channels_first),
        "HamiltonZero": make_vjp_run(sharded_ring, *channels_last),
    }
    for actual, expected in zip(*(run() for run in runs.values()), strict=True):
        np.testing.assert_allclose(np.moveaxis(np.asarray(actual)[0], 0, -1), expected, atol=1e-4)
    workload = Workload(3 * 2 * channel_count * node_count**3, 9 * 4 * channel_count * node_count**2)
    compare_runs(
        f"`fwl2`, N = {node_count:,}, {channel_count} channels, {mesh.size} devices", runs, workload, "float32"
    )


def sample_normal(*shapes: tuple[int, ...]) -> list[jax.Array]:
    return [jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) for seed, shape in enumerate(shapes)]


def compare_attention(node_count: int, head_count: int, head_size: int) -> None:
    *vectors, bias = sample_normal(
        *[(1, head_count, node_count, head_size)] * 3, (1, head_count, node_count, node_count)
    )
    by_node = [x.swapaxes(1, 2) for x in vectors]
    runs = {
        SHARDGRAPH: make_vjp_run(edge_attention, *vectors, bias),
        "XLA": make_vjp_run(partial(jax.nn.dot_product_attention, implementation="xla"), *by_node, bias),
        "cuDNN": make_vjp_run(partial(jax.nn.dot_product_attention, implementation="cudnn"), *by_node, bias),
        "tokamax": make_vjp_run(
            lambda *x: importlib.import_module("tokamax").dot_product_attention(*x), *by_node, bias
        ),
    }
    workload = Workload(3 * 4 * head_count * node_count**2 * head_size, 3 * bias.nbytes)
    compare_runs(
        f"`edge_attention`, N = {node_count:,}, {head_count} heads of {head_size}",
        runs,
        workload,
        "bfloat16",
        call_count=20,
    )


def compare_update(node_count: int, channel_count: int) -> None:
    """Compares the complete triangle multiplicative update. The peers use LayerNorm and have the channels last."""
    z, kernels, scale = sample_normal(
        (channel_count, node_count, node_count), (6, channel_count, channel_count), (channel_count,)
    )
    channels_last = jnp.moveaxis(z, 0, -1)
    mask = jnp.ones((node_count, node_count), bool)

    def run_shardgraph(z: Any, w: Any, implementation: str = "auto") -> Any:
        spec = PairwiseSpec(channel_count, z.dtype, 1, node_count, node_count, has_prologue=True, has_update=True)
        layer = select_pair_layer(implementation, spec)
        valid_shape = jnp.full((1, 2), node_count)
        zeros = jnp.zeros((1, node_count, channel_count), z.dtype)
        z, a, b = layer.run_prologue(z[:, None], zeros, zeros, jnp.hstack(w[:4]), valid_shape)
        return layer.run_epilogue(z, GatedUpdate(a @ b, *w[4:]), None, None, valid_shape).z[:, 0]

    def run_tokamax(z: Any, w: Any) -> Any:
        inputs = w[:2].swapaxes(0, 1), w[2:4].swapaxes(0, 1)
        apply_update = importlib.import_module("tokamax").triangle_multiplication
        return z + apply_update(z, mask, *inputs, *w[4:], *[scale] * 4, "outgoing")

    def run_cuequivariance(z: Any, w: Any) -> Any:
        params = {"p_in": jnp.vstack(w[:2]), "g_in": jnp.vstack(w[2:4]), "p_out": w[4], "g_out": w[5]}
        apply_update = importlib.import_module("cuequivariance_jax").triangle_multiplicative_update
        return z + apply_update(z, mask=mask, **{f"{name}_weight": kernel for name, kernel in params.items()})

    runs = {
        SHARDGRAPH: make_vjp_run(run_shardgraph, z, kernels),
        "XLA": make_vjp_run(partial(run_shardgraph, implementation="xla"), z, kernels),
        "tokamax": make_vjp_run(run_tokamax, channels_last, kernels),
        "cuEquivariance": make_vjp_run(run_cuequivariance, channels_last, kernels),
    }
    workload = Workload(3 * 2 * z.size * (6 * channel_count + node_count), 3 * 9 * z.nbytes)
    compare_runs(
        f"2-FWL update, N = {node_count:,}, {channel_count} channels", runs, workload, "bfloat16", call_count=5
    )


def compare_feed_forward(node_count: int, channel_count: int) -> None:
    arrays = sample_normal(
        (channel_count, node_count, node_count),
        *[(channel_count, 2 * channel_count)] * 2,
        (2 * channel_count, channel_count),
    )
    backends = {SHARDGRAPH: "auto", "XLA": "xla"}
    runs = {
        name: make_vjp_run(partial(pair_feed_forward, implementation=backend), *arrays)
        for name, backend in backends.items()
    }
    workload = Workload(3 * 2 * arrays[0].size * 6 * channel_count, 5 * arrays[0].nbytes)
    compare_runs(f"pair SwiGLU, N = {node_count:,}, {channel_count} channels", runs, workload, "bfloat16", call_count=5)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suite", choices=["product", "kernels"], help="on 8 simulated devices, or on one accelerator")
parser.add_argument("node_counts", type=int, nargs="+", metavar="N", help="the graph sizes")
options = parser.parse_args()
# The limits are cached, and must be measured before this process allocates the GPU's memory.
measure_limits("float32" if options.suite == "product" else "bfloat16")
print(HEADER)
if options.suite == "product":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    peer = import_hamiltonzero_ring()
    for node_count in options.node_counts:
        compare_product(peer, node_count, channel_count=32)
else:
    for node_count in options.node_counts:
        compare_attention(node_count, head_count=4, head_size=16)
        compare_update(node_count, channel_count=32)
        compare_feed_forward(node_count, channel_count=32)
