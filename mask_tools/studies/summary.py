"""Boils a finished run's folder down to one row of figures, and a curve of 50 points for each tag."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from mask_tools.errors import InputError
from mask_tools.studies.events import SECONDS, STEP, VALUE, Logged
from mask_tools.studies.grid import Row
from mask_tools.studies.sheets import read_sheet

POINTS = 50
RETURN_TAG = "charts/episodic_return"
LENGTH_TAG = "charts/episodic_length"
NEEDED_TAGS = [RETURN_TAG, LENGTH_TAG, "charts/SPS", "eval/"]
SHORT_NAMES = {"losses/approx_kl": "approx_kl"}  # the columns of curves.csv that are not named as their tags


def read_result(folder: Path, logged: Logged) -> Row:
    """A full script's result.json, or the same from the events of a minimal one."""
    path = folder / "result.json"
    if path.exists():
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}") from error
    if not logged.tags:
        raise InputError(f"there are no TensorBoard scalars in {folder}")
    last = {tag: entries[-1] for tag, entries in logged.tags.items()}
    result = {tag.replace("/", "_"): entry[VALUE] for tag, entry in last.items() if tag.startswith("eval/")}
    result["global_step"] = int(max(entry[STEP] for entry in last.values()))
    result["sps"] = last["charts/SPS"][VALUE] if "charts/SPS" in last else np.nan
    return result


def read_episodes(folder: Path, logged: Logged, total: int) -> pd.DataFrame:
    path = folder / "episodes.csv"
    if not path.exists():  # a minimal script logs each episode as an event
        returns = logged.tags.get(RETURN_TAG, np.zeros((0, 3)))
        lengths = logged.tags.get(LENGTH_TAG, np.zeros((0, 3)))
        episodes = pd.DataFrame({"step": returns[:, STEP], "return": returns[:, VALUE]})
        return episodes.assign(length=lengths[:, VALUE]) if len(lengths) == len(returns) else episodes
    episodes = read_sheet(path, ["step", "return"])
    steps = episodes["step"]
    wrong = ~steps.between(0, total) | (steps % 1 != 0) | episodes["return"].isna()
    if wrong.any():
        raise InputError(f"{path}: episode {wrong.argmax() + 1} needs a return, and a whole step from 0 to {total}")
    if "unpenalised_return" in episodes:  # strategies are compared on the task's own reward
        episodes["return"] = episodes.pop("unpenalised_return")
    return episodes.sort_values("step", kind="stable")


def first_share(steps: pd.Series, reached: pd.Series, total: int) -> float:
    """The first step at which `reached` holds, as a share of the run: 1 if it never does."""
    return steps[reached].iloc[0] / total if reached.any() else 1.0


def binned(steps: np.ndarray, values: np.ndarray, total: int) -> np.ndarray:
    """Means over equal stretches of the run, (POINTS + 1,), and NaN where there is nothing. The first is step 0."""
    known = np.isfinite(values)
    stretches = np.ceil(steps[known] * POINTS / total).astype(int).clip(0, POINTS)
    with np.errstate(invalid="ignore"):
        return np.bincount(stretches, values[known], POINTS + 1) / np.bincount(stretches, minlength=POINTS + 1)


def curves_of(episodes: pd.DataFrame, logged: Logged, total: int) -> pd.DataFrame:
    curves = {"return": binned(episodes["step"].to_numpy(), episodes["return"].to_numpy(), total)}
    for tag, entries in logged.tags.items():
        curves[SHORT_NAMES.get(tag, tag)] = binned(entries[:, STEP], entries[:, VALUE], total)
    has_values = np.isfinite(list(curves.values())).any(0)
    percent = np.arange(POINTS + 1) * 100 // POINTS
    seconds = np.full(POINTS + 1, np.nan)
    if logged.tags:
        entries = np.concatenate([np.zeros((1, 3)), *logged.tags.values()])
        entries = entries[entries[:, SECONDS].argsort()]
        steps, first = np.unique(entries[:, STEP], return_index=True)  # the first, since the evaluation comes later
        seconds = np.interp(percent * total / 100, steps, entries[first, SECONDS])
    return pd.DataFrame(curves | {"percent": percent, "seconds": seconds})[has_values]


def evaluation_of(result: Row) -> Row:
    """A mean is None in result.json where episodes were cut, and NaN here."""
    names = [name for name in result if name.startswith("eval_") and not name.endswith("_std")]
    row = {name.removesuffix("_mean"): np.nan if result[name] is None else result[name] for name in names}
    for name in [name for name in row if name.endswith("_unpenalised_return")]:
        row[name.replace("_unpenalised", "")] = row.pop(name)
    return row


def summarise(folder: Path, logged: Logged, window: int, solved: float | None) -> tuple[Row, pd.DataFrame]:
    result = read_result(folder, logged)
    total = max(result["global_step"], 1)
    episodes = read_episodes(folder, logged, total)
    curves = curves_of(episodes, logged, total)
    returns, steps = episodes["return"], episodes.pop("step")

    row: Row = {"steps": total, "sps": np.round(result["sps"]), "window": window, "solved": np.nan}
    taken = {*row, "task", "strategy", "seed", "command", "fingerprint"}
    means = episodes.tail(window).mean(numeric_only=True)
    row |= {f"info_{name}" if name in taken else name: mean for name, mean in means.items()}
    if solved is not None:
        row["solved"] = solved
        # The margin is for the rolling sum, which can round a mean of exactly `solved` down.
        row["t_solve"] = first_share(steps, returns.rolling(window).mean() >= solved - 1e-9, total)
        if solved > 0:
            row["t_first"] = first_share(steps, returns > 0, total)
    for name in ("approx_kl", "old_approx_kl"):
        if f"losses/{name}" in logged.tags:
            row[name] = logged.tags[f"losses/{name}"][:, VALUE].mean()
    return row | evaluation_of(result), curves
