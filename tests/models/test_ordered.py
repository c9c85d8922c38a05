"""Rotary embeddings, relative positions, the attention window and grouped key heads."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from shardgraph.graphs import InputError
from shardgraph.models import GraphTransformer, ModelConfig, Signature
from shardgraph.models.encodings.relative_position import encode_relative_position
from shardgraph.models.rotary import apply_rope
from shardgraph.models.structure import GraphStructure
from shardgraph.parallel import MeshConfig, Rows, make_mesh, sharding

CONFIG = ModelConfig(layers=1, node_width=32, pair_width=4, heads=4, kv_heads=2, window=3, chunk_pairs=1)
SIGNATURE = Signature(1, "node", 3, 1, 3, 1, ordered=True)
POSITIONS = np.array([4, 0, 1, 2, 9, 7, 30, 5.5, 3, 10, 11])


@pytest.fixture(scope="module")
def model():
    return jax.jit(lambda: GraphTransformer(CONFIG, SIGNATURE, rngs=nnx.Rngs(0)))()


@pytest.fixture(scope="module")
def batch(make_batch):
    order = np.append(POSITIONS, np.nan).astype(np.float32)[None, :, None]
    return make_batch([nx.gnm_random_graph(11, 14, seed=0)], 12, 30, invalid_padding=True)._replace(node_order=order)


def rotate_as_complex(x, positions, channels):
    """Applies RoPE as a complex product, in float64."""
    half = channels // 2
    rotations = np.exp(1j * positions[:, None] / 10_000 ** (np.arange(half) / half))
    product = (x[..., :half] + 1j * x[..., half:channels]) * rotations
    return np.concatenate([product.real, product.imag, x[..., channels:]], axis=-1)


@given(st.sampled_from([2, 6, 8]), st.integers(0, 1000))
def test_rope_matches_complex_product(channels, seed):
    rng = np.random.default_rng(seed)
    x, positions = rng.normal(size=(1, 2, 5, 8)), rng.integers(300, size=5).astype(float)
    actual = apply_rope(jnp.asarray(x), jnp.asarray(positions[None]), channels)
    np.testing.assert_allclose(actual, rotate_as_complex(x, positions, channels), atol=1e-4)


def test_relative_positions_are_exact_nearby_and_interpolated_beyond(make_batch):
    positions = np.array([100, 101, 96, 108, 112, 9000], np.float32)
    batch = make_batch([nx.empty_graph(6)], 6, 1)._replace(node_order=positions[None, :, None])
    first_row = np.asarray(encode_relative_position(GraphStructure(batch, Rows()), 16, jnp.float32))[:, 0, 0].T
    expected = np.zeros((6, 16))
    expected[[1, 2, 3, 5], [8, 4, 12, 15]] = 1
    expected[4, 12:14] = np.log2(16 / 12), np.log2(12 / 8)
    np.testing.assert_allclose(first_row, expected, atol=1e-6)


def test_attention_weights_and_block_match_float64(model, batch):
    states = jax.device_get(jax.jit(lambda model: model.states(batch))(model))
    params = jax.tree.map(lambda x: np.float64(x[0]), nnx.to_pure_dict(nnx.state(model.blocks)))

    def normalize(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    def project(x, name, module="pairs_to_nodes"):
        return x @ params[module][name]["kernel"]

    x, z = np.float64(states.nodes[0, 0, :11]), normalize(np.float64(states.pairs[1, 0, :11, :11]))
    q, k, v = (project(normalize(x), name).reshape(11, -1, 8).swapaxes(0, 1) for name in ("query", "key", "value"))
    logits = rotate_as_complex(q, POSITIONS, 4) @ rotate_as_complex(k, POSITIONS, 4).repeat(2, 0).mT / 8**0.5
    logits += project(z, "bias").transpose(2, 0, 1)
    attention = softmax(np.where(abs(POSITIONS[:, None] - POSITIONS) <= 3, logits, -np.inf), axis=-1)
    np.testing.assert_allclose(states.attention[0, 0, :, :11, :11], attention, atol=1e-5)

    attended = (attention @ v.repeat(2, 0)).swapaxes(0, 1).reshape(11, 32) / (
        1 + np.exp(-project(normalize(x), "gate"))
    )
    adjacency = nx.to_numpy_array(nx.gnm_random_graph(11, 14, seed=0))
    sums = np.hstack([np.einsum("ij,ijc->ic", mask, z) for mask in (np.eye(11), adjacency)])
    x = x + project(attended, "output") + project(sums, "pair_output")
    gate, value = (project(normalize(x), name, "node_feed_forward") for name in ("gate", "value"))
    x += project(gate / (1 + np.exp(-gate)) * value, "output", "node_feed_forward")
    np.testing.assert_allclose(states.nodes[1, 0, :11], x, atol=1e-4)


def test_outputs_and_gradients_are_invariant_to_position_shift_and_mesh(model, batch):
    def compute_gradients(rows, model, batch):
        def compute_loss(model):
            outputs = model(batch, rows=rows)
            return jnp.sin(outputs).sum(), outputs

        gradients, outputs = jax.grad(compute_loss, has_aux=True)(model)
        return outputs, jax.tree.map(lambda x: x[None], gradients)

    def make_runner(pair):
        context = sharding.ShardingContext(make_mesh(MeshConfig(data=1, pair=pair)))
        specs = (sharding.REPLICATED, sharding.BATCH_SPECS), (sharding.LEVEL_SPECS["node"], sharding.PER_DEVICE)
        sharded_function = context.jit_shard_map(compute_gradients, *specs)

        def run_with_order(order):
            outputs, gradients = jax.device_get(sharded_function(model, batch._replace(node_order=order)))
            return np.concatenate([outputs.ravel(), *(leaf.sum(0).ravel() for leaf in jax.tree.leaves(gradients))])

        return run_with_order

    run_unsharded = make_runner(1)
    for actual in (run_unsharded(batch.node_order + 17), make_runner(3)(batch.node_order)):
        np.testing.assert_allclose(actual, run_unsharded(batch.node_order), atol=1e-4, equal_nan=False)
    assert np.abs(run_unsharded(-batch.node_order) - run_unsharded(batch.node_order))[:11].max() > 1e-3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"kv_heads": 3}, "must divide"),
        ({"relative_positions": 3}, "even"),
        ({"rotary": 0.1}, "at least two"),
        ({"rotary": 8}, "fraction"),
        ({"window": 0}, "no order"),
        ({"rotary": 1}, "no order"),
    ],
)
def test_config_rejects_invalid_sequence_options(overrides, message):
    with pytest.raises(InputError, match=message):
        replace(CONFIG, **{"window": None} | overrides).adapt_to_data(0, ordered=False)
