"""Removes the inputs that would reveal the edges that link prediction holds out or masks."""

from collections.abc import Collection

import numpy as np

from shardgraph.common.errors import InputError, format_names
from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.raw_graphs import RawGraphs
from shardgraph.graphs.features.edges import coalesce_edges
from shardgraph.graphs.molecules.arrays import ATOM_FEATURES, BOND_FEATURES, BOND_INDEPENDENT_FEATURES, DESCRIPTORS
from shardgraph.graphs.preprocessing.request import PreprocessingRequest
from shardgraph.graphs.preprocessing.scan import ScanResult

_MAX_REGRESSION_COLUMNS = 512
_MAX_REGRESSION_ROWS = 2**14
_MIN_DEGREE_R2 = 0.95


def remove_edge_derived_inputs(scan: ScanResult, request: PreprocessingRequest, is_link_task: bool) -> list[str]:
    """Removes from `scan` the default inputs that derive from the edges. Inputs that the user named are retained.

    Args:
        scan: The source, before `finalize_graphs`.
        request: With a schema, the features are removed that the schema's run did not use.
        is_link_task: Whether the edges are the labels.

    Returns:
        The names of the removed inputs.
    """
    config = request.config
    reference_schema = request.reference_schema
    is_link_task = is_link_task and config.version >= 2
    node_names, edge_names = scan.node_feature_names, scan.edge_feature_names
    removed_coordinates: tuple[str, ...] = ()
    if is_link_task and config.coordinates is None:
        removed_coordinates = scan.coordinates or ()
        scan.drop_coordinates()

    if reference_schema and reference_schema.task == "link" and reference_schema.data_version >= 2:
        retained_fields = set(map(_get_field_name, reference_schema.nodes.names))
        node_names = [name for name in node_names if _get_field_name(name) not in retained_fields]
        edge_names = [name for name in edge_names if name in BOND_FEATURES and scan.records.smiles_column]
    elif not is_link_task:
        return []
    elif scan.records.smiles_column:
        if config.descriptors and not reference_schema:
            raise InputError(
                "data.descriptors is true, but descriptors are computed from the bonds that data.task=link holds out. "
                "Omit data.descriptors."
            )
        derived_names = {*ATOM_FEATURES, *DESCRIPTORS} - set(BOND_INDEPENDENT_FEATURES)
        node_names = [name for name in node_names if name in derived_names]
    else:
        node_names = _find_degree_features(next(iter(scan.spool)), node_names)
        edge_names = []

    if reference_schema and (required_names := [name for name in node_names if name in reference_schema.nodes.names]):
        raise InputError(
            f"The run to fine-tune needs the features {format_names(required_names, 6)}, which reveal the edges that "
            "data.task=link holds out. Omit finetune.run, or name a link prediction run."
        )
    scan.drop_node_features(node_names)
    scan.drop_edge_features(edge_names)
    reported_names = [_get_field_name(name) for name in [*node_names, *edge_names] if name not in DESCRIPTORS]
    return list(dict.fromkeys([*removed_coordinates, *reported_names]))


def _get_field_name(column_name: str) -> str:
    """Returns the field that `column_name` is a component of: "x" for "x_3"."""
    stem, _, index = column_name.rpartition("_")
    return stem if index.isdigit() else column_name


def _find_degree_features(graphs: RawGraphs, names: Collection[str]) -> list[str]:
    """Returns the columns, among `names`, of each node field from which a linear model recovers the nodes' degrees.

    That holds for a degree column, for its logarithm or one-hot encoding, and for OGB's atom features.
    """
    structure = RawGraphs(graphs.n_node, graphs.n_edge, graphs.edge_index)
    node_count = int(graphs.n_node.sum())
    degree_columns = []
    for directed in (False, True):
        coalesced, _ = coalesce_edges(structure, directed)
        endpoints = PairIndex(coalesced.n_edge, coalesced.edge_index).compute_global_indices(graphs.n_node)
        degree_columns += [np.bincount(nodes, minlength=node_count) for nodes in endpoints[: 1 + directed]]
    degrees = np.column_stack(degree_columns)[:_MAX_REGRESSION_ROWS]
    degrees = degrees[:, np.ptp(degrees, axis=0) > 0]
    targets = np.hstack([degrees, np.log1p(degrees)])

    names_by_field: dict[str, list[str]] = {}
    for name in names:
        if graphs.node_features[name].dtype.kind in "iuf":
            names_by_field.setdefault(_get_field_name(name), []).append(name)
    degree_names = []
    for column_names in names_by_field.values():
        # With few nodes for each column, a regression fits any target.
        if targets.size and len(column_names) <= min(_MAX_REGRESSION_COLUMNS, len(targets) // 2 - 5):
            columns = [graphs.node_features[name][: len(targets)] for name in column_names]
            design_matrix = np.nan_to_num(np.column_stack([*columns, np.ones(len(targets))]))
            residuals = targets - design_matrix @ np.linalg.lstsq(design_matrix, targets)[0]
            if (residuals.var(axis=0) <= (1 - _MIN_DEGREE_R2) * targets.var(axis=0)).any():
                degree_names += column_names
    return degree_names
