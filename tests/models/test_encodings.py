import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest

from shardgraph.models.encodings import ENCODINGS, encode_random_walk, encode_shortest_path
from shardgraph.models.structure import GraphStructure
from shardgraph.parallel import MeshConfig, make_mesh, sharding


# 300 nodes use message passing, and 12 use a dense product with the adjacency.
@pytest.mark.parametrize("node_count", [12, 300])
@pytest.mark.parametrize("pair", [1, 3])
@pytest.mark.parametrize("directed", [False, True])
def test_encodings_match_networkx(make_batch, node_count, pair, directed):
    graph = nx.gnm_random_graph(node_count - 2, node_count, seed=1, directed=directed)

    def compute_encodings(rows, batch):
        structure = GraphStructure(batch, rows)
        return encode_random_walk(structure, 5, jnp.float32), encode_shortest_path(structure, 4, jnp.float32)

    mesh = make_mesh(MeshConfig(data=1, pair=pair))
    run = sharding.ShardingContext(mesh).jit_shard_map(
        compute_encodings, (sharding.BATCH_SPECS,), sharding.PAIR_STATE_SPEC
    )
    actual = run(make_batch([graph], node_count, 2 * node_count + 3, invalid_padding=True))
    walks, paths = (np.asarray(x)[:, 0, : len(graph), : len(graph)] for x in actual)

    adjacency = nx.to_numpy_array(graph)
    transition = adjacency / np.maximum(adjacency.sum(1, keepdims=True), 1)
    np.testing.assert_allclose(walks, [np.linalg.matrix_power(transition, k) for k in range(1, 6)], atol=1e-6)
    np.testing.assert_array_equal(paths, [nx.floyd_warshall_numpy(graph) == k for k in range(1, 5)])


@pytest.mark.parametrize("config_key", ENCODINGS)
def test_encoding_is_finite_and_independent_of_padding_and_sharding(make_batch, config_key):
    graph = nx.gnm_random_graph(7, 10, seed=0)

    def compute_encoding(node_count, pair_axis_size):
        def encode_rows(rows, batch):
            return ENCODINGS[config_key](GraphStructure(batch, rows), 4, jnp.float32)

        context = sharding.ShardingContext(make_mesh(MeshConfig(data=1, pair=pair_axis_size)))
        encode = context.jit_shard_map(encode_rows, (sharding.BATCH_SPECS,), sharding.PAIR_STATE_SPEC)
        batch = make_batch([graph], node_count, 24)
        node_values = np.arange(node_count, dtype=np.float32)[None, :, None]
        channels = np.asarray(encode(batch._replace(node_positions=np.sin(node_values), node_order=node_values)))
        assert channels.shape == (4, 1, node_count, node_count)
        assert np.isfinite(channels).all()
        return channels[..., : len(graph), : len(graph)]

    np.testing.assert_allclose(compute_encoding(12, 3), compute_encoding(7, 1), atol=1e-6)
