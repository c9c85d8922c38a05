"""Gives Muon the blocks' matrices in a few large batches, because each batch costs it about 50 kernel launches.

Zero padding changes neither a matrix's norm nor its Newton-Schulz iteration, so a batch may mix shapes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

type MatrixShape = tuple[int, int]

_UNBATCHED_KEY = "unbatched block parameters"


def batch_block_matrices(
    optimizer: optax.GradientTransformation, is_matrix: Any, max_padding_multiply_adds: int
) -> optax.GradientTransformation:
    """Returns `optimizer`, applied to batches of [matrices, shorter side, longer side] under the key "blocks".

    Between steps the state has the layout of the parameters, as checkpoints store it.

    Args:
        optimizer: Must treat each matrix independently, and not depend on its shape or orientation.
        is_matrix: A tree like the blocks' parameters, which is True for those of shape [layers, inputs, outputs] that
            are to be batched. `optimizer` gets the others under another key.
        max_padding_multiply_adds: What padding a parameter's matrices may add to one Gram matrix product.
    """
    flags = jax.tree.leaves(is_matrix)
    tree_structure: Any = jax.tree.structure(is_matrix)
    if not any(flags):
        return optimizer

    def split_blocks(params: Any) -> tuple[list[Any], list[Any]]:
        leaves = list(zip(tree_structure.flatten_up_to(params["blocks"]), flags, strict=True))
        return [leaf for leaf, flag in leaves if flag], [leaf for leaf, flag in leaves if not flag]

    def compute_updates(gradients: Any, state: Any, params: Any) -> Any:
        shapes = [matrix.shape for matrix in split_blocks(params)[0]]
        batches = _assign_batches(shapes, max_padding_multiply_adds)

        def pack_batches(tree: Any) -> Any:
            matrices, others = split_blocks(tree)
            packed = [optax.MaskedNode()] * len(batches)
            if jax.tree.leaves(matrices):  # AdamW's moments have only placeholders.
                packed = [
                    jnp.concatenate([_pad_matrices(matrices[i], shape) for i in indices])
                    for shape, indices in batches.items()
                ]
            return tree | {"blocks": packed, _UNBATCHED_KEY: others}

        def unpack_batches(tree: Any) -> Any:
            matrices = [optax.MaskedNode()] * len(shapes)
            for batch, indices in zip(jax.tree.leaves(tree["blocks"]), batches.values(), strict=False):
                for index, padded in zip(indices, jnp.split(batch, len(indices)), strict=True):
                    matrices[index] = _unpad_matrices(padded, shapes[index])
            leaves = {True: iter(matrices), False: iter(tree[_UNBATCHED_KEY])}
            blocks = tree_structure.unflatten([next(leaves[flag]) for flag in flags])
            return {key: value for key, value in tree.items() if key != _UNBATCHED_KEY} | {"blocks": blocks}

        return _map_params(unpack_batches, optimizer.update(*_map_params(pack_batches, (gradients, state, params))))

    return optax.GradientTransformation(optimizer.init, compute_updates)


def _assign_batches(shapes: Sequence[tuple[int, ...]], max_padding: int) -> dict[MatrixShape, list[int]]:
    """Returns the indices of the `shapes`, each [layers, inputs, outputs], that are padded to each matrix shape."""
    batches: dict[MatrixShape, list[int]] = {}
    oriented = [(min(shape[1:]), max(shape[1:])) for shape in shapes]
    for index in sorted(range(len(shapes)), key=oriented.__getitem__, reverse=True):
        row_count, column_count = oriented[index]
        candidate_shapes = (
            (batch_row_count, batch_column_count)
            for batch_row_count, batch_column_count in reversed(batches)
            if batch_column_count >= column_count
            and shapes[index][0] * (batch_row_count**2 * batch_column_count - row_count**2 * column_count)
            <= max_padding
        )
        batches.setdefault(next(candidate_shapes, (row_count, column_count)), []).append(index)
    return batches


def _pad_matrices(matrices: Array, shape: MatrixShape) -> Array:
    oriented = matrices.mT if matrices.shape[1] > matrices.shape[2] else matrices
    return jnp.pad(oriented, ((0, 0), (0, shape[0] - oriented.shape[1]), (0, shape[1] - oriented.shape[2])))


def _unpad_matrices(matrices: Array, shape: tuple[int, ...]) -> Array:
    _, input_size, output_size = shape
    return (matrices.mT if input_size > output_size else matrices)[:, :input_size, :output_size]


def _map_params(transform: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `transform` to each subtree of `tree` that is shaped like the parameters."""

    def is_params(subtree: Any) -> bool:
        return isinstance(subtree, dict) and "blocks" in subtree

    return jax.tree.map(lambda x: transform(x) if is_params(x) else x, tree, is_leaf=is_params)
