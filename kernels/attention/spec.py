"""What the choice of an attention backend depends on, and the inputs on which a kernel is verified."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from shardgraph.kernels.verification import Sample

_MAX_BENCHMARK_LOGITS = 2**26


@dataclass(frozen=True)
class AttentionSpec:
    """The sizes and type of one device's attention call."""

    heads: int
    kv_heads: int
    head_size: int
    dtype: np.dtype
    queries: int
    keys: int
    batch: int = 1

    def __post_init__(self) -> None:
        if self.kv_heads < 1 or self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if self.head_size < 1:
            raise ValueError(f"the head size must be at least 1; got {self.head_size}")


def make_benchmark_spec(spec: AttentionSpec) -> AttentionSpec:
    """Returns `spec` with fewer queries if its bias is so large that timing it would exhaust the host's memory."""
    max_queries = max(128, _MAX_BENCHMARK_LOGITS // max(1, spec.batch * spec.heads * spec.keys))
    return replace(spec, queries=min(spec.queries, max_queries))


def make_samples(spec: AttentionSpec) -> Iterator[Sample]:
    """Yields graphs with NaN in their masked keys and -inf in their bias. The second, if any, has no valid key."""
    rng = np.random.default_rng(0)
    batch = spec.batch
    q = rng.normal(size=(batch, spec.heads, spec.queries, spec.head_size))
    k, v = rng.normal(size=(2, batch, spec.kv_heads, spec.keys, spec.head_size))
    bias = rng.normal(size=(batch, spec.heads, spec.queries, spec.keys))
    bias[:, :, 1::7, ::3] = -np.inf

    key_mask = np.zeros((batch, spec.keys), bool)
    key_mask[np.arange(batch) != 1] = np.arange(spec.keys) % 5 != 4
    k, v = (np.where(key_mask[:, None, :, None], x, np.nan) for x in (k, v))
    bias = np.where(key_mask[:, None, None, :], bias, np.nan)

    q, k, v = (x.astype(spec.dtype) for x in (q, k, v))
    # A float32 bias beside narrower q, k and v compiles to another kernel.
    for bias_dtype in dict.fromkeys([spec.dtype, np.dtype(np.float32)]):
        yield Sample({"q": q, "k": k, "v": v, "bias": bias.astype(bias_dtype)}, {"key_mask": key_mask})
