"""The loss of a microbatch on one device, over all target groups."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from shardgraph.graphs.containers.target_groups import pack_groups, unpack_groups
from shardgraph.models import Signature
from shardgraph.parallel import Rows, sharding
from shardgraph.train.tasks import Task, clip_to_bounds


def get_label_specs(signature: Signature) -> Any:
    """Returns the partition spec of the labels and of the outputs of each target group of `signature`."""
    return pack_groups(sharding.LEVEL_SPECS[head.level] for head in signature.heads)


def compute_loss_sum(
    task: Task, rows: Rows, outputs: Any, targets: Any, label_weights: Any, bounds: Any
) -> tuple[Array, Array]:
    """Returns this device's terms of the weighted sum of the losses, and of the sum of the weights.

    Args:
        task: Provides the loss.
        rows: The row sharding.
        outputs: The result of the model.
        targets: The padded targets, as `BatchLoader.load_labels` returns them.
        label_weights: The padded weights of `targets`.
        bounds: The padded bounds of `targets`.
    """
    losses, weight_sums = [], []
    groups = zip(task.groups, *map(unpack_groups, (outputs, targets, label_weights, bounds)), strict=True)
    for group, group_outputs, group_targets, group_weights, group_bounds in groups:
        # Graph and pair outputs are replicated over the pair axis, so each replica counts for a fraction of a label.
        weights = jnp.asarray(group_weights) / (1 if group.schema.level == "node" else rows.devices)
        group_targets = jnp.asarray(group_targets)
        clipped_outputs = clip_to_bounds(group_outputs, group_targets, group_bounds)
        losses.append(jnp.sum(weights * group.compute_loss(clipped_outputs, group_targets)))
        weight_sums.append(weights.sum())
    return sum(losses[1:], losses[0]), sum(weight_sums[1:], weight_sums[0])
