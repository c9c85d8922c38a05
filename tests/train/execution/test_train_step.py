import re
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import optax
import pytest

from shardgraph.graphs.batching import pad_graphs
from shardgraph.models.encodings import ENCODINGS, encode_random_walk
from shardgraph.parallel.machine import parse_target
from shardgraph.train import fit
from shardgraph.train.diagnostics.aot import lower_step
from shardgraph.train.execution.optimizer import Muon
from shardgraph.train.planning import select_plan
from shardgraph.train.planning.devices import create_sharding_context, plan_for_attached_devices
from shardgraph.train.training.setup import TrainingSetup
from shardgraph.train.training.trainer import Trainer


@pytest.fixture(scope="module")
def single_device_run(make_tiny_config, tmp_path_factory):
    return fit(make_tiny_config(tmp_path_factory.mktemp("run"))).run_dir


@pytest.fixture(scope="module")
def assert_same_training(read_metric):
    def assert_same(actual_run, expected_run):
        np.testing.assert_allclose(read_metric(actual_run), read_metric(expected_run), atol=1e-3)
        # Clipping and the optimizer normalize the gradient, so the losses alone would not show a wrong scale.
        np.testing.assert_allclose(
            read_metric(actual_run, "gradient_norm"), read_metric(expected_run, "gradient_norm"), rtol=1e-3
        )

    return assert_same


@pytest.mark.parametrize(
    ("data", "pair", "attention"),
    [(2, 2, "xla"), (1, 4, "xla"), (1, 1, "pallas_tpu"), pytest.param(2, 3, "pallas_tpu", marks=pytest.mark.slow)],
)
def test_losses_and_gradient_norms_match_across_meshes_and_backends(
    make_tiny_config, assert_same_training, single_device_run, tmp_path, data, pair, attention
):
    mesh = [f"--mesh.data={data}", f"--mesh.pair={pair}", "--mesh.schedule=ring"]
    fit(make_tiny_config(tmp_path, *mesh, f"--model.attention={attention}", "--model.interpret=true"))
    assert_same_training(tmp_path, single_device_run)


@pytest.mark.slow
def test_chunked_training_matches_unsharded_on_every_schedule(
    make_tiny_config, assert_same_training, read_metric, tmp_path
):
    overrides = [
        *("--data.path=example:triangles-77", "--data.targets=[triangle_count]"),
        *("--model.pair_width=6", "--model.chains=xla"),
    ]
    unsharded_run = tmp_path / "unsharded"
    fit(make_tiny_config(unsharded_run, *overrides, "--model.remat=none"))
    for schedule in ("all_to_all", "hybrid"):
        sharded_run = tmp_path / schedule
        mesh = ["--mesh.pair=4", f"--mesh.schedule={schedule}"]
        fit(make_tiny_config(sharded_run, *overrides, *mesh, "--model.chunk_pairs=1"))
        assert_same_training(sharded_run, unsharded_run)
        np.testing.assert_allclose(
            read_metric(sharded_run, "val/rmse"), read_metric(unsharded_run, "val/rmse"), atol=1e-3
        )


def test_single_graph_is_encoded_once_for_all_splits(make_tiny_config, tmp_path, monkeypatch):
    calls = []

    def encode_and_count_calls(structure, steps, dtype):
        jax.debug.callback(lambda: calls.append(1))
        return encode_random_walk(structure, steps, dtype)

    monkeypatch.setitem(ENCODINGS, "random_walk_steps", encode_and_count_calls)
    overrides = ["--data.path=example:triangles-300", "--data.targets=[triangle_count]", "--train.steps=3"]
    fit(make_tiny_config(tmp_path, *overrides)).evaluate()
    assert len(calls) == 1


def start_trainer(config):
    setup = TrainingSetup.from_config(config)
    plan = plan_for_attached_devices(setup.config, setup.workload)
    model = setup.create_model(plan.config)
    trainer = Trainer(setup, plan, model, create_sharding_context(plan))
    trainer.start()
    return trainer, model, setup.training_graphs


@pytest.mark.parametrize("overrides", [["--train.microbatch_size=4"], ["--mesh.data=2", "--train.microbatch_size=3"]])
def test_loss_with_missing_labels_is_global_sum_over_global_count(make_tiny_config, tmp_path, overrides):
    table = tmp_path / "uneven.csv"
    rows = [f"{'C' * n}O,{n + 0.5 if n > 2 else ''},{n * n + 0.5 if n in (1, 2, 8) else ''}" for n in range(1, 9)]
    table.write_text("\n".join(["smiles,a,b", *rows]))
    data = [f"--data.path={table}", "--data.targets=[a,b]", "--data.split_fractions=[1,0,0]", "--model.dropout=0"]
    trainer, model, graphs = start_trainer(make_tiny_config(tmp_path, *data, *overrides))
    has_label = ~np.isnan(graphs.labels)
    standardized = (graphs.labels - np.nanmean(graphs.labels, 0)) / np.nanstd(graphs.labels, 0)

    def compute_full_batch_loss(params):
        outputs = model.bind_params(params)(pad_graphs(graphs, range(8)))
        return ((outputs[has_label] - standardized[has_label]) ** 2).mean()

    loss, gradients = jax.jit(jax.value_and_grad(compute_full_batch_loss))(jax.device_get(trainer.state.params))
    microbatches = trainer.load_microbatches(1)
    assert len(microbatches) == 2
    metrics = trainer.run_step(1, microbatches)
    norm = np.sqrt(sum((np.asarray(leaf) ** 2).sum() for leaf in jax.tree.leaves(gradients)))
    np.testing.assert_allclose(metrics[:2], (loss, norm), rtol=1e-4)


