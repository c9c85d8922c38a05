"""The content of run.json."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from shardgraph.graphs import Schema
from shardgraph.models import Signature
from shardgraph.models.signature import HeadSignature


@dataclass(frozen=True)
class RunMetadata:
    """What a run derives from its data before step 1. With the config and the parameters, it suffices to predict."""

    schema: Schema
    signature: Signature
    statistics: dict[str, Any]
    """Statistics of the training labels, such as their mean."""
    fingerprint: str
    """A hash of the data, which detects a change before a resume or an evaluation."""

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Returns the metadata in `stored`, the parsed run.json. Keys that an older format lacks take defaults."""
        extra_heads = tuple(HeadSignature(*head) for head in stored["signature"].get("extra_heads", ()))
        return cls(
            schema=Schema.from_dict(stored["schema"]),
            signature=Signature(**stored["signature"] | {"extra_heads": extra_heads}),
            statistics=stored["statistics"],
            fingerprint=stored["fingerprint"],
        )

    def to_dict(self) -> dict[str, Any]:
        """Returns the keys of run.json, except the format."""
        return {
            "schema": self.schema.to_dict(),
            "signature": asdict(self.signature),
            "statistics": self.statistics,
            "fingerprint": self.fingerprint,
        }
