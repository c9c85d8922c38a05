"""Sparse and float32 node features give the results of dense float64 columns, in less memory."""

import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import jraph
import numpy as np
import pytest
from scipy import sparse

from shardgraph.common.errors import InputError
from shardgraph.graphs import DataConfig, load_dataset
from shardgraph.graphs.batching import pad_graphs
from shardgraph.graphs.containers import compact_columns
from shardgraph.graphs.containers.memmap import ArrayWriter, MappedArrays
from shardgraph.graphs.containers.raw_graphs import RawGraphs
from shardgraph.graphs.features import transform
from shardgraph.graphs.features.edges import coalesce_edges
from shardgraph.graphs.prediction_inputs import read_inputs
from shardgraph.graphs.preprocessing import fingerprint
from shardgraph.graphs.subgraphs.cutting import CutGraphs

NODE_COUNT = 60
WIDTH = 260


def make_words(kind, node_count=NODE_COUNT):
    rng = np.random.default_rng(0)
    is_present = rng.random((node_count, WIDTH)) < 0.04
    if kind == "binary":
        return is_present
    if kind == "counts":
        return is_present * rng.integers(1, 6, is_present.shape, np.uint8)
    words = (is_present * rng.standard_normal(is_present.shape)).astype(np.float32)  # It has negative zeros.
    words[:, 3] = rng.normal(5, 2, node_count)
    words[7, 9] = np.nan
    return words


def make_ring(node_count):
    return np.stack([np.arange(node_count), (np.arange(node_count) + 1) % node_count])


def write_npz(path, features):
    node_count = features.shape[0]
    if sparse.issparse(features):
        arrays = {f"x_{name}": getattr(features, name) for name in ("data", "indices", "indptr", "shape")}
    else:
        arrays = {"x": features}
    np.savez(path, edge_index=make_ring(node_count), y=np.arange(node_count) % 3, **arrays)
    return str(path)


def make_graphs_tuple(features, graph_count=1):
    size = features.shape[0] // graph_count
    senders, receivers = np.hstack([make_ring(size) + size * index for index in range(graph_count)])
    counts = np.full(graph_count, size)
    nodes = {"x": features, "y": np.arange(features.shape[0]) % 3}
    return jraph.GraphsTuple(nodes, None, receivers, senders, None, counts, counts)


@pytest.fixture
def load_dense(monkeypatch):
    """Returns `load_dataset` with every compact representation disabled. Its source must not be in the cache."""

    def load_without_compaction(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(compact_columns, "_MIN_SPARSE_WIDTH", np.inf)
            patch.setattr(compact_columns, "_MIN_FLOAT32_ROWS", np.inf)
            dataset = load_dataset(*arguments)
        assert isinstance(get_numbers(dataset.all_graphs), np.ndarray)
        return dataset

    return load_without_compaction


def get_numbers(graphs):
    return graphs.packed.arrays["node_numbers"]


def assert_same_dataset(actual, expected):
    assert actual.schema.to_dict() == expected.schema.to_dict()
    assert (actual.fingerprint, actual.notes) == (expected.fingerprint, expected.notes)
    np.testing.assert_array_equal(actual.item_hashes.hashes, expected.item_hashes.hashes)
    for name, graphs in expected.splits.items():
        ids = np.arange(len(graphs))[::-1]
        np.testing.assert_equal(pad_graphs(actual.splits[name], ids), pad_graphs(graphs, ids))
        np.testing.assert_equal(actual.splits[name].graphs.nodes, graphs.graphs.nodes)
        np.testing.assert_array_equal(actual.splits[name].labels, graphs.labels)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("binary", {"task": "link"}),
        ("counts", {"categorical": ["node_feat_2"]}),
        ("weights", {}),
        ("weights", {"version": 1}),
        ("weights", {"task": "masked"}),
    ],
)
def test_csr_arrays_in_an_npz_equal_dense_columns(tmp_path, load_dense, kind, options):
    words = make_words(kind)
    expected = load_dense(DataConfig(path=write_npz(tmp_path / "dense.npz", words), **options))
    path = write_npz(tmp_path / "sparse.npz", sparse.csr_array(words))
    dataset = load_dataset(DataConfig(path=path, **options))
    expected = replace(expected, notes=[note.replace("dense.npz", "sparse.npz") for note in expected.notes])
    assert_same_dataset(dataset, expected)
    # Version 1 centers every column, and masked features are labels.
    assert sparse.issparse(get_numbers(dataset.all_graphs)) == (options not in ({"version": 1}, {"task": "masked"}))
    if not options:
        numbers = get_numbers(read_inputs(path, dataset.schema).graphs)
        np.testing.assert_array_equal(numbers.toarray(), get_numbers(expected.all_graphs))


