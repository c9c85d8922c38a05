"""The row sharding: one device's view of graphs whose rows are sharded over the pair axis."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Float, Int

from shardgraph.parallel.all_to_all import run_matmul_plan
from shardgraph.parallel.chips import CPU
from shardgraph.parallel.config import PAIR_AXIS
from shardgraph.parallel.machine import ClusterSpec, create_cluster_spec, get_device_spec
from shardgraph.parallel.matmul_plan import MatmulShape, select_matmul_plan


@dataclass(frozen=True)
class Rows:
    """The row sharding of a batch, with every collective that a model needs.

    `Rows()` describes unsharded graphs and needs no mesh. With more than one device, use it inside
    `shard_map(..., check_vma=False)`. Gradients are then those of the sum of all the devices' results.

    Args:
        devices: The size of the pair axis.
        schedule: The schedule of `matmul`, as for `fwl2`.
        machine: The cluster whose interconnect the `auto` and `hybrid` schedules optimize for.
    """

    devices: int = 1
    schedule: str = "auto"
    machine: ClusterSpec | None = None

    @classmethod
    def of(cls, mesh: Mesh | AbstractMesh, schedule: str = "auto", machine: ClusterSpec | None = None) -> "Rows":
        """Returns the row sharding over the pair axis of a mesh.

        Args:
            mesh: A mesh with the axis `"pair"`.
            schedule: The schedule of `matmul`, as for `fwl2`.
            machine: The cluster. By default, the standard topology for the type and the number of the mesh's devices.
        """
        if machine is None:
            device = mesh.abstract_mesh.abstract_device
            machine = create_cluster_spec(get_device_spec(device) if device else CPU, mesh.size)
        return cls(mesh.shape[PAIR_AXIS], schedule, machine)

    @property
    def platform(self) -> str:
        """The platform of the devices: `"cpu"`, `"gpu"` or `"tpu"`."""
        return self.machine.device_spec.platform if self.machine else jax.default_backend()

    def indices(self, count: int) -> Int[Array, " rows"]:
        """Returns the node indices of this device's rows.

        Args:
            count: The number of rows on each device.
        """
        start = lax.axis_index(PAIR_AXIS) * count if self.devices > 1 else 0
        return start + jnp.arange(count, dtype=jnp.int32)

    def gather(self, x: Array, axis: int) -> Array:
        """All-gathers an array over the pair axis.

        Args:
            x: This device's shard of a per-node array. A per-pair array would not fit in one device's memory.
            axis: The node axis of `x`.
        """
        return lax.all_gather(x, PAIR_AXIS, axis=axis, tiled=True) if self.devices > 1 else x

    def sum(self, x: Array) -> Array:
        """Sums an array over the pair axis.

        Args:
            x: This device's partial sum.
        """
        return lax.psum(x, PAIR_AXIS) if self.devices > 1 else x

    def transpose(self, x: Float[Array, "*stack rows nodes"]) -> Float[Array, "*stack rows nodes"]:
        """Returns this device's rows of the transposed matrices.

        Args:
            x: This device's rows of square matrices.
        """
        if self.devices > 1:
            x = lax.all_to_all(x, PAIR_AXIS, split_axis=x.ndim - 1, concat_axis=x.ndim - 2, tiled=True)
        return x.mT

    def matmul(
        self, a: Float[Array, "*stack rows nodes"], b: Float[Array, "*stack rows columns"]
    ) -> Float[Array, "*stack rows columns"]:
        """Returns this device's rows of `a @ b`.

        Args:
            a: This device's rows of the left operand.
            b: This device's rows of the right operand.
        """
        left, right = (x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]) for x in (a, b))
        matrix_count, row_count, node_count = left.shape
        shape = MatmulShape(matrix_count, row_count, node_count, b.shape[-1], a.dtype.itemsize)
        cluster = self.machine or create_cluster_spec(CPU, self.devices)
        plan = select_matmul_plan(self.schedule, self.devices, shape, cluster)
        return run_matmul_plan(left, right, plan, self.platform).reshape(b.shape)
