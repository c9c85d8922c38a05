# The data of quickstart, with a GraphGPS-style block.
#   pip install ./examples/extensions
#   shardgraph train examples/extensions/configs/gps.yaml
data:
  path: example:chembl2321810
model:
  layers: 3
  node_width: 48
  pair_width: 8
  block: {class_path: shardgraph_examples.GPSBlock, init_args: {expansion: 2}}
train:
  epochs: 12
run:
  dir: runs/gps
