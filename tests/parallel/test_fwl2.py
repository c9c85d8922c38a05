import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from shardgraph.parallel import MeshError, fwl2
from shardgraph.parallel.hlo_collectives import find_collectives
from shardgraph.parallel.ring import Ring, ring_matmul

# The tests of temporary memory also check the results on 16 and 24 devices.
FAST_DEVICE_COUNTS = (1, 3, 8)
OPERAND_SPEC = P("data", None, "pair", None)


def make_test_mesh(data_axis_size, pair_axis_size):
    devices = np.array(jax.devices()[: data_axis_size * pair_axis_size])
    return Mesh(devices.reshape(data_axis_size, pair_axis_size), ("data", "pair"))


def jit_product_and_gradients(mesh, schedule):
    def compute_product_and_gradients(a, b, cotangent):
        product, vjp_fn = jax.vjp(lambda a, b: fwl2(a, b, mesh=mesh, schedule=schedule), a, b)
        return product, *vjp_fn(cotangent)

    return jax.jit(compute_product_and_gradients)


@cache
def compile_product(device_count, schedule="ring", channel_count=4, node_count=768):
    """Returns the executable of the product and its gradients, and the bytes of one shard."""
    mesh = make_test_mesh(1, device_count)
    shape = (1, channel_count, node_count, node_count)
    operand = jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, OPERAND_SPEC))
    compiled = jit_product_and_gradients(mesh, schedule).lower(operand, operand, operand).compile()
    return compiled, 4 * operand.size / device_count


def make_inputs(graph_count, channel_count, node_count, column_count):
    """Returns both operands and a cotangent."""
    rng = np.random.default_rng(0)
    return [
        rng.normal(size=(graph_count, channel_count, node_count, width)).astype(np.float32)
        for width in (node_count, column_count, column_count)
    ]


def assert_matches_float64(results, a, b, cotangent, tolerance=1e-4):
    a, b, cotangent = (np.asarray(x, np.float64) for x in (a, b, cotangent))
    for actual, expected in zip(results, (a @ b, cotangent @ b.mT, a.mT @ cotangent), strict=True):
        np.testing.assert_allclose(np.asarray(actual, np.float64), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("data_axis_size", "pair_axis_size", "node_count", "column_count"),
    [(1, 1, 9, 9), (1, 2, 1, 1), (2, 2, 9, 9), (1, 4, 37, 5), (2, 3, 129, 129), (1, 8, 8, 1), (1, 5, 15, 40)],
)
def test_ring_matches_float64(data_axis_size, pair_axis_size, node_count, column_count):
    inputs = make_inputs(2, 3, node_count, column_count)
    mesh = make_test_mesh(data_axis_size, pair_axis_size)
    assert_matches_float64(jit_product_and_gradients(mesh, "ring")(*inputs), *inputs)


@pytest.mark.parametrize(
    "device_count",
    [count if count in FAST_DEVICE_COUNTS else pytest.param(count, marks=pytest.mark.slow) for count in range(1, 25)],
)
def test_every_schedule_matches_float64(device_count):
    mesh = make_test_mesh(1, device_count)
    for schedule, channel_count in [("ring", 2), ("all_to_all", device_count + 1), ("hybrid", 7), ("auto", 13)]:
        inputs = make_inputs(1, channel_count, 50, 50)
        assert_matches_float64(jit_product_and_gradients(mesh, schedule)(*inputs), *inputs)


@pytest.mark.parametrize("device_count", [2, 5])
def test_looped_ring_of_accelerators_matches_float64(device_count):
    spec = P(None, "pair")
    matmul = partial(ring_matmul, ring=Ring(device_count, unrolled=False))
    matmul = jax.shard_map(matmul, mesh=make_test_mesh(1, device_count), in_specs=spec, out_specs=spec, check_vma=False)
    a, b, cotangent = (x[0] for x in make_inputs(1, 3, 3 * device_count, 4))
    product, vjp_fn = jax.vjp(jax.jit(matmul), a, b)
    assert_matches_float64((product, *vjp_fn(cotangent)), a, b, cotangent)


@settings(max_examples=12)
@given(
    st.integers(1, 2),
    st.integers(1, 6),
    st.tuples(*(st.integers(1, max_size) for max_size in (3, 9, 20, 20))),
    st.sampled_from(["auto", "ring", "hybrid"]),
)
def test_random_sizes_and_meshes_match_float64(data_axis_size, pair_axis_size, sizes, schedule):
    inputs = make_inputs(*sizes)
    mesh = make_test_mesh(data_axis_size, pair_axis_size)
    assert_matches_float64(jit_product_and_gradients(mesh, schedule)(*inputs), *inputs)


def test_pipelined_product_matches_float64_and_unrolls_its_ring():
    compiled, _ = compile_product(4, "hybrid", 27, 512)
    hlo = compiled.as_text()
    assert sum(collective.opcode == "all-to-all" for collective in find_collectives(hlo)) > 12
    # Three rings of two directions and three hops. In a loop they would race with the all-to-alls, and could deadlock.
    assert hlo.count(" collective-permute(") >= 3 * 2 * 3
    inputs = make_inputs(1, 27, 512, 512)
    assert_matches_float64(compiled(*inputs), *inputs, tolerance=2e-4)


