"""Presets: YAML configs that `shardgraph train NAME` finds by name."""
