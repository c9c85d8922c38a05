"""Assigns the graphs of a dataset, or the nodes or pairs of a single graph, to splits."""

import numpy as np

from shardgraph.common.errors import InputError, quote_text
from shardgraph.graphs.config import DataConfig
from shardgraph.graphs.containers.fields import FIELD_LEVELS, drop_reverse_edges, find_field, require_field
from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.records import Records
from shardgraph.graphs.features.hashing import hash_texts
from shardgraph.graphs.labels.groups import GroupKeys
from shardgraph.graphs.labels.splits import Split, SplitItems, make_split
from shardgraph.graphs.labels.targets import Targets
from shardgraph.graphs.preprocessing.scan import ScanResult


def assign_splits(
    scan: ScanResult,
    config: DataConfig,
    targets: Targets,
    labeled_mask: np.ndarray,
    pairs: PairIndex | None,
    *,
    directed: bool,
    symmetric: bool,
    is_trained: bool,
) -> Split:
    """Returns the split of `scan` that `config` selects."""
    records = scan.records
    n_node = records.graphs.n_node
    field_level = targets.field_level if len(n_node) == 1 and targets.level != "graph" else "graph"
    user_groups = _read_group_column(records, config.group_column, field_level, is_trained)
    if field_level == "graph":
        items = SplitItems("graph", np.ones(len(n_node), bool), copy_keys=scan.graph_hashes, user_groups=user_groups)
    else:
        items = SplitItems(
            field_level,
            labeled_mask,
            keys=pairs.compute_keys(n_node, not symmetric) if pairs else None,
            copy_keys=pairs.compute_keys(n_node, ordered=False) if pairs and not (directed or symmetric) else None,
            user_groups=user_groups,
        )
    return make_split(records, config, items, is_trained=is_trained)


def _read_group_column(records: Records, name: str | None, item_level: str, is_trained: bool) -> GroupKeys | None:
    """Returns the groups that the field `name` defines among the items at `item_level`. An empty cell is in none.

    A graph is in the groups of all its nodes or edges. The data of a trained run (`is_trained`) may lack the field.
    """
    field_levels = FIELD_LEVELS if item_level == "graph" else [item_level]
    if name is None or (is_trained and not find_field(records, name, field_levels)):
        return None
    field = require_field(records, name, field_levels, "group (data.group_column)")
    if field.field_level == item_level:
        cells = drop_reverse_edges(records, field).get_column(field.column_index).cells
        item_indices = np.arange(len(cells))
    else:
        cells = field.table.get_column(field.column_index).cells
        graphs = records.graphs
        row_counts = {"node": graphs.n_node, "edge": graphs.n_edge, "pair": graphs.n_node**2}
        if records.pairs:
            row_counts["listed pair"] = records.pairs.counts
        item_indices = np.arange(len(graphs.n_node)).repeat(row_counts[field.field_level])
    has_value = np.fromiter(map(bool, cells), bool, len(cells))
    if not has_value.any() and not is_trained:
        raise InputError(f"data.group_column is {quote_text(name)}, but every cell of that column is empty.")
    # pandas writes the integer 7 as 7.0 in a column that has a missing value.
    return GroupKeys(item_indices[has_value], hash_texts(cell.removesuffix(".0") for cell in cells if cell))
