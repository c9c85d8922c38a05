"""Compares plans with the compiler. `make test-h100` runs the H100 cases, which need the CUDA compiler but no GPU."""

import math
import re
from functools import cache
from types import SimpleNamespace

import jax
import pytest
from jax.sharding import use_abstract_mesh

from shardgraph.kernels import dispatch
from shardgraph.parallel.abstract_mesh import make_abstract_mesh
from shardgraph.parallel.machine import parse_target
from shardgraph.train import read_config
from shardgraph.train.diagnostics.aot import CompiledStep, compile_step, lower_step
from shardgraph.train.planning import Plan, select_plan
from shardgraph.train.planning.devices import select_kernels
from shardgraph.train.training.setup import TrainingSetup

GIB = 2**30
h100 = pytest.mark.h100
SMALL_MODEL = "layers=6 node_width=64 pair_width=32 heads=4"
FLOAT32 = "train.precision=float32"
NARROW_MODEL = f"layers=3 pair_width=8 node_width=32 heads=2 remat=blocks {FLOAT32}"


@cache
def make_plan(target, node_count=None, options="", graph_count=1) -> tuple[TrainingSetup, Plan]:
    """Plans the pod preset with `options`, a string of overrides whose default section is `model`."""
    overrides = ["--data.path=example:triangles-1024", "--model.remat=auto"] if node_count else []
    overrides.append(f"--train.batch_size={graph_count}")
    overrides += [f"--{option}" if "." in option else f"--model.{option}" for option in options.split()]
    setup = TrainingSetup.from_config(read_config("pod", overrides))
    workload = setup.workload.resize_graphs(node_count, graph_count) if node_count else setup.workload
    return setup, select_plan(setup.config, workload, parse_target(target))


@cache
def measure_peak_bytes(target, node_count, options, graph_count):
    """Returns the compiler's peak memory. Tests with equal arguments share one compilation."""
    return compile_step(*make_plan(target, node_count, options, graph_count)).peak_bytes


def assert_pairs_are_sharded(plan: Plan, compiled: CompiledStep):
    """Asserts that gathers and reductions are node-sized, and that no device holds an unsharded N × N matrix."""
    shard = plan.largest_shard
    model = plan.config.model
    node_count = shard.shape.nodes
    max_bytes = 4 * max(node_count * (model.pair_width + 2 * model.node_width), shard.workload.parameter_count + 2)
    assert max_bytes < node_count**2
    result_sizes = [
        collective.result_bytes
        for collective in compiled.collectives
        if collective.opcode not in ("all-to-all", "collective-permute")
    ]
    assert 0 < max(result_sizes) <= max_bytes
    shapes = {tuple(map(int, sizes.split(","))) for sizes in re.findall(r"\w\[(\d[\d,]*)\]", compiled.gradient_hlo)}
    # With more devices than channels, the matrices are sharded even after the all-to-all.
    assert shard.pair_axis_size > model.pair_width
    assert not [shape for shape in shapes if shape.count(node_count) > 1]
    assert max(map(math.prod, shapes)) <= model.layers * model.pair_width * shard.row_count * node_count


def test_no_pair_sized_data_is_replicated_or_gathered():
    setup, plan = make_plan("cpu-16", 2048, NARROW_MODEL)
    assert_pairs_are_sharded(plan, compile_step(setup, plan))


def test_sharding_assertion_detects_a_gathered_pair_tensor(monkeypatch):
    monkeypatch.setattr("shardgraph.parallel.Rows.matmul", lambda rows, a, b: a @ rows.gather(b, axis=b.ndim - 2))
    setup, plan = make_plan("cpu-16", 2048, NARROW_MODEL)
    with pytest.raises(AssertionError):
        assert_pairs_are_sharded(plan, compile_step(setup, plan))


def test_pod_lowers_for_a_v5e_256_with_fused_kernels_and_no_relayout_between_them():
    setup, plan = make_plan("v5e-256")
    text = lower_step(setup, plan)[0].as_text()
    assert all(name in text for name in ("all_to_all", "collective_permute", "pair_epilogue_backward"))
    pair_shape = f"tensor<64x1x{plan.largest_shard.row_count}x32768xbf16>"
    operand_counts = [line.count(pair_shape) for line in text.splitlines() if "tpu_custom_call" in line]
    assert sum(count >= 3 for count in operand_counts) >= 4
    relayouts = [
        line for line in text.splitlines() if re.search(r"stablehlo\.(transpose|pad) ", line) and pair_shape in line
    ]
    assert not relayouts


