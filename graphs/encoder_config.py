"""Options of a text or audio encoder. `shardgraph.encoders` computes the embeddings, and is passed in as `embed`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    import numpy as np

POOLING_MODES = ("mean", "first", "last")
LONG_TEXT_MODES = ("split", "cut", "error")
PRECISIONS = ("float32", "bfloat16")


@dataclass(frozen=True)
class EncoderConfig:
    """Selects a pretrained encoder and its options. The field names are keys of `run.json`.

    Args:
        kind: The modality: "text" or "audio".
        model: A directory, or a repository on the Hugging Face Hub with an optional `@revision`.
        pool: "mean", "first" or "last", or None for one vector per token.
        layer: The index of the layer whose hidden states are pooled, or "all".
        normalise: Whether each pooled vector is scaled to unit length.
        max_tokens: The maximum length of a segment of text. None selects the model's limit.
        long_text: What happens to a longer text: "split", "cut" or "error".
        precision: The compute dtype: "float32" or "bfloat16".
        version: Identifies the model's files, once they are resolved. A run accepts no other version.
    """

    kind: str
    model: str
    pool: str | None
    layer: int | Literal["all"]
    normalise: bool
    max_tokens: int | None
    long_text: str
    precision: str
    version: str | None = None


class ColumnEmbeddings(NamedTuple):
    """The embeddings of the cells of one column."""

    values: "np.ndarray"
    """One row per cell. The row of a missing or invalid cell is NaN."""
    encoder_config: EncoderConfig
    """The requested config, with `version` set."""
    digest: str
    """A hash of the encoder and the cells' content. Unlike the last digits of `values`, it is equal on every host."""


type EmbedFunction = Callable[[EncoderConfig, Sequence[str | None], Callable[[int, str], None]], ColumnEmbeddings]
"""Takes a config, the texts or audio paths, and a callback that receives the row and the error of each invalid cell."""
