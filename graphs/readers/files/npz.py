"""Reads NumPy archives of one graph, or of many concatenated graphs. Nothing is unpickled."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from scipy.sparse import csr_array, issparse, load_npz

from shardgraph.common.errors import InputError, format_names
from shardgraph.graphs.containers.compact_columns import estimate_column_bytes
from shardgraph.graphs.containers.pair_index import count_pairs
from shardgraph.graphs.containers.raw_graphs import (
    Features,
    RawGraphs,
    check_node_count,
    is_integral,
    split_into_columns,
)
from shardgraph.graphs.containers.records import ReadOptions, Records, make_item_locator
from shardgraph.graphs.containers.segments import compute_offsets
from shardgraph.graphs.containers.table import Table
from shardgraph.graphs.readers import import_reader
from shardgraph.graphs.readers.shared.array_files import (
    check_edge_index,
    check_graph_sizes,
    get_label_name,
    pop_split_columns,
)
from shardgraph.graphs.readers.shared.file_io import open_file
from shardgraph.graphs.readers.shared.graph_validation import make_one_based_error

_EDGE_INDEX_NAMES = ("edge_index", "edges")
_ADJACENCY_NAMES = ("adj", "adjacency", "adj_matrix")
_NODE_FEATURE_NAMES = ("node_feat", "node_features", "x", "features", "feat", "attr", "attr_matrix")
_EDGE_FEATURE_NAMES = ("edge_attr", "edge_feat", "edge_features")
_NODE_COUNT_NAMES = ("n_node", "num_nodes", "num_nodes_list")
_EDGE_COUNT_NAMES = ("n_edge", "num_edges", "num_edges_list")
_LABEL_NAMES = ("y", "label", "labels", "node_label", "node_labels", "graph_label", "graph_labels", "target")
_TRAJECTORY_NAMES = (("z", "R"), ("Z", "R"), ("nuclear_charges", "coords"))
"""The atomic numbers and the positions, in MD17 and in revised MD17."""
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, ValueError, KeyError, IndexError, NotImplementedError, MemoryError)

type _Arrays = dict[str, Any]


def read(path: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields all graphs at `path` as one chunk. An array that `options` names is always a field."""
    arrays, pickled_names = load_arrays(path)
    if names := _find_trajectory_names({*arrays, *pickled_names}):
        if unread_names := [name for name in names if name in pickled_names]:
            raise InputError(f"{path.name} has {format_names(unread_names)} as Python objects, which are not read.")
        yield from import_reader("structures.md17").read_arrays(arrays, names, path, options)
        return

    def pop_array(names: tuple[str, ...]) -> Any:
        return next(
            (arrays.pop(name) for name in names if name in arrays and name not in options.requested_fields), None
        )

    def pop_counts(names: tuple[str, ...]) -> np.ndarray | None:
        counts = pop_array(names)
        return None if counts is None else _convert_to_integers(counts, "counts", path).ravel()

    n_node = pop_counts(_NODE_COUNT_NAMES)
    n_edge = pop_counts(_EDGE_COUNT_NAMES)
    edge_index, adjacency_size = _pop_edge_index(arrays, pickled_names, path)
    node_feat = pop_array(_NODE_FEATURE_NAMES)
    edge_attr = pop_array(_EDGE_FEATURE_NAMES)
    has_named_label = any(name in arrays and name in options.requested_fields for name in _LABEL_NAMES)
    if not has_named_label and (labels := pop_array(_LABEL_NAMES)) is not None:
        arrays[get_label_name(options)] = labels

    edge_count = edge_index.shape[1]
    if n_node is None:
        declared_count = node_feat.shape[0] if node_feat is not None and node_feat.ndim else adjacency_size
        n_node = np.array([declared_count or _infer_node_count(arrays, edge_index)])
        is_declared = declared_count or any(values.shape[:1] == (n_node[0],) for values in arrays.values())
        if options.version >= 2 and not is_declared and edge_count and edge_index.min() > 0:
            raise make_one_based_error(path.name)
    if n_edge is None:
        n_edge = np.array([edge_count])
    graph_count = len(n_node)
    if graph_count != len(n_edge) or n_edge.sum() != edge_count:
        raise InputError(f"{path.name} needs n_node and n_edge for each graph, adding up to its nodes and edges.")

    def format_location(graph: int) -> str:
        return f"graph {graph} of {path.name}" if graph_count > 1 else f"the graph in {path.name}"

    check_graph_sizes(n_node, n_edge, format_location)
    edge_index = _convert_to_local_indices(edge_index, n_node, n_edge)
    check_edge_index(edge_index, n_node, n_edge, format_location)
    node_count = int(n_node.sum())
    fields = _group_fields_by_level(
        arrays, {"node": node_count, "graph": graph_count, "edge": edge_count}, n_node, path
    )
    node_features = _convert_features("node_feat", node_feat, node_count, path, is_compact=True)
    edge_features = _convert_features("edge_attr", edge_attr, edge_count, path, is_compact=False)
    del node_feat, edge_attr  # The columns are copies, and this frame lives as long as the generator.
    yield Records(
        format="NPZ",
        table=Table.from_columns(fields["graph"], graph_count, format_location),
        errors=[None] * graph_count,
        graphs=RawGraphs(n_node, n_edge, edge_index, node_features, edge_features),
        nodes=Table.from_columns(fields["node"], node_count, make_item_locator("node", n_node, format_location)),
        edges=Table.from_columns(fields["edge"], edge_count, make_item_locator("edge", n_edge, format_location)),
        key_columns={"graph": range(graph_count)} if graph_count > 1 else {},
        notes=(f"not read: {format_names(pickled_names)} in {path.name}, being pickled objects",)
        if pickled_names
        else (),
    )


