# Peptides-struct, from the Long Range Graph Benchmark's normalized table and the indices of its splits (docs/splits.md).
#   shardgraph launch tpu-vm peptides --data.path=gs://BUCKET/peptides --run.dir=gs://BUCKET/RUN ...
# Time and score: not yet run, and the hyperparameters are not tuned. It is sized for a v5e-8.
data:
  targets: [
    Inertia_mass_a, Inertia_mass_b, Inertia_mass_c, Inertia_valence_a, Inertia_valence_b, Inertia_valence_c,
    length_a, length_b, length_c, Spherocity, Plane_best_fit,
  ]
  split: given
model:
  layers: 6
  node_width: 72
  pair_width: 24
  dropout: 0.1
  random_walk_steps: 24
  shortest_path_hops: 32
train:
  epochs: 200
  batch_size: 64
  precision: bfloat16
  loss: mae
run:
  dir: runs/peptides
