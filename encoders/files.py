"""Embeds one column of a file, and writes the embeddings as a NumPy file."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np

from shardgraph.common.errors import InputError
from shardgraph.encoders.columns import Embedder
from shardgraph.graphs.containers.column import Column
from shardgraph.graphs.encoder_config import EncoderConfig
from shardgraph.graphs.readers.column import read_column
from shardgraph.graphs.sources.paths import resolve_file_path
from shardgraph.graphs.writers.arrays import open_array_writer
from shardgraph.graphs.writers.output_path import check_output
from shardgraph.parallel import distributed

# Per-token states take a few hundred times the memory of pooled ones.
_UNPOOLED_CHUNK_SIZE = 64


def embed_file(config: EncoderConfig, source: str, column_name: str, output_path: str, embedder: Embedder) -> int:
    """Writes the embeddings of a column, and returns its number of cells. Every process of a job must call it.

    Args:
        config: The model and its pooling options.
        source: A table, a JSON Lines file or a graph dataset.
        column_name: The column of texts or audio paths.
        output_path: An `.npy` file, or without pooling an `.npz` file in which "embeddings" has one row per token
            and "lengths" has each cell's token count.
        embedder: Loads the model and caches pooled embeddings.

    Raises:
        InputError: `source` has no rows, a cell is invalid, or `output_path` has the wrong suffix.
    """
    distributed.broadcast_from_primary(lambda: check_output(source, output_path, [".npy"] if config.pool else [".npz"]))
    cell_count = 0
    with ExitStack() as stack:
        append_arrays = (
            stack.enter_context(open_array_writer(output_path)) if distributed.is_primary_process() else lambda _: None
        )
        for column, base_directory in read_column(source, column_name):
            for arrays in _embed_column(config, column, base_directory, embedder):
                append_arrays(arrays)
            cell_count += len(column.cells)
        if not cell_count:
            raise InputError(f"{source} has no rows.")
    distributed.wait_at_barrier()  # No process continues before the file exists.
    return cell_count


def _embed_column(
    config: EncoderConfig, column: Column, base_directory: str, embedder: Embedder
) -> Iterator[dict[str, np.ndarray]]:
    """Yields the output arrays of `column` in chunks. Audio paths are relative to `base_directory`."""

    def raise_cell_error(start: int, row: int, reason: str) -> None:
        raise column.make_row_error(start + row, f"{reason}.")

    cells = (
        [resolve_file_path(base_directory, cell) for cell in column.cells] if config.kind == "audio" else column.cells
    )
    if config.pool and cells:
        yield {"embeddings": embedder(config, cells, partial(raise_cell_error, 0)).values}
        return
    for start in range(0, len(cells), _UNPOOLED_CHUNK_SIZE):
        embeddings = embedder.get_encoder(config).embed(
            cells[start : start + _UNPOOLED_CHUNK_SIZE],
            pool=None,
            layer=config.layer,
            normalise=config.normalise,
            on_error=partial(raise_cell_error, start),
        )
        token_states = [np.moveaxis(states, -2, 0) for states in embeddings]
        yield {"embeddings": np.concatenate(token_states), "lengths": np.array(list(map(len, token_states)))}
