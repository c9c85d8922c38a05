data:
  path: graphs.jsonl
  checksum: null
  targets:
  - y
  features:
  - kind
  - weight
  categorical:
  - kind
  coordinates:
  - pos
  smiles_column: null
  descriptors: false
  split: given
  split_column: split
  split_fractions:
  - 0.8
  - 0.1
  - 0.1
  split_seed: 0
  folds: null
  fold: null
  task: regression
  level: graph
  directed: false
  hidden_edges: 0.15
  max_rejected: 0.2
model:
  layers: 2
  node_width: 4
  pair_width: 2
  heads: 2
  dropout: 0.1
  random_walk_steps: 12
  shortest_path_hops: 8
  distance_basis: 16
  attention: xla
  chains: xla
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
  patience: null
optim:
  name: muon
  lr: 0.01
  warmup: 0.05
  decay: none
  weight_decay: 0.01
  clip: 1.0
  average: 0.995
finetune:
  run: null
  step: best
  freeze: null
mesh:
  data: 1
  pair: 1
  schedule: ring
  memory_gib: null
  cpu_devices: null
  platform: null
checkpoint:
  every: null
  keep: 2
log:
  every: 1
  wandb: false
  wandb_project: shardgraph
  profile: []
run:
  dir: run
  seed: 0
  seeds: null
  stall_seconds: null
