"""Draws held-out success by step: python benchmarks/plot_learning.py OUT.svg LABEL=RUN_FOLDER ..."""

import itertools
import sys
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator, PercentFormatter

from rollmesh.store.files import read_lines
from rollmesh.utils.metric_keys import by_task


def main(out: str, *runs: str) -> None:
    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for run, marker in zip(runs, itertools.cycle("osD^v")):
        label, _, folder = run.rpartition("=")
        points = [
            (row["step"], value)
            for row in read_lines(Path(folder) / "metrics.jsonl")
            for value in by_task(row, "eval", "success_rate").values()
        ]
        axes.plot(*zip(*points, strict=True), marker=marker, fillstyle="none", label=label)
    axes.set(xlabel="step", ylabel="held-out success")
    axes.xaxis.set_major_locator(MultipleLocator(3))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rollmesh"}):
        figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
