"""The published specifications of each device type, and the slice shapes in which TPUs are offered."""

import math
from dataclasses import dataclass
from itertools import combinations_with_replacement

from shardgraph.parallel.topology import Box, Switch, Torus, list_divisors

GIB = 2**30

_2D_SLICE_SHAPES = [(1, 1, 1), (2, 2, 1), (2, 4, 1), (4, 4, 1), (4, 8, 1), (8, 8, 1), (8, 16, 1), (16, 16, 1)]
_SUBCUBE_SLICE_SHAPES = [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)]


@dataclass(frozen=True)
class Pod:
    """A torus of TPU chips, which is provisioned in slices."""

    link_bandwidth: float
    """One-way bytes/s."""
    max_cube_count: int = 0
    """The number of 4×4×4 cubes in the largest slice, or 0 for a 2D pod."""
    devices_per_chip: int = 1

    def list_slice_shapes(self) -> dict[int, Box]:
        """Returns the most compact (x, y, z, core) shape for each available device count."""
        chip_shapes = _2D_SLICE_SHAPES
        if self.max_cube_count:
            chip_shapes = _SUBCUBE_SLICE_SHAPES + [_stack_cubes(count) for count in range(1, self.max_cube_count + 1)]
        return {math.prod(shape) * self.devices_per_chip: (*shape, self.devices_per_chip) for shape in chip_shapes}

    def make_torus(self, shape: Box) -> Torus:
        """Returns the interconnect of a slice whose (x, y, z, core) sizes are `shape`."""
        wraparound: tuple[bool, ...]
        if self.max_cube_count:
            wraparound = (all(length % 4 == 0 for length in shape[:3]),) * 3
        else:
            wraparound = tuple(length == 16 for length in shape[:3])
        # The devices of one chip share its links. The bandwidth between them is an assumption.
        inter_chip_bandwidths = (self.link_bandwidth / self.devices_per_chip,) * 3
        intra_chip_bandwidth = 5 * self.link_bandwidth
        return Torus(shape, (*wraparound, False), (*inter_chip_bandwidths, intra_chip_bandwidth))


def _stack_cubes(cube_count: int) -> tuple[int, int, int]:
    """Returns the most compact shape, in chips, of `cube_count` 4×4×4 cubes."""
    candidates = combinations_with_replacement(list_divisors(cube_count), 3)
    x, y, z = min((sides for sides in candidates if math.prod(sides) == cube_count), key=sum)
    return 4 * x, 4 * y, 4 * z


@dataclass(frozen=True, kw_only=True)
class DeviceSpec:
    """The specifications of one JAX device."""

    target_names: tuple[str, ...]
    """Prefixes of a target name, such as v5e in v5e-256."""
    target_units: int = 1
    """What one device adds to the number in a target name."""
    platform: str = "tpu"
    device_kinds: tuple[str, ...]
    """Values of `jax.Device.device_kind`."""
    memory_bytes: int
    memory_bandwidth: float
    """Bytes/s."""
    bfloat16_flops: float
    float32_slowdown: float = 6
    """A TPU multiplies float32 in six bfloat16 passes."""
    latency_seconds: float = 5e-6
    """The time to start one collective. It is an assumption, which matters only for small graphs."""
    network: Pod | Switch

    def get_peak_flops(self, itemsize: int) -> float:
        """Returns the peak FLOP/s of a matmul whose elements have `itemsize` bytes."""
        return self.bfloat16_flops / (1 if itemsize == 2 else self.float32_slowdown)


V4 = DeviceSpec(
    target_names=("v4",),
    target_units=2,
    device_kinds=("TPU v4",),
    memory_bytes=32 * GIB,
    memory_bandwidth=1.23e12,
    bfloat16_flops=2.75e14,
    network=Pod(link_bandwidth=4.5e10, max_cube_count=64),
)
V5E = DeviceSpec(
    target_names=("v5e", "v5litepod"),
    device_kinds=("TPU v5 lite", "TPU v5e"),
    memory_bytes=16 * GIB,
    memory_bandwidth=8.1e11,
    bfloat16_flops=1.97e14,
    network=Pod(link_bandwidth=4.5e10),
)
V5P = DeviceSpec(
    target_names=("v5p",),
    target_units=2,
    device_kinds=("TPU v5p", "TPU v5"),
    memory_bytes=95 * GIB,
    memory_bandwidth=2.8e12,
    bfloat16_flops=4.59e14,
    network=Pod(link_bandwidth=9e10, max_cube_count=96),
)
V6E = DeviceSpec(
    target_names=("v6e",),
    device_kinds=("TPU v6 lite", "TPU v6e"),
    memory_bytes=32 * GIB,
    memory_bandwidth=1.6e12,
    bfloat16_flops=9.2e14,
    network=Pod(link_bandwidth=9e10),
)
TPU7X = DeviceSpec(
    target_names=("tpu7x", "7x"),
    device_kinds=("TPU7x",),
    memory_bytes=96 * GIB,
    memory_bandwidth=3.7e12,
    bfloat16_flops=1.15e15,
    network=Pod(link_bandwidth=9e10, max_cube_count=144, devices_per_chip=2),
)
H100 = DeviceSpec(
    target_names=("h100",),
    platform="gpu",
    device_kinds=("NVIDIA H100 80GB HBM3",),
    memory_bytes=59 * GIB,  # The 75% that JAX preallocates by default.
    memory_bandwidth=3.35e12,
    bfloat16_flops=9.9e14,
    float32_slowdown=15,
    latency_seconds=2e-5,
    network=Switch(devices_per_host=8, intra_host_bandwidth=4.5e11, inter_host_bandwidth=5e10),
)
CPU = DeviceSpec(
    target_names=("cpu",),
    platform="cpu",
    device_kinds=("cpu",),
    memory_bytes=0,  # The simulated devices divide the host's memory.
    memory_bandwidth=4e10,
    bfloat16_flops=5e10,
    float32_slowdown=1,
    latency_seconds=3e-5,
    network=Switch(devices_per_host=1024, intra_host_bandwidth=4e9, inter_host_bandwidth=1e9),
)

DEVICE_SPECS = (V4, V5E, V5P, V6E, TPU7X, H100, CPU)