def test_auto_selects_both_tpu_kernels_for_the_pod(monkeypatch):
    """Simulates an attached v5e, on which each kernel matches XLA and is faster."""
    _, plan = make_plan("v5e-256")
    monkeypatch.setattr(dispatch, "_verify", lambda *_: None)
    monkeypatch.setattr(dispatch, "_get_runtime", lambda operation, name, spec: 2.0 if name == "xla" else 1.0)
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(device_kind="TPU v5 lite")])
    with use_abstract_mesh(make_abstract_mesh(plan.cluster, 1, 256)):
        choices = select_kernels(plan)
    assert {key: choice.implementation for key, (choice,) in choices.items()} == dict.fromkeys(choices, "pallas_tpu")


@h100
def test_pod_compiles_for_256_h100s_in_14_gib(record_property):
    setup, plan = make_plan("h100-256")
    compiled = compile_step(setup, plan)
    record_property("GiB", compiled.peak_bytes / GIB)
    assert "mosaic_gpu" in compiled.gradient_hlo
    assert compiled.peak_bytes <= 14 * GIB
    assert compiled.sent_bytes == pytest.approx(plan.estimate.sent_bytes, rel=0.02)
    assert_pairs_are_sharded(plan, compiled)


@h100
@pytest.mark.parametrize(("node_count", "max_pass_count"), [(1024, 36), (4096, 42)])
def test_h100_step_makes_few_passes_over_the_pair_state(node_count, max_pass_count):
    setup, plan = make_plan("h100-1", node_count, SMALL_MODEL)
    layer_bytes = compile_step(setup, plan).kernels.moved_bytes / 6
    # The kernels and the products alone need 26.
    assert 26 <= layer_bytes / (node_count**2 * 32 * 2) <= max_pass_count
    planned_bytes = plan.estimate.memory_seconds * plan.cluster.device_spec.memory_bandwidth / 6
    assert planned_bytes == pytest.approx(layer_bytes, rel=0.15)


@h100
def test_h100_step_of_32_molecules_is_few_kernels_in_one_cuda_graph(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "shardgraph.train.diagnostics.aot.get_compiler_options", lambda _: {"xla_dump_to": str(tmp_path)}
    )
    kernels = compile_step(*make_plan("h100-1", 37, SMALL_MODEL, graph_count=32)).kernels
    assert 6 * 7 <= kernels.launch_count <= 800
    (thunks,) = tmp_path.glob("*jit_call_with_rows.thunk_sequence_after_thunk_passes.txt")
    assert re.findall(r"^\d+: (\w+)", thunks.read_text(), re.MULTILINE) == ["kCommandBuffer"]


@h100
def test_memory_falls_as_devices_are_added():
    # The test of the plan's accuracy reuses the step for 8 devices.
    peak_on_8, peak_on_32 = (measure_peak_bytes(f"h100-{count}", 8192, "remat=pairs", 1) for count in (8, 32))
    assert peak_on_8 >= 3.5 * peak_on_32


# Of these, only the h100-64 case was used to fit the memory model.
@pytest.mark.parametrize(
    ("target", "node_count", "options", "graph_count"),
    [
        pytest.param("h100-1", 700, "layers=5 pair_width=24 node_width=96 heads=6", 1, marks=h100),
        pytest.param("h100-1", 3000, f"layers=6 pair_width=16 node_width=64 heads=4 {FLOAT32}", 1, marks=h100),
        pytest.param("h100-4", 5000, "layers=5 pair_width=48 node_width=192 heads=6", 1, marks=h100),
        pytest.param("h100-8", 60, "layers=9 pair_width=32 node_width=128", 1024, marks=h100),
        pytest.param("h100-8", 8192, "remat=pairs", 1, marks=h100),
        pytest.param("h100-16", 6000, "layers=16 pair_width=96 node_width=384", 2, marks=h100),
        pytest.param("h100-40", 15100, "layers=11 pair_width=80 node_width=160 heads=5", 1, marks=h100),
        pytest.param("h100-24", 12000, f"layers=7 pair_width=40 {FLOAT32}", 1, marks=h100),
        pytest.param("h100-32", 10000, "pair_width=32 mesh.schedule=ring remat=blocks", 1, marks=h100),
        pytest.param("h100-64", 50000, "layers=5 pair_width=12 node_width=48 heads=3", 1, marks=h100),
        pytest.param("h100-512", 65536, "layers=14", 1, marks=h100),
        ("cpu-1", 900, f"layers=5 pair_width=12 node_width=48 heads=3 remat=blocks {FLOAT32}", 1),
        pytest.param(
            "cpu-6",
            1500,
            f"layers=7 pair_width=24 node_width=64 heads=4 remat=pairs {FLOAT32}",
            1,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_planned_memory_is_within_15_percent_of_the_compiler(target, node_count, options, graph_count, record_property):
    _, plan = make_plan(target, node_count, options, graph_count)
    ratio = plan.peak_bytes / measure_peak_bytes(target, node_count, options, graph_count)
    record_property("planned / compiled", ratio)
    assert 0.85 <= ratio <= 1.15
