"""Learning curves of a study: a panel per task, a line per strategy, and a band from the lowest seed to the highest."""

from itertools import cycle
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

# A bundled strategy has one colour in every figure. The penalties are shades of one hue.
COLOURS = {
    "masking": "#0072b2",
    "full mask": "#009e73",
    "naive masking": "#cc79a7",
    "penalty 0": "#f0c050",
    "penalty -0.01": "#e69100",
    "penalty -0.1": "#c84b00",
    "penalty -1": "#6b2400",
    "mask as observation": "#7f7f7f",
    "worst move masked too": "#56b4e9",
    "masked target": "#332288",
    "unmasked target": "#d62728",
    "rescale": "#117733",
    "clip": "#882255",
}
SPARE = ("#1f77b4", "#ff7f0e", "#2ca02c", "#9467bd", "#8c564b", "#17becf", "#e377c2", "#bcbd22", "#000000")
LABELS = {"return": "episode return", "approx_kl": "approximate KL of an update"}


def draw(runs: pd.DataFrame, curves: pd.DataFrame, column: str, path: Path) -> None:
    others = [strategy for strategy in runs["strategy"].unique() if strategy not in COLOURS]
    colours = COLOURS | dict(zip(others, cycle(SPARE)))
    curves = curves.dropna(subset=column).merge(runs[["task", "strategy", "seed", "steps"]])
    tasks = curves.groupby("task", sort=False)
    # One legend and one scale serve if all panels compare the same strategies.
    alike = len({frozenset(points["strategy"]) for _, points in tasks}) == 1
    columns = min(len(tasks), 4)
    rows = -(-len(tasks) // columns)
    figure = Figure(figsize=(max(3.1 * columns, 8), (3.2 if alike else 3.9) * rows + 0.6), layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False, sharey=alike and column == "approx_kl")
    for panel, (task, points) in zip(panels.flat, tasks):
        for strategy, seeds in points.groupby("strategy", sort=False):
            spread = seeds.groupby("percent")[column].agg(["mean", "min", "max"])
            steps, colour = spread.index * seeds["steps"].mean() / 100, colours[strategy]
            panel.plot(steps, spread["mean"], color=colour, label=strategy, linewidth=1.6)
            panel.fill_between(steps, spread["min"], spread["max"], color=colour, alpha=0.18, linewidth=0)
        panel.set(title=task, xlabel="steps")
        if column == "return" and pd.notna(solved := runs.loc[runs["task"] == task, "solved"].max()):
            panel.axhline(solved, color="black", linestyle=":", linewidth=1, zorder=1, label="solved")
        if column == "approx_kl":
            panel.set_yscale("log")
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        if not alike:
            panel.legend(fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.2), frameon=False)
    for panel in panels.flat[len(tasks) :]:
        panel.set_visible(False)
    for panel in panels[:, 0]:
        panel.set_ylabel(LABELS[column])
    if alike:
        lines, names = panels[0, 0].get_legend_handles_labels()
        figure.legend(lines, names, loc="outside lower center", ncols=8 if columns > 2 else 4, frameon=False)
    counts = runs.groupby(["task", "strategy"]).size()
    seeds_run = f"{counts.min()}" + (f" to {counts.max()}" if counts.max() > counts.min() else "")
    figure.suptitle(f"Line: mean over seeds. Band: lowest to highest. Seeds: {seeds_run}", fontsize="medium")
    figure.savefig(path, dpi=110)
