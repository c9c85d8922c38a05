# ZINC-12k, from a directory of train, val and test JSON Lines files: see docs/results.md.
#   shardgraph train zinc-quick --data.path=DIRECTORY
# Time: about 9 minutes on 2 Zen 3 cores. Score: test MAE of 0.083, with a reassembled training split.
model:
  layers: 4
  node_width: 48
  pair_width: 16
  random_walk_steps: 20
train:
  epochs: 24
  loss: mae
run:
  dir: runs/zinc-quick
