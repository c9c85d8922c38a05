"""The encodings and the layers for sequences."""

from itertools import product, takewhile

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
from flax import nnx

from shardgraph.models import GraphTransformer, ModelConfig, Signature
from shardgraph.models.encodings.stems import encode_stems
from shardgraph.models.structure import GraphStructure
from shardgraph.parallel import MeshConfig, Rows, make_mesh, sharding


@pytest.fixture
def pad_sequences(make_batch):
    def pad(sequences, node_count):
        graphs = [nx.path_graph(len(sequence)) for sequence in sequences]
        for graph, sequence in zip(graphs, sequences, strict=True):
            nx.set_node_attributes(graph, dict(enumerate(map("?ACGUN".index, sequence))), "category")
        order = np.tile(np.arange(node_count, dtype=np.float32)[None, :, None], (len(graphs), 1, 1))
        return make_batch(graphs, node_count, 2 * node_count, invalid_padding=True)._replace(node_order=order)

    return pad


def test_stems_match_a_walk_along_each_helix(pad_sequences):
    sequence = "GGGAUCNAAUGGAUCCCAGU"
    strengths = {"CG": 1.0, "AU": 0.6, "GU": 0.3}

    def get_strength(i, j):
        is_valid = i >= 0 and j < len(sequence) and j - i >= 4
        return strengths.get("".join(sorted(sequence[i] + sequence[j])), 0) if is_valid else 0

    encode = jax.jit(lambda batch: encode_stems(GraphStructure(batch, Rows()), 8, jnp.float32))
    actual = np.asarray(encode(pad_sequences([sequence], 24)))[:, 0]
    for row, column in product(range(len(sequence)), repeat=2):
        i, j = sorted((row, column))
        if i == j:
            continue
        inside, outside = ([get_strength(i + sign * k, j - sign * k) for k in range(1, 7)] for sign in (1, -1))
        helices = [list(takewhile(bool, side)) for side in (inside, outside)]
        length = bool(get_strength(i, j)) * (1 + sum(map(len, helices)))
        expected = [get_strength(i, j), length > 0, sum(helices[0]) / 2, sum(helices[1]) / 2]
        expected += [np.dot(side, 0.75 ** np.arange(1, 7)) for side in (inside, outside)] + [length >= 3, length >= 4]
        np.testing.assert_allclose(actual[:, row, column], expected, atol=1e-6, err_msg=f"{row}, {column}")
    assert actual[7].any()


@pytest.mark.slow
@pytest.mark.parametrize(("node_count", "pair_axis_size"), [(12, 3), (9, 9)])
def test_logits_and_gradients_do_not_depend_on_padding_or_sharding(pad_sequences, node_count, pair_axis_size):
    sequence = "GGGAUAUCC"
    layers = {"stems": 8, "end_distances": 2, "convolutions": 2, "pair_convolution": True, "product_rank": 2}
    config = ModelConfig(1, 8, 4, 2, random_walk_steps=0, shortest_path_hops=0, chains="xla", remat="none", **layers)
    signature = Signature(17, "node", node_vocabulary=6, edge_vocabulary=1, symmetric=True, ordered=True)
    model = jax.jit(lambda: GraphTransformer(config, signature, rngs=nnx.Rngs(0)))()

    def compute_results(rows, model, batch):
        def compute_loss(model):
            logits = model(batch, rows=rows)[:1]
            is_valid = rows.indices(logits.shape[1])[None] < len(sequence)
            return jnp.where(is_valid, jax.nn.logsumexp(logits, axis=-1), 0).sum(), logits

        gradients, logits = jax.grad(compute_loss, has_aux=True)(model)
        return logits, jax.tree.map(rows.sum, gradients)

    expected_logits, expected_gradients = jax.jit(compute_results, static_argnums=0)(
        Rows(), model, pad_sequences([sequence], len(sequence))
    )
    context = sharding.ShardingContext(make_mesh(MeshConfig(data=1, pair=pair_axis_size)))
    specs = (sharding.REPLICATED, sharding.BATCH_SPECS), (sharding.LEVEL_SPECS["node"], sharding.REPLICATED)
    logits, gradients = context.jit_shard_map(compute_results, *specs)(
        model, pad_sequences([sequence, "ACGU"], node_count)
    )
    np.testing.assert_allclose(logits[:, : len(sequence), : len(sequence)], expected_logits, atol=1e-5)
    np.testing.assert_allclose(expected_logits, expected_logits.mT, atol=1e-6)
    for actual, expected in zip(*map(jax.tree.leaves, (gradients, expected_gradients)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
