# Base pairs of RNA, from a table with the columns sequence, base_pairs (1-based) and split: see docs/sequences.md.
#   shardgraph train rna --data.path=FILE
# Time: 41 CPU-minutes on one core for bpRNA. Score: mean F1 a sequence of 0.655 on TS0, and 0.448 on new families.
data:
  sequence_column: sequence
  alphabet: nucleotide
  targets: [base_pairs]
  task: pairs
  extra_splits: [new]
model:
  layers: 3
  node_width: 64
  pair_width: 8
  end_distances: 8
  convolutions: 2
  pair_feed_forward: false
train:
  epochs: 7
  batch_size: 16
  subsample_nodes: 112
  validate_every: 1300
optim:
  lr: 0.01
run:
  dir: runs/rna
