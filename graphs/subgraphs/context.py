"""The context of each node: inputs that are computed on the whole graph, and so reach beyond any subgraph.

The context consists of named blocks of columns. No block depends on a label.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from shardgraph.graphs.subgraph_spec import SubgraphSpec
from shardgraph.graphs.subgraphs.sparse_graph import SparseGraph

STRUCTURE_BLOCK = "structure"
"""The last block, which depends on no feature."""
_DIFFUSION_STEPS = (2, 4, 8)
_MAX_COLUMNS_WITH_EXTREMES = 32
_QUANTILE_LEVELS = np.array([NormalDist().cdf(score) for score in np.linspace(-3, 3, 25)])
_QUANTILE_DECIMALS = 4
_MAX_QUANTILE_ROWS = 2**15
_CHUNK_ROWS = 4096
_EPSILON = 1e-12

type Block = Float[np.ndarray, "nodes columns"]


@dataclass(frozen=True)
class Context:
    """The normalized blocks of a graph, in float16."""

    blocks: dict[str, Block]

    @classmethod
    def compute(cls, graph: SparseGraph, spec: SubgraphSpec) -> "Context":
        """Returns the context of `graph`, normalized with the quantiles in `spec`."""
        blocks = {}
        for name, block in iterate_blocks(graph, spec):
            if name in spec.quantiles:
                blocks[name] = _convert_to_normal_scores(block, spec.quantiles[name])
            else:
                blocks[name] = normalize_rows(block).astype(np.float16)
        return cls(blocks)

    def gather_rows(self, nodes: Int[np.ndarray, " *shape"]) -> dict[str, np.ndarray]:
        """Returns each block's rows for `nodes`, in float32."""
        return {name: block[nodes].astype(np.float32) for name, block in self.blocks.items()}


def is_propagated(block_name: str) -> bool:
    """Returns whether the columns of the block `block_name` are the components of the projected features."""
    return block_name.startswith(("own", "mean", "diffusion"))


def iterate_blocks(graph: SparseGraph, spec: SubgraphSpec) -> Iterator[tuple[str, Block]]:
    """Yields the name and the values of each block of the context of `graph`, before normalization."""
    directions = {"": graph.neighbors}
    if graph.directed:
        directions = {" outgoing": graph.edges, " incoming": sparse.csr_array(graph.edges.T)}
    if spec.propagates_features and spec.projection.size:
        features = project_features(graph, spec) - np.array(spec.projection_mean, np.float32)
        yield "own", features
        for direction, matrix in directions.items():
            yield f"mean{direction}", _average_neighbors(matrix, features)
        if features.shape[1] <= _MAX_COLUMNS_WITH_EXTREMES and not spec.is_projected:
            yield "extremes", _describe_spread(graph.neighbors, features)
        for step in range(1, _DIFFUSION_STEPS[-1] + 1):
            features = graph.diffusion @ features
            if step in _DIFFUSION_STEPS:
                yield f"diffusion {step}", features
    if spec.propagates_features and graph.arrays["edge_numbers"].shape[1]:
        edge_count = graph.edges.nnz
        incidence = sparse.csr_array(
            (graph.edges.data, np.arange(edge_count), graph.edges.indptr), shape=(graph.node_count, edge_count)
        )
        yield "edges", _average_neighbors(incidence, graph.arrays["edge_numbers"])

    log_degrees = np.column_stack([np.log1p(matrix.sum(axis=1)) for matrix in directions.values()])
    columns = [log_degrees]
    if spec.propagates_features:
        neighbor_degrees = _average_neighbors(graph.neighbors, log_degrees)
        columns += [
            neighbor_degrees,
            _average_neighbors(graph.neighbors, neighbor_degrees),
            _describe_spread(graph.neighbors, log_degrees),
            np.log(graph.diffusion.sum(axis=1))[:, None],
        ]
    yield STRUCTURE_BLOCK, np.hstack(columns, dtype=np.float32)


