"""Node, edge and graph features."""
