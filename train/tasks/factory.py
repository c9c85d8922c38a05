"""Creates the task of a run from its schema and its config."""

from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np

from shardgraph.common.errors import InputError, format_names, quote_text, suggest_closest_name
from shardgraph.graphs import Dataset, GraphSet, Schema
from shardgraph.graphs.containers.graph_set import is_labeled
from shardgraph.graphs.labels.partners import PAIRS_TASK
from shardgraph.train.config import TrainConfig
from shardgraph.train.tasks.base import Statistics, Task
from shardgraph.train.tasks.classification import BinaryClassification, LinkPrediction, MulticlassClassification
from shardgraph.train.tasks.forces import ForceTask
from shardgraph.train.tasks.multitask import LOSS_SEPARATOR, MultiTask
from shardgraph.train.tasks.pairs import PairPrediction
from shardgraph.train.tasks.potential import Potential, add_potential_statistics
from shardgraph.train.tasks.regression import Regression

TASKS: dict[str, type[Task]] = {
    "regression": Regression,
    "binary": BinaryClassification,
    "multiclass": MulticlassClassification,
    "link": LinkPrediction,
    PAIRS_TASK: PairPrediction,
}
"""The built-in class of each value of `Schema.task`."""


def fit_task(dataset: Dataset, config: TrainConfig) -> Task:
    """Returns the task that `config` selects, with the statistics of the training labels of `dataset`."""
    schema, graphs = dataset.schema, dataset.splits["train"]
    group_statistics = [
        task_class.compute_statistics(group, group_config, group_graphs.labels)
        for (group, task_class, group_config), group_graphs in zip(
            _iterate_groups(schema, config), graphs.groups, strict=True
        )
    ]
    if dataset.link_sampler:
        group_statistics[0]["edge_odds"] = dataset.link_sampler.edge_odds
    if schema.extra_groups:
        for statistics, group_graphs in zip(group_statistics, graphs.groups, strict=True):
            statistics["label_scale"] = _compute_label_scale(group_graphs)
    statistics = {"groups": group_statistics} if schema.extra_groups else group_statistics[0]
    if config.energy or config.forces:
        _check_potential_objective(schema, config)
        statistics |= add_potential_statistics(schema, config, graphs, group_statistics)
    task = create_task(schema, config, statistics)
    if task.potential and "val" in dataset.splits:  # An unseen element fails before the first epoch.
        task.potential.compute_offsets(dataset.splits["val"])
    _check_target_weights(task, config)
    if config.objective:
        for group_task, group_graphs in zip(task.groups, graphs.groups, strict=True):
            if not isinstance(group_task, PairPrediction):
                _check_objective(group_task, group_graphs)
    return task


def create_task(schema: Schema, config: TrainConfig, statistics: Statistics) -> Task:
    """Returns the task that `config` selects for `schema`, with the `statistics` that a run stores."""
    all_statistics = statistics["groups"] if schema.extra_groups else [statistics]
    tasks = []
    for (group, task_class, group_config), values in zip(_iterate_groups(schema, config), all_statistics, strict=True):
        objective = group_config.objective
        arguments = group, group_config, values
        tasks.append(objective.instantiate(Task, *arguments) if objective else task_class(*arguments))
    task = (ForceTask if config.forces else MultiTask)(schema, config, tasks) if schema.extra_groups else tasks[0]
    if config.energy:
        task.statistics = statistics
        task.potential = Potential.from_statistics(schema, config, statistics)
    return task


def _iterate_groups(schema: Schema, config: TrainConfig) -> Iterator[tuple[Schema, type[Task], TrainConfig]]:
    """Yields the schema and the task class of each target group, with the keys of `config` that apply to it."""
    objective_class = _import_objective(schema, config)
    has_classes = any(group.task not in ("regression", PAIRS_TASK) for group in schema.groups)
    for group in schema.groups:
        if objective_class and group.task in objective_class.label_types:
            task_class, group_config = objective_class, config
        else:
            task_class, group_config = TASKS[group.task], replace(config, objective=None)
        if schema.extra_groups:
            loss_names = (name for name in (config.loss or "").split(LOSS_SEPARATOR) if name in task_class.losses)
            class_weights = None if has_classes and group.task in ("regression", PAIRS_TASK) else config.class_weights
            group_config = replace(group_config, loss=next(loss_names, None), metric=None, class_weights=class_weights)
        yield group, task_class, group_config


