"""Splits the prediction for a graph into a contribution of each node.

The built-in head is linear in a sum over the nodes, and the fingerprint model in the bits that the atoms set. The
contributions therefore add up exactly to the score, less a constant of the run.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from shardgraph.common.errors import InputError
from shardgraph.graphs import GraphSet, Schema
from shardgraph.graphs.containers.target_groups import unpack_groups
from shardgraph.models import GraphHead, GraphTransformer
from shardgraph.models.multi_head import map_heads
from shardgraph.train.calibration.scores import Scores
from shardgraph.train.config import Config
from shardgraph.train.tasks import Task

CONTRIBUTIONS = "contributions"
"""Requests them among the embedding levels of `predict_graph_set`, and is their key in its result."""


def describe_attribution_obstacle(config: Config, schema: Schema) -> str | None:
    """Returns why the predictions of the run with `config` and `schema` are no sums over nodes, or None."""
    if schema.is_masked or not any(group.level == "graph" for group in schema.groups):
        return "the run predicts nothing for whole graphs"
    own_classes = {"model.head": config.model.head, "train.objective": config.train.objective}
    if key := next((key for key, value in own_classes.items() if value), None):
        return f"they need the built-in head and task, and the run sets {key}"
    return "the run has train.energy" if config.train.energy else None


def check_attribution(config: Config, schema: Schema) -> None:
    """Raises `InputError` with the result of `describe_attribution_obstacle`, if it has one."""
    if obstacle := describe_attribution_obstacle(config, schema):
        raise InputError(f"There are no contributions of nodes: {obstacle}.")


def compute_network_contributions(
    module: GraphTransformer, task: Task, graphs: GraphSet, node_embeddings: Float[np.ndarray, "nodes node_width"]
) -> Mapping[int, Scores]:
    """Returns each node's part of the network's scores, by the index of each graph-level target group."""
    node_counts = jnp.asarray(graphs.n_node.repeat(graphs.n_node), jnp.int32)

    def split_outputs(head: GraphHead) -> np.ndarray:
        hidden = jax.nn.silu(head.hidden(jnp.asarray(node_embeddings)))
        return np.asarray(head.output(head.scale_sums(hidden, node_counts)), float)

    heads = unpack_groups(map_heads(lambda head, _: head, module.head, module.signature))
    contributions = {}
    for index, (head, group) in enumerate(zip(heads, task.groups, strict=True)):
        schema = group.schema
        if schema.level != "graph":
            continue
        outputs = split_outputs(head)
        if schema.task == "regression":
            contributions[index] = outputs * group.statistics["deviation"]
        elif schema.task == "binary":
            contributions[index] = outputs[..., None] * [0, 1]
        else:
            contributions[index] = outputs.reshape(len(outputs), len(schema.targets), max(map(len, schema.classes)))
    return contributions


def name_contributions(schema: Schema, contributions: Scores) -> dict[str, Float[np.ndarray, " nodes"]]:
    """Returns the `contributions` to each target of one group, or to each class of a multiclass target, by name."""
    columns: dict[str, np.ndarray] = {}
    for target, classes, values in zip(schema.targets, schema.classes, contributions.swapaxes(0, 1), strict=True):
        if schema.task == "multiclass":
            class_values = values[:, : len(classes)].T
            class_mean = class_values.sum(axis=0) / max(len(classes), 1)
            columns |= {f"{target}_{name}": row - class_mean for name, row in zip(classes, class_values, strict=True)}
        else:
            columns[target] = values if schema.task == "regression" else values[:, 1] - values[:, 0]
    return columns
