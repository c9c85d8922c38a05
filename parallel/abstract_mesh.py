"""Meshes for ahead-of-time lowering and compilation, for devices that are not attached."""

from importlib.metadata import PackageNotFoundError, version
from importlib.resources import files

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

from shardgraph.common.arithmetic import ceil_div
from shardgraph.parallel.chips import CPU, H100
from shardgraph.parallel.config import DATA_AXIS, PAIR_AXIS, MeshConfig, MeshError
from shardgraph.parallel.machine import ClusterSpec
from shardgraph.parallel.mesh import make_mesh

_GPUS_PER_HOST = 8


def make_abstract_mesh(cluster: ClusterSpec, data_axis_size: int, pair_axis_size: int) -> AbstractMesh:
    """Returns a mesh of the given axis sizes on which a function can be lowered for `cluster`, but not compiled."""
    device = AbstractDevice(
        device_kind=cluster.device_spec.device_kinds[0], num_cores=1, platform=cluster.device_spec.platform
    )
    return AbstractMesh(
        (data_axis_size, pair_axis_size), (DATA_AXIS, PAIR_AXIS), (AxisType.Auto,) * 2, abstract_device=device
    )


def make_compile_only_mesh(cluster: ClusterSpec, data_axis_size: int, pair_axis_size: int) -> Mesh:
    """Returns a mesh of the given axis sizes on which a function can be compiled for `cluster`.

    Raises:
        MeshError: `cluster` has neither H100s nor simulated CPU devices, or XLA's CUDA compiler is not installed.
    """
    if cluster.device_spec is CPU:
        config = MeshConfig(data=data_axis_size, pair=pair_axis_size, cpu_devices=data_axis_size * pair_axis_size)
        return make_mesh(config)
    if cluster.device_spec is not H100:
        raise MeshError(f"Only h100 and cpu targets can be compiled without the hardware; got {cluster.name}.")
    try:
        version("jax-cuda13-pjrt")
    except PackageNotFoundError:
        raise MeshError("Compiling for H100s requires XLA's CUDA compiler. Install the extra compile-h100.") from None
    jax.devices()  # Discovers the CUDA plugin.
    host_count = ceil_div(cluster.device_count, _GPUS_PER_HOST)
    devices_per_host = min(cluster.device_count, _GPUS_PER_HOST)
    target_config = (files("shardgraph.parallel") / "h100.txtpb").read_text()
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=target_config, topology=f"1x{host_count}x{devices_per_host}"
    )
    return Mesh(np.array(topology.devices).reshape(data_axis_size, pair_axis_size), (DATA_AXIS, PAIR_AXIS))
