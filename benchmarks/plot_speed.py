"""Draws the plot of the README from the training steps in the first table of docs/performance.md.

python benchmarks/plot_speed.py docs/speed.png
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

PERFORMANCE_PAGE = Path(__file__).resolve().parents[1] / "docs/performance.md"
# The column of the table, its label in the legend, and its color.
SERIES = (
    ("Shardgraph", "Shardgraph", "#1f6fb2"),
    ("size-sorted", "torch.compile, batches sorted by size", "#8a8f98"),
    ("baseline", "torch.compile, random batches", "#cdd1d6"),
)
BAR_HEIGHT = 0.27


def read_step_rows(page: Path) -> list[dict[str, str]]:
    """Returns the rows of the first table of `page` whose case starts with "step, ", by column name."""
    table = next(block for block in page.read_text().split("\n\n") if block.startswith("|"))
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows if row[0].startswith("step, ")]


def parse_milliseconds(cell: str) -> float:
    return float(cell.removesuffix(" ms").replace(",", "") or "nan")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", help="the image to write")
    options = parser.parse_args()

    rows = read_step_rows(PERFORMANCE_PAGE)
    figure = Figure(figsize=(8.5, 3.7), layout="constrained")
    axes = figure.subplots()
    for index, (column, label, color) in enumerate(SERIES):
        milliseconds = [parse_milliseconds(row[column]) for row in rows]
        bars = axes.barh(np.arange(len(rows)) + (index - 1) * BAR_HEIGHT, milliseconds, BAR_HEIGHT, color=color)
        bars.set_label(label)
        axes.bar_label(bars, [row[column] for row in rows], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row["case"].removeprefix("step, ") for row in rows])
    axes.set_title("Time of a training step on 2 CPU cores (lower is better)", loc="left", fontsize=11)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(SERIES), frameon=False, fontsize=9)
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
