# The data of quickstart, with heat kernels of the Laplacian in place of random walks.
#   pip install ./examples/extensions
#   shardgraph train examples/extensions/configs/laplacian.yaml
data:
  path: example:chembl2321810
model:
  layers: 3
  node_width: 48
  pair_width: 8
  random_walk_steps: 0
  encodings:
    - {class_path: shardgraph_examples.LaplacianEncoding, init_args: {times: [0.5, 1, 2, 4]}}
train:
  epochs: 12
run:
  dir: runs/laplacian