def _import_objective(schema: Schema, config: TrainConfig) -> type[Task] | None:
    if not config.objective:
        return None
    objective_class: type[Task] = config.objective.import_class(Task)
    name = f"train.objective ({config.objective.class_path})"
    task_names = dict.fromkeys(group.task for group in schema.groups)
    if not task_names.keys() & set(objective_class.label_types):
        raise InputError(
            f"{name} is for the task {format_names(objective_class.label_types)}, but the data has "
            f"{format_names(task_names)}. Set data.task, or subclass {TASKS[schema.task].__name__}."
        )
    return objective_class


def _check_potential_objective(schema: Schema, config: TrainConfig) -> None:
    """Rejects an objective whose outputs might not be standardized energies and forces."""
    objective_class = _import_objective(schema, config)
    if not objective_class or "regression" not in objective_class.label_types:
        return
    names = ("compute_statistics", "encode_labels", "decode_outputs", "output_names", "output_count")
    definitions = (vars(base) for base in objective_class.__mro__ if base not in Regression.__mro__)
    if not issubclass(objective_class, Regression) or any(name in members for members in definitions for name in names):
        raise InputError(
            f"With train.energy, train.objective ({objective_class.__name__}) must be a subclass of Regression that "
            f"changes only the loss and the metrics, and none of {', '.join(names)}."
        )


def _compute_label_scale(graphs: GraphSet) -> float:
    """Returns the weight with which the labeled nodes or pairs of a graph count as one graph label, on average."""
    graph_indices = np.arange(len(graphs)).repeat(graphs.n_item)[is_labeled(graphs.labels)]
    return len(np.unique(graph_indices)) / len(graph_indices) if len(graph_indices) else 1.0


def _check_target_weights(task: Task, config: TrainConfig) -> None:
    groups = task.schema.groups
    names = dict.fromkeys(name for group in groups for name in (*group.targets, *group.target_fields))
    for name in config.target_weights or ():
        if name not in names:
            raise InputError(
                f"train.target_weights names {quote_text(name)}, which is not a target."
                f"{suggest_closest_name(name, list(names))} The targets are {format_names(names)}."
            )
    weights = np.concatenate([group.target_weights for group in task.groups])
    if not ((weights >= 0) & (weights < np.inf)).all() or not weights.any():
        raise InputError(
            f"train.target_weights is {config.target_weights}, but needs finite weights of 0 or more, not all 0."
        )


def _check_objective(task: Task, graphs: GraphSet) -> None:
    """Rejects a user's `task` whose results have the wrong shapes, which broadcasting could otherwise hide."""
    name = f"train.objective ({type(task).__name__})"
    output_count, target_count = task.output_count, len(task.schema.targets)
    if not isinstance(output_count, int) or output_count < 1:
        raise InputError(f"The output_count of {name} is {output_count!r}, but must be a positive integer.")
    if graphs.bounds is not None and output_count != target_count:
        raise InputError(
            f"Some labels are bounds, such as >10, which need one output per target, but {name} has {output_count} "
            f"outputs for {target_count} target(s)."
        )
    item_count = output_count + target_count  # It differs from the size of every other axis.
    item_shape = (item_count,) if graphs.level == "graph" else (item_count + 1, item_count)
    targets, _ = task.encode_labels(np.zeros((item_count, target_count)))
    arguments = (np.zeros((*item_shape, *shape), np.float32) for shape in ((output_count,), targets.shape[1:]))
    loss_shape = jax.eval_shape(task.compute_loss, *arguments).shape
    if loss_shape != (*item_shape, target_count):
        raise InputError(
            f"compute_loss of {name} must return one loss per label: for outputs of the shape "
            f"{(*item_shape, output_count)}, the shape {(*item_shape, target_count)} instead of {loss_shape}."
        )
    prediction_shape = task.decode_outputs(np.zeros((item_count, output_count))).shape
    if prediction_shape[:2] != (item_count, target_count):
        raise InputError(
            f"decode_outputs of {name} must return [items, targets, ...]: for outputs of the shape "
            f"{(item_count, output_count)}, a shape that starts with {(item_count, target_count)} instead of "
            f"{prediction_shape}."
        )
