# Classifies the formulas of EXP as satisfiable or not. 1-WL cannot separate the two formulas of a pair.
#   python benchmarks/results.py DATA exp
# Time: under a minute on 2 fast cores. Score: 100% test accuracy.
model:
  layers: 4
  node_width: 32
  pair_width: 16
train:
  epochs: 10
  batch_size: 16
optim:
  average: 0  # No EMA of the parameters: the labels have no noise.
run:
  dir: runs/exp