def test_a_mostly_zero_array_and_features_csv_become_sparse(tmp_path):
    words = make_words("binary")
    np.savetxt(tmp_path / "features.csv", words, "%d", ",")
    np.savetxt(tmp_path / "edges.csv", make_ring(NODE_COUNT).T, "%d", ",", header="source,target", comments="")
    (tmp_path / "nodes.csv").write_text("id,label\n" + "".join(f"{node},{node % 3}\n" for node in range(NODE_COUNT)))
    for dataset in load_dataset(DataConfig(path=str(tmp_path))), load_dataset(DataConfig(), make_graphs_tuple(words)):
        np.testing.assert_array_equal(get_numbers(dataset.all_graphs).toarray(), words)


def test_sparse_and_dense_chunks_of_many_graphs_equal_dense_columns(load_dense):
    def make_splits(convert):
        parts = {
            "train": make_words("weights"),
            "val": make_words("weights", 20) + 1,
            "test": make_words("weights", 30),
        }
        return {name: make_graphs_tuple(convert(words), graph_count=5) for name, words in parts.items()}

    expected = load_dense(DataConfig(task="multiclass"), make_splits(np.asarray))
    dataset = load_dataset(DataConfig(task="multiclass"), make_splits(sparse.coo_matrix))
    assert_same_dataset(dataset, expected)
    numbers = get_numbers(read_inputs(make_splits(sparse.csr_array), dataset.schema).graphs)
    np.testing.assert_array_equal(compact_columns.densify_matrix(numbers), get_numbers(expected.all_graphs))


def test_a_long_float32_matrix_equals_float64_columns(load_dense, monkeypatch):
    monkeypatch.setattr(compact_columns, "_MIN_FLOAT32_ROWS", NODE_COUNT)
    features = make_words("weights")[:, :20] + np.float32(1000)
    graph = make_graphs_tuple(features)
    dataset = load_dataset(DataConfig(), graph)
    assert_same_dataset(dataset, load_dense(DataConfig(), graph))
    column = read_inputs(graph, dataset.schema).records.graphs.node_features["node_feat_3"]
    assert column.values.dtype == np.float32


@pytest.mark.slow
def test_subgraphs_of_sparse_features_equal_those_of_dense_columns(load_dense):
    arguments = DataConfig(subgraph_nodes=16), make_graphs_tuple(make_words("counts"))
    dataset, expected = load_dataset(*arguments), load_dense(*arguments)
    assert dataset.schema.subgraphs.retained_columns == expected.schema.subgraphs.retained_columns
    batches = []
    for graphs in (dataset.splits["train"], expected.splits["train"]):
        subgraphs = CutGraphs.from_graphs(graphs, expected.schema).make_training_set(graphs)
        batches.append(pad_graphs(subgraphs, np.arange(len(subgraphs))).node_numbers)
    np.testing.assert_allclose(*batches, atol=1e-2)  # The context is stored in float16.


def test_a_sparse_tensor_is_not_densified():
    entries = sparse.coo_array(make_words("binary").astype(np.float32))

    def make_tensor(array, **attributes):
        tensor = SimpleNamespace(
            numpy=lambda: array, is_floating_point=lambda: True, dtype="torch.float32", **attributes
        )
        tensor.detach = tensor.cpu = tensor.to_sparse_coo = tensor.coalesce = lambda: tensor
        return tensor

    class Data:
        edge_stores = ()
        num_nodes = NODE_COUNT

        def to_dict(self):
            x = make_tensor(None, layout="torch.sparse_csr", shape=entries.shape, dim=lambda: 2, sparse_dim=lambda: 2)
            x.indices, x.values = lambda: make_tensor(np.stack(entries.coords)), lambda: make_tensor(entries.data)
            return {"x": x, "edge_index": make_ring(NODE_COUNT), "y": np.arange(NODE_COUNT) % 3}

    numbers = get_numbers(load_dataset(DataConfig(), Data()).all_graphs)
    np.testing.assert_array_equal(numbers.toarray(), entries.toarray())


