"""Sampling, bucketing, padding and prefetching."""

import threading

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgraph.graphs import DataConfig, load_dataset
from shardgraph.graphs.batching import BucketCosts, Buckets, CompiledBucketHistory, Sampler, Shape, pad_graphs, prefetch


@given(st.integers(1, 200), st.integers(1, 40), st.integers(0, 2**32 - 1))
def test_every_epoch_samples_every_graph_once(graph_count, batch_size, seed):
    sampler = Sampler(graph_count, batch_size, seed)
    for epoch in range(5):
        first_step = epoch * sampler.steps_per_epoch + 1
        batches = [sampler.sample_ids(step) for step in range(first_step, first_step + sampler.steps_per_epoch)]
        assert sorted(np.concatenate(batches)) == list(range(graph_count))
        assert max(map(len, batches)) <= min(batch_size, min(map(len, batches)) + 1)


def test_batch_depends_only_on_seed_and_step():
    batches = [Sampler(100, 8, 1).sample_ids(step).tolist() for step in range(1, 60)]
    assert [Sampler(100, 8, 1).sample_ids(step).tolist() for step in range(59, 0, -1)] == batches[::-1]
    assert Sampler(100, 8, 2).sample_ids(1).tolist() != batches[0] != batches[13]


@given(
    st.lists(st.integers(0, 400), min_size=1, max_size=60),
    st.sampled_from([None, 1, 7, 32]),
    st.sampled_from([None, 1, 4]),
    st.integers(1, 4),
    st.integers(1, 5),
)
def test_microbatches_contain_each_graph_once_and_fit_their_shapes(
    node_counts, batch_size, graphs_per_device, data_axis_size, pair_axis_size
):
    node_counts = np.array(node_counts)
    edge_counts = np.random.default_rng(0).integers(0, 1 + node_counts**2)
    buckets = Buckets.fit(
        node_counts,
        edge_counts,
        batch_size=batch_size,
        pairs_per_device=2000,
        graphs_per_device=graphs_per_device,
        data_axis_size=data_axis_size,
        pair_axis_size=pair_axis_size,
    )
    microbatches = list(buckets.split_into_microbatches(np.arange(len(node_counts))))
    assert sorted(np.concatenate([ids for _, ids in microbatches])) == list(range(len(node_counts)))
    for shape, ids in microbatches:
        assert shape.graphs % data_axis_size == shape.nodes % pair_axis_size == 0
        assert np.all(np.array(shape[:3]) >= (len(ids), node_counts[ids].max(), edge_counts[ids].max()))


def measure_padding_efficiency(node_counts, data_axis_size, pairs_per_device):
    buckets = Buckets.fit(
        node_counts, node_counts, batch_size=32, pairs_per_device=pairs_per_device, data_axis_size=data_axis_size
    )
    sampler = Sampler(len(node_counts), 32, 0)
    return buckets.compute_padding_efficiency([sampler.sample_ids(step + 1) for step in range(sampler.steps_per_epoch)])


def test_outlier_graph_does_not_increase_padding_of_others():
    node_counts = np.append(np.random.default_rng(0).integers(10, 30, 5000), 1000)
    assert measure_padding_efficiency(node_counts, 1, 1536) > 0.85


@pytest.mark.parametrize("costs", [BucketCosts(compilation=2**29), BucketCosts(dispatch=2**16)])
def test_high_bucket_cost_separates_only_outlier_graph(costs):
    node_counts = np.append(np.random.default_rng(0).integers(10, 38, 10_000), 1000)
    options = {"batch_size": 32, "pairs_per_device": 2**18}
    assert len(Buckets.fit(node_counts, node_counts, **options).shapes) > 2
    shapes = Buckets.fit(node_counts, node_counts, costs=costs, **options).shapes
    assert [shape[:2] for shape in shapes] == [(32 if costs.dispatch else 31, 37), (1, 1000)]


@pytest.mark.parametrize("data_axis_size", [1, 2])
def test_padding_efficiency_on_zinc(public_data_directory, data_axis_size):
    training_graphs = load_dataset(DataConfig(str(public_data_directory / "zinc12k"))).splits["train"]
    assert measure_padding_efficiency(training_graphs.graphs.n_node, data_axis_size, 1536) >= 0.85


def test_padding_preserves_edges_of_each_graph():
    graphs = [nx.path_graph(3), nx.empty_graph(1), nx.star_graph(4)]
    for index, graph in enumerate(graphs):
        graph.graph["y"] = index + 0.5
    training_graphs = load_dataset(DataConfig(), {"train": graphs}).splits["train"]
    batch = pad_graphs(training_graphs, [2, 1, 0], Shape(graphs=4, nodes=6, edges=9))
    assert batch.n_node.tolist() == [5, 1, 3, 0]
    for row, graph in enumerate(graphs[::-1]):
        edges = zip(batch.senders[row], batch.receivers[row], strict=True)
        assert set(list(edges)[: batch.n_edge[row]]) == set(graph.to_directed().edges)


def test_prefetch_loads_ahead_in_order_and_propagates_errors():
    third_started = threading.Event()

    def load_item(key):
        if key == 2:
            third_started.set()
        return 6 // (3 - key)

    items = prefetch(load_item, range(5))
    assert next(items) == 2
    assert third_started.wait(30)
    assert [next(items), next(items)] == [3, 6]
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_chunked_inference_reuses_compiled_shapes():
    rng = np.random.default_rng(0)
    compiled_shapes = []
    for chunk_index in range(30):
        node_counts = rng.lognormal(3.1, 0.4, 4096).astype(int) + 1
        history = CompiledBucketHistory(tuple(compiled_shapes), chunk_index)
        buckets = Buckets.fit(
            node_counts, 2 * node_counts, batch_size=None, pairs_per_device=1536, data_axis_size=2, history=history
        )
        assert all(
            shape.nodes >= node_counts[ids].max() for shape, ids in buckets.split_into_microbatches(np.arange(4096))
        )
        compiled_shapes += [shape for shape in buckets.shapes if shape not in compiled_shapes]
    assert len(compiled_shapes) <= 14
    assert buckets.compute_padding_efficiency([np.arange(4096)]) > 0.7
