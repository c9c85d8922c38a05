"""Storage of subgraphs that holds only node indices. Features and edges are gathered for each microbatch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from shardgraph.graphs.containers.graph_set import EDGE_ARRAY_NAMES, NODE_ARRAY_NAMES, PackedGraphs
from shardgraph.graphs.containers.segments import compute_offsets
from shardgraph.graphs.subgraph_spec import SubgraphSpec
from shardgraph.graphs.subgraphs.context import Context, is_propagated, normalize_rows
from shardgraph.graphs.subgraphs.sparse_graph import NodeLists, SparseGraph

# The few columns that relate a node to its pair would otherwise be lost among hundreds of features.
_PAIR_COLUMN_SCALE = 4.0


@dataclass(frozen=True, eq=False)
class SubgraphSource:
    """A graph with its context, from which the arrays of any subgraph are gathered."""

    graph: SparseGraph
    context: Context
    spec: SubgraphSpec
    symmetric: bool
    """Whether a pair and its reverse are the same item."""

    def gather_arrays(self, node_lists: NodeLists) -> dict[str, np.ndarray]:
        """Returns the arrays of `PackedGraphs.take` for the subgraphs `node_lists`."""
        source_arrays = self.graph.arrays
        nodes = node_lists.nodes[node_lists.node_mask]
        subgraph_ids, senders, receivers, edges = self.graph.find_induced_edges(node_lists)
        arrays = {name: source_arrays[name][nodes] for name in NODE_ARRAY_NAMES}
        arrays |= {name: source_arrays[name][edges] for name in EDGE_ARRAY_NAMES[2:]}
        arrays |= {"senders": senders, "receivers": receivers, "n_node": node_lists.counts}
        arrays["n_edge"] = np.bincount(subgraph_ids, minlength=len(node_lists.counts))

        numbers = arrays["node_numbers"][:, self.spec.retained_columns]
        blocks = self.context.gather_rows(nodes)
        columns = [numbers.toarray() if sparse.issparse(numbers) else numbers, *blocks.values()]
        if self.spec.is_around_pairs:
            columns.append(_PAIR_COLUMN_SCALE * self._relate_to_pairs(node_lists, blocks))
        arrays["node_numbers"] = np.hstack(columns, dtype=np.float32)
        return {name: array if array.dtype.kind == "f" else array.astype(np.int32) for name, array in arrays.items()}

    def _relate_to_pairs(self, node_lists: NodeLists, blocks: dict[str, np.ndarray]) -> Float[np.ndarray, "nodes _"]:
        """Returns how each node relates to the pair that its subgraph surrounds, given the nodes' context `blocks`.

        For both nodes of the pair, the columns say whether the node is that one, and give its cosine similarity to it
        in each block. The last two describe the pair's common neighbors in the whole graph.
        """
        starts = compute_offsets(node_lists.counts)[:-1]
        pair_rows = np.column_stack([starts, starts + node_lists.core_counts - 1])
        endpoint_rows = pair_rows.repeat(node_lists.counts, axis=0)
        relations = [endpoint_rows == np.arange(len(endpoint_rows))[:, None]]
        for block in (normalize_rows(block) for name, block in blocks.items() if is_propagated(name)):
            relations.append(np.einsum("nc,nec->ne", block, block[endpoint_rows]) / block.shape[1])
        if self.symmetric:
            relations = [np.sort(relation, axis=1) for relation in relations]
        common_neighbors = self.graph.count_common_neighbors(node_lists.nodes[node_lists.node_mask][pair_rows])
        return np.hstack([*relations, np.log1p(common_neighbors).repeat(node_lists.counts, axis=0)])


@dataclass(frozen=True, eq=False)
class SubgraphStore(PackedGraphs):
    """Subgraphs of `source`. In `arrays`, `n_node` and `n_edge` are upper bounds, and the other arrays have no rows."""

    source: SubgraphSource
    list_nodes: Callable[[Int[np.ndarray, " subgraphs"]], NodeLists]
    """Returns the nodes of the subgraphs that have the given indices."""

    @classmethod
    def create(
        cls,
        source: SubgraphSource,
        list_nodes: Callable[[np.ndarray], NodeLists],
        n_node: np.ndarray,
        n_edge: np.ndarray,
    ) -> "SubgraphStore":
        """Returns the store of the subgraphs of `list_nodes`, which have at most `n_node` nodes and `n_edge` edges."""
        arrays = source.gather_arrays(list_nodes(np.arange(0))) | {"n_node": n_node, "n_edge": n_edge}
        return cls(arrays, lambda _, index: f"subgraph {index} (data.subgraph_nodes)", source, list_nodes)

    def take(self, ids: Int[np.ndarray, " graphs"]) -> dict[str, np.ndarray]:
        return self.source.gather_arrays(self.list_nodes(ids))
