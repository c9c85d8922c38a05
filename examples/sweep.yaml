# A Weights & Biases sweep. Each trial gets a subdirectory of --run.dir, and logs to the sweep.
#   wandb sweep examples/sweep.yaml
#   wandb agent SWEEP_ID
method: bayes
run_cap: 20
metric:
  name: best/rmse
  goal: minimize
parameters:
  optim.lr: {distribution: log_uniform_values, min: 0.0005, max: 0.01}
  model.dropout: {values: [0.0, 0.1]}
  model.pair_width: {values: [8, 16]}
command: [shardgraph, train, quickstart, --run.dir=runs/sweep, "${args}"]
