# Counts the triangles and 3-stars of Chen et al.'s random graphs, without structural encodings.
#   python benchmarks/results.py DATA substructures
# Time: about a minute and a half on 2 fast cores. Score: test MAE of about 0.003 standard deviations.
data:
  targets: [triangle, star]
  task: regression
model:
  layers: 2
  node_width: 32
  random_walk_steps: 0
  shortest_path_hops: 0
train:
  epochs: 100
  loss: mae
optim:
  average: 0  # No EMA of the parameters: the labels have no noise.
run:
  dir: runs/substructures
