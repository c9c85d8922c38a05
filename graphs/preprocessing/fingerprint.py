"""The hash by which a run detects that its data has changed."""

import hashlib
from collections.abc import Iterable
from itertools import chain

import numpy as np

from shardgraph.graphs.containers.compact_columns import (
    MAX_DENSIFIED_CELLS,
    FeatureValues,
    SparseColumn,
    concatenate_columns,
)
from shardgraph.graphs.containers.pair_index import count_pairs
from shardgraph.graphs.molecules.arrays import DESCRIPTORS
from shardgraph.graphs.preprocessing.label_extraction import LabelData
from shardgraph.graphs.preprocessing.spool import Spool


def compute_fingerprint(spool: Spool, label_data: LabelData, embedding_digests: dict[str, str]) -> str:
    """Returns the SHA-256 digest of the graphs, the labels and the split.

    Run directories store it, so the hashed bytes must not change: for each array, its shape over all the chunks and
    then its values. Sparse node features of more than `MAX_DENSIFIED_CELLS` cells are hashed by their non-zeros.

    Args:
        spool: The graphs, after `ScanResult.finalize_graphs`.
        label_data: Their labels and split.
        embedding_digests: By feature name, a digest to hash instead of the values that an encoder computed.
    """
    classes = tuple(names for group in label_data.groups for names in group.classes)
    digest = hashlib.sha256(repr(classes).casefold().encode(errors="replace"))

    def hash_array(shape: tuple[int, ...], chunks: Iterable[FeatureValues]) -> None:
        digest.update(repr(shape).encode())
        for chunk in chunks:
            if isinstance(chunk, SparseColumn):
                digest.update(np.asarray(chunk, np.float64).data)
            elif chunk.dtype.kind == "U":
                digest.update(np.asarray(chunk).tobytes())
            else:  # Adding zero converts -0.0 to 0.0, and every numeric dtype to float64.
                digest.update(np.add(chunk, np.float64(0), order="C").data)

    columns = spool.iterate_columns()
    n_node = np.concatenate(list(next(columns)))
    n_edge = np.concatenate(list(next(columns)))
    node_count = int(n_node.sum(dtype=np.int64))
    edge_count = int(n_edge.sum(dtype=np.int64))
    hash_array(n_node.shape, [n_node])
    hash_array(n_edge.shape, [n_edge])
    senders, receivers = next(columns), next(columns)
    hash_array((2, edge_count), chain(senders, receivers))

    first_chunk = next(iter(spool))
    names_and_lengths = [
        *((name, node_count) for name in first_chunk.node_features),
        *((name, edge_count) for name in first_chunk.edge_features),
        *((name, int(count_pairs(n_node).sum())) for name in first_chunk.pair_features),
        ("positions", node_count),
        ("cells", len(n_node)),
    ]
    cell_count = node_count * len(first_chunk.node_features)
    hashes_nonzeros = cell_count > MAX_DENSIFIED_CELLS and any(
        isinstance(values, SparseColumn) for values in first_chunk.node_features.values()
    )
    for (name, length), chunks in zip(names_and_lengths, columns, strict=False):  # There may be no positions or cells.
        # The last digits of embeddings and of descriptors differ between hosts.
        if name in embedding_digests:
            digest.update(embedding_digests[name].encode())
        elif (
            hashes_nonzeros and name in first_chunk.node_features and first_chunk.node_features[name].dtype.kind != "U"
        ):
            column = SparseColumn.from_values(concatenate_columns(list(chunks)))
            hash_array(column.rows.shape, [column.rows, column.values])
        elif name not in DESCRIPTORS:
            hash_array((length,), chunks)
    for group in label_data.groups:
        pair_arrays = [group.pairs.counts, group.pairs.node_indices] if group.pairs else []
        for array in (group.labels, group.split.assignment, *pair_arrays):
            hash_array(array.shape, [array])
        if group.bounds is not None:
            hash_array(group.bounds.shape, [group.bounds])
    return digest.hexdigest()
