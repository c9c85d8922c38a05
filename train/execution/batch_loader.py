"""Loads padded microbatches onto a mesh. Each process pads only the graphs of its local devices."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from shardgraph.graphs import GraphSet
from shardgraph.graphs.batching import Batch, Buckets, Shape, pad_graphs
from shardgraph.graphs.batching.padding import PaddingIndex
from shardgraph.graphs.containers.target_groups import pack_groups
from shardgraph.parallel import sharding
from shardgraph.parallel.config import DATA_AXIS
from shardgraph.train.tasks import Task


@dataclass(frozen=True)
class BatchLoader:
    """Builds the device arrays of a microbatch from `ids`, its indices into `graphs`, and its padded `shape`."""

    graphs: GraphSet
    buckets: Buckets
    sharding_context: sharding.ShardingContext

    @property
    def groups(self) -> list["BatchLoader"]:
        """The loader of each target group."""
        return [replace(self, graphs=group) for group in self.graphs.groups]

    def get_local_batch(self, ids: np.ndarray, shape: Shape) -> tuple[np.ndarray, Shape]:
        """Returns the `ids` and the `shape` of this process's shard of a microbatch."""
        replica_size = shape.graphs // self.sharding_context.mesh.shape[DATA_AXIS]
        local_replicas = self.sharding_context.local_replicas
        shards = [ids[replica * replica_size : (replica + 1) * replica_size] for replica in local_replicas]
        return np.concatenate(shards), shape._replace(graphs=replica_size * len(local_replicas))

    def load_batch(self, ids: np.ndarray, shape: Shape) -> Batch:
        """Returns the graphs `ids`, padded to `shape` and sharded over the mesh."""
        return self.sharding_context.put_local_arrays(
            sharding.BATCH_SPECS, pad_graphs(self.graphs, *self.get_local_batch(ids, shape))
        )

    def get_abstract_batch(self, shape: Shape) -> Batch:
        """Returns a batch of `ShapeDtypeStruct`s with the padded `shape`, for ahead-of-time compilation."""
        empty_batch = pad_graphs(self.graphs, np.arange(0), shape._replace(graphs=1))
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((shape.graphs, *x.shape[1:]), x.dtype), empty_batch)

    def get_padding_index(self, ids: np.ndarray, shape: Shape) -> PaddingIndex:
        """Returns the mapping between the label rows of the graphs `ids` and an array padded to `shape`."""
        item_axes = {"graph": (), "node": (shape.nodes,), "pair": (shape.pairs,)}[self.graphs.level]
        return PaddingIndex(self.graphs.item_offsets[ids], self.graphs.n_item[ids], (shape.graphs, *item_axes))

    def load_pairs(self, ids: np.ndarray, shape: Shape) -> Any:
        """Returns, by target group, the node indices of the labeled pairs of the graphs `ids`, or else None."""
        local_pairs = pack_groups(group._pad_pairs(*self.get_local_batch(ids, shape)) for group in self.groups)
        return self._put_arrays("pair", local_pairs)

    def get_abstract_pairs(self, shape: Shape) -> Any:
        """Returns the abstract value of the pairs of a microbatch with the padded `shape`."""
        abstract_pairs = jax.ShapeDtypeStruct((shape.graphs, shape.pairs, 2), np.int32)
        return pack_groups(abstract_pairs if group.pairs else None for group in self.graphs.groups)

    def load_labels(self, task: Task, ids: np.ndarray, shape: Shape) -> dict[str, Any]:
        """Returns the "targets", "label_weights" and "bounds" that `task` gives the graphs `ids`, by target group."""
        local_batch = self.get_local_batch(ids, shape)
        return _pack_labels(
            [
                self._put_arrays(group.graphs.level, group._pad_labels(group_task, *local_batch))
                for group, group_task in zip(self.groups, task.groups, strict=True)
            ]
        )

    def get_abstract_labels(self, task: Task, shape: Shape) -> dict[str, Any]:
        """Returns the abstract value of the labels of `task` in a microbatch with the padded `shape`."""
        groups = zip(self.groups, task.groups, strict=True)
        labels = _pack_labels([group._pad_labels(group_task, np.arange(0), shape) for group, group_task in groups])
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), labels)

    def _put_arrays(self, level: str, arrays: Any) -> Any:
        """Shards the pytree `arrays`, this process's shard of values at `level`, over the mesh."""
        specs = jax.tree.map(lambda _: sharding.LEVEL_SPECS[level], arrays)
        return self.sharding_context.put_local_arrays(specs, arrays)

    def _pad_pairs(self, ids: np.ndarray, shape: Shape) -> np.ndarray | None:
        if self.graphs.pairs is None:
            return None
        return self.get_padding_index(ids, shape).gather_and_pad(self.graphs.pairs.node_indices.T).astype(np.int32)

    def _pad_labels(self, task: Task, ids: np.ndarray, shape: Shape) -> dict[str, np.ndarray]:
        padding_index = self.get_padding_index(ids, shape)
        targets, label_weights = task.encode_weighted_labels(self.graphs.labels[padding_index.source_indices])
        arrays = {"targets": targets, "label_weights": label_weights}
        if self.graphs.bounds is not None:
            arrays["bounds"] = self.graphs.bounds[padding_index.source_indices]
        return {name: padding_index.pad_values(array.astype(np.float32)) for name, array in arrays.items()}


def _pack_labels(groups: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: pack_groups(group.get(name) for group in groups) for name in ("targets", "label_weights", "bounds")}
