"""The first pass over a source: graphs go to a spool, and only the fields that the config can use stay in memory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from shardgraph.common.errors import InputError
from shardgraph.graphs.config import DataConfig
from shardgraph.graphs.containers.column import convert_to_text
from shardgraph.graphs.containers.compact_columns import FeatureValues
from shardgraph.graphs.containers.memmap import ArrayWriter
from shardgraph.graphs.containers.raw_graphs import Features, RawGraphs, is_integral, require_same_features
from shardgraph.graphs.containers.records import Records
from shardgraph.graphs.containers.table import Table, normalize_name
from shardgraph.graphs.features.columns import NamedFeatures, count_rows
from shardgraph.graphs.features.coordinates import find_default_coordinates, hash_cells, read_positions
from shardgraph.graphs.features.edges import coalesce_edges
from shardgraph.graphs.features.hashing import Hashes
from shardgraph.graphs.labels.graph_hashing import hash_graphs
from shardgraph.graphs.labels.splits import is_split_name
from shardgraph.graphs.labels.targets import DEFAULT_TARGETS, IDENTIFIER_NAMES, list_candidate_targets
from shardgraph.graphs.molecules.arrays import DESCRIPTORS
from shardgraph.graphs.preprocessing.spool import Spool

# With more candidate targets than this, the user is asked to choose one, so the values of the others are never read.
_MAX_RETAINED_CANDIDATES = 4


@dataclass
class _FeatureDtypes:
    """Tracks which node features, or which edge features, are integers in every chunk."""

    first_source: str = ""
    is_integer: dict[str, bool] = field(default_factory=dict)

    def add_chunk(self, features: Features, source: str) -> None:
        """Records the `features` of a chunk, whose location `source` appears in error messages."""
        if not self.first_source:
            self.first_source = source
            self.is_integer = {name: values.dtype.kind == "i" for name, values in features.items()}
        require_same_features(source, features, self.first_source, self.is_integer)
        self.is_integer = {
            name: is_integer and is_integral(features[name]) for name, is_integer in self.is_integer.items()
        }

    def cast_features(self, features: Features) -> Features:
        """Returns each of `features` as integers if it is one in every chunk, and otherwise as float64."""

        def cast_values(values: FeatureValues, is_integer: bool) -> FeatureValues:
            if is_integer:
                return values if values.dtype.kind == "i" else values.astype(np.int64)
            return values if values.dtype.kind == "U" else values.astype(np.float64, copy=False)

        return {
            name: cast_values(features.get(name, np.zeros(0)), is_integer)
            for name, is_integer in self.is_integer.items()
        }


class ScanResult:
    """Reads every chunk of a source once, and holds what the later stages need.

    Args:
        chunks: The output of a reader.
        config: Determines which fields stay in memory.
        spool: Receives the graphs.
        writer: Receives the locations and titles of the records, and the ids of the nodes.
    """

    records: Records
    """The retained fields of all the records. Its graphs have only `n_node` and `n_edge`."""
    coordinates: tuple[str, ...] | None
    """The fields that contain coordinates. It is None until they are detected."""
    dimension_count = 0
    graph_hashes: Hashes | None = None
    """A hash of each graph that is equal for its copies. `hash_graphs` computes it."""
    first_node_ids: Sequence[object] = ()
    """The node ids of the first graph."""

    def __init__(self, chunks: Iterable[Records], config: DataConfig, spool: Spool, writer: ArrayWriter) -> None:
        self.spool = spool
        self.coordinates = None if config.coordinates is None else tuple(config.coordinates)
        self._config = config
        self._writer = writer
        self._node_dtypes = _FeatureDtypes()
        self._edge_dtypes = _FeatureDtypes()
        pruned_chunks: list[Records] = []
        for chunk in chunks:
            first_chunk = pruned_chunks[0] if pruned_chunks else chunk
            first_chunk.require_same_format(chunk)
            self._store_chunk(chunk)
            pruned_chunks.append(self._prune_chunk(chunk))
        self.records = Records.concatenate(pruned_chunks)

    def _store_chunk(self, chunk: Records) -> None:
        graphs = chunk.graphs
        if len(graphs.n_node):
            if not len(self.spool):
                node_count = int(graphs.n_node[0])
                self.first_node_ids = range(node_count) if chunk.node_ids is None else chunk.node_ids[:node_count]
            self.spool[len(self.spool)] = replace(graphs, positions=self._read_coordinates(chunk))
            self._node_dtypes.add_chunk(graphs.node_features, chunk.location)
            self._write_identifiers(chunk)
        if graphs.n_edge.any():
            self._edge_dtypes.add_chunk(graphs.edge_features, chunk.location)
        elif not self._edge_dtypes.first_source:
            # Without a source, these features are provisional: the first chunk that has edges replaces them.
            self._edge_dtypes.add_chunk(graphs.edge_features, "")

    def _read_coordinates(self, chunk: Records) -> np.ndarray | None:
        if self.coordinates is None:
            self.coordinates = find_default_coordinates(chunk, [*self._config.targets, *self._config.input_fields])
        if not self.coordinates:
            return None
        positions, errors = read_positions(chunk, self.coordinates, self.dimension_count)
        if errors:
            graph_index, reason = next(iter(errors.items()))
            location = chunk.valid_table.format_location(graph_index)
            raise InputError(f"{location}: {reason}. Correct it, or use --data.coordinates=[].")
        self.dimension_count = positions.shape[1]
        return positions

    def _write_identifiers(self, chunk: Records) -> None:
        """Writes the location and the title of each valid record of `chunk`, and the ids of its nodes."""
        table = chunk.valid_table
        self._writer.append_texts("origins", map(table.format_location, range(table.row_count)))
        column_keys = [normalize_name(name) for name in table.names]
        title_keys = (normalize_name(chunk.smiles_column or "smiles"), *IDENTIFIER_NAMES)
        title_index = next((column_keys.index(key) for key in title_keys if key in column_keys), None)
        titles = [""] * table.row_count if title_index is None else table.get_column(title_index).cells
        self._writer.append_texts("titles", titles)
        if chunk.node_ids is not None:
            self._writer.append_texts("node_names", map(convert_to_text, chunk.node_ids))

    def _prune_chunk(self, chunk: Records) -> Records:
        """Returns `chunk` without its edges, and with only the fields that can be targets, inputs or splits."""
        config = replace(self._config, coordinates=list(self.coordinates or ()))
        candidates = [] if config.targets or config.is_self_supervised else list_candidate_targets(chunk, config)
        default_targets = [name for name in candidates if normalize_name(name) in DEFAULT_TARGETS]
        retained_candidates = default_targets or candidates[:_MAX_RETAINED_CANDIDATES]
        split_fields = [name for name in chunk.field_names if is_split_name(name, config)]
        retained_keys = set(
            map(normalize_name, [*config.targets, *config.input_fields, *split_fields, *retained_candidates])
        )

        def prune_table(table: Table | None) -> Table | None:
            return table and table.select_columns(retained_keys)

        return replace(
            chunk,
            table=chunk.table.select_columns(retained_keys),
            graphs=RawGraphs(chunk.graphs.n_node, chunk.graphs.n_edge, np.zeros((2, 0), np.int64)),
            nodes=prune_table(chunk.nodes),
            edges=prune_table(chunk.edges),
            pair_fields=prune_table(chunk.pair_fields),
            key_columns={},
            node_ids=None,
            dropped_fields=tuple(name for name in chunk.field_names if normalize_name(name) not in retained_keys),
        )

    @property
    def node_feature_names(self) -> list[str]:
        return list(self._node_dtypes.is_integer)

    def drop_node_features(self, names: Iterable[str]) -> None:
        """Removes the node features `names`. Call it before `finalize_graphs`."""
        for name in names:
            del self._node_dtypes.is_integer[name]

    @property
    def edge_feature_names(self) -> list[str]:
        return list(self._edge_dtypes.is_integer)

    def drop_edge_features(self, names: Iterable[str]) -> None:
        """Removes the edge features `names`. Call it before `finalize_graphs`."""
        for name in names:
            del self._edge_dtypes.is_integer[name]

    def drop_coordinates(self) -> None:
        """Removes the coordinates. Call it before `finalize_graphs`."""
        self.coordinates = ()
        self.dimension_count = 0

    def hash_graphs(self, features: NamedFeatures, directed: bool) -> None:
        """Sets `graph_hashes`. The arguments are those of `finalize_graphs`, before which it must be called."""
        self.graph_hashes = np.concatenate(
            [hash_graphs(graphs, directed) for graphs in self.iterate_hashable_graphs(features)]
        )

    def iterate_hashable_graphs(self, features: NamedFeatures) -> Iterator[RawGraphs]:
        """Yields each chunk with `features`, but without descriptors, whose last digits depend on the atom order."""
        for graphs in self._iterate_graphs(features):
            node_features = {name: values for name, values in graphs.node_features.items() if name not in DESCRIPTORS}
            if graphs.cells is not None:
                node_features["cell"] = hash_cells(graphs.cells).repeat(graphs.n_node)
            yield replace(graphs, node_features=node_features)

    def load_records_with_edges(self) -> Records:
        """Returns `records` with the edges as the source lists them. Call it before `finalize_graphs`."""
        edge_index = np.hstack([chunk.edge_index for chunk in self.spool])
        return replace(self.records, graphs=replace(self.records.graphs, edge_index=edge_index))

    def finalize_graphs(self, features: NamedFeatures, directed: bool) -> Counter[str]:
        """Rewrites every chunk of the spool with the same feature columns and dtypes, and with coalesced edges.

        Args:
            features: The columns of `data.features`, which are added to the graphs.
            directed: If False, the edges are also symmetrized.

        Returns:
            The edge counts of `coalesce_edges`, summed over the chunks.
        """
        edge_counts = Counter[str]()
        for index, graphs in enumerate(self._iterate_graphs(features)):
            self.spool[index], chunk_edge_counts = coalesce_edges(graphs, directed)
            edge_counts.update(chunk_edge_counts)
        return edge_counts

    def _iterate_graphs(self, features: NamedFeatures) -> Iterator[RawGraphs]:
        """Yields each chunk of the spool with its retained inputs, in their final dtypes, and with `features`."""
        offsets = Counter[str]()
        for chunk in self.spool:
            graphs = replace(
                chunk,
                node_features=self._node_dtypes.cast_features(chunk.node_features),
                edge_features=self._edge_dtypes.cast_features(chunk.edge_features),
                positions=chunk.positions if self.coordinates else None,
                cells=chunk.cells if self.coordinates else None,
            )
            yield features.add_to_graphs(graphs, offsets)
            offsets.update({level: int(counts.sum()) for level, counts in count_rows(chunk).items()})
