"""The labels of `data.task=pairs`, which list the partners of each node of a sequence.

A node's row of labels has the indices of its partners within its graph, padded with `NO_PARTNER`. A node without a
partner lists itself, and the rows of an unlabeled sequence are NaN.
"""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from shardgraph.common.errors import InputError, RecordError, quote_text
from shardgraph.graphs.containers.column import MISSING_MARKERS
from shardgraph.graphs.containers.pair_index import MAX_LISTED_PAIRS, PairIndex
from shardgraph.graphs.containers.segments import compute_local_indices, compute_offsets
from shardgraph.graphs.containers.table import Table
from shardgraph.graphs.labels.pair_notation import is_position_pair, parse_pair_list, parse_pairs

PAIRS_TASK = "pairs"
NO_PARTNER = -1
_SAMPLE_CELL_COUNT = 100
_DOT_BRACKET = re.compile(r"[][.(){}<>]{3,}")
_DOT_BRACKET_WITH_LETTERS = re.compile(r"(?=.*[.:(<])[][.,:_~(){}<>A-Za-z-]+")

type Partners = Float[np.ndarray, "nodes partners"]


def holds_pair_lists(cells: Sequence[Any], n_node: Int[np.ndarray, " graphs"]) -> bool:
    """Returns whether most of the first `cells`, one for each graph of `n_node`, are lists of pairs or dot-bracket."""
    labeled_cells = ((cell, count) for cell, count in zip(cells, n_node.tolist(), strict=True) if not _is_missing(cell))
    matches, has_node_count = [], []
    for cell, node_count in islice(labeled_cells, _SAMPLE_CELL_COUNT):
        items = parse_pair_list(cell)
        if items is None:
            text = str(cell).strip()
            pattern = _DOT_BRACKET_WITH_LETTERS if len(text) == node_count else _DOT_BRACKET
            matches.append(bool(pattern.fullmatch(text)))
        else:
            # A single value such as 1-5 is more likely the name of a class.
            is_list = len(items) > 1 or not str(cell).strip()[0].isdigit()
            matches.append(is_list and all(map(is_position_pair, items[:1])))
        has_node_count.append(items is not None and len(items) == node_count)
    # A pair of numbers for each node is a node-level target with two values.
    return 2 * sum(matches) >= len(matches) > 0 and not all(has_node_count)


def read_partners(table: Table, column_index: int, n_node: Int[np.ndarray, " graphs"], first_position: int) -> Partners:
    """Returns the labels in a column of `table`, which has a row for each graph of `n_node`.

    Raises:
        InputError: A cell is invalid. `first_position` is the number of the first letter in its pairs.
    """
    name, cells = quote_text(table.names[column_index]), table.cells[column_index]
    offsets = compute_offsets(n_node)
    links = [np.zeros((0, 2), np.int64)]
    for row, cell in enumerate(cells):
        if _is_missing(cell):
            continue
        try:
            pairs = parse_pairs(cell, int(n_node[row]), first_position)
        except RecordError as error:
            raise InputError(f"{table.format_location(row)}: {name} {error}.") from None
        links.append(np.vstack([pairs, pairs[:, ::-1]]) + np.array([offsets[row], 0]))
    max_node_count = int(n_node.max(initial=1))
    keys = np.unique(np.vstack(links) @ np.array([max_node_count, 1]))
    nodes, partners = np.divmod(keys, max_node_count)
    partner_counts = np.bincount(nodes, minlength=offsets[-1])
    width = int(partner_counts.max(initial=1))
    if width > 1 and width * offsets[-1] > MAX_LISTED_PAIRS:
        location = table.format_location(int(offsets.searchsorted(partner_counts.argmax(), "right")) - 1)
        raise InputError(
            f"{location}: a position has {width:,} partners in {name}, but with {offsets[-1]:,} letters in the data "
            f"the limit is {max(1, MAX_LISTED_PAIRS // offsets[-1]):,}."
        )
    labels = np.full((offsets[-1], width), float(NO_PARTNER))
    labels[:, 0] = compute_local_indices(n_node)
    labels[nodes, compute_local_indices(partner_counts)] = partners
    labels[np.array(list(map(_is_missing, cells)), bool).repeat(n_node)] = np.nan
    return labels


def list_labeled_pairs(labels: Partners, n_node: Int[np.ndarray, " graphs"]) -> PairIndex:
    """Returns the pairs (i, j) with i < j that `labels` list for graphs with `n_node` nodes."""
    positions = compute_local_indices(n_node)
    is_listed = labels > positions[:, None]
    pair_counts = np.diff(compute_offsets(is_listed.sum(axis=1))[compute_offsets(n_node)])
    return PairIndex(pair_counts, np.stack([positions[is_listed.nonzero()[0]], labels[is_listed].astype(np.int64)]))


def summarize_partners(labels: Partners, n_node: Int[np.ndarray, " graphs"]) -> dict[str, int]:
    """Returns the numbers of labeled and unlabeled sequences with `n_node` letters, and of the pairs in `labels`."""
    missing_count = int(np.isnan(labels[compute_offsets(n_node)[:-1], 0]).sum())
    pair_count = int(list_labeled_pairs(labels, n_node).counts.sum())
    return {"count": len(n_node) - missing_count, "missing": missing_count, "pairs": pair_count}


def _is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str | float) and str(cell).strip() in MISSING_MARKERS)
