import networkx as nx
import numpy as np
import pytest

from shardgraph.train import fit, read_config

pytestmark = [pytest.mark.slow, pytest.mark.optimized]


def test_model_learns_to_count_cycles_from_bare_edges(tmp_path):
    """This reaches 0.08 of the constant's error, and 0.32 if the 2-FWL update is zeroed."""
    small = ["--data.path=example:cycles-300", "--data.targets=[cycles_4]", "--model.layers=2", "--model.pair_width=8"]
    overrides = [
        *small,
        "--train.batch_size=16",
        "--train.epochs=20",
        "--train.validate_every=100",
        "--mesh.data=1",
        "--mesh.pair=1",
    ]
    result = fit(read_config("cycles", [*overrides, f"--run.dir={tmp_path}"])).evaluate("val")
    assert result["metrics"]["mae"] < 0.16 * result["baseline"]["mae"]


def test_sequence_order_lets_a_node_predict_its_predecessor(tmp_path):
    """The graphs have no edges, and list their nodes in no order."""
    rng, graphs = np.random.default_rng(0), [nx.Graph() for _ in range(200)]
    for graph in graphs:
        values = rng.normal(size=9)
        graph.add_nodes_from(
            (position, {"x": [values[position + 1]], "at": position, "y": values[position]})
            for position in rng.permutation(8).tolist()
        )
    base = {
        "data": {"targets": ["y"]},
        "model": {"layers": 2},
        "train": {"steps": 300, "validate_every": 100},
        "mesh": {"data": 1, "pair": 2},
    }
    ordered = ["--data.order=at", "--model.window=2", "--model.kv_heads=1"]
    without_order, with_order = (
        fit(read_config(base, [f"--run.dir={tmp_path / str(len(overrides))}", *overrides]), graphs).evaluate()[
            "metrics"
        ]["r2"]
        for overrides in ([], ordered)
    )
    assert without_order < 0.3 and with_order > 0.75  # The first node's label, an eighth of them, cannot be known.
