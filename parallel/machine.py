"""The cost model's description of a cluster, parsed from a target name or detected from the attached devices."""

import contextlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from shardgraph.parallel.chips import CPU, DEVICE_SPECS, H100, V5P, DeviceSpec, Pod
from shardgraph.parallel.config import MeshError
from shardgraph.parallel.environment import is_single_host_job
from shardgraph.parallel.topology import Box, Switch, Torus

_MAX_SWITCHED_DEVICE_COUNT = 8192
_MAX_TARGET_DIGITS = 9
# Python, the dataset and the executables also use host memory.
_USABLE_HOST_MEMORY_FRACTION = 0.9
_CGROUP_MEMORY_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class ClusterSpec:
    """A number of identical devices, and the interconnect of one slice of them."""

    name: str
    device_spec: DeviceSpec
    device_count: int
    interconnect: Torus | Switch
    memory_bytes: int
    """The bytes that each device may use."""
    is_attached: bool = field(default=False, compare=False)
    """Whether these are the devices of this job."""

    @property
    def slice_device_count(self) -> int:
        """The largest pair axis. Rows are never sharded across TPU slices, which only the data center network joins."""
        return self.interconnect.device_count if isinstance(self.interconnect, Torus) else self.device_count

    def with_slices(self, slice_count: int) -> "ClusterSpec":
        """Returns `slice_count` copies of this slice, joined by the data center network."""
        if slice_count == 1:
            return self
        return replace(self, name=f"{slice_count} × {self.name}", device_count=slice_count * self.device_count)


def list_device_counts(device_spec: DeviceSpec) -> list[int]:
    """Returns the cluster sizes in which `device_spec` is available, in ascending order."""
    if isinstance(device_spec.network, Pod):
        return list(device_spec.network.list_slice_shapes())
    host_size = device_spec.network.devices_per_host
    return [*range(1, host_size), *range(host_size, _MAX_SWITCHED_DEVICE_COUNT + 1, host_size)]


@cache
def create_cluster_spec(device_spec: DeviceSpec, device_count: int) -> ClusterSpec:
    """Returns a cluster of `device_count` devices of `device_spec`, in the standard topology for that size.

    TPUs whose count matches no slice shape are assumed to form a line.
    """
    network = device_spec.network
    interconnect: Torus | Switch
    if isinstance(network, Pod):
        interconnect = network.make_torus(network.list_slice_shapes().get(device_count, (device_count, 1, 1, 1)))
    else:
        interconnect = network
    name = f"{device_spec.target_names[0]}-{device_count * device_spec.target_units}"
    memory_bytes = device_spec.memory_bytes or _get_usable_host_memory() // device_count
    return ClusterSpec(name, device_spec, device_count, interconnect, memory_bytes)


def parse_target(target: str) -> ClusterSpec:
    """Returns the cluster that `target` names, such as v5e-256, v5p-128, v6e-64, tpu7x-512, h100-16 or cpu-8.

    Raises:
        MeshError: The device type is unknown, or is not available in that size.
    """
    prefix, _, digits = target.lower().rpartition("-")
    device_spec = next((spec for spec in DEVICE_SPECS if prefix in spec.target_names), None)
    if device_spec is None or not digits.isdecimal() or len(digits) > _MAX_TARGET_DIGITS:
        choices = ", ".join(f"{spec.target_names[0]}-N" for spec in DEVICE_SPECS)
        raise MeshError(f"Unknown target {target!r}. Choose from {choices}.")
    unit_count = int(digits)
    device_counts = sorted(
        list_device_counts(device_spec), key=lambda count: abs(count * device_spec.target_units - unit_count)
    )
    nearest = create_cluster_spec(device_spec, device_counts[0])
    if nearest.device_count * device_spec.target_units != unit_count:
        second_nearest = create_cluster_spec(device_spec, device_counts[1])
        raise MeshError(f"Target {target} does not exist. The nearest are {nearest.name} and {second_nearest.name}.")
    return nearest


def get_device_spec(device: Any) -> DeviceSpec:
    """Returns the specifications of an attached or abstract `device`, or its platform's default if it is unknown."""
    default = {"tpu": V5P, "cpu": CPU}.get(device.platform, H100)
    return next((spec for spec in DEVICE_SPECS if device.device_kind in spec.device_kinds), default)


def detect_cluster(devices: Sequence[Any]) -> ClusterSpec:
    """Returns the cluster of the attached `devices`, with the topology and the memory limit that they report."""
    device_spec = get_device_spec(devices[0])
    first_slice = group_by_slice(devices)[0]
    interconnect = create_cluster_spec(device_spec, len(first_slice)).interconnect
    memory_bytes = device_spec.memory_bytes
    if isinstance(device_spec.network, Pod):
        shape = tuple(max(axis) + 1 for axis in zip(*get_slice_coordinates(first_slice), strict=True))
        if math.prod(shape) == len(first_slice):
            interconnect = device_spec.network.make_torus(shape)
    elif device_spec is CPU:
        devices_per_process = max(Counter(device.process_index for device in devices).values())
        devices_per_host = len(devices) if is_single_host_job() else devices_per_process
        interconnect = replace(device_spec.network, devices_per_host=devices_per_process)
        memory_bytes = _get_usable_host_memory() // devices_per_host
    local_device = next(device for device in devices if device.process_index == device.client.process_index())
    memory_bytes = (local_device.memory_stats() or {}).get("bytes_limit", memory_bytes)
    name = f"{len(devices)} × {devices[0].device_kind}"
    return ClusterSpec(name, device_spec, len(devices), interconnect, memory_bytes)


def group_by_slice(devices: Sequence[Any]) -> list[list[Any]]:
    """Groups TPU `devices` by slice. Devices of other platforms form one group."""
    if devices[0].platform != "tpu":
        return [list(devices)]
    indices = sorted({getattr(device, "slice_index", 0) for device in devices})
    return [[device for device in devices if getattr(device, "slice_index", 0) == index] for index in indices]


def get_slice_coordinates(slice_devices: Sequence[Any]) -> list[Box]:
    """Returns the (x, y, z, core) of each of `slice_devices`, relative to the origin of their TPU slice."""
    coordinates = [(*device.coords, device.core_on_chip) for device in slice_devices]
    origin = [min(axis) for axis in zip(*coordinates, strict=True)]
    return [tuple(value - offset for value, offset in zip(point, origin, strict=True)) for point in coordinates]


@cache
def _get_usable_host_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_MEMORY_LIMIT_PATHS:
        # The file is absent outside a container, and holds "max" if there is no limit.
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return int(_USABLE_HOST_MEMORY_FRACTION * min(limits))
