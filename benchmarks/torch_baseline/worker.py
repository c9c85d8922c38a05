"""Times the PyTorch baseline on request. It needs only PyTorch and NumPy.

The first line of standard input is a directory that `baseline_case.py` wrote, and is answered once the baseline has
reproduced Shardgraph's outputs and is compiled. Each later line names a batch order, and is answered with its time.

The baseline has every advantage: its batches and encodings are precomputed, its optimizer is fused AdamW, which is
cheaper than Muon, and compilation is not timed.
"""

import argparse
import json
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from model import Baseline, Batch, encode_structure
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--compile", nargs="?", const="default", metavar="MODE", help="use torch.compile in this mode")
parser.add_argument("--cuda-graph", action="store_true", help="pad to one shape and capture the step in a CUDA graph")
parser.add_argument("--recompute", action="store_true", help="checkpoint each block")
options = parser.parse_args()
case_directory = Path(input())
arrays = dict(np.load(case_directory / "arrays.npz"))
case = json.loads((case_directory / "case.json").read_text())
device = torch.device(case["device"])
autocast = partial(
    torch.autocast, device.type, torch.bfloat16, enabled=case["precision"] == "bfloat16", cache_enabled=False
)
node_offsets, edge_offsets = (np.cumsum([0, *arrays[name]]) for name in ("n_node", "n_edge"))


def collate_graphs(ids: list[int], node_count: int = 0, edge_count: int = 0) -> Batch:
    """Pads the graphs `ids` to at least `node_count` nodes each and `edge_count` edges in total."""
    sizes = arrays["n_node"][ids].astype(int)
    node_mask = np.arange(max(node_count, sizes.max())) < sizes[:, None]
    nodes = np.concatenate([np.arange(*node_offsets[index : index + 2]) for index in ids])
    edges = np.concatenate([np.arange(*edge_offsets[index : index + 2]) for index in ids])
    node_categories = np.zeros((*node_mask.shape, arrays["node_categories"].shape[1]), int)
    node_categories[node_mask] = arrays["node_categories"][nodes]

    adjacency = np.zeros((*node_mask.shape, node_mask.shape[1]), np.float32)
    edge_graphs = np.arange(len(ids)).repeat(arrays["n_edge"][ids])
    edge_indices = np.ravel_multi_index((edge_graphs, *arrays["edge_index"][:, edges]), adjacency.shape)
    adjacency.flat[edge_indices] = 1
    padding = (0, max(0, edge_count - len(edges)))
    fields = (
        node_categories,
        node_mask,
        np.pad(edge_indices, padding),
        np.pad(np.ones(len(edges), bool), padding),
        np.pad(arrays["edge_categories"][edges].astype(int), (padding, (0, 0))),
        adjacency,
    )
    *tensors, adjacency = (torch.from_numpy(field).to(device) for field in fields)
    dtype = getattr(torch, case["precision"])
    encoded = encode_structure(adjacency, case["walk_steps"], case["hops"])
    return Batch(*tensors, adjacency.to(dtype), encoded.to(dtype))


def predict_batch(batch: Batch) -> torch.Tensor:
    with torch.no_grad(), autocast():
        return model(batch)


def train_batch(batch: Batch) -> None:
    optimizer.zero_grad()
    with autocast():
        loss = model(batch).abs().mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()


def capture_cuda_graph(run_batch: Callable[[Batch], object], example: Batch) -> Callable[[Batch], None]:
    """Returns `run_batch` as one CUDA graph, for batches with the shapes of `example`."""
    static_batch = Batch(*(tensor.clone() for tensor in example))
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run_batch(static_batch)
    torch.cuda.current_stream().wait_stream(stream)
    optimizer.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_batch(static_batch)

    def replay_graph(batch: Batch) -> None:
        if len(case["orders"]) > 1:  # A single graph is already in the static batch.
            torch._foreach_copy_(list(static_batch), list(batch))
        graph.replay()

    return replay_graph


def check_outputs() -> None:
    batch = collate_graphs(case["checked_ids"])
    outputs = predict_batch(batch)[batch.node_mask if case["level"] == "node" else ...].float().cpu()
    np.testing.assert_allclose(outputs, arrays["outputs"], atol=1e-4 if case["precision"] == "float32" else 5e-2)


def compile_model(is_dynamic: bool) -> None:
    """Compiles one block, which all layers share, the embedding and the head."""
    compile_function = partial(torch.compile, dynamic=is_dynamic, mode=options.compile, disable=not options.compile)
    model.embed_inputs = compile_function(model.embed_inputs)
    model.apply_head = compile_function(model.apply_head)
    for block in model.blocks:
        block.forward = compile_function(block.forward)
        if options.recompute:  # Inside the compiled function, Inductor would pass attention a strided bias.
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)


def measure_batches(batches: list[Batch]) -> dict[str, float]:
    start_time = time.perf_counter()
    for batch in batches:
        run_batch(batch)
    getattr(torch, device.type).synchronize()
    seconds = (time.perf_counter() - start_time) / len(batches)
    host_peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes = torch.cuda.max_memory_allocated() if device.type == "cuda" else host_peak_bytes
    return {"seconds": seconds, "peak_bytes": peak_bytes}


model = Baseline(arrays, case["level"], case["typical_nodes"]).to(device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=options.cuda_graph)
check_outputs()
static_sizes = ()
if options.cuda_graph:
    for batches in case["orders"].values():  # Some batches of an epoch have one graph less.
        batches[:] = [np.resize(ids, case["batch_size"]).tolist() for ids in batches]
    # The attention kernels copy a bias whose rows are not a multiple of 8 elements.
    largest_edge_count = max(arrays["n_edge"][ids].sum() for batches in case["orders"].values() for ids in batches)
    static_sizes = -(-int(arrays["n_node"].max()) // 8) * 8, int(largest_edge_count)
orders = {name: [collate_graphs(ids, *static_sizes) for ids in batches] for name, batches in case["orders"].items()}
compile_model(is_dynamic=len({batch.node_mask.shape for batches in orders.values() for batch in batches}) > 1)
run_batch = train_batch if case["training"] else predict_batch
if options.cuda_graph:
    run_batch = capture_cuda_graph(run_batch, orders["random"][0])
print(json.dumps({name: measure_batches(batches) for name, batches in orders.items()}), flush=True)
for line in sys.stdin:
    print(json.dumps(measure_batches(orders[line.strip()])), flush=True)
