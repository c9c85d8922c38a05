# The variants that architectures.py compares. Each is a `model` section, which overrides that of the preset.
built-in: {}
no-pair-update: {pair_update: none}
no-nodes-to-pairs: {nodes_to_pairs: false}
no-pair-feed-forward: {pair_feed_forward: false}
no-pairs-to-nodes: {pairs_to_nodes: false}
no-node-feed-forward: {node_feed_forward: false}
gps:
  block: {class_path: shardgraph_examples.GPSBlock}
triangular:
  block: {class_path: shardgraph_examples.TriangularAttentionBlock}
