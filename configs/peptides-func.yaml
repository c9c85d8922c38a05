# Peptides-func, from the Long Range Graph Benchmark's table and the indices of its splits (docs/results.md).
#   shardgraph train peptides-func --data.path=DIRECTORY
# Time: 23 CPU-minutes on one core. Score: test average precision of 0.669.
# The head adds a perceptron on substructure counts to the transformer's outputs.
data:
  targets: [labels]
  split: given
model:
  layers: 1
  node_width: 32
  pair_width: 4
  heads: 2
  dropout: 0.1
  random_walk_steps: 0
  shortest_path_hops: 0
  head:
    class_path: shardgraph.models.FingerprintHead
    init_args: {radius: 5, dropout: 0.2}
train:
  epochs: 8
  metric: average_precision
optim:
  lr: 0.003
run:
  dir: runs/peptides-func
