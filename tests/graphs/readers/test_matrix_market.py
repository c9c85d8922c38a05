import networkx as nx
import numpy as np
import pytest
from scipy.io import mmwrite
from scipy.sparse import coo_array

from shardgraph.graphs import DataConfig, InputError, load_dataset

BANNER = "%%MatrixMarket matrix coordinate real general\n"


@pytest.mark.parametrize("convert_matrix", [coo_array, np.asarray])
@pytest.mark.parametrize("directed", [False, True])
def test_matrix_matches_networkx(tmp_path, convert_matrix, directed):
    graph = nx.gnm_random_graph(9, 12, seed=0, directed=directed)
    graph.add_node(9)
    matrix = nx.to_numpy_array(graph) * (np.add.outer(np.arange(10), np.arange(10)) + 0.5)
    mmwrite(tmp_path / "g.mtx", convert_matrix(matrix))
    dataset = load_dataset(DataConfig(path=tmp_path / "g.mtx", targets=["weight"]))
    graphs = dataset.all_graphs
    assert (graphs.n_node.tolist(), dataset.schema.directed, len(graphs.labels)) == ([10], directed, 12)
    assert set(zip(graphs.graphs.senders, graphs.graphs.receivers, strict=True)) == set(graph.to_directed().edges)
    assert graphs.labels[:, 0].tolist() == matrix[tuple(graphs.pairs.node_indices)].tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a valid Matrix Market file"),
        (BANNER + "2 3 1\n1 2 1\n", "must be square"),
        (BANNER + "2 2 1\n1 2 1,5\n", "line 3 of g.mtx: '1 2 1,5' is not an entry"),
        (BANNER + "2 2 1\n0 1 1\n", "not a valid Matrix Market file"),
        (BANNER + "2 2 9000000000\n1 2 1\n", "declares 9,000,000,000 entries, but lists 1"),
        (BANNER + "20000000 20000000 0\n", "from 1 to 16,777,216 nodes"),
    ],
)
def test_invalid_matrix_is_rejected(write_file, text, message):
    with pytest.raises(InputError, match=message):
        load_dataset(DataConfig(path=write_file("g.mtx", text)), needs_labels=False)
