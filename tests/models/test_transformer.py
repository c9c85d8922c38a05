from dataclasses import replace
from functools import cache
from itertools import pairwise

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from shardgraph.models import GraphTransformer, ModelConfig, Signature
from shardgraph.parallel import MeshConfig, make_mesh, sharding

CONFIG = ModelConfig(layers=2, node_width=16, pair_width=4, heads=2, random_walk_steps=4, shortest_path_hops=3)


def create_model(level="graph", config=CONFIG, dtype=jnp.float32):
    signature = Signature(2, level, node_vocabulary=3, node_numbers=1, edge_vocabulary=3, edge_numbers=1)
    return jax.jit(lambda: GraphTransformer(config, signature, rngs=nnx.Rngs(0), dtype=dtype))()


def make_random_graph(node_count, seed=0):
    rng = np.random.default_rng(seed)
    graph = nx.gnm_random_graph(node_count, node_count + 2, seed=seed)
    for items in (graph.nodes, graph.edges):
        for item in items:
            items[item]["category"] = int(rng.integers(3))
    return graph


@pytest.fixture(scope="module")
def model():
    return create_model()


@pytest.fixture(scope="module")
def node_model():
    return create_model("node")


@jax.jit
def apply_model(model, batch):
    return model(batch)


@jax.jit
def differentiate_first_graph(model, batch):
    return jax.value_and_grad(lambda model: model(batch)[0].sum())(model)


def assert_trees_close(actual, expected, atol=2e-5):
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, atol=atol, rtol=1e-4, equal_nan=False)


def test_graph_output_is_independent_of_batch_and_padding(model, make_batch):
    propane = nx.path_graph(3)
    unbatched = differentiate_first_graph(model, make_batch([propane], 3, 4))
    padded_batch = make_batch([propane, make_random_graph(60), nx.empty_graph(0)], 64, 130, invalid_padding=True)
    assert_trees_close(differentiate_first_graph(model, padded_batch), unbatched)


def test_every_parameter_has_gradient_in_every_layer(model, make_batch):
    graph = nx.path_graph(3)
    graph.nodes[0]["category"] = graph.edges[0, 1]["category"] = 1
    _, gradients = differentiate_first_graph(model, make_batch([graph], 3, 4))
    assert all(np.any(leaf) for leaf in jax.tree.leaves(gradients))
    assert all(np.any(layer) for leaf in jax.tree.leaves(gradients.blocks) for layer in np.asarray(leaf))


@pytest.mark.parametrize("node_count", [0, 1, 2])
def test_graphs_without_edges_are_finite(model, make_batch, node_count):
    actual = differentiate_first_graph(model, make_batch([nx.empty_graph(node_count)], 3, 4, invalid_padding=True))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(actual))


@given(order=st.permutations(range(9)), seed=st.integers(0, 99))
def test_outputs_are_permutation_equivariant(model, node_model, make_batch, order, seed):
    graph = make_random_graph(9, seed)
    batch = make_batch([graph, nx.relabel_nodes(graph, dict(enumerate(order)))], 9, 22)
    shuffle = np.random.default_rng(seed).permutation(22)
    for edges in (batch.senders, batch.receivers, batch.edge_categories, batch.edge_numbers):
        edges[1] = edges[1][shuffle]
    original, renumbered = np.asarray(apply_model(model, batch))
    np.testing.assert_allclose(renumbered, original, atol=1e-5)
    original, renumbered = np.asarray(apply_model(node_model, batch))
    np.testing.assert_allclose(renumbered[order], original, atol=1e-5)


@pytest.mark.parametrize("has_encodings", [True, False])
def test_model_distinguishes_hexagon_from_two_triangles(make_batch, has_encodings):
    # Without encodings, only the 2-FWL update can tell them apart.
    model = create_model(config=CONFIG if has_encodings else replace(CONFIG, random_walk_steps=0, shortest_path_hops=0))
    triangles = nx.disjoint_union(nx.cycle_graph(3), nx.cycle_graph(3))
    hexagon, other = np.asarray(apply_model(model, make_batch([nx.cycle_graph(6), triangles], 9, 22)))
    assert np.abs(hexagon - other).max() > 1e-3


def test_sharded_rows_match_unsharded_outputs_and_gradients(node_model, make_batch):
    # The second graph leaves three of its devices with only padding.
    batch = make_batch([make_random_graph(37), nx.path_graph(2)], 40, 80, invalid_padding=True)

    def compute_gradients(rows, model, batch):
        gradients = jax.grad(lambda model: jnp.sin(model(batch, rows=rows)).sum())(model)
        return model(batch, rows=rows), jax.tree.map(lambda x: x[None], gradients)

    def run_on_mesh(data, pair):
        specs = (sharding.REPLICATED, sharding.BATCH_SPECS), (sharding.LEVEL_SPECS["node"], sharding.PER_DEVICE)
        sharded = sharding.ShardingContext(make_mesh(MeshConfig(data=data, pair=pair))).jit_shard_map(
            compute_gradients, *specs
        )
        values, gradients = jax.device_get(sharded(node_model, batch))
        return values, [leaf.sum(0) for leaf in jax.tree.leaves(gradients)]

    assert_trees_close(run_on_mesh(2, 4), run_on_mesh(1, 1), atol=1e-4)