def test_duplicate_entries_are_summed_and_explicit_zeros_are_ignored():
    offsets = [0] + [4] * NODE_COUNT
    matrix = sparse.csr_array(([0.5, 0.0, 2.0, 1.0], [5, 1, 0, 5], offsets), shape=(NODE_COUNT, WIDTH))
    dataset = load_dataset(DataConfig(), make_graphs_tuple(matrix))
    assert_same_dataset(dataset, load_dataset(DataConfig(), make_graphs_tuple(matrix.toarray())))
    assert matrix.indices.tolist() == [5, 1, 0, 5]


def test_an_infinite_entry_and_an_unallocatable_width_are_rejected(tmp_path):
    words = make_words("weights")
    words[41, 0] = np.inf
    with pytest.raises(InputError, match="Row 41 of node_feat"):
        load_dataset(DataConfig(path=write_npz(tmp_path / "infinite.npz", sparse.csr_array(words))))
    with pytest.raises(InputError, match="more than this machine's memory"):
        load_dataset(DataConfig(path=write_npz(tmp_path / "wide.npz", sparse.csr_array((NODE_COUNT, 2**40)))))


def test_a_matrix_past_the_densified_size_is_summarized_by_its_nonzeros(monkeypatch):
    def load_words(words):
        return load_dataset(DataConfig(), make_graphs_tuple(sparse.csr_array(words)))

    words = make_words("weights")
    expected = load_words(words)
    for module in (transform, fingerprint):
        monkeypatch.setattr(module, "MAX_DENSIFIED_CELLS", 0)
    dataset = load_words(words)
    np.testing.assert_allclose(*(list(data.schema.nodes.numbers.values()) for data in (dataset, expected)), rtol=1e-12)
    words[:, 0] = np.roll(words[:, 0], 1)
    assert len({expected.fingerprint, dataset.fingerprint, load_words(words).fingerprint}) == 3


def test_memory_is_proportional_to_the_nonzeros(tmp_path):
    matrix = sparse.random_array((10_000, 1000), density=0.001, format="csr", rng=0)
    path = write_npz(tmp_path / "words.npz", matrix)
    load_dataset(DataConfig(path=write_npz(tmp_path / "imports.npz", matrix[:NODE_COUNT, :3])))
    tracemalloc.start()
    try:
        read_inputs(path, load_dataset(DataConfig(path=path)).schema)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < np.prod(matrix.shape)  # A quarter of the dense float32 matrix.


@pytest.mark.parametrize("is_first_sparse", [False, True])
def test_the_first_rows_determine_whether_a_stored_array_is_sparse(tmp_path, is_first_sparse):
    words = make_words("counts").astype(np.float32)
    writer = ArrayWriter(tmp_path)
    for index, rows in enumerate(np.split(words, 3)):
        writer.append("words", sparse.csr_array(rows) if index % 2 != is_first_sparse else rows)
    writer.write_index()
    arrays = MappedArrays(tmp_path)
    assert list(arrays) == ["words"] and sparse.issparse(arrays["words"]) == is_first_sparse
    np.testing.assert_array_equal(compact_columns.densify_matrix(arrays["words"]), words)


@pytest.mark.parametrize("directed", [False, True])
def test_coalesced_edges_equal_those_of_a_dict(directed):
    rng = np.random.default_rng(0)
    n_node, n_edge = np.array([6, 1, 9, 2]), np.array([50, 0, 40, 0])
    edge_index = rng.integers(0, n_node.repeat(n_edge), (2, n_edge.sum()))
    weights = rng.random(n_edge.sum())
    expected = {}
    for weight, *key in sorted(zip(weights, np.arange(4).repeat(n_edge), *edge_index, strict=True)):
        expected.setdefault(tuple(key), weight)
    if not directed:
        expected = {(graph, second, first): weight for (graph, first, second), weight in expected.items()} | expected
    graphs, _ = coalesce_edges(RawGraphs(n_node, n_edge, edge_index, edge_features={"weight": weights}), directed)
    keys = zip(np.arange(4).repeat(graphs.n_edge), *graphs.edge_index, strict=True)
    assert list(zip(keys, graphs.edge_features["weight"], strict=True)) == sorted(expected.items())
