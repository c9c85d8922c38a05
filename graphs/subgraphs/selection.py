"""Decides whether a dataset is cut into subgraphs, and into what size."""

from dataclasses import replace

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.graph_set import GraphSet
from shardgraph.graphs.labels.partners import PAIRS_TASK
from shardgraph.graphs.schema import Schema
from shardgraph.graphs.subgraph_spec import SubgraphSpec

MAX_WHOLE_NODES = 750
"""By default a graph with more nodes is cut, if its task allows it."""
_DEFAULT_NODE_COUNTS = {"node": 64, "pair": 16}
_PROPAGATED_NODE_COUNT = 32


def select_subgraph_size(
    requested: int | None, schema: Schema, graphs: GraphSet, base_schema: Schema | None, cuts_large_graphs: bool
) -> int:
    """Returns the node count of the subgraphs of `graphs`, or 0 to keep them whole.

    Args:
        requested: The value of `data.subgraph_nodes`.
        schema: The task and the features.
        graphs: All the graphs of the dataset.
        base_schema: The schema of the run to fine-tune, whose inputs must be retained.
        cuts_large_graphs: Whether large graphs are cut if `requested` is None.
    """
    obstacle = _describe_obstacle(schema)
    if base_schema:
        base_spec = base_schema.subgraphs
        if not base_spec and requested:
            raise InputError(
                f"data.subgraph_nodes is {requested}, but the run to fine-tune has whole graphs as inputs."
            )
        if base_spec and (requested == 0 or obstacle or base_spec.is_around_pairs != (schema.level == "pair")):
            items = "pairs" if base_spec.is_around_pairs else "nodes"
            raise InputError(f"The run to fine-tune predicts {items} from subgraphs, so this run must do that too.")
        return (requested or base_spec.node_count) if base_spec else 0
    if requested and obstacle:
        raise InputError(f"data.subgraph_nodes is {requested}, but {obstacle}. Omit it.")
    if requested is not None or not cuts_large_graphs:
        return requested or 0
    # Coordinates and an order relate nodes that no edge connects, and a subgraph follows edges.
    relies_on_edges = not schema.dimensions and not schema.order
    is_large = graphs.n_node.max(initial=0) > MAX_WHOLE_NODES
    return _DEFAULT_NODE_COUNTS[schema.level] if is_large and relies_on_edges and not obstacle else 0


def shrink_default_size(spec: SubgraphSpec) -> SubgraphSpec:
    """Returns `spec` with smaller subgraphs if propagated features, and not the halos, carry the neighborhoods."""
    needs_halos = spec.is_around_pairs or not spec.propagates_features
    return spec if needs_halos else replace(spec, node_count=_PROPAGATED_NODE_COUNT)


def _describe_obstacle(schema: Schema) -> str | None:
    """Returns why the task of `schema` needs whole graphs, or None if it does not."""
    if schema.is_masked:
        return "data.task=masked needs whole graphs"
    if schema.atomistic:
        return "atomic structures have no edges to cut along"
    if schema.pair_inputs.names:
        return "the data has a feature for every pair of a graph"
    if any(group.level == "graph" or group.pairs == "pair" or group.task == PAIRS_TASK for group in schema.groups):
        return "a label of a graph, or of every pair of its nodes, needs the whole graph"
    if len({(group.level, group.pairs, group.symmetric) for group in schema.groups}) > 1:
        return "the targets label different nodes or pairs"
    return None