@pytest.mark.slow
def test_remat_and_chunking_reduce_memory_and_preserve_gradients(make_batch):
    # Chunks of 8 rows overlap at the end of 61.
    batch = make_batch([make_random_graph(60)], 61, 130)
    results, temporary_bytes = [], []
    for remat, chunk_pairs in [("none", None), ("pairs", None), ("blocks", None), ("blocks", 1)]:
        model = create_model(
            config=replace(CONFIG, layers=6, dropout=0.2, chains="xla", remat=remat, chunk_pairs=chunk_pairs)
        )
        run = jax.jit(jax.value_and_grad(lambda model: model(batch, dropout_key=jax.random.key(0)).sum()))
        compiled = run.lower(model).compile()
        results.append(compiled(model))
        temporary_bytes.append(compiled.memory_analysis().temp_size_in_bytes)
    for result in results[1:]:
        assert_trees_close(result, results[0])
    assert all(current < 0.8 * previous for previous, current in pairwise(temporary_bytes)), temporary_bytes


@pytest.fixture(scope="module")
def compute_dropout_gradients(make_batch):
    """`compute_dropout_gradients(backend, remat, device_count)` returns the gradients of one model on one batch."""
    batch = make_batch([make_random_graph(21), nx.path_graph(2)], 22, 50, invalid_padding=True)
    config = replace(CONFIG, pair_width=8, dropout=0.2, attention="xla", interpret=True)
    params = jax.tree.leaves(create_model("node", config))

    def compute_gradients(rows, model, batch):
        gradients = jax.grad(lambda model: jnp.sin(model(batch, rows=rows, dropout_key=jax.random.key(0))).sum())(model)
        return jax.tree.map(lambda x: x[None], gradients)

    @cache
    def run_on_mesh(backend, remat, device_count):
        abstract_model = jax.eval_shape(lambda: create_model("node", replace(config, chains=backend, remat=remat)))
        model = jax.tree.structure(abstract_model).unflatten(params)
        context = sharding.ShardingContext(make_mesh(MeshConfig(data=1, pair=device_count)))
        run_step = context.jit_shard_map(
            compute_gradients, (sharding.REPLICATED, sharding.BATCH_SPECS), sharding.PER_DEVICE
        )
        return [leaf.sum(0) for leaf in jax.tree.leaves(jax.device_get(run_step(model, batch)))]

    return run_on_mesh


@pytest.mark.parametrize(("backend", "remat"), [("numba", "pairs"), ("numba", "blocks"), ("pallas_tpu", "pairs")])
def test_fused_backends_match_xla_with_sharded_rows_and_dropout(compute_dropout_gradients, backend, remat):
    expected = compute_dropout_gradients("xla", "pairs", 1)
    assert_trees_close(compute_dropout_gradients(backend, remat, 2), expected, atol=1e-4)


def test_hlo_size_is_independent_of_depth(make_batch):
    def count_hlo_lines(layers):
        model = jax.eval_shape(lambda: create_model(config=replace(CONFIG, layers=layers)))
        return differentiate_first_graph.lower(model, make_batch([make_random_graph(9)], 9, 22)).as_text().count("\n")

    assert count_hlo_lines(24) == count_hlo_lines(2)


def test_layers_have_named_scopes(model, make_batch):
    text = apply_model.lower(model, make_batch([make_random_graph(9)], 9, 22)).as_text(debug_info=True)
    scopes = ["encodings/random_walk_steps", "embedding/nodes", "block/pair_prologue", "block/pair_product"]
    scopes += ["pair_epilogue", "attention", "block/node_update", "node_feed_forward/swiglu", "head/pooling"]
    assert [scope for scope in scopes if f"{scope}/" not in text] == []


def test_bfloat16_model_has_float32_parameters_and_outputs(model, make_batch):
    batch = make_batch([make_random_graph(9), make_random_graph(7)], 9, 22)
    bfloat16_model = create_model(dtype=jnp.bfloat16)
    assert {leaf.dtype for leaf in jax.tree.leaves((bfloat16_model, apply_model(bfloat16_model, batch)))} == {
        np.dtype("float32")
    }
    assert 0 < np.abs(apply_model(bfloat16_model, batch) - apply_model(model, batch)).max() < 0.03


def test_dropout_requires_key(model, make_batch):
    batch = make_batch([make_random_graph(9), make_random_graph(7)], 9, 22)
    dropout_model = create_model(config=replace(CONFIG, dropout=0.5))
    np.testing.assert_array_equal(apply_model(dropout_model, batch), apply_model(model, batch))
    run = jax.jit(lambda seed: dropout_model(batch, dropout_key=jax.random.key(seed)))
    assert not np.allclose(run(0), run(1))


def test_model_learns_in_custom_training_loop(make_batch):
    model = create_model()
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    batch = make_batch([make_random_graph(9, seed) for seed in range(2)], 9, 22)

    @nnx.jit
    def run_step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda m: ((m(batch) - jnp.eye(2)) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return loss

    losses = [run_step(model, optimizer) for _ in range(80)]
    assert losses[-1] < losses[0] / 20
