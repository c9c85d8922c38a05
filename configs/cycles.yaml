# Counts the 4-, 5- and 6-cycles through each node of generated graphs, without structural encodings.
#   shardgraph train cycles
# Time: about 4 minutes on 2 fast cores. Score: test MAE of 0.004 to 0.008 standard deviations.
data:
  path: example:cycles-10000
  targets: [cycles_4, cycles_5, cycles_6]
  task: regression
model:
  layers: 4
  node_width: 32
  pair_width: 24
  random_walk_steps: 0
  shortest_path_hops: 0
train:
  epochs: 25
  loss: mae
run:
  dir: runs/cycles
