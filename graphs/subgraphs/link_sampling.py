"""The training subgraphs of link prediction."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Int

from shardgraph.graphs.batching import Sampler
from shardgraph.graphs.containers.graph_set import GraphSet
from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.labels.link_sampling import LinkSampler
from shardgraph.graphs.schema import Schema
from shardgraph.graphs.subgraphs.cutting import CutGraphs


@dataclass
class SubgraphLinkSampler:
    """Masks other edges in each epoch, whose items are the subgraphs around those edges and around their negatives.

    The context is computed again without the masked edges, so they reach neither a subgraph nor its inputs.
    """

    link_sampler: LinkSampler
    schema: Schema
    batch_size: int
    _epoch: tuple[tuple[int, int], GraphSet] | None = None

    @cached_property
    def graphs(self) -> GraphSet:
        """Subgraphs of the same number and size as those of any epoch."""
        subgraphs = self._get_epoch_subgraphs(seed=0, epoch=0)
        return _select_subgraphs(subgraphs, np.arange(self.link_sampler.max_pair_counts.sum()))

    @property
    def max_pair_counts(self) -> Int[np.ndarray, " graphs"]:
        """The number of labeled pairs of each of `graphs`."""
        return self.graphs.n_item

    def sample_batch(self, ids: Int[np.ndarray, " batch"], seed: int, step: int) -> GraphSet:
        """Returns the subgraphs `ids` in that order, as a pure function of `seed` and `step`."""
        epoch = (step - 1) // Sampler(len(self.graphs), self.batch_size, seed).steps_per_epoch
        return _select_subgraphs(self._get_epoch_subgraphs(seed, epoch), ids)

    def _get_epoch_subgraphs(self, seed: int, epoch: int) -> GraphSet:
        if not self._epoch or self._epoch[0] != (seed, epoch):
            masked = self.link_sampler.sample_batch(np.arange(len(self.link_sampler.graphs)), seed, epoch)
            self._epoch = (seed, epoch), CutGraphs.from_graphs(masked, self.schema).make_training_set(masked)
        return self._epoch[1]


def _select_subgraphs(subgraphs: GraphSet, ids: np.ndarray) -> GraphSet:
    """Returns the subgraphs `ids`. An index past the end wraps around, because some sampled negatives were edges."""
    assert subgraphs.pairs
    ids = ids % len(subgraphs)
    pairs = PairIndex(subgraphs.pairs.counts[ids], subgraphs.pairs.node_indices[:, ids])
    return replace(subgraphs, ids=subgraphs.ids[ids], labels=subgraphs.labels[ids], pairs=pairs)
