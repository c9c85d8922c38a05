"""The parameters of a Mosaic GPU pair kernel, and the accumulators of their gradients.

Every matrix is cut into slices of [channels, at most 32], so that what it projects fits in registers at any width.
A *group* holds the matrices that one stage uses together, as [slices, matrices, channels, slice width].

Up to 32 channels, a block keeps the gradients in registers. Beyond that, it adds to its partial sums in global memory.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float

from shardgraph.common.arithmetic import ceil_div, round_up_to_power_of_two
from shardgraph.kernels import mosaic_gpu
from shardgraph.kernels.mosaic_gpu import DTYPE, WGMMA_LAYOUT, WGMMA_ROWS, Ref, make_swizzled_smem, multiply

Group = Float[Array, "slices matrices channels slice_width"]
Index = Array | int
"""Traced in a loop, and static where the loop is unrolled."""
SLICE_WIDTH = 32
_MIN_WIDTH = 16
_MAX_RESIDENT_BYTES = 48 * 2**10


def pad_width(width: int) -> int:
    """Returns the channel count that a tile uses for `width` channels."""
    return max(_MIN_WIDTH, round_up_to_power_of_two(width))


def pack_group(matrices: Sequence[Array], output_count: int | None = None) -> Group:
    """Slices `matrices`, each [channels, outputs], after padding them to at least `output_count` outputs."""
    channels, outputs = matrices[0].shape
    slice_width = min(SLICE_WIDTH, pad_width(output_count or outputs))
    slice_count = ceil_div(output_count or outputs, slice_width)
    padding = (0, 0), (0, pad_width(channels) - channels), (0, slice_count * slice_width - outputs)
    padded = jnp.pad(jnp.stack(matrices).astype(DTYPE), padding)
    return padded.reshape(*padded.shape[:2], slice_count, slice_width).transpose(2, 0, 1, 3)


def unpack_group(group: Group, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """The inverse of `pack_group`, for matrices of this `shape`."""
    channels, outputs = shape
    return jnp.unstack(lax.collapse(group.transpose(1, 2, 0, 3), 2, 4)[:, :channels, :outputs])


@dataclass(frozen=True)
class ParameterSlice:
    """One [channels, slice width] slice in shared memory."""

    values: Ref
    accumulate_gradient: Callable[[Array, Ref], None]
    """Adds `tile @ x` to the gradient, given `x` of [pairs, slice width] and a tile of [channels, pairs]."""


@dataclass(frozen=True)
class ParameterGroup:
    """A group as a tile function sees it."""

    slice_count: int
    slice_width: int
    load_slices: Callable[[Array | int], list[ParameterSlice]]
    """Returns the slice with this index of each matrix."""
    is_unrolled: bool

    def fold_slices(self, run_slice: Callable[..., Any], carry: Any = None) -> Any:
        """Calls `carry = run_slice(carry, first_output, *slices)` for each slice index, and returns the last carry."""

        def run_step(index: Index, carry: Any) -> Any:
            return run_slice(carry, index * self.slice_width, *self.load_slices(index))

        if not self.is_unrolled and self.slice_count > 1:
            # A compiler that saw two slices at once would overlap them, and spill registers.
            return lax.fori_loop(0, self.slice_count, run_step, carry)
        for index in range(self.slice_count):
            carry = run_step(index, carry)
        return carry


BindGroups = Callable[[Array], dict[str, ParameterGroup]]
"""Returns each group's view, given a zero that the compiler cannot prove to be constant.

