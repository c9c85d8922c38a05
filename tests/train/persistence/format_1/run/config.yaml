data:
  path: graphs.jsonl
  targets:
  - y
  features: []
  categorical: []
  smiles_column: null
  split: given
  split_column: split
  split_fractions:
  - 0.8
  - 0.1
  - 0.1
  split_seed: 0
  task: regression
  level: graph
  directed: true
  max_rejected: 0.2
model:
  layers: 2
  node_width: 4
  pair_width: 2
  heads: 2
  dropout: 0.0
  random_walk_steps: 12
  shortest_path_hops: 8
  attention: xla
  interpret: false
  remat: blocks
  chunk_pairs: null
train:
  steps: 2
  epochs: null
  batch_size: 4
  microbatch_size: null
  precision: float32
  loss: mse
  metric: rmse
  class_weights: null
  validate_every: null
optim:
  name: muon
  lr: 0.005
  warmup: 0.05
  decay: linear
  weight_decay: 0.01
  clip: 1.0
  average: 0.5
mesh:
  data: 1
  pair: 1
  schedule: ring
  memory_gib: null
  cpu_devices: null
  platform: null
checkpoint:
  every: null
log:
  every: 1
  wandb: false
  wandb_project: shardgraph
  profile: []
run:
  dir: run
  seed: 0
  stall_seconds: null
