"""Trains a classifier for the edges of the shortest tour through a set of points, and evaluates it on a TSPLIB file.

python examples/tsp.py [--tsplib=berlin52.tsp]
"""

import argparse
import re
from pathlib import Path

import networkx as nx
import numpy as np
from scipy.optimize import LinearConstraint, milp
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics import f1_score

from shardgraph.train import Ensemble, TrainedModel, fit


def solve_tsp(points: np.ndarray) -> np.ndarray:
    """Returns whether each pair of `points`, in the order of `pdist`, is an edge of the shortest tour.

    The solution is exact: an integer program is solved repeatedly, with a new constraint against each subtour.
    """
    sources, targets = np.triu_indices(len(points), 1)
    cities = np.arange(len(points))[:, None]
    constraints = [LinearConstraint((sources == cities) | (targets == cities), 2, 2)]
    while True:
        solution = milp(
            pdist(points), constraints=constraints, integrality=1, bounds=(0, 1), options={"mip_rel_gap": 0}
        )
        is_on_tour = solution.x > 0.5
        subtour_count, subtour_ids = connected_components(squareform(is_on_tour))
        if subtour_count == 1:
            return is_on_tour
        for in_subtour in subtour_ids == np.arange(subtour_count)[:, None]:
            constraints.append(LinearConstraint(in_subtour[sources] & in_subtour[targets], 0, in_subtour.sum() - 1))


def predict_nearest_neighbors(graph: nx.Graph) -> np.ndarray:
    """Returns the baseline's prediction for each edge of `graph`: each city is joined to its two nearest neighbors."""
    points = np.array([position for _, position in graph.nodes(data="pos")])
    adjacency = np.zeros((len(points), len(points)), bool)
    np.put_along_axis(adjacency, squareform(pdist(points)).argsort(axis=1)[:, 1:3], True, axis=1)
    return squareform(adjacency | adjacency.T)


def make_graph(points: np.ndarray) -> nx.Graph:
    """Returns the labeled complete graph of `points`, in units of the mean distance to the three nearest neighbors."""
    graph = nx.complete_graph(len(points))
    length_unit = np.sort(squareform(pdist(points)), axis=1)[:, 1:4].mean()
    nx.set_node_attributes(graph, dict(enumerate(points / length_unit)), "pos")
    nx.set_edge_attributes(graph, dict(zip(graph.edges, solve_tsp(points).astype(int), strict=True)), "on_tour")
    return graph


def sample_points(rng: np.random.Generator) -> np.ndarray:
    """Returns points in the unit square, of which up to half form one Gaussian cluster and the rest are uniform."""
    points = rng.random((rng.choice([12, 20, 36]), 2))
    cluster_size = rng.integers(len(points) // 2)
    points[:cluster_size] = rng.normal(rng.random(2), 0.08, (cluster_size, 2))
    return points


def read_tsplib(path: Path) -> np.ndarray:
    """Returns the coordinates in the TSPLIB file `path`."""
    section = path.read_text().partition("NODE_COORD_SECTION")[2]
    return np.array(re.findall(r"^\s*\d+\s+(\S+)\s+(\S+)\s*$", section, re.MULTILINE), float)


def print_scores(name: str, model: TrainedModel | Ensemble, graphs: list[nx.Graph]) -> None:
    """Prints the F1 scores of `model` and of the nearest-neighbor baseline on `graphs`."""
    labels = [on_tour for graph in graphs for *_, on_tour in graph.edges(data="on_tour")]
    model_score = f1_score(labels, model.predict(graphs)[:, 0] > 0.5)
    baseline_score = f1_score(labels, np.concatenate([predict_nearest_neighbors(graph) for graph in graphs]))
    print(f"{name}: F1 {model_score:.3f}, two nearest neighbors {baseline_score:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tsplib", type=Path, help="a .tsp file of points in the plane")
    parser.add_argument("--run-dir", default="runs/tsp", help="the run directory")
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    graphs = [make_graph(sample_points(rng)) for _ in range(800)]
    splits = {"train": graphs[:600], "val": graphs[600:700], "test": graphs[700:]}
    config = {
        "data": {"targets": ["on_tour"]},
        # In a complete graph, RRWP and shortest-path encodings carry no information.
        "model": {"layers": 4, "node_width": 32, "random_walk_steps": 0, "shortest_path_hops": 0},
        "train": {"epochs": 20, "batch_size": 16, "metric": "f1"},
        "run": {"dir": options.run_dir},
    }
    model = fit(config, splits)
    print_scores("generated test instances", model, splits["test"])
    if options.tsplib:
        print_scores(options.tsplib.name, model, [make_graph(read_tsplib(options.tsplib))])


if __name__ == "__main__":
    main()
