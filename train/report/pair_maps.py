"""The charts and the worst cases of a target that lists pairs."""

from functools import partial
from typing import Any

import numpy as np

from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.segments import compute_offsets
from shardgraph.graphs.labels.partners import list_labeled_pairs
from shardgraph.train.inference.evaluation import SplitPredictions
from shardgraph.train.report.analysis import WORST_CASE_COUNT, WorstCase
from shardgraph.train.report.charts import MAX_SCATTER_POINTS, Chart, render_chart
from shardgraph.train.tasks.pairs import PairPrediction, compute_sequence_f1

_MAP_QUANTILES = (1, 0.8, 0.6, 0.4, 0.2, 0)
_MAP_WIDTH_POINTS = 180


def analyze_pairs(split_predictions: SplitPredictions) -> tuple[list[Chart], list[WorstCase]]:
    """Returns the maps of sequences from the best to the worst, a chart of F1 by length, and the worst sequences."""
    task, graphs, predictions = split_predictions.task, split_predictions.graphs, split_predictions.predictions
    assert isinstance(task, PairPrediction)
    counts = task.count_pairs(graphs.labels, predictions)
    labeled_indices = np.flatnonzero(~np.isnan(counts[:, 0]))
    if not len(labeled_indices):
        return [], []
    scores = compute_sequence_f1(np.nan_to_num(counts))
    ascending_indices = labeled_indices[np.argsort(scores[labeled_indices], kind="stable")]
    predicted, labeled = task.decode_pairs(predictions).pairs, list_labeled_pairs(graphs.labels, graphs.n_node)
    target, first_position = task.schema.targets[0], task.schema.first_position

    charts = []
    for index in dict.fromkeys(ascending_indices[round(q * (len(ascending_indices) - 1))] for q in _MAP_QUANTILES):
        above, below = (_get_graph_pairs(pairs, index, first_position) for pairs in (predicted, labeled))
        positions = range(first_position, first_position + graphs.n_node[index])
        title = f"{target}: predicted and true map of {graphs.format_location(index)}, F1 {scores[index]:.2f}"
        charts.append(render_chart(title, "position", "position", partial(_draw_map, above, below, positions)))
    sample = np.random.RandomState(0).permutation(labeled_indices)[:MAX_SCATTER_POINTS]

    def draw_scores(axes: Any) -> None:
        axes.plot(graphs.n_node[sample], scores[sample], ".", markersize=5, alpha=0.5, markeredgewidth=0)
        axes.set_ylim(-0.05, 1.05)

    charts.append(render_chart(f"{target}: F1 by length", "length", "F1", draw_scores))
    cases = [
        WorstCase(
            location=graphs.format_location(index),
            item_name=graphs.packed.get_text("titles", graphs.ids[index]),
            node_count=int(graphs.n_node[index]),
            target=target,
            label=f"{counts[index, 2]:.0f} pairs",
            prediction=f"{counts[index, 1]:.0f} pairs, {counts[index, 0]:.0f} correct",
            error=float(1 - scores[index]),
        )
        for index in ascending_indices[:WORST_CASE_COUNT]
    ]
    return charts, cases


def _get_graph_pairs(pairs: PairIndex, graph_index: int, first_position: int) -> set[tuple[int, int]]:
    start, stop = compute_offsets(pairs.counts)[graph_index : graph_index + 2]
    return set(zip(*(pairs.node_indices[:, start:stop] + first_position).tolist(), strict=True))


def _draw_map(predicted: set[tuple[int, int]], labeled: set[tuple[int, int]], positions: range, axes: Any) -> None:
    """Draws the `predicted` pairs above the diagonal, and the `labeled` pairs below it."""
    limits = positions.start - 0.5, positions.stop - 0.5
    axes.axline((0, 0), slope=1, color="0.6", linewidth=1)
    series = [
        ("predicted, correct", "C0", [pair[::-1] for pair in predicted & labeled]),
        ("predicted, wrong", "C3", [pair[::-1] for pair in predicted - labeled]),
        ("true", "0.2", list(labeled)),
    ]
    size = np.clip(_MAP_WIDTH_POINTS / len(positions), 1.2, 6)
    for name, color, points in series:
        x, y = np.reshape(sorted(points), (-1, 2)).T
        axes.plot(x, y, "s", color=color, markersize=size, markeredgewidth=0, label=name)
    axes.set(xlim=limits, ylim=limits[::-1], aspect="equal")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, markerscale=5 / size, handletextpad=0)
