# An intensive property of crystals, such as an energy per atom or a band gap: see docs/structures.md.
#   shardgraph train crystals --data.path=DIRECTORY
# Every unit cell and supercell of a crystal gets the same prediction.
model:
  block: {class_path: shardgraph.models.local.LocalBlock}
  head: {class_path: shardgraph.models.local.MeanHead}
  random_walk_steps: 0
  shortest_path_hops: 0
run:
  dir: runs/crystals
