data:
  path: graphs.jsonl
  checksum: null
  reader: null
  targets:
  - y
  features: []
  categorical: []
  numerical: []
  pair_features: null
  coordinates: []
  order: false
  text: []
  audio: []
  text_model: sentence-transformers/all-MiniLM-L6-v2
  audio_model: openai/whisper-tiny
  pool: mean
  encoder_layer: -1
  encoder_precision: float32
  normalise: false
  max_tokens: null
  long_text: split
  smiles_column: null
  descriptors: false
  split: given
  split_column: split
  group_column: null
  split_fractions:
  - 0.8
  - 0.1
  - 0.1
  split_seed: 0
  folds: null
  fold: null
  task: regression
  target_tasks: null
  positive_class: null
  missing_values: null
  level: graph
  target_levels: null
  directed: false
  hidden_edges: 0.15
  masked_fraction: 0.15
  max_rejected: 0.2
  version: 2
model:
  layers: 1
  node_width: 8
  pair_width: 2
  heads: 2
  kv_heads: null
  dropout: 0.0
  random_walk_steps: 12
  shortest_path_hops: 8
  distance_basis: null
  relative_positions: null
  rotary: null
  window: null
  attention: xla
  chains: auto
  interpret: false
  remat: pairs
  chunk_pairs: null
  nodes_to_pairs: true
  pair_update: multiplicative
  pair_feed_forward: false
  pairs_to_nodes: true
  node_feed_forward: true
  block:
    class_path: shardgraph.models.Block
    init_args: {}
  encodings: []
  head: null
train:
  steps: 2
  epochs: null
  batch_size: 4
  microbatch_size: null
  precision: float32
  loss: mse
  metric: rmse
  class_weights: null
  target_weights:
    y: 2.0
  objective:
    class_path: shardgraph.train.Regression
    init_args: {}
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
  factory: null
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
  tensorboard: false
  profile: []
run:
  dir: run
  seed: 0
  seeds: null
  stall_seconds: null
