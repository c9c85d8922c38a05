"""Counts the pairs of graphs in BREC that the model separates, with random parameters and in float64.

This is not BREC's official protocol, which trains the model. A pair counts as separated if the distance between the
embeddings of its graphs is much larger than the rounding error that permuting their nodes causes.
"""

import csv
from pathlib import Path

import jax
import networkx as nx
import numpy as np
from flax import nnx

from shardgraph.graphs import DataConfig, load_dataset
from shardgraph.graphs.batching import Shape, pad_graphs
from shardgraph.models import GraphTransformer, ModelConfig, Signature

PERMUTATION_COUNT = 2
GRAPHS_PER_PAIR = 2 * PERMUTATION_COUNT
MIN_SEPARATION_RATIO = 1000
MODEL = ModelConfig(layers=8, random_walk_steps=24, shortest_path_hops=32)
"""With 6 layers and the default encodings, 7 of the pairs differ by too little for float64."""
BUCKET_NODE_COUNTS = (12, 20, 40, 64, 112, 200)


def permute_nodes(graph: nx.Graph, rng: np.random.Generator) -> nx.Graph:
    permuted = nx.empty_graph(len(graph))
    permuted.add_edges_from(rng.permutation(len(graph))[np.array(graph.edges)].tolist())
    return permuted


def compute_separation_ratios(pairs: list[dict[str, str]]) -> np.ndarray:
    """Returns, for each of `pairs`, the distance between its two embeddings divided by their rounding error."""
    rng = np.random.default_rng(0)
    originals = [nx.from_graph6_bytes(pair[column].encode()) for pair in pairs for column in ("graph6_a", "graph6_b")]
    permuted = [permute_nodes(graph, rng) for graph in originals for _ in range(PERMUTATION_COUNT)]
    graphs = load_dataset(DataConfig(), permuted, needs_labels=False).all_graphs
    bucket_indices = np.searchsorted(BUCKET_NODE_COUNTS, graphs.n_node)
    ratios = []
    with jax.enable_x64():
        model = GraphTransformer(MODEL, Signature(1), rngs=nnx.Rngs(0), dtype="float64")
        embed = jax.jit(lambda model, batch: model.compute_outputs_and_embeddings(batch, ["graph"])["graph"])
        for first_id in range(0, len(graphs), GRAPHS_PER_PAIR):
            bucket_index = bucket_indices[first_id]
            edge_count = int(graphs.n_edge[bucket_indices == bucket_index].max())
            shape = Shape(GRAPHS_PER_PAIR, BUCKET_NODE_COUNTS[bucket_index], edge_count)
            batch = pad_graphs(graphs, range(first_id, first_id + GRAPHS_PER_PAIR), shape)
            embeddings = np.asarray(embed(model, batch)).reshape(2, PERMUTATION_COUNT, -1)
            rounding_error = max(np.ptp(embeddings, axis=1).max(), np.finfo(float).eps)
            ratios.append(np.abs(embeddings[0, 0] - embeddings[1, 0]).max() / rounding_error)
    return np.array(ratios)


def evaluate_brec(table: Path) -> list[tuple[str, ...]]:
    """Returns a result row for the pairs in `table` that 3-WL separates, and one for the other pairs."""
    with table.open() as file:
        pairs = list(csv.DictReader(file, delimiter="\t"))
    ratios = compute_separation_ratios(pairs)
    is_3wl_separated = np.array([pair["wl3_distinguishes"].lower() in ("1", "true") for pair in pairs])
    separable = ratios[is_3wl_separated]
    inseparable = ratios[~is_3wl_separated]

    def format_count(ratios: np.ndarray) -> str:
        return f"{(ratios > MIN_SEPARATION_RATIO).sum()} of {len(ratios)} separated"

    return [
        ("BREC, pairs that 3-WL separates", format_count(separable), f"ratio at least {separable.min():.2g}"),
        ("BREC, the other pairs", format_count(inseparable), f"ratio at most {inseparable.max():.2g}"),
    ]