def encode_categories(graph: SparseGraph, vocabulary_size: int) -> sparse.csr_array:
    """Returns the one-hot categorical node features of `graph`, with a column per row of the embedding table."""
    categories = graph.arrays["node_categories"]
    offsets = np.arange(graph.node_count + 1) * categories.shape[1]
    return sparse.csr_array(
        (np.ones(categories.size, np.float32), categories.ravel().astype(np.int64), offsets),
        shape=(graph.node_count, vocabulary_size),
    )


def project_features(graph: SparseGraph, spec: SubgraphSpec) -> Block:
    """Returns the product of the node features of `graph` and `spec.projection`."""
    numbers = graph.arrays["node_numbers"]
    vocabulary_size = len(spec.projection) - numbers.shape[1]
    features = numbers @ spec.projection[vocabulary_size:]
    if vocabulary_size:
        features += encode_categories(graph, vocabulary_size) @ spec.projection[:vocabulary_size]
    # The length of a bag of words says little about its class.
    return normalize_rows(features) if spec.is_projected else features


def normalize_rows(values: np.ndarray) -> np.ndarray:
    """Returns `values` with a root mean square of 1 along the last axis, or 0 where it is 0."""
    mean_squares = np.einsum("...c,...c->...", values, values) / values.shape[-1]
    return values / np.sqrt(mean_squares + _EPSILON)[..., None]


def compute_quantiles(block: Block) -> list[list[float]]:
    """Returns the quantiles of each column of `block`. They are rounded, so that rounding errors are not amplified."""
    sample = block[:: 1 + len(block) // _MAX_QUANTILE_ROWS].astype(np.float64)
    return np.quantile(sample, _QUANTILE_LEVELS, axis=0).T.round(_QUANTILE_DECIMALS).tolist()


def _convert_to_normal_scores(block: Block, quantiles: list[list[float]]) -> Block:
    """Maps each column of `block` from its `quantiles` to a standard normal distribution, in float16."""
    scores = np.empty(block.shape, np.float16)
    mappings = []
    for column_quantiles in quantiles:
        knots, indices = np.unique(column_quantiles, return_inverse=True)
        is_first = np.diff(indices, prepend=-1) > 0
        levels = (_QUANTILE_LEVELS[is_first] + _QUANTILE_LEVELS[np.roll(is_first, -1)]) / 2  # A tie gets its mid-rank.
        mappings.append((knots, list(map(NormalDist().inv_cdf, levels))))
    for start in range(0, len(block), _CHUNK_ROWS):
        columns = zip(block[start : start + _CHUNK_ROWS].T, mappings, strict=True)
        scores[start : start + _CHUNK_ROWS] = np.array([np.interp(column, *mapping) for column, mapping in columns]).T
    return scores


def _average_neighbors(matrix: sparse.csr_array, values: Block) -> Block:
    return (matrix @ values) / np.maximum(np.diff(matrix.indptr), 1).astype(np.float32)[:, None]


def _describe_spread(matrix: sparse.csr_array, values: Block) -> Block:
    """Returns the standard deviation, the minimum and the maximum of each column of `values` over the neighbors."""
    has_neighbors = np.diff(matrix.indptr) > 0
    starts, counts = matrix.indptr[:-1][has_neighbors], np.diff(matrix.indptr)[has_neighbors]
    spread = np.zeros((len(values), values.shape[1], 3), np.float32)
    for index, column in enumerate(values.T if matrix.nnz else ()):
        messages = column[matrix.indices].astype(np.float64)
        means = np.add.reduceat(messages, starts) / counts
        deviations = np.sqrt(np.add.reduceat((messages - means.repeat(counts)) ** 2, starts) / counts)
        extremes = np.minimum.reduceat(messages, starts), np.maximum.reduceat(messages, starts)
        spread[has_neighbors, index] = np.column_stack([deviations, *extremes])
    return spread.reshape(len(values), -1)
