import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from shardgraph.parallel import MeshConfig, fwl2, make_mesh
from shardgraph.parallel.abstract_mesh import make_compile_only_mesh
from shardgraph.parallel.hlo_collectives import count_sent_bytes
from shardgraph.parallel.machine import parse_target

RING_PERMUTATION = [(device, (device + 1) % 4) for device in range(4)]


def measure_sent_bytes(function):
    """Returns the bytes that `function` sends from each of 4 device_count, which hold 1,024 bytes each."""
    mesh = make_mesh(MeshConfig(data=1, pair=4))
    mapped = jax.shard_map(function, mesh=mesh, in_specs=P("pair"), out_specs=P("pair"), check_vma=False)
    return count_sent_bytes(jax.jit(mapped).lower(jnp.ones((32, 32))).compile().as_text())


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: lax.all_gather(x, "pair", tiled=True), 3072),
        (lambda x: lax.psum(x, "pair"), 1536),
        (lambda x: lax.psum_scatter(x, "pair", tiled=True), 768),
        (lambda x: lax.all_to_all(x, "pair", 0, 1, tiled=True), 768),
        (lambda x: lax.all_to_all(x, "pair", 0, 1, tiled=True, axis_index_groups=[[0, 1], [2, 3]]), 512),
        (
            lambda x: lax.fori_loop(
                0, 3, lambda _, y: lax.fori_loop(0, 5, lambda _, z: lax.ppermute(z, "pair", RING_PERMUTATION), y), x
            ),
            15360,
        ),
    ],
)
def test_sent_bytes_include_loop_trip_counts(function, expected):
    assert measure_sent_bytes(function) == expected


def test_loop_with_unknown_trip_count_is_rejected():
    with pytest.raises(ValueError, match="trip count is unknown"):
        measure_sent_bytes(
            lambda x: lax.while_loop(
                lambda y: y.sum() < 1e6, lambda y: 2 * lax.ppermute(y, "pair", RING_PERMUTATION), x
            )
        )


@pytest.mark.h100
@pytest.mark.parametrize(("device_count", "min_reduction"), [(16, 4), (256, 25)])
def test_h100_traffic_is_below_ring_baselines_and_overlaps_matmuls(device_count, min_reduction):
    mesh = make_compile_only_mesh(parse_target(f"h100-{device_count}"), 1, device_count)
    x = jax.ShapeDtypeStruct((1, 64, 8192, 8192), jnp.float32, sharding=NamedSharding(mesh, P("data", None, "pair")))
    gradient_fn = jax.jit(jax.value_and_grad(lambda a, b: (fwl2(a, b, mesh=mesh) ** 2).sum(), (0, 1)))
    compiled = gradient_fn.lower(x, x).compile()
    shard_bytes = 4 * x.size / device_count
    assert (
        3
        < count_sent_bytes(compiled.as_text()) / shard_bytes
        <= min(2 * (device_count - 1) / min_reduction, 3 * device_count**0.5)
    )
    assert compiled.memory_analysis().temp_size_in_bytes <= 10 * shard_bytes

    in_flight_count = overlapped_matmul_count = 0
    for line in compiled.as_text().splitlines():
        in_flight_count += ("-start(" in line) - ("-done(" in line)
        overlapped_matmul_count += in_flight_count > 0 and bool(re.search(r"cublas|%gemm_fusion\S* = ", line))
    assert overlapped_matmul_count >= 4
