"""Tests the plans of models with custom classes or ablations."""

from dataclasses import replace

import jax.numpy as jnp
import pytest
from flax import nnx

from shardgraph.common.class_spec import ClassSpec
from shardgraph.common.errors import InputError
from shardgraph.parallel.machine import parse_target
from shardgraph.train.diagnostics.aot import compile_step
from shardgraph.train.planning import MemoryLimitError, check_memory_limit, select_plan
from shardgraph.train.planning.invariance import find_sharding_error, warn_if_padding_dependent
from shardgraph.train.planning.planner import estimate_plan
from shardgraph.train.training.setup import TrainingSetup


class LocalSumBlock(nnx.Module):
    """Sums only this device's rows, in a branch that starts at zero. No shape reveals the error."""

    def __init__(self, config, *, rngs):
        self.gain = nnx.Param(jnp.zeros(()))

    def sum_nodes(self, x, context):
        return x.sum(1)

    def __call__(self, x, z, context):
        return x + self.gain[...] * self.sum_nodes(x, context)[:, None], z


class GlobalSumBlock(LocalSumBlock):
    def sum_nodes(self, x, context):
        return context.sum_nodes(x)

    def __call__(self, x, z, context):
        return super().__call__(x, context.multiply_pairs(z, z) / 10, context)


class UnmaskedMeanBlock(LocalSumBlock):
    def sum_nodes(self, x, context):
        return context.gather(x).mean(1)


class ZeroDivisionBlock(LocalSumBlock):
    def sum_nodes(self, x, context):
        return context.sum_nodes(x) / context.n_node[:, None]


class CubicBlock(LocalSumBlock):
    def __call__(self, x, z, context):
        triples = jnp.tanh(self.gain[...] * z[..., None] * z[:, :, None])
        z = jnp.einsum("cgikj,cgikl->cgij", triples, triples)
        return x + z.sum((0, 3))[..., None], z


class ColumnSumEncoding:
    channel_count = 1

    def __call__(self, structure, dtype):
        return jnp.broadcast_to(structure.adjacency.sum(1, keepdims=True), structure.adjacency.shape)[None]


class LocalSumHead(nnx.Module):
    def __init__(self, config, signature, *, rngs):
        pass

    def __call__(self, x, z, context):
        return x.sum(1)[:, :1]


@pytest.fixture
def create_setup(make_tiny_config, tmp_path):
    def create_from_classes(*overrides, **classes):
        small_model = "--model.layers=1", "--model.random_walk_steps=0", "--model.shortest_path_hops=0"
        open_mesh = "--mesh.data=None", "--mesh.pair=None", "--model.chains=xla"
        config = make_tiny_config(tmp_path, *small_model, *open_mesh, *overrides)
        specs = {key: ClassSpec.from_value(value) for key, value in classes.items()}
        if "encodings" in specs:
            specs["encodings"] = (specs["encodings"],)
        return TrainingSetup.from_config(replace(config, model=replace(config.model, **specs)))

    return create_from_classes


def test_silently_wrong_block_is_never_sharded(create_setup):
    setup = create_setup(block=LocalSumBlock)
    config, workload, cluster = setup.config, setup.workload.resize_graphs(4096, 1), parse_target("v5e-4")
    assert estimate_plan(config, workload, cluster).config.mesh.pair == 4
    assert select_plan(config, workload, cluster).config.mesh.pair == 1
    with pytest.raises(InputError, match=r"cannot be sharded.*LocalSumBlock\) computes a different result"):
        select_plan(replace(config, mesh=replace(config.mesh, pair=2)), workload, cluster)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "expected_label"),
    [({"encodings": ColumnSumEncoding}, "model.encodings[0]"), ({"head": LocalSumHead}, "model.head")],
)
def test_sharding_error_names_the_class(create_setup, classes, expected_label):
    assert expected_label in find_sharding_error(create_setup(block=GlobalSumBlock, **classes).workload)


@pytest.mark.slow
@pytest.mark.parametrize(("block", "warning_count"), [(GlobalSumBlock, 0), (UnmaskedMeanBlock, 1)])
def test_dependence_on_padding_logs_one_warning(create_setup, capsys, block, warning_count):
    workload = create_setup(block=block).workload
    assert find_sharding_error(workload) is None
    for _ in range(2):
        warn_if_padding_dependent(workload)
    assert capsys.readouterr().err.count("depends on its padding") == warning_count


@pytest.mark.slow
def test_nan_in_a_padding_graph_logs_a_warning(create_setup, capsys):
    warn_if_padding_dependent(create_setup(block=ZeroDivisionBlock).workload)
    assert "not finite" in capsys.readouterr().err


def test_inapplicable_estimate_does_not_reject_a_run(create_setup):
    setup = create_setup("--model.pair_update=none")
    plan = select_plan(setup.config, setup.workload.resize_graphs(50_000, 1), parse_target("v5e-1"))
    assert (plan.fits, plan.memory_source) == (False, "inapplicable")
    check_memory_limit(setup.config, plan)


@pytest.mark.slow
def test_compiler_finds_the_memory_of_a_cubic_block(create_setup):
    setup = create_setup("--mesh.memory_gib=0.25", block=CubicBlock)
    arguments = setup.config, setup.workload.resize_graphs(256, 1), parse_target("cpu-1")
    assert estimate_plan(*arguments).fits
    plan = select_plan(*arguments)
    assert plan.memory_source == "compiler"
    assert plan.peak_bytes > 4 * 4 * 256**3
    assert plan.peak_bytes == pytest.approx(compile_step(setup, plan).peak_bytes, rel=0.1)
    with pytest.raises(MemoryLimitError, match="cannot be sharded"):
        check_memory_limit(setup.config, plan)


@pytest.mark.slow
def test_ablation_runs_where_only_the_complete_model_exceeds_memory(create_setup):
    setup = create_setup("--model.pair_update=none", "--model.pair_feed_forward=false", "--model.remat=none")
    workload, cluster = setup.workload.resize_graphs(512, 1), replace(parse_target("cpu-1"), is_attached=True)
    config = replace(setup.config, mesh=replace(setup.config.mesh, data=1, pair=1))
    cluster = replace(cluster, memory_bytes=estimate_plan(config, workload, cluster).peak_bytes // 2)
    plan = select_plan(config, workload, cluster)
    assert (plan.fits, plan.memory_source) == (True, "compiler")
