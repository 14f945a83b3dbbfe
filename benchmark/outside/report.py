"""The tables and the figure of stored runs. Trains nothing."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmark import store
from benchmark.outside.ours import MARKS
from benchmark.outside.tasks import TASKS
from mask_tools.studies import intervals
from mask_tools.studies.markup import markdown_rows as markdown

PUBLISHED = store.PUBLISHED / "outside.csv"
LEARNERS = {"ours": "Ours", "peer": "MaskablePPO", "peer-with-our-settings": "MaskablePPO, our settings"}
COLOURS = ("#0072b2", "#7f7f7f", "#e69100")
MEASURES = {"score": "final", "mean": "mean over the run"}


def points(curve: str) -> np.ndarray:
    """The seconds and the scores, (2, evaluations)."""
    return np.array([point.split(":") for point in curve.split()], float).T


def read_runs(path: Path) -> dict[str, dict[str, pd.DataFrame]]:
    """By task and learner. In a run's `mean`, each score counts for the time since the one before."""
    runs = pd.read_csv(path, dtype={"task": str})
    for run in runs.dropna(subset="curve").itertuples():
        scores = np.interp(MARKS * run.seconds, *points(run.curve))
        runs.loc[run.Index, "mean"] = scores @ np.diff(MARKS, prepend=0)
    return {name: dict(iter(runs[runs["task"] == name].groupby("learner"))) for name in TASKS}


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 2):g}"


def by_seed(values: pd.Series) -> str:
    return " / ".join(map(number, values))


def verdict(ours: pd.Series, other: pd.Series) -> str:
    """By the 95% interval of the difference (Welch)."""
    lead, low, high = intervals.difference(ours.to_numpy(), other.to_numpy())
    if min(len(ours), len(other)) < 3 or np.isnan(low):
        return f"{number(lead)}, with no interval"
    word = "ahead" if low > 0 else "behind" if high < 0 else "level"
    return f"{word}: {number(lead)} ({number(low)} to {number(high)})"


def beside_the_peers(measure: str, path: Path = PUBLISHED) -> str:
    rows = [["Task", "Masked random", *LEARNERS.values(), "Reference", "Ours is"]]
    for name, runs in read_runs(path).items():
        if runs:
            ours, *peers = (runs[learner][measure] for learner in LEARNERS)
            reference = f"{by_seed(runs['reference']['score'])} ({TASKS[name].reference_name})"
            cells = map(by_seed, [runs["random"]["score"], ours, *peers])
            rows.append([TASKS[name].title, *cells, reference, verdict(ours, max(peers, key=pd.Series.mean))])
    return markdown(rows)


def beside_the_published(path: Path) -> str:
    rows = [["Task", "Measure", "Ours, new", "Ours, published", "The new runs are"]]
    published = read_runs(PUBLISHED)
    for name, runs in read_runs(path).items():
        for column, measure in (MEASURES | {"steps": "steps"}).items() if "ours" in runs else ():
            new, old = runs["ours"][column], published[name]["ours"][column]
            rows.append([name, measure, by_seed(new), by_seed(old), verdict(new, old)])
    return markdown(rows)


def draw(picture: Path) -> None:
    figure = Figure(figsize=(12, 6.1), layout="constrained")
    legend = {}
    for panel, (name, runs) in zip(figure.subplots(2, 4).flat, read_runs(PUBLISHED).items()):
        for (learner, label), colour in zip(LEARNERS.items(), COLOURS):
            for curve in runs[learner]["curve"]:
                [legend[label]] = panel.plot(*points(curve), color=colour, linewidth=1, marker=".", markersize=4)
        for kind, style in ("random", ":"), ("reference", "--"):
            panel.axhline(runs[kind]["score"].item(), color="black", linestyle=style, linewidth=1)
        panel.set(title=TASKS[name].title, xlabel=f"CPU seconds (dashed: {TASKS[name].reference_name})", xlim=(0, None))
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle("The greedy policy's return, a line for each seed. Dotted: masked random play")
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(LEARNERS), frameon=False)
    figure.savefig(picture, dpi=100)
