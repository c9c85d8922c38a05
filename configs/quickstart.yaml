# Regression on 1,017 ChEMBL activities that ship with RDKit.
#   shardgraph train quickstart
# Time: under a minute on 2 cores. Score: test MAE of about 0.4. Predicting the mean gives 0.96.
data:
  path: example:chembl2321810
model:
  layers: 3
  node_width: 48
  pair_width: 8
train:
  epochs: 12
optim:
  average: 0
run:
  dir: runs/quickstart
