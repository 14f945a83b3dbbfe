"""Boils a finished run down to a row of runs.csv and a few rows of curves.csv, and keeps those two files."""

import csv
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmark.grid import Run

KEY = ("task", "strategy", "seed")
POINTS = 50  # of a learning curve
Row = dict[str, Any]


def scalars(folder: Path) -> dict[str, pd.Series]:
    """Each TensorBoard tag's values, indexed by step."""
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    return {tag: pd.Series({e.step: e.value for e in events.Scalars(tag)}) for tag in events.Tags()["scalars"]}


def first_share(steps: pd.Series, reached: pd.Series, total: int) -> float:
    """The first step at which `reached` holds, as a share of the run: 1 if it never does."""
    return steps[reached].iloc[0] / total if reached.any() else 1.0


def binned(steps: Any, values: pd.Series, total: int) -> pd.Series:
    """Means over equal stretches of the run, indexed by the percentage at which each ends."""
    return values.groupby(np.ceil(np.asarray(steps) * POINTS / total).astype(int) * 100 // POINTS).mean()


def summarise(run: Run, folder: Path) -> tuple[Row, list[Row]]:
    result, episodes = json.loads((folder / "result.json").read_text()), pd.read_csv(folder / "episodes.csv")
    total, key, tags = result["global_step"], dict(zip(KEY, run.key)), scalars(folder)
    if "unpenalised_return" in episodes:  # strategies are compared on the task's own reward
        episodes["return"] = episodes.pop("unpenalised_return")
    returns, steps = episodes["return"].astype(float), episodes.pop("step")
    row: Row = key | {"steps": total, "sps": round(result["sps"]), "window": run.window, "solved": run.solved}
    means = episodes.tail(run.window).mean(numeric_only=True)
    row |= {f"info_{name}" if name in row else name: mean for name, mean in means.items()}
    if run.solved is not None:
        # The margin is for the rolling sum, which can round a mean of exactly `solved` down.
        row["t_solve"] = first_share(steps, returns.rolling(run.window).mean() >= run.solved - 1e-9, total)
        if run.solved > 0:
            row["t_first"] = first_share(steps, returns > 0, total)
    curve = {"return": binned(steps, returns, total)}
    if (kl := tags.get("losses/approx_kl")) is not None:
        row |= {"approx_kl": kl.mean(), "old_approx_kl": tags["losses/old_approx_kl"].mean()}
        curve["approx_kl"] = binned(kl.index, kl, total)
    row |= {
        name.removesuffix("_mean"): x for name, x in result.items() if name.startswith("eval_") and "std" not in name
    }
    for name in ("eval_", "eval_unmasked_"):
        if f"{name}unpenalised_return" in row:
            row[f"{name}return"] = row.pop(f"{name}unpenalised_return")
    points = pd.DataFrame(curve).rename_axis("percent").reset_index().to_dict("records")
    return row | {"command": run.command}, [key | point for point in points]


def text(value: Any) -> str:
    return "" if pd.isna(value) else f"{value:.5g}" if isinstance(value, float) else str(value)


class Records:
    def __init__(self, folder: Path, runs: list[Run]) -> None:
        self.folder, self.order = folder, {run.key: i for i, run in enumerate(runs)}

    def read(self, name: str) -> list[Row]:
        path = self.folder / name
        return list(csv.DictReader(path.read_text("utf-8").splitlines())) if path.exists() else []

    def add(self, run: Run, run_folder: Path) -> Row:
        row, curve = summarise(run, run_folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        for name, new in (("curves.csv", curve), ("runs.csv", [row])):  # runs.csv last: it marks the run as recorded
            rows = [old for old in self.read(name) if key_of(old) != run.key] + new
            rows.sort(key=lambda row: self.order.get(key_of(row), len(self.order)))
            columns = sorted(dict.fromkeys(column for row in rows for column in row), key="command".__eq__)
            with (draft := self.folder / "draft.tmp").open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, columns or list(KEY), lineterminator="\n")
                writer.writeheader()
                writer.writerows({column: text(value) for column, value in row.items()} for row in rows)
            draft.replace(self.folder / name)
        return row


def key_of(row: Row) -> tuple[str, str, str]:
    return row["task"], row["strategy"], row["seed"]


def is_current(row: Row, run: Run) -> bool:
    """Whether a stored row's figures were worked out as the study now defines them."""
    return (row.get("window"), row.get("solved")) == (text(run.window), text(run.solved))
