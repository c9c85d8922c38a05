"""The limit on nodes that a file only declares, which cost memory in no proportion to the size of the file."""

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.records import ReadOptions, Records

MAX_EMPTY_NODES = 2**22
"""The maximum number of nodes in a dataset that have no edge, feature or label."""


class EmptyNodeCounter:
    """Counts the nodes that have no edge, feature or label, and raises `InputError` past `MAX_EMPTY_NODES`."""

    def __init__(self, options: ReadOptions) -> None:
        self._is_enabled = options.version >= 2
        self._count = 0

    def add_graph(self, node_count: int, edge_count: int, location: str) -> None:
        """Counts the nodes of the graph at `location` that its `edge_count` edges cannot reach."""
        self._count += max(node_count - 2 * edge_count, 0)
        if self._is_enabled and self._count > MAX_EMPTY_NODES:
            raise InputError(
                f"{location} declares {node_count:,} nodes, which brings the dataset to {self._count:,} nodes without "
                f"an edge, a feature or a label; the limit is {MAX_EMPTY_NODES:,}. Correct the node counts."
            )

    def add_records(self, records: Records) -> None:
        """Counts the nodes of each graph of `records`."""
        graphs = records.graphs
        if graphs.node_features or (records.nodes and records.nodes.names):
            return
        for graph in (graphs.n_node > 2 * graphs.n_edge).nonzero()[0].tolist():
            table = records.valid_table
            node_count = int(graphs.n_node[graph])
            if not any(isinstance(cells[graph], list) and len(cells[graph]) == node_count for cells in table.cells):
                self.add_graph(node_count, int(graphs.n_edge[graph]), table.format_location(graph))
