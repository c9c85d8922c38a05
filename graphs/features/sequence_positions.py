"""Sequence positions of nodes that are ordered, such as residues or utterances."""

import numpy as np
from jaxtyping import Float

from shardgraph.common.errors import InputError, quote_text
from shardgraph.graphs.containers.fields import require_field
from shardgraph.graphs.containers.records import Records
from shardgraph.graphs.containers.segments import compute_local_indices, compute_offsets, make_segment_lookup

MAX_SPAN = 2**24
"""The maximum difference between two sequence positions of a graph. float32 holds no larger integers exactly."""


def read_sequence_positions(records: Records, order: str | bool) -> tuple[Float[np.ndarray, " nodes"], dict[int, str]]:
    """Reads the sequence position of each node, relative to the smallest position in its graph.

    Args:
        records: The records that hold the graphs.
        order: The name of the node field with the positions, or True to use the order in which nodes are listed.

    Returns:
        The positions, and an error message by index for each graph with an invalid position.
    """
    n_node = records.graphs.n_node
    if not isinstance(order, str) or not len(n_node):
        return compute_local_indices(n_node).astype(np.float64), {}
    _, table, column_index = require_field(records, order, ["node"], "order")
    columns = table.expand_column(column_index, order)
    if len(columns) > 1:
        raise InputError(f"The field {quote_text(order)} of data.order has {len(columns)} values per node; expected 1.")
    column = columns[0]
    positions = column.clear_invalid_numbers()[0].numbers
    positions = positions - np.fmin.reduceat(positions, compute_offsets(n_node)[:-1]).repeat(n_node)
    is_valid = positions <= MAX_SPAN

    get_graph_index = make_segment_lookup(n_node)
    errors = {}
    # In reverse, so that each graph reports its first invalid node.
    for row in np.flatnonzero(~is_valid)[::-1].tolist():
        if np.isnan(positions[row]):
            message = "is not a number"
        else:
            message = f"is over {MAX_SPAN:,} greater than the smallest sequence position of its graph"
        errors[get_graph_index(row)] = str(column.make_row_error(row, message))
    return np.where(is_valid, positions, 0), errors