Otherwise it would hoist the address of every slice out of the loop over the tiles, into 70 registers.
"""


class ParameterStorage:
    """Decides where a kernel keeps its `groups` and their gradients."""

    def __init__(self, groups: dict[str, Group], has_gradients: bool) -> None:
        self._groups, self._has_gradients = groups, has_gradients
        self._width = next(iter(groups.values())).shape[2]
        self._is_resident = sum(group.nbytes for group in groups.values()) <= _MAX_RESIDENT_BYTES
        self._has_register_gradients = has_gradients and self._width < WGMMA_ROWS
        *first_indices, self._slice_count = accumulate((math.prod(x.shape[:2]) for x in groups.values()), initial=0)
        self._first_indices = dict(zip(groups, first_indices, strict=True))

    def flatten_groups(self) -> dict[str, Array]:
        """Returns the kernel's inputs."""
        return {name: lax.collapse(group, 0, 3) for name, group in self._groups.items()}

    def get_gradient_shape(self) -> tuple[int, int, int]:
        """Returns the shape of one block's partial gradients. A product has 64 rows, so two narrow slices share one."""
        if self._has_register_gradients:
            return ceil_div(self._slice_count, 2), WGMMA_ROWS, self._width
        return self._slice_count, self._width, SLICE_WIDTH

    def split_gradients(self, gradients: Array) -> dict[str, Group]:
        """Returns the gradient of each group, given the sum of the blocks' partial gradients."""
        if self._has_register_gradients:
            gradients = gradients.reshape(-1, SLICE_WIDTH, self._width).mT
        return {
            name: gradients[first : first + math.prod(group.shape[:2]), :, : group.shape[3]].reshape(group.shape)
            for (name, group), first in zip(self._groups.items(), self._first_indices.values(), strict=True)
        }

    def make_scratch(self) -> dict[str, Any]:
        """Allocates all the parameters if they are few, or else one streaming buffer for each slice width."""

        def make_buffer(group: Group, slice_count: int) -> Any:
            _, matrix_count, width, slice_width = group.shape
            # A product's inner dimension must be a multiple of the swizzle, and either axis of a slice may be that one.
            return make_swizzled_smem((slice_count * matrix_count * width, slice_width), min(width, slice_width))

        scratch: dict[str, Any] = {}
        if self._is_resident:
            scratch["buffers"] = {name: make_buffer(group, len(group)) for name, group in self._groups.items()}
        else:
            smallest_first = sorted(self._groups.values(), key=lambda group: group.shape[1])
            scratch["buffers"] = {group.shape[3]: make_buffer(group, 1) for group in smallest_first}
            scratch["barrier"] = plgpu.Barrier()
        if self._has_gradients:
            scratch["staging"] = make_swizzled_smem(
                ((3 if self._has_register_gradients else 1) * SLICE_WIDTH, WGMMA_ROWS)
            )
        return scratch

    def run_with_parameters(
        self, run_block: Callable[[BindGroups], None], inputs: dict[str, Ref], scratch: Any, gradients: Ref
    ) -> None:
        """Calls `run_block` with access to the groups, inside a kernel.

        Args:
            run_block: Must wait for its matrix products before it returns.
            inputs: References to the result of `flatten_groups`.
            scratch: References to the result of `make_scratch`.
            gradients: This block's partial gradients in global memory, or None.
        """
        if self._is_resident:
            mosaic_gpu.copy_to_smem(
                [inputs[name] for name in self._groups], [scratch["buffers"][name] for name in self._groups]
            )

        def bind_groups(accumulate_gradient: Callable[..., None], zero: Array) -> dict[str, ParameterGroup]:
            load_slices = partial(self._load_slices, inputs, scratch, accumulate_gradient, zero)
            return {
                name: ParameterGroup(
                    len(group), group.shape[3], partial(load_slices, name), self._has_register_gradients
                )
                for name, group in self._groups.items()
            }

        def run_with_registers(*accumulators: Ref) -> None:
            run_block(partial(bind_groups, partial(_accumulate_in_registers, accumulators, scratch["staging"])))
            for index, accumulator in enumerate(accumulators):
                gradients[index] = accumulator[...]

        if self._has_gradients:
            for start in range(0, scratch["staging"].shape[0], SLICE_WIDTH):
                _stage_operand(scratch["staging"], start, mosaic_gpu.create_full((WGMMA_ROWS, SLICE_WIDTH), 0))
        if self._has_register_gradients:
            pl.run_scoped(run_with_registers, *[plgpu.ACC(gradients.shape[1:], jnp.float32)] * gradients.shape[0])
            return
        if self._has_gradients:

            @pl.loop(0, self._slice_count)
            def zero_gradient(index: Index) -> None:
                gradients[index] = mosaic_gpu.create_full(gradients.shape[1:], 0)

        run_block(partial(bind_groups, partial(_accumulate_in_gmem, gradients, scratch.get("staging"))))

    def _load_slices(
        self,
        inputs: dict[str, Ref],
        scratch: Any,
        accumulate_gradient: Callable[..., None],
        zero: Array,
        name: str,
        index: Any,
    ) -> list[ParameterSlice]:
        _, matrix_count, width, slice_width = self._groups[name].shape
        rows = pl.ds((index + zero) * (matrix_count * width), matrix_count * width)
        if self._is_resident:
            values = scratch["buffers"][name].at[rows]
        else:
            zero = lax.div(index + zero, len(self._groups[name]))  # Nor may it be constant over the slices.
            values = scratch["buffers"][slice_width].at[pl.ds(zero * width, matrix_count * width)]
            plgpu.copy_gmem_to_smem(inputs[name].at[rows], values, scratch["barrier"])
            plgpu.barrier_wait(scratch["barrier"])
        first_index = self._first_indices[name] + index * matrix_count
        return [
            ParameterSlice(
                values.at[pl.ds(matrix * width, width)], partial(accumulate_gradient, zero, first_index + matrix)
            )
            for matrix in range(matrix_count)
        ]


def _accumulate_in_registers(
    accumulators: Sequence[Ref], staging: Ref, zero: Array, index: int, x: Array, tile: Ref
) -> None:
    """`staging` has zeros above and below `x`, so the window that is multiplied selects half of an accumulator."""
    plgpu.wgmma_wait(0)  # The previous such product reads the staging buffer.
    _stage_operand(staging, SLICE_WIDTH, x)
    window = staging.at[pl.ds(0 if index % 2 else SLICE_WIDTH, WGMMA_ROWS)]
    plgpu.wgmma(accumulators[index // 2], _add_offset(window, zero), _add_offset(tile, zero).T)


def _accumulate_in_gmem(gradients: Ref, staging: Ref, zero: Array, index: Index, x: Array, tile: Ref) -> None:
    partial_sum = plgpu.load(gradients.at[index], layout=WGMMA_LAYOUT, optimized=False)
    _stage_operand(staging, 0, x)
    gradients[index] = multiply(_add_offset(tile, zero), _add_offset(staging, zero).T, partial_sum)


def _add_offset(tile: Ref, zero: Array) -> Ref:
    """Returns `tile`, at an address that is computed where it is used."""
    return tile.at[pl.ds(zero * tile.shape[0], tile.shape[0])]


def _stage_operand(staging: Ref, start: int, x: Array) -> None:
    """A sum over the pairs needs `x` transposed. If `x` is narrow, the stale rows give results that are discarded."""
    staging.at[pl.ds(start, x.shape[1])].T[...] = x.astype(DTYPE)
    plgpu.commit_smem()
