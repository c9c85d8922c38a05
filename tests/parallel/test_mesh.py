from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from shardgraph.parallel import MeshConfig, MeshError, make_mesh
from shardgraph.parallel.machine import detect_cluster, parse_target
from shardgraph.parallel.mesh import list_mesh_shapes, order_devices


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        (MeshConfig(cpu_devices=8), (8, 1)),
        (MeshConfig(cpu_devices=8, pair=2), (4, 2)),
        (MeshConfig(cpu_devices=6, data=2), (2, 3)),
        (MeshConfig(data=1, pair=1), (1, 1)),
    ],
)
def test_make_mesh_infers_unspecified_axes(config, shape):
    assert tuple(make_mesh(config).shape.values()) == shape


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (MeshConfig(cpu_devices=4, data=3), "mesh.data=3 does not fit 4"),
        (MeshConfig(cpu_devices=4, data=1, pair=2), "does not fit 4"),
        (MeshConfig(data=5, pair=5), "--mesh.cpu_devices=25"),
        (MeshConfig(cpu_devices=64), "already started with 24"),
        (MeshConfig(platform="tpu"), "requires a TPU, but JAX found only CPU"),
    ],
)
def test_make_mesh_rejects_mismatched_devices(config, message):
    with pytest.raises(MeshError, match=message):
        make_mesh(config)


def make_fake_tpus(device_kind, shape, slice_count=1):
    """Returns fake JAX devices for `slice_count` slices of `shape`, in shuffled order."""
    attributes = {"platform": "tpu", "device_kind": device_kind, "client": SimpleNamespace(process_index=lambda: 0)}
    coordinates = list(product(range(slice_count), *map(range, shape)))
    return [
        SimpleNamespace(
            **attributes,
            id=index,
            process_index=index // 4,
            slice_index=coordinates[cell][0],
            coords=coordinates[cell][1:4],
            core_on_chip=coordinates[cell][4],
            memory_stats=lambda: {"bytes_limit": 123},
        )
        for index, cell in enumerate(np.random.default_rng(0).permutation(len(coordinates)))
    ]


@pytest.mark.parametrize(
    ("device_kind", "shape", "pair_axis_size", "group_size"),
    [
        ("TPU v5 lite", (4, 4, 1, 1), 16, 1),
        ("TPU v5 lite", (16, 16, 1, 1), 256, 1),
        ("TPU v5 lite", (16, 16, 1, 1), 256, 64),
        ("TPU v6 lite", (8, 16, 1, 1), 32, 8),
        ("TPU v5p", (4, 4, 12, 1), 192, 1),
        ("TPU v5p", (4, 4, 12, 1), 96, 16),
        ("TPU7x", (4, 4, 4, 2), 128, 32),
    ],
)
def test_device_order_makes_groups_adjacent_boxes(device_kind, shape, pair_axis_size, group_size):
    devices = make_fake_tpus(device_kind, shape)
    cluster = detect_cluster(devices)
    ordered = order_devices(devices, cluster, pair_axis_size, group_size)
    assert sorted(device.id for device in ordered) == list(range(len(devices)))
    coordinates = np.array([(*device.coords, device.core_on_chip) for device in ordered]).reshape(
        -1, pair_axis_size // group_size, group_size, 4
    )
    box = np.ptp(coordinates, axis=2) + 1
    assert (box.prod(axis=-1) == group_size).all()
    hops = np.abs(np.roll(coordinates, 1, axis=1) - coordinates)
    hops = np.where(cluster.interconnect.wraparound, np.minimum(hops, np.array(shape) - hops), hops)
    reaches_next_box = (hops / box[:, :, None]).sum(axis=-1) == 1
    # In part of a slice, an open line of thin boxes can be faster than a closed ring of thick ones.
    assert reaches_next_box[:, 0 if pair_axis_size == len(devices) else 1 :].all()


def test_pair_axis_stays_inside_a_slice():
    devices = make_fake_tpus("TPU v5 lite", (4, 4, 1, 1), slice_count=2)
    cluster = detect_cluster(devices)
    assert (cluster.memory_bytes, list_mesh_shapes(MeshConfig(), cluster)[-1]) == (123, (2, 16))
    assert [device.slice_index for device in order_devices(devices, cluster, 16, 4)] == [0] * 16 + [1] * 16
    with pytest.raises(MeshError, match="inside a slice of 16"):
        list_mesh_shapes(MeshConfig(pair=32), cluster)


@pytest.mark.parametrize(
    ("target", "device_count", "shape"),
    [
        ("v5litepod-32", 32, (4, 8, 1, 1)),
        ("V6E-256", 256, (16, 16, 1, 1)),
        ("v5p-8", 4, (2, 2, 1, 1)),
        ("v5p-1024", 512, (8, 8, 8, 1)),
        ("tpu7x-256", 256, (4, 4, 8, 2)),
    ],
)
def test_target_name_gives_device_count_and_shape(target, device_count, shape):
    cluster = parse_target(target)
    assert (cluster.device_count, cluster.interconnect.shape) == (device_count, shape)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("v5e-512", "nearest are v5e-256 and"),
        ("h100-12", "h100-8 and h100-16"),
        ("a100-8", "v5e-N"),
        ("v5e", "Unknown"),
    ],
)
def test_unknown_target_is_rejected(target, message):
    with pytest.raises(MeshError, match=message):
        parse_target(target)