@pytest.mark.parametrize("has_explicit_axes", [False, True])
def test_result_is_sharded_like_the_operands(has_explicit_axes):
    mesh = make_test_mesh(2, 4)
    if has_explicit_axes:
        mesh = jax.make_mesh((2, 4), ("data", "pair"), devices=jax.devices()[:8])
    sharding = NamedSharding(mesh, OPERAND_SPEC)
    inputs = make_inputs(2, 3, 16, 16)
    results = jit_product_and_gradients(mesh, "ring")(*jax.device_put(inputs, sharding))
    assert_matches_float64(results, *inputs)
    assert all(result.sharding.is_equivalent_to(sharding, 4) for result in results)


def test_explicit_axes_accept_host_arrays_of_indivisible_sizes():
    mesh = jax.make_mesh((2, 4), ("data", "pair"), devices=jax.devices()[:8])
    a, b, _ = make_inputs(3, 2, 9, 9)
    np.testing.assert_allclose(fwl2(a, b, mesh=mesh), a @ b, atol=1e-4)


def test_bfloat16_is_accumulated_in_float32():
    # In bfloat16, 256 + 1 is 256: every panel after the first would be lost.
    a = np.ones((1, 1, 16, 16), jnp.bfloat16)
    b = np.ones((1, 1, 16, 1), jnp.bfloat16)
    b[0, 0, 0] = 256
    b[0, 0, 1] = 0
    product = fwl2(a, b, mesh=make_test_mesh(1, 16), schedule="ring")
    assert product.dtype == jnp.bfloat16
    np.testing.assert_array_equal(np.asarray(product, float), 270)


def test_float64_stays_float64():
    with jax.enable_x64():
        inputs = [x.astype(np.float64) / 3 for x in make_inputs(1, 2, 12, 12)]
        results = jit_product_and_gradients(make_test_mesh(1, 3), "ring")(*inputs)
        assert_matches_float64(results, *inputs, tolerance=1e-12)


@pytest.mark.parametrize("device_count", [2, 3, 4, 8, 16, 24])
def test_ring_temporary_memory_is_at_most_eight_shards(device_count):
    compiled, shard_bytes = compile_product(device_count)
    assert compiled.memory_analysis().temp_size_in_bytes <= 8 * shard_bytes


GROUPED_CASES = [(8, "all_to_all", 9), (24, "all_to_all", 64), (16, "hybrid", 4), (24, "hybrid", 5), (16, "auto", 13)]


@pytest.mark.parametrize("node_count", [48, 768])
@pytest.mark.parametrize(("device_count", "schedule", "channel_count"), GROUPED_CASES)
def test_grouped_temporary_memory_is_at_most_ten_shards(device_count, schedule, channel_count, node_count):
    compiled, shard_bytes = compile_product(device_count, schedule, channel_count, node_count)
    # The counters of the unrolled hops are significant for a shard of less than 2 KiB.
    counter_bytes = 2**13 if shard_bytes < 2**11 else 0
    assert compiled.memory_analysis().temp_size_in_bytes <= 10 * shard_bytes + counter_bytes


@pytest.mark.parametrize(("device_count", "schedule", "channel_count"), GROUPED_CASES)
def test_grouped_schedules_match_float64(device_count, schedule, channel_count):
    compiled, _ = compile_product(device_count, schedule, channel_count, 48)
    inputs = make_inputs(1, channel_count, 48, 48)
    assert_matches_float64(compiled(*inputs), *inputs)


@pytest.mark.parametrize(
    ("arguments", "expected_shard_count"),
    # An all-to-all sends all but the local part. A hop sends one shard forward and two backward. On a CPU the hops are
    # unrolled, and XLA deduplicates the first hop of the two passes.
    [
        ((), 3 * 15 - 1),
        (("all_to_all", 64, 256), 6 * 15 / 16),
        (("auto", 64, 256), 6 * 15 / 16),
        (("hybrid", 4, 768), 6 * 3 / 4 + 3 * 3 - 1),
    ],
    ids=["ring", "all_to_all", "auto", "hybrid"],
)
def test_traffic_on_16_devices_matches_the_formula(arguments, expected_shard_count):
    compiled, shard_bytes = compile_product(16, *arguments)
    byte_count = sum(collective.sent_bytes for collective in find_collectives(compiled.as_text()))
    assert byte_count / shard_bytes == expected_shard_count


def test_ring_permutes_to_both_neighbors_and_gathers_nothing():
    hlo = compile_product(8)[0].as_text()
    assert set(re.findall(r"source_target_pairs=\{\{0,(\d+)\}", hlo)) == {"1", "7"}
    assert "all-gather" not in hlo


def test_fwl2_rejects_invalid_arguments():
    a, b, _ = make_inputs(1, 2, 4, 4)
    with pytest.raises(ValueError, match=r"\(1, 2, 3, 4\)"):
        fwl2(a, b[:, :, :3], mesh=make_test_mesh(1, 2))
    with pytest.raises(MeshError, match="Unknown schedule 'rnig'"):
        fwl2(a, b, mesh=make_test_mesh(1, 2), schedule="rnig")
    with pytest.raises(MeshError, match="2 channels and 4 devices"):
        fwl2(a, b, mesh=make_test_mesh(1, 4), schedule="all_to_all")
    with pytest.raises(MeshError, match="must have the axes"):
        fwl2(a, b, mesh=Mesh(np.array(jax.devices()[:2]), ("x",)))
