# The data of quickstart, with triangular attention in place of the 2-FWL update.
#   pip install ./examples/extensions
#   shardgraph train examples/extensions/configs/triangular.yaml
data:
  path: example:chembl2321810
model:
  layers: 3
  node_width: 48
  pair_width: 8
  block: {class_path: shardgraph_examples.TriangularAttentionBlock, init_args: {heads: 2}}
train:
  epochs: 12
run:
  dir: runs/triangular
