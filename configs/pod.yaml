# Counts the triangles at each node of one generated graph of 32,768 nodes.
#   shardgraph plan pod --target=v5e-256
#   shardgraph train pod
# Time and score: not yet run. The step has been compiled for 256 H100s and lowered for a v5e-256: see docs/scaling.md.
data:
  path: example:triangles-32768
  task: regression
  subgraph_nodes: 0
model:
  layers: 8
  node_width: 256
  pair_width: 64
  heads: 8
  remat: blocks  # Fits the 16 GiB of a v5e. With more memory, auto is faster.
train:
  steps: 1000
  batch_size: 1
  precision: bfloat16
log:
  every: 1
run:
  dir: runs/pod
