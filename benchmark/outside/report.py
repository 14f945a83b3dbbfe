"""The tables and the figure of stored runs. Trains nothing."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmark import store
from benchmark.outside.tasks import GROUPS, TASKS
from benchmark.training import MARKS
from mask_tools.studies import intervals

PUBLISHED = store.PUBLISHED / "outside.csv"
LEARNERS = {"ours": "Ours", "peer": "MaskablePPO", "peer-tuned": "MaskablePPO, tuned"}
COLOURS = ("#0072b2", "#7f7f7f", "#e69100")
MEASURES = {"score": "Final score", "mean": "Mean over the run", "time": "CPU seconds to reach the level"}
GROUP_OF = {name: group for group, tasks in GROUPS.items() for name in tasks}
NEAR_RANDOM = 0.05  # of the way from random play to the reference
LEVEL = 0.9  # of the way from random play to the better peer's final score


def points(curve: str) -> np.ndarray:
    """The seconds and the scores, (2, evaluations)."""
    return np.array([point.split(":") for point in curve.split()], float).T


def read_runs(rows: list[store.Row]) -> pd.DataFrame:
    """Adds `marks`, a run's scores at the times of MARKS, and `mean`, where each counts since the one before."""
    runs = pd.DataFrame(rows).replace("", None).astype({"score": float, "seconds": float, "steps": float})
    trained = runs.dropna(subset="curve")
    marks = {run.Index: np.interp(MARKS * run.seconds, *points(run.curve)) for run in trained.itertuples()}
    runs["marks"] = pd.Series(marks)
    runs["mean"] = pd.Series({index: scores @ np.diff(MARKS, prepend=0) for index, scores in marks.items()})
    return runs


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 2):zg}"


class TaskRuns:
    """The runs of one task."""

    def __init__(self, runs: pd.DataFrame, name: str) -> None:
        self.task = TASKS[name]
        runs = runs[runs["task"] == name]
        self.of = {learner: runs[runs["learner"] == learner] for learner in LEARNERS}
        self.random, self.reference = runs.set_index("learner")["score"][["random", "reference"]]
        self.final = runs[runs["learner"].isin(LEARNERS)].groupby("learner")["score"].mean()

    def near_random(self, score: float) -> bool:
        return score < self.random + NEAR_RANDOM * (self.reference - self.random)

    def caveat(self) -> str:
        if self.near_random(self.final.max()):
            return "all end near random play, or below"
        if self.task.reference_name != "optimum" and self.reference > self.final.max():
            return "the simple rule beats all"
        return ""

    def scores(self, measure: str) -> store.Row:
        ours, *peers = (runs[measure] for runs in self.of.values())
        return {
            "Masked random": number(self.random),
            **{label: " / ".join(map(number, self.of[learner][measure])) for learner, label in LEARNERS.items()},
            "Reference": self.task.reference_name,
            "Its score": number(self.reference),
            **verdict(ours, max(peers, key=pd.Series.mean)),
            "Caveat": self.caveat(),
        }

    def times(self) -> store.Row:
        best_peer = self.final.drop("ours", errors="ignore").max()
        level = self.random + LEVEL * (best_peer - self.random)
        no_level = np.isnan(level) or self.near_random(best_peer)
        row = {"Level": "none" if no_level else number(level)}
        for learner, label in LEARNERS.items():
            runs = self.of[learner]
            times = [seconds_to(level, self.random, run.marks, run.seconds) for run in runs.itertuples()]
            row[f"{label}: seconds"] = "" if no_level else " / ".join(times)
            row[f"{label}: steps a second"] = number((runs["steps"] / runs["seconds"]).mean()) if len(runs) else ""
        return row


def seconds_to(level: float, first: float, scores: np.ndarray, seconds: float) -> str:
    """When the line from the score `first`, through the `scores` at MARKS, first reaches `level`."""
    times, scores = np.r_[0, MARKS * seconds], np.r_[first, scores]
    if not (scores >= level).any():
        return "never"
    after = np.argmax(scores >= level)
    segment = [max(after - 1, 0), after]
    return f"{np.interp(level, scores[segment], times[segment]):.0f}"


def verdict(ours: pd.Series, peer: pd.Series) -> store.Row:
    """By Welch's 95% interval of the difference. Where no seed differs from another, by the difference alone."""
    if min(len(ours), len(peer)) < 3:
        return {"Ours is": "too few seeds", "Lead": "", "95% interval": ""}
    lead, low, high = intervals.difference(ours.to_numpy(), peer.to_numpy())
    if np.isnan(low):
        low = high = lead
    word = "ahead" if low > 0 else "behind" if high < 0 else "level"
    return {"Ours is": word, "Lead": number(lead), "95% interval": f"{number(low)} to {number(high)}"}


def table(runs: pd.DataFrame, measure: str, names: Iterable[str]) -> str:
    rows = []
    for name in names:
        task = TaskRuns(runs, name)
        if len(task.final):
            cells = task.times() if measure == "time" else task.scores(measure)
            rows.append({"Task": TASKS[name].title, "Group": GROUP_OF[name]} | cells)
    return store.markdown(rows)


def published_table(measure: str, *groups: str) -> str:
    names = [name for group in groups or GROUPS for name in GROUPS[group]]
    return table(read_runs(store.read(PUBLISHED)), measure, names)


def draw(picture: Path) -> None:
    runs = read_runs(store.read(PUBLISHED))
    figure = Figure(figsize=(12, 9), layout="constrained")
    legend = {}
    for panel, (name, task) in zip(figure.subplots(3, 4).flat, TASKS.items()):
        shown = TaskRuns(runs, name)
        for (learner, label), colour in zip(LEARNERS.items(), COLOURS):
            for curve in shown.of[learner]["curve"]:
                [legend[label]] = panel.plot(*points(curve), color=colour, linewidth=1, marker=".", markersize=4)
        panel.axhline(shown.random, color="black", linestyle=":", linewidth=1)
        panel.axhline(shown.reference, color="black", linestyle="--", linewidth=1)
        panel.set(title=f"{task.title}\n{GROUP_OF[name]}", xlabel=f"CPU seconds (dashed: {task.reference_name})")
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle("The greedy policy's return, a line for each seed. Dotted: masked random play")
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(LEARNERS), frameon=False)
    figure.savefig(picture, dpi=100)