def is_trajectory(path: Path) -> bool:
    """Returns whether the archive at `path` has the arrays of MD17 and no edges, without reading them."""
    with suppress(zipfile.BadZipFile), open_file(path, binary=True) as file, zipfile.ZipFile(file) as archive:
        return bool(_find_trajectory_names({name.removesuffix(".npy") for name in archive.namelist()}))
    return False


def _find_trajectory_names(array_names: set[str]) -> tuple[str, str] | None:
    if array_names.isdisjoint((*_EDGE_INDEX_NAMES, *_ADJACENCY_NAMES, "senders")):
        return next((names for names in _TRAJECTORY_NAMES if array_names.issuperset(names)), None)
    return None


def load_arrays(path: Path) -> tuple[_Arrays, list[str]]:
    """Returns the dense and sparse arrays at `path`, and the names of those that would need unpickling."""
    arrays = {}
    pickled_names = []
    try:
        with open_file(path, binary=True) as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            byte_count = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            if byte_count > psutil.virtual_memory().total:
                raise InputError(f"{path.name} unpacks to {byte_count:,} bytes, more than this machine's memory.")
            if {"format", "shape", "data"} <= set(archive.files):  # Written by scipy.sparse.save_npz.
                check_node_count(int(archive["shape"][0]))
                file.seek(0)
                return {"adj": load_npz(file)}, []
            for name in archive.files:
                try:
                    arrays[name] = np.asarray(archive[name])
                except ValueError as error:
                    if "allow_pickle" not in str(error):
                        raise
                    pickled_names.append(name)
        _assemble_csr_matrices(arrays)
    except InputError:
        raise
    except _ARCHIVE_ERRORS as error:
        raise InputError(f"{path.name} is not a valid NPZ archive ({error!r}).") from error
    return arrays, pickled_names


def _assemble_csr_matrices(arrays: _Arrays) -> None:
    """Replaces `NAME_data`, `NAME_indices`, `NAME_indptr` and `NAME_shape` in `arrays` with the matrix `NAME`."""
    for prefix in [name.removesuffix("indptr") for name in arrays if name.endswith("indptr")]:
        data, indices, indptr, shape = (arrays.pop(prefix + name) for name in ("data", "indices", "indptr", "shape"))
        check_node_count(int(shape[0]))
        matrix = csr_array((data, indices, indptr), shape=tuple(shape))
        matrix.check_format()
        arrays[prefix[:-1] or "adj"] = matrix


def _convert_to_integers(values: np.ndarray, name: str, path: Path) -> np.ndarray:
    if values.dtype.kind not in "iuf" or not is_integral(values):
        raise InputError(f"The {name} in {path.name} must be integers.")
    return values.astype(np.int64)


