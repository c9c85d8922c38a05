"""The config of the device mesh, and the names of its axes."""

import math
from dataclasses import dataclass
from typing import Literal

DATA_AXIS = "data"
PAIR_AXIS = "pair"

Schedule = Literal["auto", "ring", "all_to_all", "hybrid"]


class MeshError(ValueError):
    """A mesh or a schedule that does not match the devices or the arrays."""


@dataclass(frozen=True)
class MeshConfig:
    """The device mesh, and the sharding of the computation over it."""

    data: int | None = None
    """The size of the data axis, which shards the graphs of a batch. By default the planner selects it."""
    pair: int | None = None
    """The size of the pair axis, which shards the rows of each graph. By default the planner selects it."""
    schedule: Schedule = "auto"
    """The communication schedule of the 2-FWL product. auto selects the fastest for the interconnect."""
    memory_gib: float | None = None
    """The memory limit of each device, in GiB. By default the limit that the device reports."""
    cpu_devices: int | None = None
    """The number of CPU devices to simulate in each process. By default one for each core, up to 8."""
    platform: Literal["cpu", "gpu", "tpu"] | None = None
    """The required platform. If the devices have another, the run fails."""

    def __post_init__(self) -> None:
        for name in ("data", "pair", "cpu_devices"):
            value = getattr(self, name)
            if value is not None and value < 1:
                raise MeshError(f"mesh.{name} must be at least 1, not {value}.")
        if self.memory_gib is not None and not 0 < self.memory_gib < math.inf:
            raise MeshError(f"mesh.memory_gib must be above 0, not {self.memory_gib}.")

    def count_devices_per_process(self, process_count: int) -> int:
        """Returns the minimum number of devices in each of `process_count` processes for the specified axes."""
        return math.ceil((self.data or 1) * (self.pair or 1) / process_count)
