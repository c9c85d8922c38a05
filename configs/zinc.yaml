# ZINC-12k on one H100, from a directory of train, val and test JSON Lines files.
#   shardgraph train zinc --data.path=DIRECTORY
# Time and score: not yet run. It is sized for 10 minutes at an estimated 5 ms per step, and under 500,000 parameters.
model:
  layers: 7
  node_width: 64
  pair_width: 32
train:
  epochs: 1000
  batch_size: 128
  loss: mae
  precision: bfloat16
optim:
  weight_decay: 0.05
run:
  dir: runs/zinc
