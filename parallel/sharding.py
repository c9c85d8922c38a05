"""The partition specs of the model's arrays, and the transfer of arrays and functions to a mesh."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from shardgraph.graphs.batching import Batch
from shardgraph.parallel.config import DATA_AXIS, PAIR_AXIS
from shardgraph.parallel.machine import ClusterSpec
from shardgraph.parallel.rows import Rows

REPLICATED = P()
PER_DEVICE = P((DATA_AXIS, PAIR_AXIS))
"""For a leading axis with one entry for each device."""
GRAPH_SPEC = P(DATA_AXIS)
"""For a leading axis of graphs, or of other examples that are not sharded further."""
PAIR_STATE_SPEC = P(None, DATA_AXIS, PAIR_AXIS)
"""For the pair state: [channels, graphs, rows, nodes]."""
LEVEL_SPECS = {"graph": GRAPH_SPEC, "node": P(DATA_AXIS, PAIR_AXIS), "pair": GRAPH_SPEC}
"""For labels and outputs, by the level of the task. Labeled pairs are a list, like edges."""
EMBEDDING_SPECS = {**LEVEL_SPECS, "pair": P(DATA_AXIS, PAIR_AXIS), "pair_map": P(DATA_AXIS, PAIR_AXIS)}
"""For embeddings, by level. Pair embeddings are dense."""
BATCH_SPECS = Batch._make(LEVEL_SPECS["node" if name.startswith("node_") else "graph"] for name in Batch._fields)
"""Node features are sharded like their rows. Edge lists are replicated over the pair axis."""


@dataclass(frozen=True)
class ShardingContext:
    """A mesh, with the schedule of the sharded matmuls on it.

    Args:
        mesh: The (data, pair) mesh. An abstract mesh supports lowering for devices that are not attached.
        schedule: The schedule of the 2-FWL product, as for `fwl2`.
        cluster: The cluster whose interconnect the schedule optimizes for. By default, it is inferred from `mesh`.
    """

    mesh: Mesh | AbstractMesh
    schedule: str = "auto"
    cluster: ClusterSpec | None = None

    @property
    def rows(self) -> Rows:
        """The row sharding over the pair axis."""
        return Rows.of(self.mesh, self.schedule, self.cluster)

    def make_named_shardings(self, specs: Any) -> Any:
        """Converts `specs`, a pytree of `PartitionSpec`, to a pytree of `NamedSharding` on the mesh."""
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), specs)

    @cached_property
    def local_replicas(self) -> list[int]:
        """The indices along the data axis at which this process has a device."""
        assert isinstance(self.mesh, Mesh)
        local_devices = set(self.mesh.local_devices)
        return [replica for replica, devices in enumerate(self.mesh.devices) if local_devices.intersection(devices)]

    def put_local_arrays(self, specs: Any, tree: Any) -> Any:
        """Returns arguments for an executable, from process-local arrays.

        Args:
            specs: The `PartitionSpec` of each array of `tree`.
            tree: Host arrays whose first axis holds the graphs of this process's replicas, in order.
        """
        if jax.process_count() == 1:
            return tree  # The executable transfers its arguments itself, which is faster.

        def make_global_array(sharding: NamedSharding, local_array: np.ndarray) -> jax.Array:
            graphs_per_replica = len(local_array) // len(self.local_replicas)

            def get_shard(index: Any) -> np.ndarray:
                replica = (index[0].start or 0) // graphs_per_replica
                start = self.local_replicas.index(replica) * graphs_per_replica
                return local_array[start : start + graphs_per_replica, *index[1:]]

            global_shape = (graphs_per_replica * self.mesh.shape[DATA_AXIS], *local_array.shape[1:])
            return jax.make_array_from_callback(global_shape, sharding, get_shard)

        return jax.tree.map(make_global_array, self.make_named_shardings(specs), tree)

    def put_global_arrays(self, spec: P, tree: Any) -> Any:
        """Puts the unsharded arrays of `tree` on the devices, each sharded by `spec`.

        Each process transfers the shards of its local devices. Nothing is compared or sent between processes.
        """
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, self.make_named_shardings(spec), x.__getitem__), tree
        )

    def jit_shard_map(
        self,
        function: Callable[..., Any],
        in_specs: Any,
        out_specs: Any,
        *,
        replicate_outputs: bool = False,
        **jit_options: Any,
    ) -> Any:
        """Returns `jax.jit` of the `shard_map` of `function` over the mesh.

        Args:
            function: Called on each device as `function(rows, *shards)`, with the row sharding.
            in_specs: The partition specs of the arguments.
            out_specs: The partition specs of the outputs.
            replicate_outputs: Whether to replicate them in a multi-process job, so that every process can read them.
            **jit_options: Passed to `jax.jit`.
        """

        def call_with_rows(*shards: Any) -> Any:
            return function(self.rows, *shards)

        mapped = jax.shard_map(call_with_rows, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        result_specs = REPLICATED if replicate_outputs and jax.process_count() > 1 else out_specs
        return jax.jit(
            mapped,
            in_shardings=self.make_named_shardings(in_specs),
            out_shardings=self.make_named_shardings(result_specs),
            **jit_options,
        )
