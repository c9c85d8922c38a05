"""Initializes the devices and arranges them as a (data, pair) mesh."""

import contextlib
import os
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from shardgraph.common.host import count_cores
from shardgraph.parallel import distributed
from shardgraph.parallel.chips import CPU
from shardgraph.parallel.config import DATA_AXIS, PAIR_AXIS, MeshConfig, MeshError
from shardgraph.parallel.environment import CLUSTER_VARIABLE
from shardgraph.parallel.machine import ClusterSpec, detect_cluster, get_slice_coordinates, group_by_slice
from shardgraph.parallel.topology import Torus, list_divisors

_MAX_DEFAULT_CPU_DEVICE_COUNT = 8
_get_process_index = attrgetter("process_index")


def start_devices(config: MeshConfig) -> list[jax.Device]:
    """Joins the multi-process job, if there is one, and initializes JAX's backend.

    Before the backend is initialized, this sets the process-wide option `jax_num_cpu_devices`: to at least
    `config.cpu_devices` if that is given, and otherwise to a default, unless the user has set a CPU device count. See
    `shardgraph.parallel.distributed.start_processes` for the state that joining a job changes.

    Args:
        config: Selects the platform and the number of simulated CPU devices.

    Returns:
        The devices of all processes that `config` allows, ordered by process.

    Raises:
        MeshError: The devices do not match `config`, or belong to hosts that have not joined the job.
    """
    distributed.start_processes()
    _configure_cpu_device_count(config)
    devices = jax.devices("cpu" if config.cpu_devices else None)
    if config.platform and devices[0].platform != config.platform:
        raise MeshError(
            f"mesh.platform={config.platform} requires a {config.platform.upper()}, but JAX found only "
            f"{devices[0].platform.upper()} devices. Check the host and the installed extra (tpu or cuda)."
        )
    devices = sorted(devices, key=_get_process_index)
    devices_by_process = [list(group) for _, group in groupby(devices, _get_process_index)]
    if len(devices_by_process) > distributed.get_process_count():
        raise MeshError(
            f"The devices span {len(devices_by_process)} hosts, but the job has "
            f"{distributed.get_process_count()} process(es). "
            f"Use `shardgraph launch`, or set {CLUSTER_VARIABLE}=auto."
        )
    devices_per_process = min(map(len, devices_by_process))
    if config.cpu_devices and devices_per_process < config.cpu_devices:
        raise MeshError(
            f"mesh.cpu_devices is {config.cpu_devices}, but JAX has already started with {devices_per_process}. "
            f'Call jax.config.update("jax_num_cpu_devices", {config.cpu_devices}) before anything else uses JAX.'
        )
    return [device for process_devices in devices_by_process for device in process_devices[: config.cpu_devices]]


def _configure_cpu_device_count(config: MeshConfig) -> None:
    is_set_by_user = jax.config.jax_num_cpu_devices > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if config.cpu_devices:
        device_count = config.cpu_devices
    elif is_set_by_user or config.platform in ("gpu", "tpu"):
        return
    elif distributed.get_process_count() > 1:
        device_count = config.count_devices_per_process(distributed.get_process_count())
    else:
        # XLA parallelizes the operations of a small graph poorly. One device for each core keeps every core busy.
        device_count = min(count_cores(), _MAX_DEFAULT_CPU_DEVICE_COUNT)
    with contextlib.suppress(RuntimeError):  # Raised if the backend is already initialized.
        jax.config.update("jax_num_cpu_devices", max(device_count, jax.config.jax_num_cpu_devices))


def select_mesh_devices(config: MeshConfig) -> list[jax.Device]:
    """Returns the devices for the mesh of `config`.

    The default CPU devices of a single process may stay idle. Accelerators and `config.cpu_devices` are all used.
    """
    devices = start_devices(config)
    min_device_count = _get_min_device_count(config)
    may_leave_idle = devices[0].platform == "cpu" and not config.cpu_devices and distributed.get_process_count() == 1
    if not may_leave_idle or min_device_count > len(devices):
        return devices
    if config.data and config.pair:
        return devices[:min_device_count]
    return devices[: len(devices) - len(devices) % min_device_count]


def _get_min_device_count(config: MeshConfig) -> int:
    return (config.data or 1) * (config.pair or 1)


def list_mesh_shapes(config: MeshConfig, cluster: ClusterSpec) -> list[tuple[int, int]]:
    """Returns every (data, pair) shape that matches `config` and uses all of `cluster`, by ascending pair axis size.

    Raises:
        MeshError: There is no such shape.
    """
    shapes = [
        (cluster.device_count // pair_axis_size, pair_axis_size)
        for pair_axis_size in list_divisors(cluster.slice_device_count)
        if config.pair in (None, pair_axis_size) and config.data in (None, cluster.device_count // pair_axis_size)
    ]
    if shapes:
        return shapes
    requested = " and ".join(
        f"mesh.{axis}={size}" for axis in (DATA_AXIS, PAIR_AXIS) if (size := getattr(config, axis))
    )
    message = (
        f"A mesh with {requested} does not fit {cluster.device_count} device(s): data × pair must equal that count."
    )
    if cluster.device_spec is CPU:
        message += f" To simulate devices, set --mesh.cpu_devices={_get_min_device_count(config)}."
    elif cluster.slice_device_count < cluster.device_count:
        message += f" The pair axis must also stay inside a slice of {cluster.slice_device_count} devices."
    raise MeshError(message)


def make_mesh(config: MeshConfig, group: int = 1) -> Mesh:
    """Returns a mesh with the Auto axes `"data"` and `"pair"`. It calls `start_devices` first.

    Args:
        config: The axis sizes. If neither is given, every device is on the data axis.
        group: The group size of the all-to-alls along the pair axis. On a TPU, each group gets adjacent chips.

    Raises:
        MeshError: The axis sizes do not match the devices.
    """
    devices = select_mesh_devices(config)
    cluster = detect_cluster(devices)
    data_axis_size, pair_axis_size = list_mesh_shapes(config, cluster)[0]
    devices = order_devices(devices, cluster, pair_axis_size, group)
    return Mesh(np.array(devices).reshape(data_axis_size, pair_axis_size), (DATA_AXIS, PAIR_AXIS))


def order_devices(devices: Sequence[Any], cluster: ClusterSpec, pair_axis_size: int, group_size: int) -> list[Any]:
    """Returns the `devices` of `cluster` in the row-major order of a mesh with `pair_axis_size` and `group_size`.

    Neighbors along the pair axis are in one host of a switched network, or adjacent on a torus.
    """
    if isinstance(cluster.interconnect, Torus):
        layout = cluster.interconnect.compute_layout(pair_axis_size, group_size)
        slice_grids = [
            dict(zip(get_slice_coordinates(slice_devices), slice_devices, strict=True))
            for slice_devices in group_by_slice(devices)
        ]
        if all(grid.keys() == set(layout) for grid in slice_grids):
            return [grid[coordinates] for grid in slice_grids for coordinates in layout]
    return sorted(devices, key=lambda device: device.id)
