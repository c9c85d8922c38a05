"""Identifies the graphs, nodes or pairs of a dataset by their content, to find copies in it or in another dataset."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from shardgraph.common.filesystem import compute_checksum
from shardgraph.graphs.containers.column import convert_to_text
from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.raw_graphs import RawGraphs
from shardgraph.graphs.encoder_config import ColumnEmbeddings, EncoderConfig
from shardgraph.graphs.features.edges import coalesce_edges
from shardgraph.graphs.features.hashing import Hashes, hash_feature_rows, hash_texts, mix_bits


def hash_encoder_inputs(
    config: EncoderConfig, inputs: Sequence[str | None], on_error: Callable[[int, str], None]
) -> ColumnEmbeddings:
    """An `EmbedFunction` that returns a hash of each of `inputs`. Real embeddings differ in their last digits by host.

    Args:
        config: For audio, the content of a local file is hashed instead of its path.
        inputs: The texts or the paths, with None where one is missing.
        on_error: Not called. The real encoder reports invalid inputs.
    """

    def identify_input(value: str | None) -> str:
        if value and config.kind == "audio":
            with suppress(OSError, ValueError):
                if Path(value).is_file():
                    return compute_checksum(Path(value))
        return value or ""

    # Integers of 52 bits are exact in float64.
    hashes = hash_texts(map(identify_input, inputs)) >> np.uint64(12)
    return ColumnEmbeddings(hashes.astype(np.float64)[:, None], config, digest="")


def hash_nodes_or_pairs(
    graph: RawGraphs, node_ids: Sequence[object], pairs: PairIndex | None, directed: bool
) -> Hashes:
    """Returns a hash of each node of a single graph, or of each of `pairs`.

    A node is identified by its id, its features and the ids of its neighbors, so that it is recognized in a reordered
    or extended copy of its graph, but not in another graph with the same ids.

    Args:
        graph: One graph with all its features.
        node_ids: The id of each node in the source.
        pairs: The pairs to hash, or None for the nodes.
        directed: If False, a pair equals its reverse.
    """
    id_hashes = hash_texts(map(convert_to_text, node_ids))
    hashes = id_hashes + hash_feature_rows(graph.node_features, len(id_hashes))
    structure, _ = coalesce_edges(RawGraphs(graph.n_node, graph.n_edge, graph.edge_index), directed=False)
    np.add.at(hashes, structure.edge_index[0], mix_bits(id_hashes)[structure.edge_index[1]])
    if pairs is None:
        return mix_bits(hashes)
    return mix_bits(hashes)[pairs.node_indices[0]] + mix_bits(hashes, salt=int(directed))[pairs.node_indices[1]]
