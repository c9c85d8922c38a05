"""What the choice of a pair layer's backend depends on, and the inputs on which a kernel is verified."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from shardgraph.common.arithmetic import round_up_to_power_of_two
from shardgraph.kernels.verification import Sample

_MAX_BENCHMARK_NODES = 1024
_MAX_BENCHMARK_ELEMENTS = 2**25


@dataclass(frozen=True)
class PairwiseSpec:
    """The sizes, the dtype and the stages of one device's pair layer."""

    channels: int
    dtype: np.dtype
    graphs: int
    rows: int
    nodes: int
    has_prologue: bool = False
    has_update: bool = False
    has_dropout: bool = False
    hidden: int = 0
    """Hidden channels of the feed-forward stage, or 0 without one."""
    heads: int = 0
    """Channels of the readout's bias, or 0 without a readout."""


def make_benchmark_spec(spec: PairwiseSpec) -> PairwiseSpec:
    """Returns unsharded graphs with about as many pairs as `spec`, up to a limit. Similar specs share the result."""
    nodes = min(spec.nodes, _MAX_BENCHMARK_NODES)
    pair_count = min(spec.graphs * spec.rows * spec.nodes, _MAX_BENCHMARK_ELEMENTS // spec.channels)
    return replace(spec, graphs=round_up_to_power_of_two(pair_count // nodes**2), rows=nodes, nodes=nodes)


def make_samples(spec: PairwiseSpec) -> Iterator[Sample]:
    """Yields the arguments of `PairLayer.run_stages`. Every second graph has padding."""
    rng = np.random.default_rng(0)
    channels, pair_shape = spec.channels, (spec.graphs, spec.rows, spec.nodes)

    def sample_normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32).astype(spec.dtype)

    def sample_kernel(input_count: int, output_count: int) -> np.ndarray:
        return rng.standard_normal((input_count, output_count), np.float32) / np.float32(input_count**0.5)

    valid_shape = np.tile(np.array(pair_shape[1:], np.int32), (spec.graphs, 1))
    valid_shape[1::2] -= valid_shape[1::2] // 3
    inputs = {"z": sample_normal(channels, *pair_shape)}
    fixed: dict[str, np.ndarray] = {"valid_shape": valid_shape}
    if spec.has_prologue:
        inputs["row_term"] = sample_normal(spec.graphs, spec.rows, channels)
        inputs["column_term"] = sample_normal(spec.graphs, spec.nodes, channels)
        inputs["operand_kernels"] = sample_kernel(channels, 4 * channels)
    elif spec.has_update:
        inputs["product"] = sample_normal(channels, *pair_shape)
    if spec.has_update:
        inputs |= {name: sample_kernel(channels, channels) for name in ("update_gate", "update_output")}
    if spec.has_dropout:
        fixed["dropout_scale"] = (2 * (rng.random((spec.graphs, spec.rows, channels)) < 0.5)).astype(spec.dtype)
    if spec.hidden:
        inputs |= {name: sample_kernel(channels, spec.hidden) for name in ("gate", "value")}
        inputs["output"] = sample_kernel(spec.hidden, channels)
    if spec.heads:
        inputs["bias"] = sample_kernel(channels, spec.heads)
        fixed["masks"] = rng.random((2, *pair_shape)) < 0.1
    yield Sample(inputs, fixed)
