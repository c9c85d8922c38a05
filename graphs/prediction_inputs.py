"""Reads the unlabeled inputs of prediction, in chunks."""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardgraph.common.class_spec import ClassSpec
from shardgraph.common.errors import InputError
from shardgraph.graphs import readers
from shardgraph.graphs.config import DataConfig
from shardgraph.graphs.containers.fields import get_field_pairs
from shardgraph.graphs.containers.graph_set import GraphSet, PackedGraphs
from shardgraph.graphs.containers.pair_index import PairIndex, count_pairs
from shardgraph.graphs.containers.records import Records
from shardgraph.graphs.encoder_config import EmbedFunction
from shardgraph.graphs.features.alphabets import SEQUENCE_FORMAT
from shardgraph.graphs.features.columns import read_features
from shardgraph.graphs.features.coordinates import read_positions
from shardgraph.graphs.features.edges import coalesce_edges
from shardgraph.graphs.features.unseen_categories import describe_unseen_categories
from shardgraph.graphs.labels.link_sampling import list_candidate_links
from shardgraph.graphs.labels.splits import SPLIT_BY_ALIAS, find_record_split_column
from shardgraph.graphs.schema import Schema
from shardgraph.graphs.sources import paths

# A chunk is large enough to keep the devices busy, and takes little memory compared with JAX itself.
_CHUNK_RECORD_COUNT = 4096
_CHUNK_PAIR_COUNT = 2**23
_MAX_SUBGRAPH_CANDIDATES = 2**22
OMITTED = "the record is in another split"
"""The error of a record that was not requested. It gets no output."""


@dataclass(frozen=True)
class PredictionInputs:
    """Records that are encoded for prediction. An invalid record gets an entry in `errors` instead of raising."""

    records: Records
    """The output of the reader."""
    graphs: GraphSet
    """The graphs of the valid records, in order. It may be empty, and its labels are NaN."""
    errors: list[str | None]
    """For each record, the reason why it is invalid, or None."""
    parsed_graphs: GraphSet
    """The graph of every record that has one, even if one of its features is invalid."""
    item_type: str
    """What gets a prediction: each "graph", "node", "edge", "listed pair", "pair" or "non-edge"."""
    warnings: np.ndarray | None = None
    """For each item of `parsed_graphs`, a message if it has a category that training did not have, and otherwise "".
    It is None if no item has one."""
    extra_groups: tuple["PredictionInputs", ...] = ()
    """If the targets differ in task or level, the items of each target group after the first."""

    @property
    def groups(self) -> tuple["PredictionInputs", ...]:
        """For each target group, the inputs with its items."""
        return (self, *self.extra_groups)

    def reject_graphs(self, reasons: Mapping[int, str]) -> "PredictionInputs":
        """Returns a copy in which some graphs are invalid.

        Args:
            reasons: The error message of each of those graphs, by its index in `parsed_graphs`.
        """
        errors = list(self.errors)
        for graph_index, reason in reasons.items():
            errors[self.records.valid_rows[graph_index]] = reason
        return self._replace_errors(errors)

    def select_split(self, name: str, config: DataConfig) -> "PredictionInputs":
        """Returns a copy in which every record that is not in the given split `name` has the error `OMITTED`.

        Args:
            name: A value of the split column, in any letter case, or an alias of one.
            config: Names the split column.
        """
        column = find_record_split_column(self.records, config)
        if column is None and self.errors:
            raise InputError(
                f"The split is {name!r}, but the input has no column {config.split_column!r} and is not a directory "
                "with splits."
            )
        expected, *splits = (
            SPLIT_BY_ALIAS.get(key, key) for key in map(str.casefold, [name, *(column.cells if column else ())])
        )
        return self._replace_errors(
            [error if split == expected else OMITTED for error, split in zip(self.errors, splits, strict=True)]
        )

    def _replace_errors(self, errors: list[str | None]) -> "PredictionInputs":
        graphs = self.graphs.select_graphs(
            np.array([errors[row] is None for row in self.records.valid_rows[self.graphs.ids]], bool)
        )
        groups = zip(self.extra_groups, graphs.extra_groups, strict=True)
        extra_groups = tuple(replace(group, graphs=group_graphs, errors=errors) for group, group_graphs in groups)
        return replace(self, graphs=graphs, errors=errors, extra_groups=extra_groups)

    @classmethod
    def from_records(
        cls, records: Records, schema: Schema, embed: EmbedFunction | None = None, *, lists_pairs: bool = True
    ) -> "PredictionInputs":
        """Encodes records as a run encoded its training data.

        Args:
            records: The output of a reader.
            schema: The schema of the run.
            embed: Encodes the text and audio columns, if `schema` has any.
            lists_pairs: If False, a pair-level task gets no pairs to predict, which suffices for embeddings.
        """
        schema.check_input_type(records)
        features = read_features(records, schema.feature_spec, embed, collect_errors=True)
        raw_graphs = features.add_to_graphs(records.graphs)
        graph_errors = features.errors
        if schema.coordinates:
            positions, coordinate_errors = read_positions(records, schema.coordinates, schema.dimensions)
            raw_graphs = replace(raw_graphs, positions=positions)
            graph_errors = coordinate_errors | graph_errors
        else:
            raw_graphs = replace(raw_graphs, cells=None)
        raw_graphs, _ = coalesce_edges(raw_graphs, schema.directed)
        arrays = schema.encode_graphs(raw_graphs, np.dtype(np.int32))
        packed = PackedGraphs(arrays, lambda _, graph_index: records.valid_table.format_location(graph_index))
        transforms = {"node": schema.nodes, "edge": schema.edges, "pair": schema.pair_inputs}
        groups = []
        for index, group in enumerate(schema.groups):
            item_type = _get_item_type(records, group, is_first_group=index == 0) if lists_pairs else group.level
            graphs = _list_items(packed, records, group, item_type, lists_pairs)
            warnings = describe_unseen_categories(raw_graphs, graphs, transforms)
            groups.append(cls(records, graphs, list(records.errors), graphs, item_type, warnings))
        graphs = GraphSet.from_groups(group.graphs for group in groups)
        return replace(groups[0], graphs=graphs, extra_groups=tuple(groups[1:])).reject_graphs(graph_errors)

    def require_valid_records(self, first_index: int = 0) -> None:
        """Raises `InputError` at the first invalid record. The message numbers the records from `first_index`."""
        for index, error in enumerate(self.errors, start=first_index):
            if error:
                raise InputError(f"Input {index} cannot be used: {error}")

    def get_pair_node_ids(self) -> np.ndarray:
        """Returns the user's ids of both nodes of each pair of `parsed_graphs`, with the shape [2, pairs]."""
        graphs = self.parsed_graphs
        assert graphs.pairs
        return np.fromiter(self.records.get_node_ids(), object)[graphs.pairs.compute_global_indices(graphs.n_node)]


