"""Finds the items of a dataset that a run was trained on."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool

from shardgraph.graphs.features.hashing import Hashes
from shardgraph.graphs.labels.splits import TRAIN, Split


@dataclass(frozen=True)
class ItemHashes:
    """Content hashes of the items that a dataset is split by. They are equal for copies, also across datasets."""

    level: str
    """What an item is: each "graph", or each "node" or "pair" of a single graph."""
    hashes: Hashes
    split: Split
    is_scored: Bool[np.ndarray, " items"]
    """Whether evaluating "all" includes each item: it has a label, and is no training edge of link prediction."""
    single_graph_hash: int | None = None
    """If the items are nodes or pairs, the hash of their graph."""

    def get_training_hashes(self) -> Hashes:
        """Returns the sorted, distinct hashes of the training items."""
        return np.unique(self.hashes[self.split.assignment == TRAIN])

    def find_overlap(self, name: str, training_hashes: Hashes) -> Bool[np.ndarray, " scored_items"]:
        """Returns whether each scored item of the split `name`, or of "all", is among a run's `training_hashes`."""
        is_selected = self.is_scored if name == "all" else self.split.assignment == self.split.names.index(name)
        hashes = self.hashes[is_selected & (self.is_scored | (name == "train"))]
        if self.single_graph_hash is not None and np.uint64(self.single_graph_hash) in training_hashes:
            return np.ones(len(hashes), bool)
        return np.isin(hashes, training_hashes)
