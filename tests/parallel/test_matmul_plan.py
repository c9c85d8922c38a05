import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardgraph.parallel.chips import DEVICE_SPECS, V5E
from shardgraph.parallel.machine import create_cluster_spec, parse_target
from shardgraph.parallel.matmul_plan import MatmulShape, select_matmul_plan
from shardgraph.parallel.topology import Switch


def make_shape(channel_count, device_count, node_count=32768):
    return MatmulShape(channel_count, node_count // device_count, node_count, node_count, itemsize=2)


@settings(max_examples=200)
@given(st.sampled_from(DEVICE_SPECS), st.integers(1, 64), st.integers(1, 200), st.sampled_from(["auto", "hybrid"]))
def test_plan_covers_every_channel_with_bounded_padding(device_spec, device_count, channel_count, schedule):
    cluster = create_cluster_spec(device_spec, device_count)
    plan = select_matmul_plan(schedule, device_count, make_shape(channel_count, device_count), cluster)
    assert sum(chunk.matrix_count for chunk in plan.chunks) == channel_count
    assert sum(chunk.padded_matrix_count for chunk in plan.chunks) <= 1.25 * channel_count
    assert all(device_count % chunk.group_size == 0 for chunk in plan.chunks)


@pytest.mark.parametrize(
    ("target", "channel_count", "expected"),
    [("v5e-16", 64, "all_to_all"), ("v5e-256", 64, "hybrid"), ("h100-256", 64, "hybrid"), ("v5e-16", 1, "ring")],
)
def test_auto_uses_all_to_all_when_there_are_several_channels(target, channel_count, expected):
    cluster = parse_target(target)
    shape = make_shape(channel_count, cluster.device_count)
    assert select_matmul_plan("auto", cluster.device_count, shape, cluster).schedule == expected


def test_auto_depends_on_the_interconnect():
    # The bisection of a line of chips limits an all-to-all; a switch does not.
    assert select_matmul_plan("auto", 3, make_shape(3, 3), parse_target("h100-3")).schedule == "all_to_all"
    assert create_cluster_spec(V5E, 3).interconnect.get_link_costs(3, 3).all_to_all * 4.5e10 == pytest.approx(3 / 4)
    # On hosts of two devices, the slow network carries 2 of a device's 4 shards.
    assert Switch(2, 100.0, 1.0).get_link_costs(4, 4).all_to_all == 0.5
    # Latency dominates for small panels, and a ring of two devices starts fewer collectives.
    shape = make_shape(64, 2, node_count=8)
    assert select_matmul_plan("auto", 2, shape, parse_target("v5e-4")).schedule == "ring"


def test_wraparound_links_halve_the_all_to_all_cost():
    with_wraparound = parse_target("v5e-256").interconnect.get_link_costs(256, 256)
    without_wraparound = parse_target("v5e-64").interconnect.get_link_costs(64, 64)
    assert with_wraparound.all_to_all == without_wraparound.all_to_all
