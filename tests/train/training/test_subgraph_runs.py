"""Tests runs on subgraphs, and the defaults that depend on the data."""

import csv

import jax
import networkx as nx
import numpy as np
import pytest
from commands import run_cli
from sklearn.metrics import roc_auc_score

from shardgraph.common.errors import InputError
from shardgraph.train import Callback, fit, load, read_config
from shardgraph.train.config import OptimConfig
from shardgraph.train.execution.optimizer import Hyperparameters, Optimizer
from shardgraph.train.report import write_report
from shardgraph.train.training.setup import TrainingSetup

TINY_MODEL = {"layers": 1, "node_width": 16, "pair_width": 4, "heads": 2, "chains": "xla"}


def write_tables(directory, node_count=800, seed=0, feature_count=4):
    """Writes a graph of two communities, whose nodes have a weak signal of theirs, and returns the labels."""
    rng = np.random.default_rng(seed)
    probabilities = np.array([[16, 0.5], [0.5, 16]]) / node_count
    graph = nx.stochastic_block_model([node_count // 2] * 2, probabilities, seed=seed)
    labels = np.arange(node_count) >= node_count // 2
    directory.mkdir()
    node_rows = "".join(f"n{node},{int(label)}\n" for node, label in enumerate(labels))
    (directory / "nodes.csv").write_text("node,label\n" + node_rows)
    edge_rows = "".join(f"n{first},n{second}\n" for first, second in graph.edges)
    (directory / "edges.csv").write_text("source,target\n" + edge_rows)
    features = rng.normal(size=(node_count, feature_count)) + 0.4 * labels[:, None]
    np.savetxt(directory / "features.csv", features, "%.3f", ",")
    return labels


@pytest.fixture(scope="module")
def graph_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("subgraphs") / "graph"
    write_tables(directory)
    return directory


def make_config(graph_directory, run_dir, **data):
    return {
        "data": {"path": str(graph_directory), "subgraph_nodes": 8, **data},
        "model": TINY_MODEL,
        "train": {"steps": 30, "batch_size": 16},
        "optim": {"lr": 0.02},
        "mesh": {"data": 1, "pair": 1},
        "log": {"every": 1},
        "run": {"dir": str(run_dir)},
    }


def test_defaults_yield_to_named_keys_and_to_a_sharded_pair_axis(graph_directory):
    def create_setup(*overrides, named_keys=()):
        config = read_config(None, [f"--data.path={graph_directory}", *overrides])
        return TrainingSetup.from_config(config, named_keys=named_keys).config

    config = create_setup()
    assert (config.data.subgraph_nodes, config.model.layers, config.model.attend_to) == (32, 2, "neighbors")
    assert config.train.steps and config.train.patience and config.model.input_dropout
    config = create_setup("--train.epochs=3", named_keys=["model.layers"])
    assert (config.model.layers, config.train.steps, config.train.patience) == (4, None, None)
    for override in ("--mesh.pair=2", "--data.subgraph_nodes=0"):
        config = create_setup(override)
        assert (config.data.subgraph_nodes, config.model) == (0, read_config().model)
    assert read_config("pod").data.subgraph_nodes == 0


def test_a_whole_graph_with_more_features_than_labels_is_regularized(tmp_path):
    write_tables(tmp_path / "graph", node_count=100, feature_count=320)
    config = TrainingSetup.from_config(read_config(None, [f"--data.path={tmp_path / 'graph'}"])).config
    assert (config.data.subgraph_nodes, config.model.input_dropout, config.optim.input_weight_decay) == (0, 0.89, 2)


def test_input_weight_decay_reaches_only_the_kernel_of_numerical_features():
    nodes = {"numbers": {"kernel": np.full((3, 2), 2.0)}, "table": np.ones((1, 2))}
    params = {"embedding": {"nodes": nodes}, "head": {"kernel": np.ones((2, 2))}}
    config = OptimConfig(name="adamw", input_weight_decay=3.0)
    optimizer = Optimizer(config, params, "cpu")
    gradients = jax.tree.map(np.zeros_like, params)
    hyperparameters = Hyperparameters.from_config(config, 1, 10)
    updates, _ = optimizer.compute_updates(gradients, optimizer.create_state(params), params, 0.0, hyperparameters)
    np.testing.assert_array_equal(updates["embedding"]["nodes"]["numbers"].pop("kernel"), np.full((3, 2), -6.0))
    assert not any(update.any() for update in jax.tree.leaves(updates))


def test_a_node_run_predicts_every_node_of_a_new_graph(graph_directory, tmp_path):
    model = fit(make_config(graph_directory, tmp_path / "run"))
    labels = write_tables(tmp_path / "new", node_count=600, seed=1)
    model.predict_file(tmp_path / "new", tmp_path / "predictions.csv")
    with (tmp_path / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["node"] for row in rows] == [f"n{node}" for node in range(600)]
    # A node's own features allow 0.71.
    assert roc_auc_score(labels, [float(row["pred_label"]) for row in rows]) > 0.95
    split = model.predict_split("test")
    np.testing.assert_allclose(model.predict(graph_directory), split.predictions, atol=1e-6)
    with pytest.raises(InputError, match="trained on subgraphs"):
        model.embed(graph_directory, "pair")


class Interrupt(Callback):
    def after_step(self, step, state):
        if step == 17:
            raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.parametrize("data", [{}, {"task": "link", "hidden_edges": 0.03}])
def test_resume_and_two_processes_give_the_same_losses(graph_directory, tmp_path, read_metric, data):
    config = make_config(graph_directory, tmp_path / "whole", **data) | {"checkpoint": {"every": 5}}
    model = fit(config)
    resumed_config = config | {"run": {"dir": str(tmp_path / "resumed")}}
    with pytest.raises(KeyboardInterrupt):
        fit(resumed_config, callbacks=[Interrupt()])
    fit({"run": resumed_config["run"], "mesh": config["mesh"]})
    assert read_metric(tmp_path / "resumed") == read_metric(tmp_path / "whole")
    metrics = load(tmp_path / "resumed").evaluate()["metrics"]  # It runs on another mesh.
    assert metrics == pytest.approx(model.evaluate()["metrics"], rel=1e-3)

    overrides = "--mesh.data=2", "--mesh.cpu_devices=1", f"--run.dir={tmp_path / 'launched'}"
    result = run_cli("launch", "local", "--processes=2", tmp_path / "whole/config.yaml", *overrides, cwd=tmp_path)
    assert "subgraphs: " in result.stdout + result.stderr
    np.testing.assert_allclose(read_metric(tmp_path / "launched"), read_metric(tmp_path / "whole"), rtol=2e-3)


@pytest.mark.slow
def test_a_pair_has_one_prediction_in_any_list(graph_directory, tmp_path):
    model = fit(make_config(graph_directory, tmp_path / "run", task="link"))
    assert "mrr" not in model.evaluate()["metrics"]
    write_report([tmp_path / "run"], tmp_path / "report.html")
    assert "roc_auc" in (tmp_path / "report.html").read_text()
    write_tables(tmp_path / "new", node_count=60, seed=1)
    predictions = []
    for pairs in ("n3,n50\nn7,n9\n", "n1,n2\nn9,n7\nn4,n4\nn3,n50\n"):
        (tmp_path / "new/pairs.csv").write_text("source,target\n" + pairs)
        predictions.append(model.predict(tmp_path / "new"))
    assert predictions[0][0] != predictions[0][1]
    np.testing.assert_allclose(predictions[1][[3, 1]], predictions[0], rtol=1e-4)
    embeddings = model.embed(graph_directory, "node")
    assert embeddings.shape == (800, 16)
    np.testing.assert_allclose(model.embed(graph_directory), embeddings.mean(axis=0, keepdims=True), atol=1e-5)


@pytest.mark.slow
def test_edge_labels_are_learned_and_fine_tuned(tmp_path):
    rng = np.random.default_rng(0)
    edges = np.array(nx.gnm_random_graph(300, 900, 0).edges)
    features = rng.normal(size=(300, 2))
    np.savez(tmp_path / "graph.npz", edges=edges, x=features, y=features[edges, 0].sum(axis=1))
    config = make_config(tmp_path / "graph.npz", tmp_path / "run") | {"train": {"steps": 100, "batch_size": 16}}
    assert fit(config).evaluate()["metrics"]["r2"] > 0.8
    config = make_config(tmp_path / "graph.npz", tmp_path / "tuned") | {"finetune": {"run": str(tmp_path / "run")}}
    assert fit(config).schema.subgraphs == load(tmp_path / "run").schema.subgraphs
