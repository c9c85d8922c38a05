"""The model's config."""

from dataclasses import dataclass, field, replace
from typing import Literal

from shardgraph.common.class_spec import ClassSpec
from shardgraph.common.config_traits import RUNTIME_TRAITS, Trait, declare_traits
from shardgraph.common.errors import InputError
from shardgraph.common.validation import require_at_least

Remat = Literal["auto", "none", "pairs", "blocks"]
BACKEND_KEYS = ("attention", "chains")
"""The config keys that name a backend."""
_SUBLAYER_KEYS = ("nodes_to_pairs", "pair_feed_forward", "pairs_to_nodes", "node_feed_forward")
_MAX_CUTOFF = 50
LISTED_ORDER_KEYS = ("stems", "end_distances", "convolutions", "pair_convolution")
"""The config keys that need the nodes to be listed in their order."""
_SEQUENCE_KEYS = ("relative_positions", "rotary", "window", *LISTED_ORDER_KEYS)


@dataclass(frozen=True)
class ModelConfig:
    """The graph transformer."""

    architecture: Literal["transformer", "potential"] = field(
        default="transformer", kw_only=True, metadata=declare_traits(Trait.FIXED_IN_FINETUNING)
    )
    """The built-in block. That of potential has angles instead of attention, and sees only pairs within model.cutoff.
    Atomic structures with forces get it by default."""
    layers: int = field(default=4, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Blocks, each of which updates the pairs and then the nodes."""
    node_width: int = field(default=64, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Channels of a node's state."""
    pair_width: int = field(default=16, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Channels of a pair's state. Time and memory depend on this the most."""
    heads: int = field(default=4, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Attention heads. Must divide node_width."""
    kv_heads: int | None = field(default=None, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Heads of keys and values, each shared by a group of the heads. Must divide them. By default as many."""
    dropout: float = 0.0
    """Fraction of each block's updates that is dropped in training."""
    input_dropout: float = 0.0
    """Fraction of the numerical node features that is dropped in training. A node task with many features for its
    labels gets up to 0.9 by default."""
    attend_to: Literal["all", "neighbors"] = field(default="all", metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """The nodes that a node attends to. A node task on subgraphs has neighbors by default."""
    random_walk_steps: int = field(default=12, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Encode the probability of a walk between two nodes in 1 to this many steps (RRWP). 0 turns it off."""
    shortest_path_hops: int = field(default=8, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Encode the distance between nodes up to this many hops. 0 turns it off."""
    distance_basis: int | None = field(default=None, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Channels that encode the distance between two nodes' coordinates. By default 16 if there are any, and 32 for
    atomic structures."""
    cutoff: float | None = field(default=None, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """For atomic structures, the distance in Å up to which pairs and their periodic images are encoded. By default
    6."""
    relative_positions: int | None = field(default=None, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Channels that encode the offset between two nodes in their order: an even number. By default 16 if ordered."""
    rotary: float | None = field(default=None, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Fraction of each head that rotary embeddings rotate. By default half, if there is an order."""
    window: float | None = field(default=None, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Nodes attend only to those at most this many positions away in the order. The pairs still reach further."""
    stems: int = field(default=0, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Channels that encode whether two bases can pair, and in how long a helix. By default 8 for base pairs."""
    end_distances: int = field(default=0, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Encode each letter's distance from both ends of its sequence at this many wavelengths. 0 turns it off."""
    convolutions: int = field(default=0, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Convolutions over neighboring letters at the start of each block. By default 1 for sequences."""
    pair_convolution: bool = field(default=False, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Whether a block adds to each pair its neighbors in the map, such as (i + 1, j - 1). By default it does for lists
    of pairs."""
    product_rank: int = field(default=0, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """A block adds to each pair channel a dot product of this many projections of both nodes. 0 turns it off. By
    default 8 for lists of pairs."""
    attention: str = field(default="auto", metadata=declare_traits(*RUNTIME_TRAITS, Trait.PLANNED))
    """The attention backend: auto, xla, pallas_tpu or pallas_gpu."""
    chains: str = field(default="auto", metadata=declare_traits(*RUNTIME_TRAITS, Trait.PLANNED))
    """The backend of the pair layers: auto, xla, numba (CPU), pallas_tpu or pallas_gpu."""
    interpret: bool = field(default=False, metadata=declare_traits(*RUNTIME_TRAITS, Trait.PLANNED))
    """Run a Pallas backend in its interpreter, which is slow but needs no accelerator."""
    remat: Remat | bool = field(
        default="auto", metadata=declare_traits(Trait.MUTABLE_ON_RESUME, Trait.RESET_ON_LOAD, Trait.PLANNED)
    )
    """What the backward pass recomputes to save memory: none (or false), the pair layers, or entire blocks
    (or true). Fused backends always recompute the pair layers. auto takes the fastest that fits."""
    chunk_pairs: int | None = field(default=None, metadata=declare_traits(*RUNTIME_TRAITS))
    """About how many pairs XLA processes at once on a device. Fused backends need no chunks. By default it suits the
    device."""
    nodes_to_pairs: bool = field(default=True, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Whether a block adds projections of both nodes to each pair."""
    pair_update: Literal["multiplicative", "none"] = field(
        default="multiplicative", metadata=declare_traits(Trait.FIXED_IN_FINETUNING)
    )
    """How pairs exchange information: multiplicative (the 2-FWL update) or none."""
    pair_feed_forward: bool = field(default=True, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Whether a block has a feed-forward layer on the pairs."""
    pairs_to_nodes: bool = field(default=True, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Whether a block has attention, and the sums over a node's pairs. Without them the nodes never read the pairs."""
    node_feed_forward: bool = field(default=True, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Whether a block has a feed-forward layer on the nodes."""
    block: ClassSpec | None = field(default=None, metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Your own block, as class_path and init_args. By default the built-in one."""
    encodings: tuple[ClassSpec, ...] = field(default=(), metadata=declare_traits(Trait.FIXED_IN_FINETUNING))
    """Your own encodings, each as class_path and init_args. Their channels follow those of the built-in ones."""
    head: ClassSpec | None = None
    """Your own prediction head, as class_path and init_args. By default the built-in one."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "encodings", tuple(self.encodings))
        if self.pair_update not in ("multiplicative", "none"):
            raise InputError(f"model.pair_update must be multiplicative or none; got {self.pair_update!r}.")
        if self.architecture not in ("transformer", "potential"):
            raise InputError(f"model.architecture must be transformer or potential; got {self.architecture!r}.")
        if isinstance(self.remat, bool):
            object.__setattr__(self, "remat", "blocks" if self.remat else "none")
        require_at_least(
            self, "model", 1, "layers", "node_width", "pair_width", "heads", "kv_heads", "chunk_pairs", "distance_basis"
        )
        if self.cutoff is not None and not 0 < self.cutoff <= _MAX_CUTOFF:
            raise InputError(f"model.cutoff must be above 0 and at most {_MAX_CUTOFF} Å, not {self.cutoff}.")
        require_at_least(self, "model", 0, "random_walk_steps", "shortest_path_hops", "product_rank", *_SEQUENCE_KEYS)
        if self.node_width % self.heads:
            raise InputError(f"model.heads ({self.heads}) must divide model.node_width ({self.node_width}).")
        if self.heads % self.kv_head_count:
            raise InputError(f"model.kv_heads ({self.kv_heads}) must divide model.heads ({self.heads}).")
        if (self.relative_positions or 0) % 2:
            raise InputError(
                f"model.relative_positions must be even, half for each way, not {self.relative_positions}."
            )
        if self.rotary and not (self.rotary <= 1 and self.rotary_channels):
            raise InputError(
                f"model.rotary is {self.rotary}, but must be a fraction of a head's {self.head_size} channels, "
                "of which it rotates at least two."
            )
        for name, rate in {"dropout": self.dropout, "input_dropout": self.input_dropout}.items():
            if not 0 <= rate < 1:
                raise InputError(f"model.{name} must be at least 0 and below 1, not {rate}.")

    @property
    def has_pair_update(self) -> bool:
        """Whether the built-in block has the 2-FWL update."""
        return self.pair_update == "multiplicative"

    @property
    def is_potential(self) -> bool:
        """Whether the blocks are those of `architecture=potential`, which `block` would replace."""
        return self.architecture == "potential" and not self.block

    @property
    def is_ablated(self) -> bool:
        """Whether a sublayer of the built-in block is off."""
        return not (self.has_pair_update and all(getattr(self, key) for key in _SUBLAYER_KEYS))

    @property
    def has_sequence_layers(self) -> bool:
        """Whether the built-in block starts with convolutions or with a product of the nodes."""
        return bool(self.convolutions or self.pair_convolution or self.product_rank)

    @property
    def has_custom_classes(self) -> bool:
        """Whether the config names a block, an encoding or a head."""
        return bool(self.block or self.encodings or self.head)

    @property
    def head_size(self) -> int:
        return self.node_width // self.heads

    @property
    def kv_head_count(self) -> int:
        return self.kv_heads or self.heads

    @property
    def rotary_channels(self) -> int:
        return 2 * int((self.rotary or 0) * self.head_size / 2)

    def replace_backend_with_xla(self, backend_key: str) -> "ModelConfig":
        """Returns a copy in which `backend_key`, one of `BACKEND_KEYS`, is "xla"."""
        return replace(self, **{backend_key: "xla"})  # type: ignore[arg-type]

    def adapt_to_data(self, dimensions: int, ordered: bool) -> "ModelConfig":
        """Returns a copy with the encodings that the data's coordinates and order allow."""
        if self.distance_basis and not dimensions:
            raise InputError("model.distance_basis is set, but the data has no coordinates. See data.coordinates.")
        config = replace(self, distance_basis=self.distance_basis or 16) if dimensions else self
        if ordered:
            channels = 16 if self.relative_positions is None else self.relative_positions
            default_rotary = 0.5 if self.head_size >= 4 else 0.0
            rotary = default_rotary if self.rotary is None else self.rotary
            return replace(config, relative_positions=channels, rotary=rotary)
        invalid_keys = [key for key in _SEQUENCE_KEYS if getattr(self, key) or (key, self.window) == ("window", 0)]
        if invalid_keys:
            raise InputError(f"model.{invalid_keys[0]} is set, but the nodes have no order. See data.order.")
        return config
