# ZINC-12k, from a directory of train, val and test JSON Lines files: see docs/results.md.
#   shardgraph train zinc-cpu --data.path=DIRECTORY
# Time: 1 h 46 min on one Zen 3 core. Score: test MAE of 0.057, with a reassembled training split.
model:
  layers: 6
  node_width: 64
  pair_width: 16
  random_walk_steps: 20
train:
  epochs: 130
  loss: mae
optim:
  weight_decay: 0.06
run:
  dir: runs/zinc-cpu
