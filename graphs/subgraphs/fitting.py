"""Fits the transform of the subgraphs' inputs on the training graphs."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float
from scipy import sparse

from shardgraph.graphs.containers.graph_set import GraphSet, is_labeled
from shardgraph.graphs.features.feature_types import MAX_SPARSE_DENSITY
from shardgraph.graphs.schema import Schema
from shardgraph.graphs.subgraph_spec import SubgraphSpec, encode_projection
from shardgraph.graphs.subgraphs.context import (
    STRUCTURE_BLOCK,
    Context,
    compute_quantiles,
    encode_categories,
    is_propagated,
    iterate_blocks,
    project_features,
)
from shardgraph.graphs.subgraphs.sparse_graph import SparseGraph
from shardgraph.graphs.subgraphs.store import SubgraphSource

_MAX_COMPONENTS = 128
_MAX_FITTED_ROWS = 2**15
_MAX_SAMPLED_SUBGRAPHS = 1024
# With this fraction of the cores' edges inside the subgraphs, and this many labels, the layers propagate the features
# themselves. Propagated features would then mostly help the model to memorize the training nodes.
_MIN_EDGE_COVERAGE = 0.98
_MIN_LABEL_COUNT = 1000


def fit_subgraph_spec(size: int, schema: Schema, graphs: GraphSet, base_schema: Schema | None) -> SubgraphSpec:
    """Returns the spec for subgraphs of `size` nodes, fitted on the training `graphs` or taken from `base_schema`."""
    if base_schema and (base_spec := base_schema.subgraphs):
        category_rows = schema.nodes.map_embedding_rows(base_schema.nodes)
        rows = [*category_rows, *range(base_schema.node_vocabulary_size, len(base_spec.projection))]
        return replace(base_spec, node_count=size, encoded_projection=encode_projection(base_spec.projection[rows]))

    graph = SparseGraph(graphs, schema.directed)
    numbers = graph.arrays["node_numbers"]
    column_count = schema.node_vocabulary_size + numbers.shape[1]
    is_projected = column_count > _MAX_COMPONENTS
    is_retained = np.ones(numbers.shape[1], bool)
    projection = np.eye(min(column_count, _MAX_COMPONENTS))
    if is_projected:
        is_retained = (numbers != 0).sum(axis=0) > MAX_SPARSE_DENSITY * graph.node_count
        projection = _fit_projection(graph, schema.node_vocabulary_size)
    is_around_pairs = schema.level == "pair"
    spec = SubgraphSpec(
        node_count=size,
        is_around_pairs=is_around_pairs,
        propagates_features=is_around_pairs or is_projected or not _are_halos_sufficient(graph, graphs, size),
        is_projected=is_projected,
        retained_columns=np.flatnonzero(is_retained).tolist(),
        encoded_projection=encode_projection(projection),
    )
    if column_count:
        spec = replace(spec, projection_mean=project_features(graph, spec).mean(axis=0, dtype=np.float64).tolist())

    quantiles, empty_blocks = {}, {}
    for name, block in iterate_blocks(graph, spec):
        empty_blocks[name] = block[:0].copy()
        # Principal components keep their relative variances, and are normalized by row instead.
        if not (is_projected and is_propagated(name)):
            quantiles[name] = compute_quantiles(block)
    source = SubgraphSource(graph, Context(empty_blocks), spec, symmetric=False)
    input_count = source.gather_arrays(graph.surround_pairs(np.zeros((0, 2), np.int64), size))["node_numbers"].shape[1]
    del empty_blocks[STRUCTURE_BLOCK]
    feature_count = len(spec.retained_columns) + sum(block.shape[1] for block in empty_blocks.values())
    return replace(spec, quantiles=quantiles, feature_count=feature_count, structural_count=input_count - feature_count)


def _are_halos_sufficient(graph: SparseGraph, graphs: GraphSet, size: int) -> bool:
    if max(is_labeled(group.labels).sum() for group in graphs.groups) < _MIN_LABEL_COUNT:
        return False
    partition = graph.partition_with_halos(size)
    sample = partition.select_subgraphs(slice(None, None, 1 + len(partition.counts) // _MAX_SAMPLED_SUBGRAPHS))
    subgraph_ids, senders, _, _ = graph.find_induced_edges(sample)
    core_nodes = sample.nodes[np.arange(size) < sample.core_counts[:, None]]
    covered_count = (senders < sample.core_counts[subgraph_ids]).sum()
    return bool(covered_count >= _MIN_EDGE_COVERAGE * np.diff(graph.edges.indptr)[core_nodes].sum())


def _fit_projection(graph: SparseGraph, vocabulary_size: int) -> Float[np.ndarray, "columns components"]:
    """Returns the map from the node features of `graph` to the leading singular vectors of their diffusion.

    Diffusion suppresses the directions in which neighbors differ at random. Columns are weighted as in TF-IDF.
    """
    from sklearn.preprocessing import normalize

    numbers = graph.arrays["node_numbers"]
    # A large graph is represented by the nodes of a few neighborhoods.
    nodes = np.arange(graph.node_count)
    if graph.node_count > _MAX_FITTED_ROWS:
        seeds = np.linspace(0, graph.node_count - 1, _MAX_FITTED_ROWS // 16).astype(np.int64)
        neighborhoods = graph.surround_pairs(np.column_stack([seeds, seeds]), 16)
        nodes = np.unique(neighborhoods.nodes[neighborhoods.node_mask])
    features = sparse.hstack(
        [encode_categories(graph, vocabulary_size)[nodes], sparse.csr_array(numbers[nodes])], "csr"
    )
    weights = (np.log((1 + len(nodes)) / (1 + features.count_nonzero(axis=0))) + 1).astype(np.float32)
    features = normalize(features @ sparse.diags_array(weights))
    diffusion = graph.diffusion[nodes][:, nodes]

    # Randomized subspace iteration, which never forms the diffused features: they are dense.
    rng = np.random.RandomState(0)
    basis = rng.standard_normal((features.shape[1], _MAX_COMPONENTS + 16)).astype(np.float32)
    for _ in range(4):
        diffused = diffusion @ (diffusion @ (features @ basis))
        basis, _ = np.linalg.qr(features.T @ (diffusion @ (diffusion @ diffused)))
    diffused = diffusion @ (diffusion @ (features @ basis))
    _, eigenvectors = np.linalg.eigh(diffused.T @ diffused)
    # Adam moves every input's weights at the same rate, which would give the weakest components the influence of the
    # strongest. After a random rotation, every input has the same mix of them.
    rotation, _ = np.linalg.qr(rng.standard_normal((_MAX_COMPONENTS, _MAX_COMPONENTS)))
    return weights[:, None] * (basis @ eigenvectors[:, -_MAX_COMPONENTS:] @ rotation)
