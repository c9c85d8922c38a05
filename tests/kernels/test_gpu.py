"""The H100 kernels without an H100: interpreted with race detection, and compiled."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import NamedSharding, use_abstract_mesh
from jax.sharding import PartitionSpec as P

from shardgraph.graphs.batching import Batch
from shardgraph.kernels import mosaic_gpu
from shardgraph.kernels.attention.api import ATTENTION
from shardgraph.kernels.attention.spec import AttentionSpec
from shardgraph.kernels.pairwise.api import PAIR_LAYER
from shardgraph.kernels.pairwise.spec import PairwiseSpec
from shardgraph.kernels.verification import jit_with_gradients, verify_kernel
from shardgraph.models import GraphTransformer, ModelConfig, Signature
from shardgraph.parallel import Rows
from shardgraph.parallel.abstract_mesh import make_compile_only_mesh
from shardgraph.parallel.machine import parse_target

BFLOAT16 = jnp.dtype("bfloat16")


def make_layer_spec(channels, graphs, nodes, has_dropout=True):
    return PairwiseSpec(channels, BFLOAT16, graphs, nodes, nodes, True, True, has_dropout, 2 * channels, heads=4)


def make_case(operation, spec, *marks):
    return pytest.param(operation, spec, id=f"{operation.name}-{next(iter(vars(spec).values()))}", marks=marks)


@pytest.mark.parametrize(
    ("operation", "spec"),
    [
        # Two key splits, and more steps than a pipeline has stages.
        make_case(ATTENTION, AttentionSpec(1, 1, 16, BFLOAT16, 200, 1000), pytest.mark.slow),
        make_case(PAIR_LAYER, make_layer_spec(16, 1, 6)),
        # Gradients in registers, and then in global memory with streamed parameters.
        *(make_case(PAIR_LAYER, make_layer_spec(channels, 2, 8), pytest.mark.slow) for channels in (32, 64)),
    ],
)
def test_gpu_kernels_have_no_races_or_uninitialized_reads(operation, spec, monkeypatch):
    # The interpreter creates a race detection state for each kernel, so the test records them all.
    race_states = []
    create_state = gpu_callbacks.GPURaceDetectionState

    def record_state(**arguments):
        race_states.append(create_state(**arguments))
        return race_states[-1]

    monkeypatch.setattr(gpu_callbacks, "GPURaceDetectionState", record_state)
    monkeypatch.setattr(mosaic_gpu, "MULTIPROCESSOR_COUNT", 1)  # So that each block takes several tiles.
    kernel = partial(
        operation.load_kernel(operation.backends[-1]).run, interpret=plgpu.InterpretGPUParams(detect_races=True)
    )
    assert verify_kernel(kernel, operation.reference, operation.make_samples(spec)) is None
    assert len(race_states) >= 2
    assert not any(state.races_found for state in race_states)


def compile_for_h100(function, *arguments):
    mesh = make_compile_only_mesh(parse_target("h100-1"), 1, 1)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, P())), arguments
    )
    with use_abstract_mesh(mesh.abstract_mesh):
        return function.lower(*shapes).compile()


@pytest.mark.h100
@pytest.mark.parametrize(
    ("operation", "spec"),
    [
        *(make_case(ATTENTION, AttentionSpec(size // 4, 2, size, BFLOAT16, 256, 2048)) for size in (16, 32, 64)),
        make_case(ATTENTION, AttentionSpec(2, 2, 12, BFLOAT16, 37, 37, batch=64)),
        *(make_case(PAIR_LAYER, make_layer_spec(channels, 1, 256)) for channels in (16, 32, 64, 128)),
        *(make_case(PAIR_LAYER, make_layer_spec(channels, 32, 40, has_dropout=False)) for channels in (24, 48)),
    ],
)
def test_kernels_compile_with_no_spills(operation, spec, monkeypatch, tmp_path):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    kernel = partial(operation.load_kernel(operation.backends[-1]).run, interpret=False)
    for sample in operation.make_samples(spec):
        compile_for_h100(jit_with_gradients(kernel), sample.differentiable, sample.fixed)
    logs = [path.read_text() for path in tmp_path.glob("*.ptxas")]
    assert len(logs) >= 2
    assert {count for log in logs for count in re.findall(r"(\d+) bytes spill", log)} == {"0"}


@pytest.mark.h100
@pytest.mark.parametrize("width", [32, 64])
def test_fused_block_needs_at_most_half_of_xla_temporary_memory(width, record_property):
    def measure_temporary_bytes(backend):
        """Returns the temporary memory of one block, forward and backward, without chunking or rematerialization."""
        config = ModelConfig(1, 4 * width, width, attention=backend, chains=backend, remat="none")
        model = jax.eval_shape(lambda: GraphTransformer(config, Signature(1), rngs=nnx.Rngs(0), dtype=BFLOAT16))
        nodes, edges, count = (jnp.zeros(shape, int) for shape in ((1, 1024, 0), (1, 4096, 0), (1,)))
        edge_index = jnp.zeros((1, 4096), int)
        batch = Batch(nodes, 1.0 * nodes, edge_index, edge_index, edges, 1.0 * edges, count, count, count)
        rows = Rows(machine=parse_target("h100-1"))
        step = jax.jit(jax.grad(lambda model, batch: model(batch, rows=rows).sum()))
        return compile_for_h100(step, model, batch).memory_analysis().temp_size_in_bytes

    ratio = measure_temporary_bytes("pallas_gpu") / measure_temporary_bytes("xla")
    record_property("fused over plain", ratio)
    assert ratio <= 0.5
