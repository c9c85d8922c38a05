"""What a run on subgraphs stores, so that it can cut any graph and compute the same inputs for it."""

import base64
import io
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from jaxtyping import Float


@dataclass(frozen=True)
class SubgraphSpec:
    """The size of the subgraphs, and the fitted transform of their inputs. The field names are keys of `run.json`."""

    node_count: int
    """The maximum number of nodes in a subgraph."""
    is_around_pairs: bool
    """Whether each pair has its own subgraph. Otherwise the subgraphs are the parts of a partition, with halos."""
    propagates_features: bool
    """Whether the inputs include features that are propagated over the whole graph."""
    is_projected: bool
    """Whether the projection reduces the features to their principal components. Otherwise it is the identity."""
    retained_columns: list[int]
    """The numerical node features that are inputs as they are."""
    encoded_projection: str = field(repr=False)
    """`projection`, as a .npy file in Base64."""
    projection_mean: list[float] = field(default_factory=list, repr=False)
    """The mean of the projected features."""
    quantiles: dict[str, list[list[float]]] = field(default_factory=dict, repr=False)
    """By block of the context, the quantiles of each column, if the block is mapped to normal scores."""
    feature_count: int = 0
    """The number of numerical inputs of a node that derive from features."""
    structural_count: int = 0
    """The number of numerical inputs that follow those, and describe the node's position in the graph."""

    @cached_property
    def projection(self) -> Float[np.ndarray, "columns components"]:
        """Maps a node's one-hot categories and numerical features to the values that are propagated."""
        return np.load(io.BytesIO(base64.b64decode(self.encoded_projection))).astype(np.float32)


def encode_projection(projection: Float[np.ndarray, "columns components"]) -> str:
    """Returns the `SubgraphSpec.encoded_projection` of `projection`, which is rounded to float16."""
    buffer = io.BytesIO()
    np.save(buffer, projection.astype(np.float16))
    return base64.b64encode(buffer.getvalue()).decode()
