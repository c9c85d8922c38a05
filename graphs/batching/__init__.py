"""Sampling, bucketing and padding, which turn a set of graphs into the arrays of each step."""

from shardgraph.graphs.batching.buckets import BucketCosts, Buckets, CompiledBucketHistory, Shape
from shardgraph.graphs.batching.padding import Batch, pad_graphs
from shardgraph.graphs.batching.prefetch import prefetch
from shardgraph.graphs.batching.sampling import Sampler

__all__ = ["Batch", "BucketCosts", "Buckets", "CompiledBucketHistory", "Sampler", "Shape", "pad_graphs", "prefetch"]
