"""Graphs with their features as a reader parsed them, before any feature transform."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from shardgraph.common.errors import InputError, format_names
from shardgraph.graphs.containers.column import FLOAT32_MAX
from shardgraph.graphs.containers.compact_columns import (
    FeatureValues,
    Matrix,
    concatenate_columns,
    convert_to_csr,
    get_stored_values,
    split_matrix,
)
from shardgraph.graphs.containers.table import make_component_names

MAX_NODES = 2**24
"""The maximum node count of one graph."""
ELEMENT_FEATURE = "element"
"""The node feature of atomic structures, which holds chemical symbols."""

type Features = dict[str, FeatureValues]
"""Feature columns by name. Integers and strings may be categorical. Floats are numerical, with NaN where missing.
Only a node feature may be a compact column instead of an array."""


@dataclass(frozen=True)
class RawGraphs:
    """Graphs whose nodes and edges are concatenated, with untransformed features."""

    n_node: Int[np.ndarray, " graphs"]
    n_edge: Int[np.ndarray, " graphs"]
    edge_index: Int[np.ndarray, "2 edges"]
    """The sender and the receiver of each edge, as node indices that are local to its graph."""
    node_features: Features = field(default_factory=dict)
    edge_features: Features = field(default_factory=dict)
    positions: Float[np.ndarray, "nodes dimensions"] | None = None
    """Node coordinates, relative to the centroid of each graph."""
    pair_features: Features = field(default_factory=dict)
    """Columns with a value for each of a graph's N² pairs, in row-major order. They come from `data.features`."""
    cells: Float[np.ndarray, "graphs 3 3"] | None = None
    """For atomic structures, the lattice vectors as rows, in Å. That of an axis that is not periodic is zero."""

    @classmethod
    def concatenate(cls, chunks: Sequence["RawGraphs"], locations: Sequence[str]) -> "RawGraphs":
        """Joins `chunks`, which must have the same features. `locations` names each chunk in error messages."""
        located_chunks = list(zip(locations, chunks, strict=True))
        node_features = [(location, chunk.node_features) for location, chunk in located_chunks if chunk.n_node.any()]
        edge_features = [(location, chunk.edge_features) for location, chunk in located_chunks if chunk.n_edge.any()]
        cells = [chunk.cells for chunk in chunks if chunk.cells is not None]
        return cls(
            np.concatenate([chunk.n_node for chunk in chunks]),
            np.concatenate([chunk.n_edge for chunk in chunks]),
            np.concatenate([chunk.edge_index for chunk in chunks], axis=1),
            node_features=_concatenate_features(node_features),
            edge_features=_concatenate_features(edge_features),
            cells=np.concatenate(cells) if cells else None,
        )


def split_into_columns(name: str, matrix: Matrix, *, is_compact: bool = False) -> Features:
    """Splits the numeric `matrix` into int64 or float64 columns named after `name`. Rejects infinite values.

    `is_compact` allows the compact columns of `split_matrix`, which only node features may have.
    """
    if matrix.dtype.kind not in "iubf":
        raise InputError(f"{name} must hold numbers, but its dtype is {matrix.dtype}.")
    matrix = flatten_rows(matrix)
    if (row := find_overflowing_row(matrix)) is not None:
        raise InputError(f"Row {row} of {name}, counted from 0, has a value that is infinite or too large for float32.")
    columns = split_matrix(matrix, is_compact=is_compact)
    return dict(zip(make_component_names(name, len(columns)), columns, strict=True))


def flatten_rows(values: Matrix) -> Matrix:
    """Returns the dense or sparse array `values` with two dimensions, and the same number of rows."""
    if isinstance(values, np.ndarray):
        return values.reshape(len(values), -1 if values.size else 0)
    return convert_to_csr(values)


def find_overflowing_row(matrix: Matrix) -> int | None:
    """Returns the first row of `matrix` with a value that is infinite or too large for float32, or None."""
    if matrix.dtype.kind != "f":
        return None
    values = matrix if isinstance(matrix, np.ndarray) else matrix.data
    limit = np.float64(FLOAT32_MAX)
    overflows = np.isinf(values) if values.itemsize <= 4 else (values > limit) | (values < -limit)
    if not overflows.any():
        return None
    index = int(overflows.argmax())
    if isinstance(matrix, np.ndarray):
        return index // matrix.shape[1]
    return int(matrix.indptr.searchsorted(index, "right")) - 1


def check_node_count(node_count: int) -> None:
    """Raises `InputError` unless `node_count` is between 1 and `MAX_NODES`."""
    if not 0 < node_count <= MAX_NODES:
        raise InputError(f"A graph must have from 1 to {MAX_NODES:,} nodes, not {node_count:,}.")


def cast_feature_values(values: FeatureValues, written_as_integers: bool) -> Any:
    """Casts `values` to int64 if some were `written_as_integers` and all are integral, and otherwise to float64.

    A single 1.0 among integers therefore does not turn a categorical feature into a numerical one. Strings are
    unchanged.
    """
    if values.dtype.kind == "U":
        return values
    return values.astype(np.int64 if written_as_integers and is_integral(values) else np.float64, copy=False)


def is_integral(values: FeatureValues) -> bool:
    """Returns whether all `values` are integers, or floats that represent integers exactly."""
    values = get_stored_values(values)
    return values.dtype.kind == "i" or bool(((values == np.round(values)) & (np.abs(values) < 2**53)).all())


def require_same_features(
    location: str, names: Collection[str], reference_location: str, reference_names: Collection[str]
) -> None:
    """Raises `InputError` if the feature `names` at `location` differ from those at `reference_location`."""
    if set(names) != set(reference_names):
        raise InputError(
            f"The features of {location} ({format_names(names, 4) or 'none'}) "
            f"differ from those of {reference_location} ({format_names(reference_names, 4) or 'none'})."
        )


def _concatenate_features(chunks: Sequence[tuple[str, Features]]) -> Features:
    """Joins the columns of `chunks`, each of which is a location and its features."""
    if not chunks:
        return {}
    first_location, first_features = chunks[0]
    for location, features in chunks[1:]:
        require_same_features(location, features, first_location, first_features)
    return {
        name: cast_feature_values(
            concatenate_columns([features[name] for _, features in chunks]), values.dtype.kind == "i"
        )
        for name, values in first_features.items()
    }