def _pop_edge_index(arrays: _Arrays, pickled_names: list[str], path: Path) -> tuple[np.ndarray, int | None]:
    """Removes the edges from `arrays`. Returns them as [2, edges], and the size of the adjacency matrix, if any."""
    if "senders" in arrays and arrays["senders"].shape == np.shape(arrays.get("receivers", ())):
        arrays["edge_index"] = np.stack([arrays.pop("senders"), arrays.pop("receivers")])
    name = next((name for name in (*_EDGE_INDEX_NAMES, *_ADJACENCY_NAMES) if name in arrays), None)
    if name is None:
        message = (
            f"{path.name} has no {format_names((*_EDGE_INDEX_NAMES, 'adj'))}, but {format_names(arrays) or 'nothing'}."
        )
        if pickled_names:
            message += f" It also has {format_names(pickled_names)} as pickled objects, which are never read."
        raise InputError(message)
    values = arrays.pop(name)
    if name in _ADJACENCY_NAMES:
        if values.ndim != 2 or values.shape[0] != values.shape[1]:
            raise InputError(f"{name} in {path.name} must be a square matrix, but has shape {values.shape}.")
        return np.stack(values.nonzero()).astype(np.int64), values.shape[0]
    if values.size and (values.ndim != 2 or 2 not in values.shape):
        raise InputError(f"{name} in {path.name} must be [2, edges] or [edges, 2], but has shape {values.shape}.")
    has_row_per_edge = values.size and values.shape[1] == 2 and (name == "edges" or values.shape[0] != 2)
    return _convert_to_integers(values.T if has_row_per_edge else values, "edges", path).reshape(2, -1), None


def _infer_node_count(arrays: _Arrays, edge_index: np.ndarray) -> int:
    """Returns the node count that `edge_index` implies, or more if a node array shows trailing isolated nodes."""
    node_count = int(edge_index.max(initial=-1)) + 1
    for name, values in arrays.items():
        if not values.ndim:
            continue
        is_node_label = name.startswith(("y", "label")) and values.shape[0] != edge_index.shape[1]
        if is_node_label or name.startswith(("node", "pos")):
            node_count = max(node_count, values.shape[0])
    return node_count


def _convert_to_local_indices(edge_index: np.ndarray, n_node: np.ndarray, n_edge: np.ndarray) -> np.ndarray:
    """Returns `edge_index` numbered within each graph, as in OGB. The input may be numbered globally, as in jraph."""
    local_index = edge_index - compute_offsets(n_node)[:-1].repeat(n_edge)
    return local_index if (local_index >= 0).all() else edge_index


def _convert_features(name: str, values: Any, row_count: int, path: Path, *, is_compact: bool) -> Features:
    if values is None:
        return {}
    if values.shape[:1] != (row_count,):
        raise InputError(f"{name} in {path.name} has shape {values.shape}, but needs {row_count:,} rows.")
    if estimate_column_bytes(values, is_compact=is_compact) > psutil.virtual_memory().total:
        raise InputError(f"{name} in {path.name} has shape {values.shape}, more than this machine's memory holds.")
    return split_into_columns(name, values, is_compact=is_compact)


def _group_fields_by_level(
    arrays: _Arrays, row_counts: dict[str, int], n_node: np.ndarray, path: Path
) -> dict[str, dict[str, Any]]:
    """Assigns each of `arrays` to the level (node, graph or edge) whose entry in `row_counts` equals its length.

    If several levels match, a name that starts with one selects it. An array with a row for every node pair of every
    graph becomes a matrix for each graph.
    """
    pair_offsets = compute_offsets(count_pairs(n_node))
    fields: dict[str, dict[str, Any]] = {level: {} for level in row_counts}
    is_single_graph = row_counts["graph"] == 1
    split_level = "node" if is_single_graph else "graph"
    fields[split_level] |= pop_split_columns(arrays, row_counts[split_level], path.name)
    for name, values in arrays.items():
        if issparse(values):
            values = values.toarray()
        if values.dtype.kind == "S":
            values = values.astype(str)
        levels = sorted(row_counts, key=lambda level: not name.startswith(level))
        level = next((level for level in levels if values.shape[:1] == (row_counts[level],)), None)
        is_pair_matrix = values.shape[:2] == (row_counts["node"],) * 2 and len(values) > 3
        if is_single_graph and (level is None or is_pair_matrix):
            fields["graph"][name] = [values.tolist()]
        elif level:
            fields[level][name] = values.tolist()
        elif values.shape[:1] == (pair_offsets[-1],):
            matrices = zip(np.split(values, pair_offsets[1:-1]), n_node, strict=True)
            fields["graph"][name] = [rows.reshape(size, size, *values.shape[1:]).tolist() for rows, size in matrices]
    return fields
