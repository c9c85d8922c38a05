"""Calls the compiled CPU kernels from JAX programs."""

import ctypes
from collections.abc import Sequence
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from shardgraph.common.arithmetic import round_up
from shardgraph.common.host import count_cores
from shardgraph.kernels.cpu import machine_code
from shardgraph.kernels.cpu.abi import JOB_FLOATS, LANE_COUNT, KernelId

# Waking a thread takes tens of microseconds.
_MIN_MULTIPLY_ADDS_PER_THREAD = 2**22


def call_kernel(
    kernel_id: KernelId,
    inputs: Sequence[Array | None],
    output_shapes: Sequence[tuple[int, ...]],
    sizes: Sequence[int],
    *,
    task_count: int,
    scratch_floats: int,
    multiply_adds: int,
) -> list[Array]:
    """Runs a kernel's tasks, and returns its float32 outputs.

    Args:
        kernel_id: The kernel.
        inputs: Its arrays. Floating-point ones are converted to float32, and None becomes an empty array.
        output_shapes: The shapes of the outputs, every element of which some task writes.
        sizes: Integers for the kernel.
        task_count: Number of tasks.
        scratch_floats: The scratch memory of one thread.
        multiply_adds: An estimate of the work, which limits the number of threads.
    """
    _register_targets()
    # Several devices share the pool, so a core that is done with one helps with another.
    thread_count = max(1, min(count_cores(), task_count, multiply_adds // _MIN_MULTIPLY_ADDS_PER_THREAD))
    scratch_floats = round_up(scratch_floats, LANE_COUNT)
    header = np.array([kernel_id, task_count, thread_count, scratch_floats, *sizes], np.int32)
    shapes = [*output_shapes, (JOB_FLOATS + thread_count * scratch_floats,)]
    call = jax.ffi.ffi_call(
        _get_target_name(kernel_id),
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        vmap_method="sequential",
    )
    return list(call(header, *map(_convert_input, inputs)))[:-1]


def _convert_input(x: Array | None) -> Array | np.ndarray:
    if x is None:
        return np.zeros(0, np.float32)
    return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _get_target_name(kernel_id: KernelId) -> str:
    return f"shardgraph_{kernel_id.name.lower()}"


@cache
def _register_targets() -> None:
    """One handler serves every kernel. The names tell them apart in a profile."""
    address = machine_code.load_engine().get_function_address(machine_code.HANDLER_SYMBOL)
    capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address))
    for kernel_id in KernelId:
        jax.ffi.register_ffi_target(_get_target_name(kernel_id), capsule, platform="cpu")
