"""Tasks turn labels into a loss, and model outputs into predictions and metrics."""

from shardgraph.train.tasks.base import Metric, Scores, Task, clip_to_bounds
from shardgraph.train.tasks.classification import BinaryClassification, LinkPrediction, MulticlassClassification
from shardgraph.train.tasks.factory import TASKS, create_task, fit_task
from shardgraph.train.tasks.regression import Regression

__all__ = [
    "TASKS",
    "BinaryClassification",
    "LinkPrediction",
    "Metric",
    "MulticlassClassification",
    "Regression",
    "Scores",
    "Task",
    "clip_to_bounds",
    "create_task",
    "fit_task",
]
