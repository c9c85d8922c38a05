"""Reads public datasets. The expected counts come from their publishers."""

import csv

import numpy as np
import pytest

from shardgraph.graphs import DataConfig, InputError, load_dataset


def test_zinc_matches_published_statistics(public_data_directory):
    dataset = load_dataset(DataConfig(path=public_data_directory / "zinc12k"))
    assert [len(graphs) for graphs in dataset.splits.values()] == [10_000, 1_000, 1_000]
    train = dataset.splits["train"]
    assert (train.graphs.n_node[0], train.graphs.n_edge[0]) == (29, 64)
    assert (train.labels.mean(), train.labels.std()) == pytest.approx((0.0151, 2.0110), abs=2e-4)
    assert (dataset.schema.node_vocabulary_size, dataset.schema.edge_vocabulary_size) == (21 + 1, 3 + 1)


def test_cora_matches_published_statistics(public_data_directory):
    dataset = load_dataset(DataConfig(path=public_data_directory / "cora"))
    assert (dataset.schema.task, len(dataset.schema.classes[0])) == ("multiclass", 7)
    assert [np.isfinite(graphs.labels).sum() for graphs in dataset.splits.values()] == [140, 500, 1000]
    graphs = dataset.all_graphs.graphs
    assert graphs.n_edge.tolist() == [2 * 5278]
    assert np.array_equal(
        graphs.nodes["numbers"], np.loadtxt(public_data_directory / "cora/features.csv.gz", delimiter=",")
    )


def test_tox21_labels_match_source_rows(public_data_directory):
    path = public_data_directory / "moleculenet/tox21.csv"
    rows = list(csv.reader(path.read_text().splitlines()))
    dataset = load_dataset(DataConfig(path=path, targets=rows[0][:12]))
    assert (dataset.schema.task, len(dataset.all_graphs), len(dataset.rejected)) == ("binary", 7831 - 8, 8)
    lines = [int(dataset.all_graphs.format_location(graph).split()[1]) for graph in range(len(dataset.all_graphs))]
    expected = [[float(cell or "nan") for cell in rows[line - 1][:12]] for line in lines]
    np.testing.assert_array_equal(dataset.all_graphs.labels, expected)


@pytest.mark.parametrize(
    ("path", "targets", "task", "graph_count"),
    [
        ("csl/csl.jsonl", [], "multiclass", 150),
        ("exp/exp.jsonl.gz", [], "binary", 1200),
        ("counting/erdos_renyi.jsonl.gz", ["star"], "regression", 5000),
        ("counting/erdos_renyi.jsonl.gz", ["triangle", "chordal_cycle"], "regression", 5000),
        ("hf_jsonl/freesolv.jsonl", [], "regression", 639),
        ("moleculenet/bace.csv.gz", ["Class"], "binary", 1513),
        ("moleculenet/SAMPL.csv", ["expt"], "regression", 642),
    ],
)
def test_task_is_inferred(public_data_directory, path, targets, task, graph_count):
    # Descriptors do not affect the task, and computing them for BACE takes most of this module's time.
    dataset = load_dataset(DataConfig(path=public_data_directory / path, targets=targets, descriptors=False))
    assert (dataset.schema.task, len(dataset.all_graphs)) == (task, graph_count)


@pytest.mark.parametrize(
    ("name", "graph_count", "node_count", "edge_count"),
    [
        ("formats/karate.gml", 1, 34, 78),
        ("formats/lesmiserables.gml", 1, 77, 254),
        ("formats/polblogs.gml", 1, 1490, 19090),
        ("formats/airlines.graphml", 1, 235, 2101),
        ("formats/football.gml", 1, 115, 613),
        ("formats/hartford_drug.edgelist", 1, 212, 337),
        ("formats/lanl_routes.edgelist", 1, 1358, 1363),
        ("formats/miserables.json", 1, 77, 254),
        ("sr25/sr251256.g6", 15, 375, 2250),
        ("ogb/ogbg_molbace", 1513, 51577, 55768),
        ("tudataset/MUTAG", 188, 3371, 7442),
        ("heterophilous/chameleon_filtered.npz", 1, 890, 8854),
    ],
)
def test_graph_node_and_edge_counts_match_published_values(
    public_data_directory, name, graph_count, node_count, edge_count
):
    summary = load_dataset(DataConfig(path=public_data_directory / name), needs_labels=False).summary
    assert (summary["graphs"], summary["nodes"], summary["edges"]) == (graph_count, node_count, edge_count)


def test_sdf_and_label_table_of_different_lengths_are_rejected(public_data_directory):
    with pytest.raises(InputError, match=r"1,000 structures, but gdb1k\.sdf\.csv has 991 rows"):
        load_dataset(DataConfig(path=public_data_directory / "mol3d/gdb1k.sdf.gz"))