def read_prediction_chunks(source: Any, schema: Schema, reader: ClassSpec | None = None) -> Generator[Records]:
    """Yields the records of `source`, in chunks of bounded size. The arguments are those of `read_inputs`."""
    options = replace(schema.make_read_options(), is_prediction=True)
    could_be_record = bool(schema.smiles_column or options.sequence_column)
    path = source if isinstance(source, str) and not could_be_record else paths.get_source_path(source)
    return _merge_chunks(readers.read_source(source, path, options, reader))


def read_inputs(
    source: Any, schema: Schema, embed: EmbedFunction | None = None, reader: ClassSpec | None = None
) -> PredictionInputs:
    """Reads and encodes all the records of a source at once.

    Args:
        source: A path, or one or more SMILES, GraphsTuples, NetworkX or PyG graphs, or `ase.Atoms`.
        schema: The schema of the run that will predict.
        embed: Encodes the text and audio columns, if `schema` has any.
        reader: The run's `data.reader`, which reads `source` if it is a path.
    """
    return PredictionInputs.from_records(
        Records.concatenate(list(read_prediction_chunks(source, schema, reader))), schema, embed
    )


def _list_items(packed: PackedGraphs, records: Records, group: Schema, item_type: str, lists_pairs: bool) -> GraphSet:
    """Returns the graphs of `packed`, with a missing label for each `item_type` and each target of `group`."""
    graphs = GraphSet(packed, np.arange(len(packed.arrays["n_node"])), group.level, np.zeros((0, 0)))
    if group.pairs and not lists_pairs:
        graphs = replace(graphs, pairs=PairIndex.make_empty(len(graphs)))
    elif item_type == "non-edge":
        pair_count = int(count_pairs(graphs.n_node).sum()) // (1 if group.directed else 2)
        if group.subgraphs and pair_count > _MAX_SUBGRAPH_CANDIDATES:
            raise InputError(
                f"These graphs have {pair_count:,} pairs. A run on subgraphs computes a subgraph for each, so it "
                f"predicts all of them only up to {_MAX_SUBGRAPH_CANDIDATES:,}. List the pairs that you need in "
                "pairs.csv or in edge_label_index."
            )
        graphs = replace(graphs, pairs=list_candidate_links(graphs, group.directed))
    elif group.pairs:
        graphs = replace(graphs, pairs=get_field_pairs(records, item_type))
    return replace(graphs, labels=np.broadcast_to(np.nan, (graphs.item_offsets[-1], len(group.targets))))


def _get_item_type(records: Records, schema: Schema, is_first_group: bool) -> str:
    if not schema.pairs:
        return schema.level
    if records.pairs:
        return "listed pair"
    if schema.pairs == "listed pair" and records.format == SEQUENCE_FORMAT:  # A distance map is trained on a sample.
        return "pair"
    if schema.pairs == "listed pair" and is_first_group and len(records.valid_rows):
        raise InputError("The run predicts listed pairs. List them in pairs.csv or in edge_label_index.")
    return "non-edge" if schema.task == "link" else schema.pairs


def _merge_chunks(chunks: Iterable[Records]) -> Generator[Records]:
    """Concatenates consecutive `chunks` until they reach the record count or the pair count of a prediction chunk."""
    pending_chunks: list[Records] = []
    record_count = pair_count = 0
    for chunk in chunks:
        if record_count >= _CHUNK_RECORD_COUNT or pair_count >= _CHUNK_PAIR_COUNT:
            yield Records.concatenate(pending_chunks)
            pending_chunks = []
            record_count = pair_count = 0
        pending_chunks.append(chunk)
        record_count += len(chunk.errors)
        pair_count += int((chunk.graphs.n_node**2).sum())
    yield Records.concatenate(pending_chunks)
