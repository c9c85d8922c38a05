"""With random labels, a score above chance can only come from a leak."""

from collections import defaultdict

import networkx as nx
import numpy as np
import pytest
from sklearn import metrics
from sklearn.ensemble import ExtraTreesRegressor

from shardgraph.graphs import DataConfig, load_dataset
from shardgraph.train import fit

SEEDS = range(2)
TASKS = ("regression", "binary", "multiclass")
FRACTIONS = [0.5, 0.1, 0.4]


def draw_labels(rng, task, count):
    if task == "regression":
        return rng.normal(size=count).tolist()
    return rng.choice(["a", "b"] if task == "binary" else ["a", "b", "c"], count).tolist()


def make_replicates(rng, task, molecule_count=120):
    """Returns (SMILES, label) pairs, in which each molecule is spelled in two directions and has a random label."""
    chains = ["".join(rng.choice(list("CNOS"), 7)) for _ in range(molecule_count)]
    labels = draw_labels(rng, task, molecule_count)
    return [(smiles, label) for chain, label in zip(chains, labels, strict=True) for smiles in (chain, chain[::-1])]


def make_grouped_nodes(rng, task):
    """Returns a graph in which the three nodes of a site have one feature value and one random label."""
    graph = nx.gnm_random_graph(360, 500, seed=0)
    labels, features = draw_labels(rng, task, 120), rng.random(120)
    for node in graph:
        graph.nodes[node].update(site=node // 3, y=labels[node // 3], node_feat=[features[node // 3]])
    return graph


def make_labeled_edges(rng, task):
    """Returns a graph that lists each edge in both directions, with the same random label except for one edge."""
    graph = nx.gnm_random_graph(60, 150, seed=0)
    labels = draw_labels(rng, task, 150)
    nx.set_edge_attributes(graph, dict(zip(graph.edges, labels, strict=True)), "y")
    graph = graph.to_directed()
    graph.edges[next(iter(graph.edges))]["y"] = next(label for label in labels if label != labels[0])
    return graph


def make_graph_with_layout(seed, node_count=80):
    graph = nx.gnm_random_graph(node_count, 3 * node_count, seed)
    nx.set_node_attributes(graph, nx.spring_layout(graph, seed=seed), "pos")
    return graph


def list_item_keys(graphs):
    """Returns what a model can memorize of each item: a graph's multiset of edges, a node's features, or a pair."""
    if graphs.level == "pair":
        return list(map(frozenset, graphs.pairs.node_indices.T.tolist()))
    batch = graphs.graphs
    if graphs.level == "node":
        return list(map(bytes, batch.nodes["numbers"]))
    atoms = list(map(bytes, batch.nodes["categories"]))
    bonds = [(atoms[first], atoms[second]) for first, second in zip(batch.senders, batch.receivers, strict=True)]
    stops = np.cumsum(batch.n_edge)
    return [tuple(sorted(bonds[stop - count : stop])) for stop, count in zip(stops, batch.n_edge, strict=True)]


def compute_memorized_fraction(dataset):
    """Returns the fraction of test labels that a lookup table of the training items reproduces."""
    labels_by_key = defaultdict(set)
    train, test = dataset.splits["train"], dataset.splits["test"]
    for key, (label,) in zip(list_item_keys(train), train.labels, strict=True):
        labels_by_key[key].add(label)
    items = zip(list_item_keys(test), test.labels[:, 0], strict=True)
    return np.mean([label in labels_by_key[key] for key, label in items if not np.isnan(label)])


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("make_graphs", "options", "leaking_options"),
    [
        (make_replicates, {"descriptors": False}, {"version": 1}),
        (make_grouped_nodes, {"group_column": "site", "targets": ["y"]}, {"group_column": None}),
        (make_labeled_edges, {"directed": False}, {"version": 1}),
    ],
)
def test_lookup_table_does_not_predict_random_labels(task, make_graphs, options, leaking_options):
    options = {"task": task, "split_fractions": FRACTIONS, **options}
    for seed in SEEDS:
        graphs = make_graphs(np.random.default_rng(seed), task)
        fold_options = {"folds": 3, "fold": seed} if seed else {}
        assert compute_memorized_fraction(load_dataset(DataConfig(**options, **fold_options), graphs)) < 0.1
    assert compute_memorized_fraction(load_dataset(DataConfig(**options | leaking_options), graphs)) > 0.3


def make_pair_features(graphs):
    """Returns, for each labeled pair, both nodes' features and visible degrees, and their distance."""
    batch = graphs.graphs
    degrees = np.bincount(batch.senders, minlength=batch.n_node.sum())
    nodes = np.column_stack([batch.nodes["categories"], batch.nodes["numbers"], degrees])
    positions = batch.nodes.get("positions", np.zeros((len(nodes), 1)))
    first, second = graphs.pairs.compute_global_indices(graphs.n_node)
    return np.column_stack([nodes[first], nodes[second], np.linalg.norm(positions[first] - positions[second], axis=1)])


def compute_link_auc(dataset):
    train, test = dataset.splits["train"], dataset.splits["test"]
    forest = ExtraTreesRegressor(10, min_samples_leaf=20, random_state=0)
    forest.fit(make_pair_features(train), train.labels[:, 0])
    return metrics.roc_auc_score(test.labels[:, 0], forest.predict(make_pair_features(test)))


@pytest.mark.parametrize("seed", SEEDS)
def test_forest_does_not_predict_links_of_random_graph(seed):
    graph = make_graph_with_layout(seed)
    options = {"task": "link", "split_fractions": FRACTIONS, "split_seed": seed}
    assert compute_link_auc(load_dataset(DataConfig(**options), graph)) == pytest.approx(0.5, abs=0.1)
    assert compute_link_auc(load_dataset(DataConfig(**options, coordinates=["pos"]), graph)) > 0.75


@pytest.mark.slow
@pytest.mark.optimized
def test_model_scores_at_chance_on_random_labels(tmp_path):
    def fit_model(name, graphs, step_count, **data):
        config = {
            "data": {"split_fractions": [0.6, 0, 0.4], **data},
            "model": {"layers": 2, "node_width": 64, "pair_width": 4},
            "train": {"steps": step_count},
            "optim": {"lr": 0.01},
            "mesh": {"data": 1, "pair": 1},
            "run": {"dir": str(tmp_path / name)},
        }
        return fit(config, graphs)

    replicates = make_replicates(np.random.default_rng(0), "regression", molecule_count=60)
    model = fit_model("replicates", replicates, 300)
    assert model.evaluate("train")["metrics"]["r2"] > 0.7
    assert model.evaluate()["metrics"]["r2"] < 0.2
    assert model.evaluate()["training_overlap"] == 0
    assert model.evaluate(replicates[:-1] + replicates[:1])["training_overlap"] > 60
    model = fit_model("layout", make_graph_with_layout(0, node_count=50), 60, task="link")
    assert model.evaluate()["metrics"]["roc_auc"] == pytest.approx(0.5, abs=0.15)
