"""The shape of the TPU slice that `--target` names."""

import math

from shardgraph.common.errors import InputError
from shardgraph.parallel.chips import Pod
from shardgraph.parallel.machine import ClusterSpec, parse_target

_MAX_CHIPS_PER_HOST = 4


def parse_tpu_target(target: str) -> ClusterSpec:
    """Returns the slice that `target` names, and raises InputError if it is not a TPU."""
    slice_spec = parse_target(target)
    if not isinstance(slice_spec.device_spec.network, Pod):
        raise InputError(f"--target={target} is not a TPU. For GPUs, use the slurm or the local launcher.")
    return slice_spec


def count_hosts(slice_spec: ClusterSpec) -> int:
    """Returns the number of hosts in `slice_spec`."""
    return math.ceil(_count_chips(slice_spec) / _MAX_CHIPS_PER_HOST)


def count_chips_per_host(slice_spec: ClusterSpec) -> int:
    """Returns the number of chips on each host of `slice_spec`."""
    return min(_count_chips(slice_spec), _MAX_CHIPS_PER_HOST)


def _count_chips(slice_spec: ClusterSpec) -> int:
    assert isinstance(slice_spec.device_spec.network, Pod)
    return slice_spec.device_count // slice_spec.device_spec.network.devices_per_chip
