import csv

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from shardgraph.train import fit, load, read_config
from shardgraph.train.tasks.metrics import compute_reciprocal_ranks

SMALL_CONFIG = {
    "model": {
        "layers": 2,
        "node_width": 8,
        "pair_width": 8,
        "heads": 2,
        "random_walk_steps": 3,
        "shortest_path_hops": 0,
    },
    "optim": {"lr": 0.02},
    "mesh": {"data": 1, "pair": 1},
    "log": {"every": 1},
}


@given(st.integers(0, 999), st.booleans())
def test_reciprocal_ranks_match_brute_force_count(seed, symmetric):
    rng = np.random.default_rng(seed)
    scores = rng.integers(0, 4, (6, 6)) / 4
    labels = rng.choice([0, 0, 1, np.nan], (6, 6))
    if symmetric:
        scores, labels = (np.triu(x, 1) + np.triu(x, 1).T for x in (scores, labels))
    pair_index = np.array([(i, j) for i in range(6) for j in range(6) if i != j]).T

    def compute_reference(i, j):
        negative_scores = [scores[i, k] for k in range(6) if k != i and labels[i, k] == 0]
        return 1 / (1 + sum((score > scores[i, j]) + (score == scores[i, j]) / 2 for score in negative_scores))

    expected = [
        (compute_reference(i, j) + compute_reference(*((j, i) if symmetric else (i, j)))) / 2
        if labels[i, j] == 1
        else np.nan
        for i, j in pair_index.T
    ]
    np.testing.assert_allclose(
        compute_reciprocal_ranks(pair_index, labels[*pair_index], scores[*pair_index], symmetric), expected
    )


def test_edge_classification_learns_and_metrics_match_scikit_learn(tmp_path):
    graph = nx.gnm_random_graph(24, 70, seed=0)
    lines = [
        f"n{a},n{b},{int(bool(nx.common_neighbors(graph, a, b)))},{['train', 'train', 'val', 'test'][row % 4]}\n"
        for row, (a, b) in enumerate(graph.edges)
    ]
    path = tmp_path / "edges.csv"
    path.write_text("source,target,label,split\n" + "".join(lines))
    model = fit(
        read_config(
            SMALL_CONFIG,
            [f"--data.path={path}", f"--run.dir={tmp_path}/run", "--train.steps=100", "--train.validate_every=25"],
        )
    )
    model.predict_file(path, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "test"]
    labels, probabilities = (np.array([float(row[name]) for row in rows]) for name in ("label", "pred_label"))
    actual = model.evaluate()["metrics"]
    assert actual["roc_auc"] == pytest.approx(metrics.roc_auc_score(labels, probabilities))
    assert actual["f1"] == pytest.approx(metrics.f1_score(labels, probabilities > 0.5))
    assert actual["log_loss"] == pytest.approx(metrics.log_loss(labels, probabilities), abs=1e-5)
    assert actual["roc_auc"] > 0.9


@pytest.mark.slow
@pytest.mark.optimized
def test_pair_regression_learns_distances_and_sharded_predictions_match(tmp_path):
    graphs = [nx.random_labeled_tree(5 + seed % 3, seed=seed) for seed in range(40)]
    for graph in graphs:
        graph.graph["hops"] = nx.floyd_warshall_numpy(graph, range(len(graph)))
    overrides = [
        "--data.task=regression",
        "--train.steps=150",
        "--train.validate_every=50",
        "--train.batch_size=8",
        f"--run.dir={tmp_path}",
    ]
    model = fit(read_config(SMALL_CONFIG, overrides), graphs)
    assert model.evaluate()["metrics"]["r2"] > 0.9
    rows, predictions = model.predict_pairs(graphs[:2])
    assert rows[25:28] == [(1, 0, 0), (1, 0, 1), (1, 0, 2)]
    np.testing.assert_allclose(predictions[:25].reshape(5, 5), predictions[:25].reshape(5, 5).T, atol=1e-5)
    sharded = load(tmp_path, overrides=["--mesh.data=2", "--mesh.pair=3"])
    np.testing.assert_allclose(sharded.predict(graphs[:2]), predictions, atol=1e-4)


@pytest.mark.slow
@pytest.mark.optimized
def test_link_prediction_learns_communities_but_not_random_graph(tmp_path, read_metric):
    def fit_link_model(name, graph, *overrides):
        return fit(
            read_config(
                SMALL_CONFIG,
                [
                    "--data.task=link",
                    "--train.steps=100",
                    "--train.validate_every=25",
                    f"--run.dir={tmp_path / name}",
                    *overrides,
                ],
            ),
            graph,
        )

    caveman_graph = nx.connected_caveman_graph(5, 8)
    model = fit_link_model("caves", caveman_graph)
    result = model.evaluate()
    assert result["metrics"]["mrr"] > 0.8 > 0.2 > result["baseline"]["mrr"]
    assert {row[1:] for row in model.predict_pairs(caveman_graph)[0]} == {
        tuple(sorted(pair)) for pair in nx.non_edges(caveman_graph)
    }
    # The edges of a random graph are unpredictable, so a high score could only come from label leakage.
    assert fit_link_model("random", nx.gnm_random_graph(40, 140, seed=0)).evaluate()["metrics"]["roc_auc"] < 0.75
    fit_link_model(
        "sharded", caveman_graph, "--mesh.pair=2", "--train.steps=100", "--train.patience=1", "--train.validate_every=3"
    )
    np.testing.assert_allclose(read_metric(tmp_path / "sharded")[:3], read_metric(tmp_path / "caves")[:3], atol=1e-3)
