# Classifies circular skip link graphs (CSL), in the benchmark's 5 folds.
#   python benchmarks/results.py DATA csl
# Time: about a minute on 2 fast cores. Score: 100% test accuracy.
data:
  task: multiclass
  folds: 5
model:
  layers: 1
  node_width: 32
  pair_width: 8
train:
  steps: 300
  batch_size: 16
optim:
  average: 0  # No EMA of the parameters: the labels have no noise.
run:
  dir: runs/csl
