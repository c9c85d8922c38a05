# Energies and forces, from a directory of train and test extended XYZ files: see docs/forces.md.
#   shardgraph train forces --data.path=DIRECTORY
# Time: about 20 minutes on one core for 3BPA. Score: test force RMSE of 18.1 meV/Å at 300 K.
data:
  targets: [energy, forces]
  val_fraction: 0.05
model:
  architecture: potential
  layers: 3
  cutoff: 5.0
  distance_basis: 8
train:
  epochs: 200
  batch_size: 2
optim:
  lr: 0.01
  decay: linear
  warmup: 0.02
  average: 0.99
log:
  every: 100
run:
  dir: runs/forces
