# The data of quickstart, with predictions of three quantiles.
#   pip install ./examples/extensions
#   shardgraph train examples/extensions/configs/quantile.yaml
data:
  path: example:chembl2321810
model:
  layers: 3
  node_width: 48
  pair_width: 8
train:
  epochs: 12
  objective: {class_path: shardgraph_examples.QuantileRegression, init_args: {quantiles: [0.1, 0.5, 0.9]}}
run:
  dir: runs/quantile
