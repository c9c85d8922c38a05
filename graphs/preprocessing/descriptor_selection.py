"""Decides whether RDKit descriptors are used as features.

With them, a model learns a physical property, such as solubility, from a few hundred labels. For a label that they do
not explain, such as binding, they mostly identify the training molecules, and the model overfits.
"""

import numpy as np
from jaxtyping import Float

from shardgraph.graphs.containers.segments import compute_offsets
from shardgraph.graphs.labels.splits import TRAIN
from shardgraph.graphs.molecules.arrays import MOLECULE_DESCRIPTORS
from shardgraph.graphs.preprocessing.label_extraction import LabelData
from shardgraph.graphs.preprocessing.spool import Spool

# Solubility and hydration energy have an R² over 0.8, and three measured bioactivities 0.1 to 0.4.
_MIN_R2 = 0.6
_MIN_LABEL_COUNT = 2 * len(MOLECULE_DESCRIPTORS)


def should_use_descriptors(spool: Spool, label_data: LabelData) -> bool:
    """Returns whether the descriptors of the molecules in `spool` explain the training labels of `label_data`."""
    groups = [group for group in label_data.groups if group.targets.level == "graph" and group.task != "multiclass"]
    if not groups or not label_data.labels.size:
        return False
    # Every atom has a copy of the molecule's descriptors, so those of the first atom are read.
    descriptors_by_chunk = [
        [chunk.node_features[name][compute_offsets(chunk.n_node)[:-1]] for name in MOLECULE_DESCRIPTORS]
        for chunk in spool
    ]
    is_training = label_data.split.assignment == TRAIN
    descriptors = np.nan_to_num(np.hstack(descriptors_by_chunk).T[is_training])
    training_labels = np.hstack([group.labels[is_training] for group in groups])
    r2_by_target = [compute_leave_one_out_r2(descriptors, labels) for labels in training_labels.T]
    return bool(np.mean(r2_by_target) >= _MIN_R2)


def compute_leave_one_out_r2(
    features: Float[np.ndarray, "items features"], labels: Float[np.ndarray, " items"]
) -> float:
    """Returns the leave-one-out R² of a linear regression of `labels` on `features`, clipped at 0."""
    has_label = ~np.isnan(labels)
    features, labels = features[has_label], labels[has_label]
    if len(labels) < _MIN_LABEL_COUNT or not labels.var():
        return 0.0
    design_matrix = np.column_stack([features, np.ones(len(labels))])
    pseudoinverse = np.linalg.pinv(design_matrix)
    leverage = np.einsum("if,fi->i", design_matrix, pseudoinverse)
    residuals = (labels - design_matrix @ (pseudoinverse @ labels)) / np.maximum(1 - leverage, 1e-3)
    return max(0.0, float(1 - np.mean(residuals**2) / labels.var()))
