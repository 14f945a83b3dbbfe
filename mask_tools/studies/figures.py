"""Curves of a tag: a panel for each task, a line for each strategy, and a band for the spread of its seeds."""

import math
import textwrap
from pathlib import Path
from typing import Literal

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from mask_tools.files import replacing
from mask_tools.studies.intervals import FEWEST_SEEDS, half_width
from mask_tools.studies.records import KEY
from mask_tools.studies.results import Results

# Okabe and Ito's colours for colour-blind readers, less the yellow, which is lost on white. The dashes differ too,
# for print in grey. Since 7 and 4 share no factor, the first 28 strategies each get their own pair.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1, 1, 1)))
LABELS = {"return": "episode return", "approx_kl": "approximate KL of an update"}
BANDS = {"interval": "95% interval of the mean", "range": "lowest to highest seed"}
LONGEST_LINE = 34  # characters of a name, which then wraps
Axis = Literal["steps", "seconds"]
Band = Literal["interval", "range"]


def plain(text: str) -> str:
    """Matplotlib reads what stands between two dollar signs as a formula."""
    return textwrap.fill(text, LONGEST_LINE).replace("$", r"\$")


def points_of(results: Results, column: str, axis: Axis) -> pd.DataFrame:
    """Each run's key, `x` and `y`."""
    runs = results.runs.reindex(columns=[*KEY, "steps", "sps"])
    curves = results.curves.reindex(columns=[*KEY, "percent", "seconds"]).assign(y=results.curves[column])
    points = curves.dropna(subset="y").merge(runs).sort_values("percent", kind="stable")
    steps = points["percent"] * points["steps"] / 100
    seconds = points["seconds"].fillna(steps / points["sps"])  # a curves.csv may have no times
    return points.assign(x=steps if axis == "steps" else seconds).dropna(subset="x")


def on_one_grid(points: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """(points,) and (seeds, points), over the stretch that all seeds have, so that no mean rests on a few of them."""
    seeds = [(run["x"].to_numpy(), run["y"].to_numpy()) for _, run in points.groupby("seed")]
    start = max(x[0] for x, _ in seeds)
    end = min(x[-1] for x, _ in seeds)
    grid = points.groupby("percent")["x"].mean().to_numpy()
    if start <= end:  # not so for a tag that is logged once, at a different time in each seed
        grid = grid.clip(start, end)
    grid = np.unique(grid)
    return grid, np.array([np.interp(grid, x, y) for x, y in seeds])


def draw_line(panel: Axes, points: pd.DataFrame, band: Band, index: int) -> Line2D:
    colour, dashes = COLOURS[index % len(COLOURS)], DASHES[index % len(DASHES)]
    x, values = on_one_grid(points)
    mean = values.mean(0)
    low, high = values.min(0), values.max(0)
    # The seeds set the limits of the axes. A wide interval would otherwise squash every line.
    panel.update_datalim([(x[0], low.min()), (x[-1], high.max())])
    limits = panel.dataLim.frozen()
    if band == "interval":
        low, high = mean - half_width(values), mean + half_width(values)
    if len(x) == 1:
        panel.vlines(x, low, high, color=colour, alpha=0.4, linewidth=4)
    else:
        panel.fill_between(x, low, high, color=colour, alpha=0.13, linewidth=0)
    panel.dataLim.set(limits)
    return panel.plot(x, mean, linewidth=1.6, marker="o" if len(x) == 1 else None, color=colour, linestyle=dashes)[0]


def add_legend(figure: Figure, lines: list[Line2D], names: list[str]) -> None:
    """Below the panels, in as many rows as it needs."""
    inches_per_entry = 0.6 + 0.07 * min(max(map(len, names)), LONGEST_LINE)
    per_row = max(int(figure.get_figwidth() / inches_per_entry), 1)
    figure.set_figheight(figure.get_figheight() + 0.25 * math.ceil(len(names) / per_row))
    figure.legend(lines, list(map(plain, names)), loc="outside lower center", ncols=per_row, frameon=False)


def draw(results: Results, tag: str, axis: Axis = "steps", band: Band = "interval", log: bool = False) -> Figure:
    column = results.curve_column(tag)
    points = points_of(results, column, axis)
    counts = points.groupby(["task", "strategy"])["seed"].nunique()
    if counts.min() < FEWEST_SEEDS or len(results.failures):
        band = "range"
    tasks = [task for task in results.tasks if task in set(points["task"])]
    columns = min(len(tasks), 4)
    rows = math.ceil(len(tasks) / columns)
    figure = Figure(figsize=(max(3.1 * columns, 7), 3.0 * rows + 0.5), layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False)
    lines = {}
    thresholds = []
    for panel, task in zip(panels.flat, tasks):
        if log:
            panel.set_yscale("log")
        for strategy, seeds in points[points["task"] == task].groupby("strategy"):
            lines[strategy] = draw_line(panel, seeds, band, results.strategies.index(strategy))
        solved = results.runs[results.runs["task"] == task].get("solved", pd.Series()).max()
        if column == "return" and pd.notna(solved):
            thresholds = [panel.axhline(solved, color="grey", linewidth=0.8, zorder=1)]
        panel.set(title=plain(task), xlabel=axis)
        panel.xaxis.set_major_formatter(EngFormatter(sep="") if axis == "steps" else "{x:g}")
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    for panel in panels.flat[len(tasks) :]:
        panel.set_visible(False)
    for panel in panels[:, 0]:
        panel.set_ylabel(plain(LABELS.get(column, tag)))

    shown = [strategy for strategy in results.strategies if strategy in lines]
    add_legend(figure, [lines[strategy] for strategy in shown] + thresholds, shown + ["solved"] * len(thresholds))
    seed_counts = " to ".join(map(str, sorted({counts.min(), counts.max()})))
    failed = f" Failed runs left out: {len(results.failures)}." if len(results.failures) else ""
    figure.suptitle(f"Line: mean over seeds. Band: {BANDS[band]}. Seeds: {seed_counts}.{failed}", fontsize="medium")
    return figure


def save(figure: Figure, path: Path, dpi: int = 150) -> None:
    with replacing(path) as draft, matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers refuse Type 3 fonts
        figure.savefig(draft, dpi=dpi)
