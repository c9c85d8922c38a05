"""A device's rows of each graph's masks and adjacency, built from edge lists."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from shardgraph.graphs.batching import Batch
from shardgraph.kernels.pairwise import xla
from shardgraph.kernels.pairwise.layer import PairLayer, Pairs
from shardgraph.parallel import Rows

_MAX_LAUNCH_BOUND_NODES = 256


class GraphStructure:
    """Which nodes and edges are valid, and which are adjacent. Row i, column j stands for the edge from i to j.

    It describes one device's rows of a batch, with these attributes:

    - `adjacency`, `identity` and `pair_mask` are boolean, `[graphs, rows, nodes]`.
    - `row_mask` is `[graphs, rows]`, `node_mask` is `[graphs, nodes]`, and `n_node` is `[graphs]`.
    - `degree` is the out-degree of every node, `[graphs, nodes]`, and `row_ids` has the node index of each row.
    - `senders`, `receivers` and `edge_mask` are the complete edge lists, `[graphs, edges]`.
    - `node_categories` has the categorical features of the rows, and `edge_categories` those of all the edges.
    - `positions` has the coordinates of the rows, and `rows` is the row sharding.
    - `cells` has the lattice vectors of atomic structures, as in `Batch`.
    """

    def __init__(
        self,
        batch: Batch,
        rows: Rows,
        directed: bool = False,
        window: float | None = None,
        pair_layer: PairLayer = xla.LAYER,
        attend_to: str = "all",
    ) -> None:
        """`pair_layer` is the backend that was selected for these sizes."""
        self.rows = rows
        self.pair_layer = pair_layer
        self.positions = (
            jnp.zeros((*batch.node_categories.shape[:2], 0)) if batch.node_positions is None else batch.node_positions
        )
        self.node_categories = jnp.asarray(batch.node_categories)
        self.edge_categories = jnp.asarray(batch.edge_categories)
        self.graph_count: int = batch.node_categories.shape[0]
        self.cells = jnp.zeros((self.graph_count, 0, 3)) if batch.cells is None else jnp.asarray(batch.cells)
        self.row_count: int = batch.node_categories.shape[1]
        self.node_count = self.row_count * rows.devices
        self.row_ids = rows.indices(self.row_count)
        self.n_node = jnp.asarray(batch.n_node)
        self.row_mask: Bool[Array, "graphs rows"] = self.row_ids[None] < self.n_node[:, None]
        self.node_mask: Bool[Array, "graphs nodes"] = jnp.arange(self.node_count)[None] < self.n_node[:, None]
        self.edge_mask: Bool[Array, "graphs edges"] = jnp.arange(batch.senders.shape[1])[None] < batch.n_edge[:, None]
        # Padding points past the last node, where scatters drop it.
        self.senders = jnp.where(self.edge_mask, batch.senders, self.node_count)
        self.receivers = jnp.where(self.edge_mask, batch.receivers, self.node_count)
        self._graph_of_edge = jnp.arange(self.graph_count)[:, None]
        self.identity: Bool[Array, "graphs rows nodes"] = jnp.broadcast_to(
            self.row_ids[:, None] == jnp.arange(self.node_count)[None],
            (self.graph_count, self.row_count, self.node_count),
        )
        zeros, ones = jnp.zeros((1, *self.identity.shape)), jnp.ones((1, *self.senders.shape))
        self.adjacency: Bool[Array, "graphs rows nodes"] = self.add_edges(zeros, ones)[0] > 0
        neighbors = self.adjacency
        if directed:
            neighbors |= self.add_edges(zeros, ones, reverse=True)[0] > 0
        # The pairs that a node sums over: its diagonal pair, and those of its edges.
        self.readout_masks: Bool[Array, "2 graphs rows nodes"] = jnp.stack([self.identity, neighbors])
        self.valid_shape = make_valid_shape(self.row_mask, self.n_node)
        self.degree = self.count_degrees(self.senders)
        self._order = batch.node_order
        self.in_window = None if window is None else abs(self.compute_offsets()) <= window
        if attend_to == "neighbors":
            self.in_window = neighbors if self.in_window is None else neighbors & self.in_window

    @property
    def pair_mask(self) -> Bool[Array, "graphs rows nodes"]:
        """Whether both nodes of a pair are valid."""
        return self.row_mask[:, :, None] & self.node_mask[:, None]

    @property
    def sequence_positions(self) -> Float[Array, "graphs rows"]:
        """Each node's position in the order of its graph."""
        if self._order is None or not self._order.shape[-1]:
            raise ValueError("This model is for ordered nodes, but the batch has no node_order.")
        return jnp.where(self.row_mask, self._order[..., 0], 0)

    def compute_offsets(self) -> Float[Array, "graphs rows nodes"]:
        """Returns the position of each column's node minus that of each row's."""
        return self.rows.gather(self.sequence_positions, axis=1)[:, None] - self.sequence_positions[:, :, None]

    def count_degrees(self, edge_index: Int[Array, "graphs edges"]) -> Float[Array, "graphs nodes"]:
        """Returns how often each node occurs in `edge_index`, which is `senders` or `receivers`."""
        return (
            jnp.zeros((self.graph_count, self.node_count), jnp.float32)
            .at[self._graph_of_edge, edge_index]
            .add(1, mode="drop")
        )

    def add_edges(
        self,
        pairs: Float[Array, "channels graphs rows nodes"],
        values: Float[Array, "channels graphs edges"],
        reverse: bool = False,
    ) -> Float[Array, "channels graphs rows nodes"]:
        """Returns `pairs` plus each edge's `values` at its pair or its `reverse` pair, in this device's rows."""
        rows, columns = (self.receivers, self.senders) if reverse else (self.senders, self.receivers)
        indexer = pairs.at[:, self._graph_of_edge, rows - self.row_ids[0], columns]
        return indexer.add(values, mode="drop", wrap_negative_indices=False)

    def multiply_pairs(self, left: Pairs, right: Pairs, schedule: str | None = None) -> Pairs:
        """Returns `left @ right` for operands that are zero in the padding, by `schedule` or else by the run's."""
        if self.rows.devices == 1:
            return self.pair_layer.multiply_operands(left, right, self.valid_shape)
        return replace(self.rows, schedule=schedule or self.rows.schedule).matmul(left, right)

    @property
    def is_launch_bound(self) -> bool:
        """Whether these are small graphs on a GPU, where XLA captures a step as one CUDA graph unless it has loops."""
        return self.rows.platform == "gpu" and self.rows.devices == 1 and self.node_count <= _MAX_LAUNCH_BOUND_NODES

    def multiply_by_adjacency(self, x: Float[Array, "graphs rows nodes"]) -> Float[Array, "graphs rows nodes"]:
        """Returns `x @ adjacency`, by a dense product or by passing messages along the edges.

        Args:
            x: This device's rows of a matrix for each graph.
        """
        edge_count = self.senders.shape[1]
        # The encodings call this in loops, where a CPU's collectives can deadlock: see `Ring.unrolled`.
        if is_dense(self.node_count, edge_count) and (self.rows.devices == 1 or self.rows.platform != "cpu"):
            # The run's schedule was chosen for many channels, and this is one.
            return self.multiply_pairs(x[None], self.adjacency[None].astype(x.dtype), schedule="auto")[0]

        # Every device has the complete edge list, so this needs no communication.
        def multiply_graph(x: Array, senders: Array, receivers: Array) -> Array:
            by_node = x.T

            def add_messages(sums: Array, edge_index: Array) -> tuple[Array, None]:
                messages = by_node.at[edge_index[0]].get(mode="fill", fill_value=0)
                return sums.at[edge_index[1]].add(messages, mode="drop"), None

            # As many edges at a time as there are nodes, so that what moves is no larger than `x`.
            edge_index = jnp.pad(
                jnp.stack([senders, receivers]),
                ((0, 0), (0, -edge_count % self.node_count)),
                constant_values=self.node_count,
            )
            return lax.scan(
                add_messages, jnp.zeros_like(by_node), edge_index.reshape(2, -1, self.node_count).swapaxes(0, 1)
            )[0].T

        return jax.vmap(multiply_graph)(x, self.senders, self.receivers)


def make_valid_shape(row_mask: Bool[Array, "graphs rows"], n_node: Int[Array, " graphs"]) -> Int[Array, "graphs 2"]:
    """Returns the number of valid rows and of valid columns in each graph."""
    return jnp.stack([row_mask.sum(1), n_node], axis=1).astype(jnp.int32)


def is_dense(node_count: int, edge_count: int) -> bool:
    """Returns whether a dense matrix product is faster than passing messages along the edges."""
    return node_count <= 256 or 16 * edge_count > node_count**2
