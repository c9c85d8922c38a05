"""A bidirectional ring matmul (a collective matmul), for use inside `shard_map`.

Each device holds a block of rows of both operands. Its rows of `b` are split into two panels, which `ppermute` sends in
opposite directions, so that each of the device's two links carries half of the traffic.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from shardgraph.kernels.numerics import get_accumulator_dtype, get_matmul_precision
from shardgraph.parallel.config import PAIR_AXIS


@dataclass(frozen=True)
class Ring:
    """Rings of `size` devices along the pair axis, in which neighbors are `stride` apart."""

    size: int
    stride: int = 1
    unrolled: bool = False
    """XLA's CPU runtime keeps collectives in order only outside loops, and can deadlock when they are out of order."""


class _RingDirection(NamedTuple):
    """Rows `start` to `stop` of every device's block of `b`, which move by `step` (1 or -1) in each hop."""

    ring: Ring
    block_size: int
    start: int
    stop: int
    step: int

    def permute_panel(self, panel: Array) -> Array:
        device_count = self.ring.size * self.ring.stride
        shift = self.step * self.ring.stride
        return lax.ppermute(
            panel, PAIR_AXIS, [(source, (source + shift) % device_count) for source in range(device_count)]
        )

    def get_row_offset(self, hop_count: Array | int) -> Array:
        """Returns the index in the unsharded `b` of the first row of the panel that arrives after `hop_count` hops."""
        source_index = (lax.axis_index(PAIR_AXIS) // self.ring.stride - self.step * hop_count) % self.ring.size
        return source_index * self.block_size + self.start

    def slice_columns(self, a: Array, hop_count: Array | int) -> Array:
        """Returns the columns of `a` that multiply the panel that arrives after `hop_count` hops."""
        return lax.dynamic_slice_in_dim(a, self.get_row_offset(hop_count), self.stop - self.start, axis=2)


def _make_directions(ring: Ring, block_size: int) -> list[_RingDirection]:
    midpoint = (block_size + 1) // 2
    directions = [
        _RingDirection(ring, block_size, start=0, stop=midpoint, step=1),
        _RingDirection(ring, block_size, start=midpoint, stop=block_size, step=-1),
    ]
    return [direction for direction in directions if direction.stop > direction.start]


def _multiply_panels(subscripts: str, x: Array, y: Array) -> Array:
    return jnp.einsum(
        subscripts, x, y, precision=get_matmul_precision(x.dtype), preferred_element_type=get_accumulator_dtype(x.dtype)
    )


def _loop_over_hops[Carry](ring: Ring, start: int, run_hop: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    """Calls `run_hop(hop_count, carry)` once for each other device of `ring`, with `hop_count` from `start`."""
    stop = start + ring.size - 1
    if not ring.unrolled:
        return lax.fori_loop(start, stop, run_hop, carry)
    for hop_count in range(start, stop):
        carry = run_hop(*_add_scheduling_barrier((jnp.int32(hop_count), carry)))
    return carry


def _add_scheduling_barrier[Tree](tree: Tree) -> Tree:
    """Returns `tree` once all of it is computed. Otherwise XLA would start every hop at once, and hold every panel.

    The barrier is a loop with no iterations, because XLA's CPU backend removes `optimization_barrier` before
    scheduling.
    """
    return lax.while_loop(lambda _: lax.axis_index(PAIR_AXIS) < 0, partial(jax.tree.map, jnp.negative), tree)


def _run_ring(
    ring: Ring, b: Array, fold_panel: Callable[[Array, _RingDirection, Array | int, Array], Array], result: Array
) -> Array:
    """Folds every device's panels of `b` into `result`, with `fold_panel(result, direction, hop_count, panel)`."""
    directions = _make_directions(ring, b.shape[1])

    def fold_panels(result: Array, hop_count: Array | int, panels: list[Array]) -> Array:
        for direction, panel in zip(directions, panels, strict=True):
            result = fold_panel(result, direction, hop_count, panel)
        return result

    def run_hop(hop_count: Array | int, carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        result, panels = carry
        # The permutes depend on no matmul, so the next panels are in transit while these are multiplied.
        next_panels = [direction.permute_panel(panel) for direction, panel in zip(directions, panels, strict=True)]
        return fold_panels(result, hop_count, panels), next_panels

    local_panels = [b[:, direction.start : direction.stop] for direction in directions]
    result, last_panels = _loop_over_hops(ring, 0, run_hop, (result, local_panels))
    return fold_panels(result, ring.size - 1, last_panels)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _compute_product(ring: Ring, a: Array, b: Array) -> Array:
    """Returns this device's rows of `a @ b`."""

    def add_product(accumulator: Array, direction: _RingDirection, hop_count: Array | int, panel: Array) -> Array:
        return accumulator + _multiply_panels("mik,mkj->mij", direction.slice_columns(a, hop_count), panel)

    zeros = jnp.zeros((*a.shape[:2], b.shape[2]), get_accumulator_dtype(a.dtype))
    return _run_ring(ring, b, add_product, zeros).astype(a.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _compute_left_gradient(ring: Ring, cotangent: Array, b: Array) -> Array:
    """Returns this device's rows of `cotangent @ b.mT`."""

    def write_columns(da: Array, direction: _RingDirection, hop_count: Array | int, panel: Array) -> Array:
        columns = _multiply_panels("mij,mkj->mik", cotangent, panel).astype(da.dtype)
        return lax.dynamic_update_slice_in_dim(da, columns, direction.get_row_offset(hop_count), axis=2)

    zeros = jnp.zeros((*cotangent.shape[:2], ring.size * b.shape[1]), cotangent.dtype)
    return _run_ring(ring, b, write_columns, zeros)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _compute_right_gradient(ring: Ring, a: Array, cotangent: Array) -> Array:
    """Returns this device's rows of `a.mT @ cotangent`.

    It is a reduce-scatter: each panel adds every device's term, and ends on the panel's own device.
    """
    directions = _make_directions(ring, a.shape[2] // ring.size)

    def compute_term(direction: _RingDirection, hop_count: Array | int) -> Array:
        return _multiply_panels("mik,mij->mkj", direction.slice_columns(a, hop_count), cotangent)

    def run_hop(hop_count: Array | int, partial_sums: list[Array]) -> list[Array]:
        return [
            direction.permute_panel(partial_sum) + compute_term(direction, hop_count)
            for direction, partial_sum in zip(directions, partial_sums, strict=True)
        ]

    panel_gradients = _loop_over_hops(ring, 2, run_hop, [compute_term(direction, 1) for direction in directions])
    return jnp.concatenate(panel_gradients, axis=1).astype(cotangent.dtype)


# Autodiff would save every panel that it received, which is all of `b`. These rules save the operands and repeat the
# ring. The derivatives of each of the three products are the other products, so that holds at any order.
def _define_vjp(product: Callable[..., Array], compute_cotangents: Callable[..., tuple[Array, Array]]) -> None:
    """Makes `compute_cotangents(ring, x, y, cotangent)` the backward pass of `product(ring, x, y)`."""

    def run_forward(ring: Ring, x: Array, y: Array) -> tuple[Array, tuple[Array, Array]]:
        return product(ring, x, y), (x, y)

    def run_backward(ring: Ring, operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, ...]:
        cotangents = compute_cotangents(ring, *operands, cotangent)
        return tuple(values.astype(operand.dtype) for values, operand in zip(cotangents, operands, strict=True))

    product.defvjp(run_forward, run_backward)  # type: ignore[attr-defined]


_define_vjp(
    _compute_product,
    lambda ring, a, b, cotangent: (
        _compute_left_gradient(ring, cotangent, b),
        _compute_right_gradient(ring, a, cotangent),
    ),
)
_define_vjp(
    _compute_left_gradient,
    lambda ring, x, b, cotangent: (_compute_product(ring, cotangent, b), _compute_right_gradient(ring, cotangent, x)),
)
_define_vjp(
    _compute_right_gradient,
    lambda ring, a, x, cotangent: (_compute_left_gradient(ring, x, cotangent), _compute_product(ring, a, cotangent)),
)


def ring_matmul(
    a: Float[Array, "matrices rows inner"], b: Float[Array, "matrices block columns"], ring: Ring
) -> Float[Array, "matrices rows columns"]:
    """Returns this device's rows of `a @ b`, where the devices of `ring` hold consecutive blocks of `b`'s rows."""
    if ring.size == 1:
        return _multiply_panels("mik,mkj->mij", a, b).astype(a.dtype)
    return _compute_product(ring, a, b)
