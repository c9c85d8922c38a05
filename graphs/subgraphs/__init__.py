"""Cuts large graphs into small ones, so that node and pair tasks take time and memory linear in the graph's size."""

from shardgraph.graphs.subgraphs.cutting import CutGraphs, GraphCutter
from shardgraph.graphs.subgraphs.link_sampling import SubgraphLinkSampler
from shardgraph.graphs.subgraphs.sparse_graph import CORE_DIVISOR

__all__ = ["CORE_DIVISOR", "CutGraphs", "GraphCutter", "SubgraphLinkSampler"]
