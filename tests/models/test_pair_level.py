"""The pair head, directed edges, distances and the states of each layer."""

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
from flax import nnx
from scipy.spatial.transform import Rotation

from shardgraph.models import GraphTransformer, ModelConfig, Signature
from shardgraph.models.layers import NODES, rms_norm
from shardgraph.models.structure import GraphStructure
from shardgraph.parallel import MeshConfig, Rows, make_mesh, sharding

CONFIG = ModelConfig(
    layers=2, node_width=8, pair_width=4, heads=2, random_walk_steps=2, shortest_path_hops=0, chunk_pairs=1
)
SIGNATURE = Signature(2, "pair", 3, 1, 3, 1, dimensions=3, directed=True, symmetric=True)


@pytest.fixture(scope="module")
def model():
    return jax.jit(lambda: GraphTransformer(CONFIG, SIGNATURE, rngs=nnx.Rngs(0)))()


@pytest.fixture(scope="module")
def batch(make_batch):
    """Two of its 19 points coincide, and its padding is NaN."""
    positions = np.random.default_rng(0).normal(size=(1, 20, 3)).astype(np.float32)
    positions[0, 1], positions[0, 19] = positions[0, 0], np.nan
    graph = nx.gnm_random_graph(19, 30, seed=0, directed=True)
    return make_batch([graph], 20, 33, invalid_padding=True)._replace(node_positions=positions)


@jax.jit
def apply_model(model, batch):
    return model(batch)


def test_outputs_are_invariant_to_rigid_motion_but_not_to_scaling(model, batch):
    def predict_with_positions(positions):
        return apply_model(model, batch._replace(node_positions=positions.astype(np.float32)))

    transformed = -batch.node_positions @ Rotation.random(rng=0).as_matrix() + 3
    np.testing.assert_allclose(
        predict_with_positions(transformed), predict_with_positions(batch.node_positions), atol=1e-4, equal_nan=False
    )
    assert (
        np.abs(predict_with_positions(2 * batch.node_positions) - predict_with_positions(batch.node_positions)).max()
        > 0.01
    )


def test_listed_pair_outputs_and_gradients_match_with_sharded_rows(model, batch):
    pairs = np.array([[[0, 1], [18, 2], [7, 7], [2, 18]]], np.int32)

    def compute_gradients(rows, model, batch):
        def compute_loss(model, positions):
            outputs = model(batch._replace(node_positions=positions), pairs=pairs, rows=rows)
            return jnp.sin(outputs).sum() / rows.devices, outputs

        (gradients, dpositions), outputs = jax.grad(compute_loss, (0, 1), has_aux=True)(model, batch.node_positions)
        return outputs, dpositions, jax.tree.map(lambda x: x[None], gradients)

    def run_on_mesh(pair):
        specs = (sharding.LEVEL_SPECS["pair"], sharding.LEVEL_SPECS["node"], sharding.PER_DEVICE)
        context = sharding.ShardingContext(make_mesh(MeshConfig(data=1, pair=pair)))
        *values, gradients = context.jit_shard_map(
            compute_gradients, (sharding.REPLICATED, sharding.BATCH_SPECS), specs
        )(model, batch)
        return *values, *(leaf.sum(0) for leaf in jax.tree.leaves(jax.device_get(gradients)))

    unsharded = run_on_mesh(1)
    all_outputs = np.asarray(apply_model(model, batch))[0]
    np.testing.assert_allclose(
        unsharded[0][0], [(all_outputs[i, j] + all_outputs[j, i]) / 2 for i, j in pairs[0]], atol=1e-5
    )
    for actual, expected in zip(run_on_mesh(4), unsharded, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4, equal_nan=False)


def test_directed_model_distinguishes_incoming_edges(make_batch):
    signature = Signature(1, "node", 3, 1, 3, 1, directed=True)
    config = ModelConfig(layers=1, node_width=8, pair_width=4)
    model = jax.jit(lambda: GraphTransformer(config, signature, rngs=nnx.Rngs(0)))()
    graph = nx.empty_graph(3, nx.DiGraph)
    graph.add_edge(0, 1)
    _, receiver, isolated = np.asarray(apply_model(model, make_batch([graph], 3, 2)))[0, :, 0]
    assert abs(receiver - isolated) > 1e-3


def test_returned_attention_weights_reproduce_next_states(model, batch):
    @jax.jit
    def recompute_node_states(model):
        states, structure = model.states(batch), GraphStructure(batch, Rows(), directed=True)
        block = jax.tree.map(lambda stacked: stacked[1], model.blocks)
        x, z = states.nodes[1], rms_norm(states.pairs[2], NODES)
        to_nodes, normalized = block.pairs_to_nodes, rms_norm(x, NODES)
        _, _, values = to_nodes.split_heads([to_nodes.value(normalized)] * 3, structure)
        sums = jnp.einsum("mgij,gijc->gimc", 1.0 * structure.readout_masks, z).reshape(*x.shape[:2], -1)
        x += to_nodes.compute_update(to_nodes.gate(normalized), states.attention[1] @ values, sums)
        return x + block.node_feed_forward(x), states.nodes[2]

    np.testing.assert_allclose(*(x[:, :19] for x in recompute_node_states(model)), atol=1e-4, equal_nan=False)
