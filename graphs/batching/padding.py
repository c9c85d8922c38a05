"""Padding of graphs to one shape. Only a user's pair features have size N²: devices build the pair state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from shardgraph.graphs.batching.buckets import Shape
from shardgraph.graphs.containers.compact_columns import densify_matrix
from shardgraph.graphs.containers.graph_set import EDGE_ARRAY_NAMES, NODE_ARRAY_NAMES, GraphSet
from shardgraph.graphs.containers.segments import compute_offsets

AnyArray = np.ndarray | Array


class Batch(NamedTuple):
    """The input of the model. Entries beyond a graph's `n_node` and `n_edge` are padding, and are ignored.

    A field whose name starts with `node_` is sharded over the pair axis.
    """

    node_categories: Int[AnyArray, "graphs nodes node_columns"]
    """Categorical node features, as indices into one embedding table."""
    node_numbers: Float[AnyArray, "graphs nodes node_numbers"]
    """Standardized numerical node features."""
    senders: Int[AnyArray, "graphs edges"]
    """The source node of each edge, as an index within its graph."""
    receivers: Int[AnyArray, "graphs edges"]
    """The target node of each edge, as an index within its graph."""
    edge_categories: Int[AnyArray, "graphs edges edge_columns"]
    """Categorical edge features, as indices into one embedding table."""
    edge_numbers: Float[AnyArray, "graphs edges edge_numbers"]
    """Standardized numerical edge features."""
    n_node: Int[AnyArray, " graphs"]
    """The node count of each graph, which is 0 for a padding graph."""
    n_edge: Int[AnyArray, " graphs"]
    """The edge count of each graph."""
    ids: Int[AnyArray, " graphs"]
    """The index of each graph in its `GraphSet`, which seeds its dropout."""
    node_positions: Float[AnyArray, "graphs nodes dimensions"] | None = None
    """Node coordinates, in units of the root-mean-square radius of the training graphs, or in Å for atomic
    structures."""
    node_order: Float[AnyArray, "graphs nodes ordered"] | None = None
    """The sequence position of each node, as one column if the nodes are ordered."""
    node_pair_categories: Int[AnyArray, "graphs nodes all_nodes pair_columns"] | None = None
    """Each node's row of the categorical pair features. Without pair features, it has no columns."""
    node_pair_numbers: Float[AnyArray, "graphs nodes all_nodes pair_numbers"] | None = None
    """Each node's row of the standardized numerical pair features."""
    cells: Float[AnyArray, "graphs axes 3"] | None = None
    """For atomic structures, three lattice vectors, which are zero where an axis is not periodic. Otherwise none."""


def pad_graphs(graphs: GraphSet, ids: Sequence[int] | np.ndarray, shape: Shape | None = None) -> Batch:
    """Gathers graphs into a zero-padded batch of NumPy arrays.

    Args:
        graphs: The set to gather from, such as `dataset.splits["train"]`.
        ids: The indices in `graphs` of the graphs to gather, in order.
        shape: The padded dimensions, which must hold all of these graphs. The default is the smallest shape that does.
    """
    ids = np.asarray(ids, np.int64)
    arrays = graphs.packed.take(graphs.ids[ids])
    n_node = arrays["n_node"]
    n_edge = arrays["n_edge"]
    shape = shape or Shape(graphs=len(ids), nodes=int(n_node.max()), edges=max(1, int(n_edge.max())))
    node_padding = PaddingIndex(compute_offsets(n_node), n_node, (shape.graphs, shape.nodes))
    edge_padding = PaddingIndex(compute_offsets(n_edge), n_edge, (shape.graphs, shape.edges))

    def pad_graph_axis(values: np.ndarray) -> np.ndarray:
        return np.concatenate([values, np.zeros(shape.graphs - len(ids), values.dtype)]).astype(np.int32)

    def pad_pairs(values: np.ndarray | None, dtype: type) -> np.ndarray:
        if values is None:
            return np.zeros((shape.graphs, shape.nodes, 0, 0), dtype)
        is_node = np.arange(shape.nodes) < pad_graph_axis(n_node)[:, None]
        padded: np.ndarray = np.zeros((shape.graphs, shape.nodes, shape.nodes, values.shape[1]), dtype)
        padded[is_node[:, :, None] & is_node[:, None]] = values
        return padded

    cells = arrays.get("cells", np.zeros((len(ids), 0, 3), np.float32))
    return Batch(
        **{name: node_padding.pad_values(densify_matrix(arrays[name])) for name in NODE_ARRAY_NAMES},
        **{name: edge_padding.pad_values(arrays[name]) for name in EDGE_ARRAY_NAMES},
        n_node=pad_graph_axis(n_node),
        n_edge=pad_graph_axis(n_edge),
        ids=pad_graph_axis(ids),
        node_pair_categories=pad_pairs(arrays.get("pair_categories"), np.int32),
        node_pair_numbers=pad_pairs(arrays.get("pair_numbers"), np.float32),
        cells=np.pad(cells, ((0, shape.graphs - len(ids)), (0, 0), (0, 0))),
    )


class PaddingIndex:
    """Maps segments of a packed array to the rows of a padded array.

    Args:
        starts: The index in the packed array at which each segment starts.
        counts: The length of each segment.
        shape: The padded shape: (rows, length), or (rows,) if every segment has one item.
    """

    def __init__(self, starts: np.ndarray, counts: np.ndarray, shape: tuple[int, ...]) -> None:
        valid_mask = np.zeros(shape, bool).reshape(shape[0], -1)
        valid_mask[: len(counts)] = np.arange(valid_mask.shape[1]) < counts[:, None]
        rows, columns = np.nonzero(valid_mask)
        self._valid_mask = valid_mask.reshape(shape)
        self.source_indices = starts[rows] + columns
        """The index in the packed array of each valid entry, in row-major order."""

    def pad_values(self, values: np.ndarray) -> np.ndarray:
        """Returns a zero-padded array of `values`, which are the valid entries in row-major order."""
        padded = np.zeros(self._valid_mask.shape + values.shape[1:], values.dtype)
        padded[self._valid_mask] = values
        return padded

    def gather_and_pad(self, packed: np.ndarray) -> np.ndarray:
        """Gathers the segments from `packed`, and pads them."""
        return self.pad_values(packed[self.source_indices])

    def remove_padding(self, padded: np.ndarray) -> np.ndarray:
        """Returns the valid entries of `padded` in row-major order."""
        return padded[self._valid_mask]
