"""What the Pallas TPU kernels share. Lowering does not check VMEM, so each kernel keeps to a budget."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from shardgraph.common.arithmetic import round_up
from shardgraph.kernels.numerics import get_matmul_precision

LANES = 128
SUBLANES = 8
DTYPES = (jnp.float32, jnp.bfloat16)
_MIN_VMEM_BYTES = 16 * 2**20

# A kernel's view of one block in VMEM. Its class differs between the compiler and the interpreters.
Ref = Any


def get_vmem_budget() -> int:
    """Returns half of the target chip's VMEM, as the compiler's needs can only be estimated.

    An interpreter with no target chip gets the budget of the smallest chip.
    """
    return (pltpu.get_tpu_info().vmem_capacity_bytes if pltpu.is_tpu_device() else _MIN_VMEM_BYTES) // 2


def count_tiled_bytes(rows: int, columns: int, dtype: DTypeLike) -> int:
    """Returns the size of a matrix in VMEM, whose tiles are 8 by 128 words. A word packs several narrow rows."""
    itemsize = jnp.dtype(dtype).itemsize
    return round_up(rows, SUBLANES * 4 // itemsize) * round_up(columns, LANES) * itemsize


def multiply(
    left: Float[Array, "rows inner"], right: Float[Array, "_ _"], *, transpose_right: bool = False
) -> Float[Array, "rows columns"]:
    """Returns a matrix product in the dtype of `right`, accumulated in float32."""
    return jax.lax.dot_general(
        left.astype(right.dtype),
        right,
        (((1,), (1 if transpose_right else 0,)), ((), ())),
        precision=get_matmul_precision(right.dtype),
        preferred_element_type=jnp.float32,
    )