def test_step_without_labels_or_with_nan_leaves_state_unchanged(make_tiny_config, tmp_path):
    trainer, *_ = start_trainer(make_tiny_config(tmp_path))
    trainer.run_step(1, trainer.load_microbatches(1))
    before = jax.tree.map(np.array, trainer.state)
    for field, factor in [("label_weights", 0), ("targets", np.nan)]:
        invalid_microbatches = [
            (shape, microbatch._replace(**{field: getattr(microbatch, field) * factor}))
            for shape, microbatch in trainer.load_microbatches(2)
        ]
        trainer.run_step(2, invalid_microbatches)
        jax.tree.map(np.testing.assert_array_equal, jax.device_get(trainer.state), before)
    assert np.isfinite(trainer.run_step(2, trainer.load_microbatches(2)).loss)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_batched_muon_matches_optax_updates_and_state(platform):
    def sample_params(seed):
        normal = np.random.default_rng(seed).standard_normal
        blocks = {"a": {"b": (2, 4, 6), "c": (2, 6, 4)}, "d": (2, 4, 6), "e": (2, 4, 4), "f": (2, 9, 2)}
        blocks |= {"a": blocks["a"] | {"scale": (2, 4), "bias": (2, 3, 4)}, "b": (2,), "g": (2, 4, 3, 2)}
        shapes = {"blocks": blocks, "head": (4, 6)}
        return jax.tree.map(lambda shape: normal(shape, np.float32), shapes, is_leaf=lambda x: isinstance(x, tuple))

    def run_two_steps(optimizer):
        update = jax.jit(optimizer.update)
        return update(sample_params(2), update(sample_params(1), optimizer.init(params), params)[1], params)

    params = sample_params(0)
    matrix = optax.contrib.MuonDimensionNumbers(1, 2)
    block_axes = {"a": {"b": matrix, "c": matrix, "scale": None, "bias": None}, "b": None, "g": None}
    axes = {"blocks": block_axes | dict.fromkeys("def", matrix), "head": None}
    expected = run_two_steps(optax.contrib.muon(1.0, weight_decay=0.1, muon_weight_dimension_numbers=axes))
    expected[0]["blocks"]["g"] -= 0.1 * params["blocks"]["g"]  # The only kernel that is not a matrix.
    actual = run_two_steps(Muon(0.1, platform).create_optimizer(params))
    jax.tree.map(partial(np.testing.assert_allclose, atol=2e-5), actual, expected)


def test_ema_tracks_params(make_tiny_config, tmp_path):
    trainer, *_ = start_trainer(
        make_tiny_config(tmp_path, "--optim.average=0.2", "--optim.name=adamw", "--optim.lr=0.1")
    )

    def get_head_offset(params):
        return np.array(params["head"]["offset"])

    expected = get_head_offset(trainer.state.params)
    for step, decay in [(1, 0.1), (2, 2 / 11), (3, 0.2)]:
        trainer.run_step(step, trainer.load_microbatches(step))
        expected = decay * expected + (1 - decay) * get_head_offset(trainer.state.params)
    np.testing.assert_allclose(get_head_offset(trainer.state.inference_params), expected, rtol=1e-5)
    assert not np.allclose(expected, get_head_offset(trainer.state.params))


@pytest.mark.parametrize("target", ["v4-16", "v5e-8", "v5p-16", "v6e-8", "tpu7x-8"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_train_step_lowers_for_tpus(make_tiny_config, tmp_path, target, precision):
    overrides = ["--mesh.data=2", "--mesh.pair=4", "--model.pair_width=8", "--optim.average=0.99"]
    setup = TrainingSetup.from_config(make_tiny_config(tmp_path, *overrides, f"--train.precision={precision}"))
    # With this many edges, the encodings are computed by dense matmuls.
    workload = replace(setup.workload, n_node=np.full(2, 1000), n_edge=np.full(2, 80_000))
    plan = select_plan(setup.config, workload, parse_target(target))
    text = "".join(lowered.as_text() for lowered in lower_step(setup, plan))
    kernel_names = set(re.findall(r'kernel_name = "(\w+)"', text))
    assert {"pair_prologue", "pair_prologue_backward", "pair_epilogue", "pair_epilogue_backward"} < kernel_names
    assert "edge_attention_forward" in kernel_names
    assert "collective_permute" in text or "all_to_all" in text
    matmuls = re.findall(r"stablehlo.dot_general.*", text)
    float32_matmuls = [line for line in matmuls if "bf16" not in line]
    assert (len(float32_matmuls) == len(matmuls)) == (precision == "float32")
    assert all("HIGHEST" in line for line in float32_matmuls)
    # Only the encodings' matmuls have a single channel and a device's local rows.
    encoding_matmuls = [line for line in matmuls if "-> tensor<1x250x1000x" in line]
    assert encoding_matmuls
    assert set(encoding_matmuls) <= set(float32_matmuls)
