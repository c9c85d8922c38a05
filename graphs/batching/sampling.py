"""Selection of the graphs of each training step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from jaxtyping import Float, Int

from shardgraph.common.arithmetic import ceil_div


@dataclass(frozen=True)
class Sampler:
    """Shuffles graphs as a pure function of the seed and the step, so a resumed run or another mesh gets the same."""

    graph_count: int
    """The number of training graphs."""
    batch_size: int
    """The maximum number of graphs in a step."""
    seed: int
    """The seed of every epoch's permutation."""
    probabilities: Float[np.ndarray, " graphs"] | None = None
    """The probability that each graph is in an epoch. By default all are."""

    @classmethod
    def from_node_counts(
        cls, n_node: Int[np.ndarray, " graphs"], batch_size: int, seed: int, subsample_nodes: int | None
    ) -> "Sampler":
        """Returns the sampler of some training graphs.

        Args:
            n_node: The node count of each graph.
            batch_size: The maximum number of graphs in a step.
            seed: The seed of every epoch's permutation.
            subsample_nodes: If set, no graph adds more pairs to an epoch, on average, than one of this many nodes.
        """
        probabilities = np.minimum(1, (subsample_nodes / n_node) ** 2) if subsample_nodes else None
        return cls(len(n_node), batch_size, seed, probabilities)

    @cached_property
    def epoch_size(self) -> int:
        """The number of graphs in an epoch."""
        return self.graph_count if self.probabilities is None else max(1, int(self.probabilities.sum()))

    @property
    def steps_per_epoch(self) -> int:
        """The number of steps of an epoch, in which no graph is sampled twice."""
        return ceil_div(self.epoch_size, self.batch_size)

    def sample_ids(self, step: int) -> Int[np.ndarray, " batch"]:
        """Returns the indices of the graphs in a step.

        Args:
            step: The step number, starting at 1.
        """
        epoch, batch_index = divmod(step - 1, self.steps_per_epoch)
        # The remainder is distributed over the epoch: a last batch of one graph would be a full-sized update of noise.
        start = batch_index * self.epoch_size // self.steps_per_epoch
        stop = (batch_index + 1) * self.epoch_size // self.steps_per_epoch
        if self.probabilities is None:
            return _compute_permutation(self.graph_count, self.seed, epoch)[start:stop]
        order, cumulative_probabilities = self._order_graphs(epoch)
        # Systematic sampling: the points are at least 1 apart, so each graph covers at most one.
        points = (np.arange(start, stop) + 0.5) * cumulative_probabilities[-1] / self.epoch_size
        return order[cumulative_probabilities.searchsorted(points)]

    @cached_property
    def _order_graphs(self) -> Callable[[int], tuple[np.ndarray, np.ndarray]]:
        """Maps an epoch to its permutation, and the cumulative `probabilities` in that order."""
        graph_count, seed, probabilities = self.graph_count, self.seed, np.asarray(self.probabilities)

        @lru_cache(maxsize=2)
        def order_graphs(epoch: int) -> tuple[np.ndarray, np.ndarray]:
            order = _compute_permutation(graph_count, seed, epoch)
            return order, probabilities[order].cumsum()

        return order_graphs


@lru_cache(maxsize=2)
def _compute_permutation(graph_count: int, seed: int, epoch: int) -> Int[np.ndarray, " graphs"]:
    # NumPy guarantees that the streams of RandomState never change, and gives no such guarantee for Generator.
    return np.random.RandomState([seed, epoch]).permutation(graph_count)
