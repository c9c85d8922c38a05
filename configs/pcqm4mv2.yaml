# PCQM4Mv2, from OGB's directory, with split_dict.pt converted to splits.npz (docs/splits.md).
#   shardgraph launch tpu-vm pcqm4mv2 --data.path=gs://BUCKET/pcqm4m-v2 --run.dir=gs://BUCKET/RUN ...
#   shardgraph predict RUN pcqm4m-v2 --split=test-dev --output=test-dev.csv
# Time and score: not yet run, and the hyperparameters are not tuned. It is sized for a v5e-16.
data:
  targets: [homolumogap]
  split: given
model:
  layers: 12
  node_width: 384
  pair_width: 64
  heads: 12
  dropout: 0.05
train:
  epochs: 100
  batch_size: 1024
  precision: bfloat16
  loss: mae
optim:
  lr: 0.002
run:
  dir: runs/pcqm4mv2
