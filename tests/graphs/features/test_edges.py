"""Coalescing and symmetrization of edges."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardgraph.graphs.containers.raw_graphs import RawGraphs
from shardgraph.graphs.features.edges import coalesce_edges

# A sender, a receiver and two features.
EDGE = st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(0, 2), st.integers(0, 2))


def coalesce_reference(edges, directed):
    features_by_pair = {(i, j): min(edge[2:] for edge in edges if edge[:2] == (i, j)) for i, j, *_ in edges}
    reverse_edges = {} if directed else {(j, i): features for (i, j), features in features_by_pair.items()}
    return sorted(pair + features for pair, features in (reverse_edges | features_by_pair).items())


@given(st.lists(st.lists(EDGE, max_size=12), min_size=1, max_size=4), st.booleans())
def test_coalescing_matches_order_independent_reference(edge_lists, directed):
    expected_edge_lists = [coalesce_reference(edges, directed) for edges in edge_lists]

    columns = np.array([edge for edges in edge_lists for edge in edges], np.int64).reshape(-1, 4).T
    n_node = np.full(len(edge_lists), 4)
    n_edge = np.array(list(map(len, edge_lists)))
    edge_features = {"type": columns[2], "weight": columns[3].astype(float)}
    coalesced, _ = coalesce_edges(RawGraphs(n_node, n_edge, columns[:2], edge_features=edge_features), directed)

    assert coalesced.n_edge.tolist() == list(map(len, expected_edge_lists))
    actual_edges = list(zip(*coalesced.edge_index, *coalesced.edge_features.values(), strict=True))
    assert actual_edges == [edge for edges in expected_edge_lists for edge in edges]


def test_dataset_notes_report_edge_changes(load_text):
    records = [{"edge_index": [[0, 0, 2], [1, 1, 2]], "y": 0.5}]
    assert (
        "edges: undirected (data.directed); 1 listed one way now go both ways; 1 repeated were dropped; "
        "1 self-loops were kept"
    ) in load_text(records).notes
    assert load_text(records, directed=True).all_graphs.graphs.senders.tolist() == [0, 2]
