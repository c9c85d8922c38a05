"""Tests the package in examples/extensions."""

import ast
import csv
import importlib
import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
import scipy.linalg
import yaml
from commands import run_cli
from sklearn.metrics import mean_pinball_loss

from shardgraph.graphs.batching import Batch
from shardgraph.models import GraphStructure
from shardgraph.parallel import Rows
from shardgraph.train import read_config

PROJECT = Path(__file__).parents[2] / "examples/extensions"
EXAMPLE_NAMES = ("gps", "laplacian", "quantile", "triangular")
TRUST = "--trust=shardgraph_examples"


@pytest.fixture(autouse=True)
def package(monkeypatch):
    monkeypatch.syspath_prepend(PROJECT)
    return importlib.import_module("shardgraph_examples")


@pytest.mark.parametrize("name", EXAMPLE_NAMES)
def test_example_is_short_and_imports_only_public_names(name):
    source = (PROJECT / f"shardgraph_examples/{name}.py").read_text()
    assert len(source.splitlines()) <= 60
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("shardgraph"):
            assert node.module.count(".") == 1
            assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)
    read_config(PROJECT / f"configs/{name}.yaml")


def test_laplacian_encoding_matches_matrix_exponential(package):
    graph = nx.lollipop_graph(4, 3)
    senders, receivers = np.array([*graph.to_directed().edges, (0, 0)], np.int32).T[:, None]
    node_arrays, edge_arrays = (
        (np.zeros((1, count, 0), np.int32), np.zeros((1, count, 0), np.float32)) for count in (9, senders.size)
    )
    batch = Batch(*node_arrays, senders, receivers, *edge_arrays, *np.int32([[7], [senders.size - 1], [0]]))
    encoding = package.LaplacianEncoding([0.5, 6])
    actual = np.asarray(jax.jit(lambda batch: encoding(GraphStructure(batch, Rows()), jnp.float32))(batch))
    laplacian = nx.normalized_laplacian_matrix(graph).toarray()
    expected = [scipy.linalg.expm(-time * laplacian) for time in (0.5, 6)]
    np.testing.assert_allclose(actual[:, 0, :7, :7], expected, atol=1e-5)


def write_config(directory, molecules, *example_names):
    """Writes a tiny config that names the classes of the configs `example_names`, and returns its path."""
    config = {"data": {"path": str(molecules), "targets": ["y"]}, "model": {}, "train": {}, "log": {"every": 1}}
    for name in example_names:
        example = yaml.safe_load((PROJECT / f"configs/{name}.yaml").read_text())
        config["model"] |= example["model"]
        config["train"] |= example["train"]
    config["model"] |= {"layers": 1, "node_width": 8, "pair_width": 4, "heads": 2, "dropout": 0.1, "chains": "xla"}
    config["model"] |= {"random_walk_steps": 0, "shortest_path_hops": 0}
    config["train"] |= {"epochs": None, "steps": 2, "batch_size": 8}
    config["optim"] = {"warmup": 0, "decay": "none"}
    path = directory / "config.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


def launch_two_processes(*arguments, **options):
    return run_cli("launch", "local", "--processes=2", f"--package={PROJECT}", *arguments, **options)


def read_csv_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example_names", "mesh_override"),
    [(("gps", "laplacian", "quantile"), "--mesh.pair=2"), (("triangular",), "--mesh.pair=None")],
)
def test_examples_train_resume_evaluate_and_predict(
    tmp_path, molecules, read_metric, monkeypatch, example_names, mesh_override
):
    config_path = write_config(tmp_path, molecules, *example_names)
    one_device = "--mesh.cpu_devices=1"
    # The workers of `launch` get the package from --package alone.
    launched = launch_two_processes(config_path, "--run.dir=launched", one_device, mesh_override, cwd=tmp_path)
    assert "depends on its padding" not in launched.stdout + launched.stderr
    monkeypatch.setenv("PYTHONPATH", str(PROJECT), prepend=":")
    resumed = run_cli("train", config_path, "--run.dir=launched", one_device, "--train.steps=3", cwd=tmp_path)
    assert "resuming after step 2" in resumed.stderr
    losses = read_metric(tmp_path / "launched")
    assert [step for step, _ in losses] == [1, 2, 3]
    if "gps" in example_names:
        run_cli("train", config_path, "--run.dir=unsharded", one_device, "--train.steps=3", cwd=tmp_path)
        np.testing.assert_allclose(losses, read_metric(tmp_path / "unsharded"), rtol=1e-4)

    evaluation = json.loads(run_cli("evaluate", "launched", TRUST, "--json", one_device, cwd=tmp_path).stdout)
    run_cli("predict", "launched", molecules, "--output=predictions.csv", TRUST, one_device, cwd=tmp_path)
    pairs = zip(read_csv_rows(molecules), read_csv_rows(tmp_path / "predictions.csv"), strict=True)
    test_rows = [row | prediction for row, prediction in pairs if row["split"] == "test"]
    labels = [float(row["y"]) for row in test_rows]
    # `predict` pads and batches the graphs differently from `evaluate`.
    errors = [abs(float(row["pred_y"]) - label) for row, label in zip(test_rows, labels, strict=True)]
    assert math.isclose(evaluation["metrics"]["mae"], np.mean(errors), abs_tol=1e-3)
    if "quantile" in example_names:
        pinball_losses = [
            mean_pinball_loss(labels, [float(row[f"pred_y_q{quantile}"]) for row in test_rows], alpha=quantile)
            for quantile in (0.1, 0.5, 0.9)
        ]
        assert math.isclose(evaluation["metrics"]["pinball"], np.mean(pinball_losses), abs_tol=1e-3)


@pytest.mark.slow
def test_triangular_attention_rejects_sharded_rows_before_step_1(tmp_path, molecules, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROJECT), prepend=":")
    overrides = "--run.dir=run", "--mesh.cpu_devices=2", "--mesh.pair=2"
    config_path = write_config(tmp_path, molecules, "triangular")
    result = run_cli("train", config_path, *overrides, cwd=tmp_path, expected_status=2)
    assert "cannot be sharded" in result.stderr and "TriangularAttentionBlock" in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "run").exists()
