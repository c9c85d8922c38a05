"""Writes the parameters, graphs, batches and expected outputs with which the PyTorch baseline repeats a config."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from flax import traverse_util

from shardgraph.graphs.batching import Sampler, pad_graphs
from shardgraph.train import read_config
from shardgraph.train.training.setup import TrainingSetup

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("directory", type=Path)
parser.add_argument("--batches", type=int, required=True, help="number of batches to time")
parser.add_argument("--after", type=int, default=0, help="the step that the batches follow")
parser.add_argument("--predict", action="store_true", help="time predictions for all graphs, not training steps")
options, overrides = parser.parse_known_args()

setup = TrainingSetup.from_config(read_config(None, ["--data.subgraph_nodes=0", *overrides]))
config = setup.config
graphs = setup.dataset.all_graphs if options.predict else setup.training_graphs
sizes = graphs.n_node.astype(np.int64)
batch_size = min(config.train.batch_size, len(graphs))
sampler = Sampler(len(graphs), batch_size, config.run.seed)
orders = {"random": [sampler.sample_ids(options.after + step + 1) for step in range(options.batches)]}
if len(graphs) > 1:
    sorted_batches = np.array_split(np.argsort(sizes, kind="stable"), sampler.steps_per_epoch)
    quantiles = ((np.arange(options.batches) + 0.5) * len(sorted_batches) / options.batches).astype(int)
    # A few sorted batches would miss the largest graphs, which take much of the time of a pass over all of them.
    orders["sorted"] = sorted_batches if options.predict else [sorted_batches[index] for index in quantiles]

model = setup.create_model(replace(config, model=replace(config.model, attention="xla", chains="xla")))
params = jax.jit(model.create_params)(0)
checked_ids = orders["random"][0][:2]
outputs = jax.jit(lambda params, batch: model.bind_params(params)(batch))(params, pad_graphs(graphs, checked_ids))
arrays = graphs.packed.take(graphs.ids)
np.savez(
    options.directory / "arrays.npz",
    **traverse_util.flatten_dict(params, sep="/"),
    **arrays,
    edge_index=np.stack([arrays["senders"], arrays["receivers"]]),
    outputs=outputs[0] if graphs.level == "node" else outputs,
)

# The minimum work: no padding or recomputation, and each of z, a, b and the product written and read.
node_width, pair_width = config.model.node_width, config.model.pair_width
pair_multiply_adds = pair_width * (12 * pair_width + config.model.heads + sizes) + 2 * node_width
multiply_adds = sizes**2 * pair_multiply_adds + sizes * 11 * node_width**2
pass_count = config.model.layers * (len(graphs) if options.predict else 3 * batch_size)
pair_bytes = (sizes**2).mean() * pair_width * jax.numpy.dtype(config.train.precision).itemsize
case = {
    "device": "cuda" if jax.default_backend() == "gpu" else "cpu",
    "precision": config.train.precision,
    "level": graphs.level,
    "typical_nodes": model.signature.typical_nodes,
    "walk_steps": config.model.random_walk_steps,
    "hops": config.model.shortest_path_hops,
    "training": not options.predict,
    "checked_ids": checked_ids.tolist(),
    "orders": {name: [ids.tolist() for ids in batches] for name, batches in orders.items()},
    "batch_size": batch_size,
    "batches_per_epoch": sampler.steps_per_epoch,
    "workload": [2.0 * pass_count * multiply_adds.mean(), 9.0 * pass_count * pair_bytes],
}
(options.directory / "case.json").write_text(json.dumps(case))
