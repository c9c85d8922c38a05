"""What the Mosaic GPU kernels share. Each block is one warpgroup, and the other blocks on its SM hide its latency."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from shardgraph.kernels.dispatch import Interpret

WGMMA_ROWS = 64
"""Rows of the left operand of a warpgroup's matrix product."""
WGMMA_LAYOUT = plgpu.Layout.WGMMA
MULTIPROCESSOR_COUNT = 132
"""An H100's. On another GPU the grid is only slightly too large or too small."""
DTYPE = jnp.bfloat16
"""The tensor cores would round float32."""

# A reference to global or shared memory. Its class differs between the compiler and the interpreter.
Ref = Any


def make_kernel(
    body: Callable[..., None],
    name: str,
    outputs: Sequence[jax.ShapeDtypeStruct],
    grid: dict[str, int],
    scratch: Any,
    interpret: Interpret,
) -> Callable[..., Any]:
    """Returns a function that launches `body`, which takes references to the inputs, `outputs` and `scratch`."""
    return plgpu.kernel(
        body,
        out_type=tuple(outputs),
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plgpu.InterpretGPUParams() if interpret is True else interpret or None,
    )


def make_swizzle(column_count: int) -> tuple[Any, ...]:
    """Returns the layout of a bfloat16 matrix in shared memory. Left to infer it, Mosaic searches for a minute."""
    return plgpu.TilingTransform((8, column_count)), plgpu.SwizzleTransform(2 * column_count)  # type: ignore[abstract]


def make_swizzled_smem(shape: tuple[int, ...], swizzle_columns: int | None = None) -> Any:
    return plgpu.SMEM(shape, DTYPE, transforms=make_swizzle(swizzle_columns or shape[-1]))


def multiply(left: Ref | Array, right: Ref, addend: Array | None = None) -> Array:
    """Returns `left @ right + addend` in float32. `right` is in shared memory, and `left` there or in registers."""
    if addend is None:
        return multiply_all((left, right))[0]
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, left, right))(plgpu.ACC.init(addend))


def multiply_all(*operands: tuple[Ref | Array, Ref]) -> list[Array]:
    """Returns the product of each pair of `operands`, and waits for the tensor cores only once."""

    def compute_products(*accumulators: Ref) -> list[Array]:
        for accumulator, (left, right) in zip(accumulators, operands, strict=True):
            plgpu.wgmma(accumulator, left, right)
        return [accumulator[...] for accumulator in accumulators]

    accumulators = (plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32) for left, right in operands)
    return pl.run_scoped(compute_products, *accumulators)


def copy_to_smem(sources: Sequence[Ref], destinations: Sequence[Ref]) -> None:
    """Copies `sources` from global memory to `destinations` in shared memory, and waits. Call it once in a kernel."""

    def copy_and_wait(barrier: Ref) -> None:
        for source, destination in zip(sources, destinations, strict=True):
            plgpu.copy_gmem_to_smem(source, destination, barrier)
        plgpu.barrier_wait(barrier)

    pl.run_scoped(copy_and_wait, plgpu.Barrier(num_arrivals=len(sources)))


def start_copy_to_gmem(source: Ref, destination: Ref) -> None:
    """Starts a copy from shared memory. Call `wait_for_gmem_copies` before `source` is written again."""
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(source, destination)


def wait_for_gmem_copies() -> None:
    plgpu.wait_smem_to_gmem(0)


def create_full(shape: tuple[int, ...], value: float) -> Array:
    """Returns a float32 matrix in registers, or with a `shape` of one axis, a number for each of its rows."""
    layout = WGMMA_LAYOUT if len(shape) == 2 else WGMMA_LAYOUT.reduce(1)
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def load_per_row(vector: Ref) -> Array:
    """Loads a number for each row of a matrix."""
    return plgpu.load(vector, layout=WGMMA_LAYOUT.reduce(1), optimized=False)


def load_per_column(vector: Ref) -> Array:
    """Loads a number for each column of a matrix."""
    return plgpu.load(vector, layout=WGMMA_LAYOUT.reduce(0), optimized=False)


def broadcast_per_row(vector: Array, matrix: Array) -> Array:
    return lax.broadcast_in_dim(vector, matrix.shape, [0])


def broadcast_per_column(vector: Array, matrix: Array) -> Array:
    return lax.broadcast_in_dim(vector, matrix.shape, [1])
