"""Checks of the TPU kernels that need no TPU: lowering, precision and the VMEM budget."""

import base64
import functools
import re

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding, use_abstract_mesh
from jax.sharding import PartitionSpec as P

from shardgraph.common.arithmetic import round_up
from shardgraph.kernels import BackendError, choose_attention, edge_attention
from shardgraph.kernels.attention.pallas_tpu import KERNELS
from shardgraph.kernels.attention.spec import AttentionSpec
from shardgraph.kernels.attention.tpu_blocks import choose_blocks, estimate_vmem_bytes
from shardgraph.kernels.mosaic_tpu import get_vmem_budget

MIB = 2**20
VMEM = {"TPU v5 lite": 128 * MIB, "TPU v5p": 64 * MIB, "TPU v6 lite": 128 * MIB}
lengths = st.integers(1, 40_000)
dtypes = st.sampled_from([jnp.float32, jnp.bfloat16])


def make_tpu_mesh(device_kind):
    device = AbstractDevice(device_kind=device_kind, num_cores=1, platform="tpu")
    return AbstractMesh((2, 4), ("data", "pair"), (AxisType.Auto,) * 2, abstract_device=device)


def lower_gradients(device_kind, implementation, dtype, nodes, size=16):
    mesh = make_tpu_mesh(device_kind)
    rows, unsharded = P("data", None, "pair"), P("data")
    specs = (rows, unsharded, unsharded, rows, unsharded)
    attend_locally = functools.partial(edge_attention, implementation=implementation)
    attend = jax.shard_map(attend_locally, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)
    shapes = [(2, 4, nodes, size), (2, 2, nodes, size), (2, 2, nodes, size), (2, 4, nodes, nodes), (2, nodes)]
    inputs = [
        jax.ShapeDtypeStruct(shape, input_dtype, sharding=NamedSharding(mesh, spec))
        for shape, input_dtype, spec in zip(shapes, [dtype] * 4 + [bool], specs, strict=True)
    ]
    with use_abstract_mesh(mesh):
        gradients = jax.jit(jax.grad(lambda *arrays: attend(*arrays).sum(), argnums=range(4)))
        return gradients.trace(*inputs).lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("device_kind", VMEM)
@pytest.mark.parametrize(
    ("dtype", "nodes", "size"), [(jnp.float32, 36, 16), (jnp.float32, 2708, 160), (jnp.bfloat16, 32768, 64)]
)
def test_all_three_kernels_lower_with_their_precision_and_budget(device_kind, dtype, nodes, size):
    text = lower_gradients(device_kind, "pallas_tpu", dtype, nodes, size)
    kernels = [base64.b64decode(body) for body in re.findall(r"body\\22: ?\\22([\w+/=]+)", text)]
    assert [b"contract_precision<fp32>" in kernel for kernel in kernels] == [dtype == jnp.float32] * 3
    assert text.count(str(VMEM[device_kind] // 2)) >= 3


def test_reference_requests_highest_precision_in_float32():
    products = re.findall(r"dot_general.*", lower_gradients("TPU v5 lite", "xla", jnp.float32, 36))
    assert len(products) == 6
    assert all("[HIGHEST, HIGHEST]" in product for product in products)


def test_auto_selects_xla_for_abstract_device():
    sizes = {"heads": 4, "kv_heads": 4, "head_size": 16, "dtype": "float32", "queries": 512, "keys": 512}
    with use_abstract_mesh(make_tpu_mesh("TPU v5p")):
        choice = choose_attention("auto", **sizes)
    assert choice.implementation == "xla"
    assert "cannot be checked" in choice.reason


def test_head_too_large_for_vmem_is_rejected():
    with pytest.raises(BackendError, match="cannot fit heads of size 16384 in 32 MiB"):
        lower_gradients("TPU v5p", "pallas_tpu", jnp.float32, 36, size=16384)


def test_vmem_estimate_counts_tile_padding_and_double_buffering():
    assert estimate_vmem_bytes(256, 256, 1, jnp.float32) == estimate_vmem_bytes(256, 256, 128, jnp.float32)
    assert estimate_vmem_bytes(256, 256, 129, jnp.float32) == estimate_vmem_bytes(256, 256, 256, jnp.float32)
    # Only q, k, v, their gradients and the output's gradient shrink in bfloat16: seven blocks, double-buffered.
    saved = estimate_vmem_bytes(256, 256, 128, jnp.float32) - estimate_vmem_bytes(256, 256, 128, jnp.bfloat16)
    assert saved == 2 * 7 * 256 * 128 * 2


@given(lengths, lengths, st.integers(1, 512), dtypes, st.sampled_from([8 * MIB, 32 * MIB, 64 * MIB]))
def test_blocks_are_tile_multiples_within_budget(queries, keys, size, dtype, budget):
    blocks = choose_blocks(queries, keys, size, dtype, budget)
    assert estimate_vmem_bytes(blocks.queries, blocks.keys, size, dtype) <= budget
    for length, block in [(queries, blocks.queries), (keys, blocks.keys)]:
        assert block % 128 == 0
        padded = round_up(length, block)
        assert padded - length < 128 * (padded // block)


@given(lengths, lengths, st.integers(1, 512), dtypes, st.sampled_from(list(VMEM)))
def test_verification_spec_has_same_blocks_as_call(queries, keys, size, dtype, device_kind):
    with use_abstract_mesh(make_tpu_mesh(device_kind)):
        verification_spec = KERNELS["edge_attention"].make_verification_spec(
            AttentionSpec(8, 2, size, jnp.dtype(dtype), queries, keys)
        )
        budget = get_vmem_budget()
    blocks = choose_blocks(queries, keys, size, dtype, budget)
    assert choose_blocks(verification_spec.queries, verification_spec.keys, size, dtype, budget) == blocks
    assert verification_spec.queries < 2 * blocks.queries and verification_spec.keys < 2 * blocks.keys
