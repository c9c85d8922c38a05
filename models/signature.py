"""The properties of a dataset that determine the shapes of a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardgraph.graphs import Dataset


class HeadSignature(NamedTuple):
    """The fields of `Signature` that differ between the heads of a model."""

    outputs: int
    level: str
    symmetric: bool = False
    energy_output: int | None = None
    force_output: int | None = None


@dataclass(frozen=True)
class Signature:
    """The sizes of a model's inputs and outputs."""

    outputs: int
    """Number of outputs for each graph, node or pair."""
    level: str = "graph"
    """What the model predicts for: "graph", "node" or "pair"."""
    node_vocabulary: int = 0
    """Number of distinct categories over all categorical node features."""
    node_numbers: int = 0
    """Number of numerical node features."""
    edge_vocabulary: int = 0
    """Number of distinct categories over all categorical edge features."""
    edge_numbers: int = 0
    """Number of numerical edge features."""
    typical_nodes: float = 1.0
    """Sums over a graph's nodes are divided by this, to keep them near 1."""
    dimensions: int = 0
    """Number of coordinates of each node."""
    directed: bool = False
    """Whether a node also embeds its incoming edges."""
    symmetric: bool = False
    """Whether a pair and its reverse get one output."""
    ordered: bool = False
    """Whether the nodes have positions in an order."""
    pair_vocabulary: int = 0
    """Number of distinct categories over all categorical pair features."""
    pair_numbers: int = 0
    """Number of numerical pair features."""
    structural_numbers: int = 0
    """Number of the last numerical node features that locate a subgraph's node in its graph. They get no dropout."""
    extra_heads: tuple[HeadSignature, ...] = ()
    """If the targets differ in task or level, the head of each target group after the first."""
    energy_output: int | None = None
    """The index of the graph output that is an energy: a sum over the nodes."""
    force_output: int | None = None
    """The index of the first of the `dimensions` node outputs that are the negative gradient of the energy."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "extra_heads", tuple(HeadSignature(*head) for head in self.extra_heads))

    @property
    def heads(self) -> tuple["Signature", ...]:
        """For each target group, the signature of a model that has only its head."""
        first_head = replace(self, extra_heads=())
        return (first_head, *(replace(first_head, **head._asdict()) for head in self.extra_heads))

    @property
    def has_forces(self) -> bool:
        """Whether a head's outputs include the negative gradient of the energy."""
        return any(head.force_output is not None for head in self.heads)

    def replace_head(self, index: int, **changes: int) -> "Signature":
        """Returns a copy in which one head has other values.

        Args:
            index: The index in `heads`.
            **changes: Values of `outputs`, `energy_output` or `force_output`.
        """
        first_head, *extra_heads = (
            HeadSignature(*(getattr(head, name) for name in HeadSignature._fields))._replace(
                **(changes if head_index == index else {})  # type: ignore[arg-type]
            )
            for head_index, head in enumerate(self.heads)
        )
        return replace(self, **first_head._asdict(), extra_heads=tuple(extra_heads))

    @property
    def lists_partners(self) -> bool:
        """Whether a node's output is its row of a symmetric matrix of logits, as for `data.task=pairs`."""
        return self.level == "node" and self.symmetric

    @property
    def module_signature(self) -> "Signature":
        """The signature that the head is built for: that of one logit for each pair, if it `lists_partners`."""
        return replace(self, level="pair", outputs=1) if self.lists_partners else self

    @classmethod
    def of(cls, dataset: Dataset, output_counts: Sequence[int] | None = None) -> "Signature":
        """Returns the signature of a model for `dataset`.

        Args:
            dataset: The result of `load_dataset`.
            output_counts: The number of outputs of each target group. By default it has one for each target, or for
                each class of each target in a multiclass task.
        """
        schema = dataset.schema
        output_counts = output_counts or [
            len(group.targets) * (max(map(len, group.classes)) if group.task == "multiclass" else 1)
            for group in schema.groups
        ]
        first_head, *extra_heads = (
            HeadSignature(output_count, group.level, group.symmetric)
            for output_count, group in zip(output_counts, schema.groups, strict=True)
        )
        spec = schema.subgraphs
        return cls(
            **first_head._asdict(),
            node_vocabulary=schema.node_vocabulary_size,
            node_numbers=spec.feature_count + spec.structural_count if spec else schema.node_numerical_feature_count,
            structural_numbers=spec.structural_count if spec else 0,
            edge_vocabulary=schema.edge_vocabulary_size,
            edge_numbers=schema.edge_numerical_feature_count,
            typical_nodes=max(1.0, float(dataset.splits["train"].n_node.mean())),
            dimensions=schema.dimensions,
            directed=schema.directed,
            ordered=bool(schema.order),
            pair_vocabulary=schema.pair_inputs.vocabulary_size,
            pair_numbers=len(schema.pair_inputs.numbers),
            extra_heads=tuple(extra_heads),
        )
