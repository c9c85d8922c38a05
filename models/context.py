"""What a block or a head receives besides the node and pair states."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int, Key, PRNGKeyArray

from shardgraph.kernels import segment_pool
from shardgraph.models.row_chunking import MapRows
from shardgraph.models.structure import GraphStructure
from shardgraph.parallel import Rows

Nodes = Float[Array, "graphs rows node_width"]
Pairs = Float[Array, "pair_width graphs rows nodes"]


@dataclass(frozen=True, eq=False)
class DropoutSampler:
    """Samples the dropout masks of one layer in one training step. Every call gives new masks."""

    node_keys: Key[Array, "graphs rows"]
    keep_probability: Float[Array, ""] | float
    """One minus `model.dropout`."""
    _call_indices: Iterator[int] = field(default_factory=count, init=False)

    def sample_scales(self, channel_count: int, rate: float | None) -> Array | None:
        """Returns 0 or 1 / (1 - rate) as [graphs, rows, channel_count], or None if the rate is a constant 0."""
        keep_probability = self.keep_probability if rate is None else 1 - rate
        if not isinstance(keep_probability, Array) and keep_probability == 1:
            return None
        call_index = next(self._call_indices)

        def sample_mask(key: PRNGKeyArray) -> Array:
            key = jax.random.fold_in(key, call_index) if call_index else key
            return jax.random.bernoulli(key, keep_probability, (channel_count,))

        with jax.named_scope("dropout"):
            return jax.vmap(jax.vmap(sample_mask))(self.node_keys) / keep_probability


@dataclass(frozen=True, eq=False)
class BlockContext:
    """The masks, the adjacency, dropout and the operations across rows, for one device's shard of a batch.

    A device holds `rows` of each graph's `nodes`: `x` is `[graphs, rows, node_width]`, and `z` is
    `[pair_width, graphs, rows, nodes]`. A module whose rows interact only through `gather`, `sum_nodes` and
    `multiply_pairs` gives the same result on every mesh.
    """

    structure: GraphStructure
    """The edge lists, coordinates and sequence positions, and the operations on them."""
    map_rows: MapRows
    """`map_rows(function, shared, per_row)` returns `function(shared, per_row)`, computed in chunks of rows to save
    memory. Each array of `per_row` and of the result has its rows second to last. Pass parameters in `shared`."""
    dtype: DTypeLike
    """The dtype of the states, which is `train.precision`."""
    layer_index: Int[Array, ""] | int = 0
    """The index of this layer, as a traced scalar. In a head it is `model.layers`."""
    dropout_sampler: DropoutSampler | None = None
    """The source of the dropout masks, or None outside training."""

    @property
    def is_training(self) -> bool:
        """Whether this is a training step."""
        return self.dropout_sampler is not None

    @property
    def rows(self) -> Rows:
        """The row sharding. `rows.devices` is the size of the pair axis."""
        return self.structure.rows

    @property
    def n_node(self) -> Int[Array, " graphs"]:
        """The node count of each graph, which is 0 for a padding graph."""
        return self.structure.n_node

    @property
    def row_mask(self) -> Bool[Array, "graphs rows"]:
        """`[graphs, rows]`: whether each of this device's rows is a valid node."""
        return self.structure.row_mask

    @property
    def node_mask(self) -> Bool[Array, "graphs nodes"]:
        """`[graphs, nodes]`: whether each column is a valid node."""
        return self.structure.node_mask

    @property
    def pair_mask(self) -> Bool[Array, "graphs rows nodes"]:
        """`[graphs, rows, nodes]`: whether both nodes of a pair are valid."""
        return self.structure.pair_mask

    @property
    def adjacency(self) -> Bool[Array, "graphs rows nodes"]:
        """`[graphs, rows, nodes]`: whether there is an edge from the row's node to the column's."""
        return self.structure.adjacency

    @property
    def identity(self) -> Bool[Array, "graphs rows nodes"]:
        """`[graphs, rows, nodes]`: whether a pair is on the diagonal."""
        return self.structure.identity

    def gather(self, x: Array, axis: int = 1) -> Array:
        """Returns a node array with all the nodes, from each device's rows.

        Args:
            x: This device's rows. Gathering a pair array would put N² values on every device.
            axis: The row axis of `x`.
        """
        return self.rows.gather(x, axis)

    def sum_nodes(self, x: Float[Array, "graphs rows channels"]) -> Float[Array, "graphs channels"]:
        """Returns the sum over the valid nodes of each graph, on all devices.

        Args:
            x: This device's rows of a node array.
        """
        return self.rows.sum(segment_pool(x, mode="sum", mask=self.row_mask))

    def multiply_pairs(
        self, left: Float[Array, "channels graphs rows nodes"], right: Float[Array, "channels graphs rows nodes"]
    ) -> Float[Array, "channels graphs rows nodes"]:
        """Returns the sharded 2-FWL product, `Σ_k left[c, g, i, k] · right[c, g, k, j]` over the valid nodes k.

        Args:
            left: This device's rows of the left operand. Its padding is ignored.
            right: This device's rows of the right operand.
        """
        left, right = (self.mask_pairs(x).astype(self.dtype) for x in (left, right))
        return self.structure.multiply_pairs(left, right)

    def mask_pairs(self, z: Float[Array, "channels graphs rows nodes"]) -> Float[Array, "channels graphs rows nodes"]:
        """Returns a pair array with zeros in the padding.

        Args:
            z: This device's rows.
        """
        return jnp.where(self.pair_mask[None], z, 0)

    def dropout(self, x: Array, rate: float | None = None) -> Array:
        """Applies dropout in training. A node's mask depends on neither the mesh, the padding nor the batch.

        Args:
            x: `[graphs, rows, channels]`, or `[channels, graphs, rows, nodes]`, where a row's pairs share a mask.
            rate: The fraction to drop. By default `model.dropout`.
        """
        row_shape = self.row_mask.shape
        is_pairs = x.ndim == 4 and x.shape[1:3] == row_shape
        if not is_pairs and (x.ndim != 3 or x.shape[:2] != row_shape):
            raise ValueError(
                f"dropout takes [graphs, rows, channels] or [channels, graphs, rows, nodes], where [graphs, rows] is "
                f"{row_shape}; got {x.shape}."
            )
        scales = self.sample_dropout_scales(x.shape[0 if is_pairs else -1], rate)
        if scales is None:
            return x
        return x * (jnp.moveaxis(scales, -1, 0)[..., None] if is_pairs else scales).astype(x.dtype)

    def sample_dropout_scales(self, channel_count: int, rate: float | None = None) -> Array | None:
        """Returns the factors that `dropout` applies, as `[graphs, rows, channel_count]`, or None if it applies none.

        Args:
            channel_count: The number of independent factors for each node.
            rate: The fraction to drop. By default `model.dropout`.
        """
        if rate is not None and not 0 <= rate < 1:
            raise ValueError(f"The dropout rate must be at least 0 and below 1; got {rate}.")
        return self.dropout_sampler.sample_scales(channel_count, rate) if self.dropout_sampler else None
