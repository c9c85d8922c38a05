"""Temporary on-disk storage for the chunks of a dataset, between the passes of preprocessing."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardgraph.graphs.containers.compact_columns import FeatureValues, SparseColumn
from shardgraph.graphs.containers.memmap import downcast_integers
from shardgraph.graphs.containers.raw_graphs import RawGraphs

_STRUCTURE_KEYS = ("n_node", "n_edge", "senders", "receivers")


class Spool:
    """A sequence of chunks of graphs. The first chunk stays in memory, so a small dataset is never written to disk.

    Sparse columns stay in memory too: there are thousands in a chunk, each with a few values.

    Args:
        directory: An existing directory for the other chunks.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._in_memory_chunks: list[RawGraphs] = []
        # The names of the node, edge and pair features of each chunk on disk, by chunk index.
        self._feature_names: dict[int, tuple[list[str], ...]] = {}
        # The sparse columns of each chunk on disk, by chunk index and then by key.
        self._sparse_columns: dict[int, dict[str, SparseColumn]] = {}

    def __len__(self) -> int:
        return len(self._in_memory_chunks) + len(self._feature_names)

    def __iter__(self) -> Iterator[RawGraphs]:
        yield from self._in_memory_chunks
        for chunk_index, (node_names, edge_names, pair_names) in list(self._feature_names.items()):
            with np.load(self._get_path(chunk_index)) as file:
                arrays: dict[str, Any] = dict(file) | self._sparse_columns[chunk_index]
                node_features = {name: arrays[f"node{index}"] for index, name in enumerate(node_names)}
                edge_features = {name: arrays[f"edge{index}"] for index, name in enumerate(edge_names)}
                pair_features = {name: arrays[f"pair{index}"] for index, name in enumerate(pair_names)}
                n_node, n_edge, senders, receivers = (arrays[key].astype(np.int64) for key in _STRUCTURE_KEYS)
                edge_index = np.stack([senders, receivers])
                positions, cells = arrays.get("positions"), arrays.get("cells")
                yield RawGraphs(
                    n_node, n_edge, edge_index, node_features, edge_features, positions, pair_features, cells
                )

    def __setitem__(self, chunk_index: int, graphs: RawGraphs) -> None:
        if chunk_index == 0:
            self._in_memory_chunks = [graphs]
            return
        self._feature_names[chunk_index] = tuple(
            map(list, (graphs.node_features, graphs.edge_features, graphs.pair_features))
        )
        columns = _flatten_graphs(graphs)
        sparse_columns = {key: values for key, values in columns.items() if isinstance(values, SparseColumn)}
        self._sparse_columns[chunk_index] = sparse_columns
        arrays = {
            key: downcast_integers(np.asarray(values)) for key, values in columns.items() if key not in sparse_columns
        }
        np.savez(self._get_path(chunk_index), allow_pickle=False, **arrays)

    def iterate_columns(self) -> Iterator[Iterator[FeatureValues]]:
        """Yields an iterator over the chunks of each array. All the chunks must have the same features.

        The order is n_node, n_edge, senders, receivers, the node, edge and pair features, the positions and the cells.
        """
        for key, first_array in _flatten_graphs(self._in_memory_chunks[0]).items():
            yield self._iterate_column(key, first_array)

    def _iterate_column(self, key: str, first_array: FeatureValues) -> Iterator[FeatureValues]:
        yield first_array
        for chunk_index in self._feature_names:
            if key in self._sparse_columns[chunk_index]:
                yield self._sparse_columns[chunk_index][key]
                continue
            with np.load(self._get_path(chunk_index)) as arrays:
                yield arrays[key]

    def _get_path(self, chunk_index: int) -> Path:
        return self._directory / f"{chunk_index}.npz"


def _flatten_graphs(graphs: RawGraphs) -> dict[str, FeatureValues]:
    """Returns the arrays of `graphs`, by their keys in an .npz file."""
    return {
        **dict(zip(_STRUCTURE_KEYS, (graphs.n_node, graphs.n_edge, *graphs.edge_index), strict=True)),
        **{f"node{index}": values for index, values in enumerate(graphs.node_features.values())},
        **{f"edge{index}": values for index, values in enumerate(graphs.edge_features.values())},
        **{f"pair{index}": values for index, values in enumerate(graphs.pair_features.values())},
        **({} if graphs.positions is None else {"positions": graphs.positions}),
        **({} if graphs.cells is None else {"cells": graphs.cells}),
    }
