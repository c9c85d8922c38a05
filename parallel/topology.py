"""Interconnect models: the cost of an all-to-all and of a ring permute, and the device order on a torus.

The pair axis is divided into groups of consecutive devices. An all-to-all runs within each group, and a ring permute
runs across the groups.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple

Box = tuple[int, ...]
"""The side lengths of a rectangular block of a torus, or coordinates in one."""


class LinkCosts(NamedTuple):
    """The time of a collective, in seconds for each byte of one device's operand."""

    all_to_all: float
    ring_hop: float
    """One hop of a ring, with half of the bytes sent in each direction."""


def list_divisors(number: int) -> list[int]:
    """Returns the divisors of `number` in ascending order."""
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


@dataclass(frozen=True)
class Switch:
    """Hosts whose devices are fully connected, joined by a slower network. Bandwidths are one-way bytes/s a device."""

    devices_per_host: int
    intra_host_bandwidth: float
    inter_host_bandwidth: float

    def get_link_costs(self, pair_axis_size: int, group_size: int) -> LinkCosts:
        """Returns the costs on a pair axis of `pair_axis_size` devices in groups of `group_size`."""
        local_count = min(group_size, self.devices_per_host)
        intra_host_cost = (local_count - 1) / self.intra_host_bandwidth
        inter_host_cost = (group_size - local_count) / self.inter_host_bandwidth
        all_to_all_cost = max(intra_host_cost, inter_host_cost) / group_size
        if pair_axis_size <= self.devices_per_host:
            return LinkCosts(all_to_all_cost, 1 / self.intra_host_bandwidth)
        # If a host holds several groups, only its first and last send to another host, each in one direction.
        inter_host_fraction = 0.5 if 2 * group_size <= self.devices_per_host else 1
        return LinkCosts(all_to_all_cost, inter_host_fraction / self.inter_host_bandwidth)


@dataclass(frozen=True)
class Torus:
    """A grid in which each device is linked to its neighbors. A TPU's axes are x, y, z and the core."""

    shape: Box
    wraparound: tuple[bool, ...]
    """Whether each axis has wraparound links."""
    link_bandwidths: tuple[float, ...]
    """One-way bytes/s along each axis."""

    @property
    def device_count(self) -> int:
        return math.prod(self.shape)

    def get_link_costs(self, pair_axis_size: int, group_size: int) -> LinkCosts:
        """Returns the costs on a pair axis of `pair_axis_size` devices in groups of `group_size`."""
        return self._compute_link_costs(*_select_boxes(self, pair_axis_size, group_size))

    def compute_layout(self, pair_axis_size: int, group_size: int) -> list[Box]:
        """Returns the coordinates of every device, in the row-major order of a mesh with `pair_axis_size`.

        Each group of `group_size` devices is a box, which is adjacent to the box of the next group.
        """
        pair_box, group_box = _select_boxes(self, pair_axis_size, group_size)
        replicas = _make_serpentine_path(_count_tiles(self.shape, pair_box))
        groups = _make_hamiltonian_cycle(_count_tiles(pair_box, group_box))
        members = _make_serpentine_path(group_box)
        axes = range(len(self.shape))
        return [
            tuple(replica[axis] * pair_box[axis] + group[axis] * group_box[axis] + member[axis] for axis in axes)
            for replica, group, member in product(replicas, groups, members)
        ]

    def _compute_link_costs(self, pair_box: Box, group_box: Box) -> LinkCosts:
        def wraps_around(box: Box, axis: int) -> bool:
            return self.wraparound[axis] and box[axis] == self.shape[axis]

        # Bisection bandwidth: a quarter of a group's bytes cross the middle of each axis in each direction.
        bisection_costs = [
            length / (4 * self.link_bandwidths[axis] * (2 if wraps_around(group_box, axis) else 1))
            for axis, length in enumerate(group_box)
            if length > 1
        ]
        tile_counts = _count_tiles(pair_box, group_box)
        ring_axes = [axis for axis, count in enumerate(tile_counts) if count > 1]
        is_closed = wraps_around(pair_box, ring_axes[0]) if len(ring_axes) == 1 else math.prod(tile_counts) % 2 == 0
        # A hop crosses an entire box, on links that the devices in its line share. An open ring uses each link twice.
        hop_costs = [group_box[axis] / (self.link_bandwidths[axis] * (2 if is_closed else 1)) for axis in ring_axes]
        return LinkCosts(max(bisection_costs, default=0.0), max(hop_costs, default=0.0))


@cache
def _select_boxes(torus: Torus, pair_axis_size: int, group_size: int) -> tuple[Box, Box]:
    """Returns the boxes of the pair axis and of one group that minimize the communication time on `torus`."""

    def estimate_seconds(boxes: tuple[Box, Box]) -> float:
        costs = torus._compute_link_costs(*boxes)
        return 2 * costs.all_to_all + (pair_axis_size // group_size - 1) * costs.ring_hop

    candidates = [
        (pair_box, group_box)
        for pair_box in _list_boxes(torus.shape, pair_axis_size)
        for group_box in _list_boxes(pair_box, group_size)
    ]
    return min(candidates, key=estimate_seconds)


def _list_boxes(shape: Box, device_count: int) -> list[Box]:
    """Returns the boxes of `device_count` devices that tile `shape`."""
    return [box for box in product(*map(list_divisors, shape)) if math.prod(box) == device_count]


def _count_tiles(shape: Box, tile: Box) -> Box:
    return tuple(length // tile_length for length, tile_length in zip(shape, tile, strict=True))


def _make_serpentine_path(shape: Box) -> list[Box]:
    """Returns every cell of a grid of `shape`, each adjacent to the previous one."""
    if not shape:
        return [()]
    inner_path = _make_serpentine_path(shape[1:])
    return [(index, *cell) for index in range(shape[0]) for cell in (inner_path[::-1] if index % 2 else inner_path)]


def _make_hamiltonian_cycle(shape: Box) -> list[Box]:
    """Returns a path over every cell of a grid of `shape`, which ends adjacent to its start if the grid allows it."""
    axis = next((axis for axis, length in enumerate(shape) if length % 2 == 0), None)
    if axis is None:
        return _make_serpentine_path(shape)
    # Covers all but one line along the even axis, and returns along that line.
    return_line, *lines = _make_serpentine_path(shape[:axis] + shape[axis + 1 :])
    outbound = [(index, line) for index in range(shape[axis]) for line in (lines[::-1] if index % 2 else lines)]
    inbound = [(index, return_line) for index in reversed(range(shape[axis]))]
    return [(*line[:axis], index, *line[axis:]) for index, line in outbound + inbound]
