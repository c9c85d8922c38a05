"""Arranges a run's embeddings as the arrays of an .npz file."""

from collections.abc import Mapping

import numpy as np

from shardgraph.graphs.prediction_inputs import OMITTED, PredictionInputs

LEVELS = ("graph", "node", "pair")


def make_embedding_arrays(inputs: PredictionInputs, embeddings: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns `embeddings`, which are keyed by level, and `n_node`, aligned with the records of `inputs`.

    An invalid record has a graph embedding of NaN, and no nodes.
    """
    is_valid = np.array([error is None for error in inputs.errors if error != OMITTED], bool)
    n_node = np.zeros(len(is_valid), np.int64)
    n_node[is_valid] = inputs.graphs.n_node
    arrays = {"n_node": n_node, **embeddings}
    if "graph" in arrays:
        arrays["graph"] = np.full((len(is_valid), embeddings["graph"].shape[1]), np.nan, np.float32)
        arrays["graph"][is_valid] = embeddings["graph"]
    return arrays
