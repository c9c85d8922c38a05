"""Examples of Shardgraph's extension points."""

from shardgraph_examples.gps import GPSBlock
from shardgraph_examples.laplacian import LaplacianEncoding
from shardgraph_examples.quantile import QuantileRegression
from shardgraph_examples.triangular import TriangularAttentionBlock

__all__ = ["GPSBlock", "LaplacianEncoding", "QuantileRegression", "TriangularAttentionBlock"]
