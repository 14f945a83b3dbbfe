"""What the report's tables hold: each cell's seeds and mean, and how the strategies compare."""

import math
from typing import Literal

import numpy as np
import pandas as pd

from mask_tools.errors import InputError
from mask_tools.studies import intervals
from mask_tools.studies.intervals import FEWEST_SEEDS, Estimate
from mask_tools.studies.markup import Table, number, plus_minus
from mask_tools.studies.records import KEY, stacked
from mask_tools.studies.results import Results

Better = Literal["higher", "lower"]
FEWEST_RANKED = 12  # runs over all tasks. A rank does not depend on how far a rare failure falls, so tasks add up
MEANS = f"Mean over seeds ± its 95% interval (Student's t). Fewer than {FEWEST_SEEDS} seeds are listed instead."


class Cell:
    """One metric of one strategy on one task."""

    def __init__(self, runs: pd.DataFrame, percent: bool) -> None:
        self.runs = runs  # with the columns seed, score and failed
        self.percent = percent
        self.values = runs["score"].dropna().to_numpy(float)
        self.failed = int(runs["failed"].sum())
        # Runs that crashed, or whose episodes were cut, are seldom a random few: the rest say little about the whole.
        self.missing = len(runs) - len(self.values)
        self.has_interval = len(self.values) >= FEWEST_SEEDS and not self.missing
        self.mean = intervals.mean(self.values) if self.has_interval else Estimate(runs["score"].mean())

    def __str__(self) -> str:
        if not len(self.values):
            return "failed" if self.failed else ""
        remarks = []
        if len(self.values) < FEWEST_SEEDS and np.ptp(self.values):
            remarks.append(", ".join(number(value, self.percent) for value in self.values))
        if self.failed:
            remarks.append(f"{self.failed} failed")
        if self.missing > self.failed:
            remarks.append(f"{self.missing - self.failed} without a value")
        return plus_minus(self.mean, self.percent) + (f" ({'; '.join(remarks)})" if remarks else "")


class Cells(dict[tuple[str, str], Cell]):
    """One metric of every run, by task and strategy."""

    def __init__(self, results: Results, metric: str) -> None:
        self.metric = metric
        self.percent = metric in ("t_solve", "t_first")
        scores = results.scores(metric).replace([np.inf, -np.inf], np.nan)
        runs = stacked([scores.assign(failed=False), results.failures[KEY].assign(failed=True)]).drop_duplicates(KEY)
        cells = {key: Cell(group, self.percent) for key, group in runs.sort_values("seed").groupby(KEY[:2])}
        self.tasks = results.tasks
        shown = {strategy for (_, strategy), cell in cells.items() if str(cell)}
        self.strategies = [strategy for strategy in results.strategies if strategy in shown]
        keys = [(task, strategy) for task in self.tasks for strategy in self.strategies]
        super().__init__({key: cells[key] for key in keys if key in cells})

    def text(self, task: str, strategy: str) -> str:
        return str(self.get((task, strategy), ""))


def means_table(cells: Cells) -> Table:
    rows = [[strategy, *(cells.text(task, strategy) for task in cells.tasks)] for strategy in cells.strategies]
    data = pd.DataFrame(
        [[*key, len(cell.values), cell.failed, *cell.mean] for key, cell in cells.items() if str(cell)],
        columns=["task", "strategy", "seeds", "failed", "mean", "low", "high"],
    )
    counts = " to ".join(map(str, sorted({data["seeds"].min(), data["seeds"].max()})))
    return Table(f"{MEANS} Seeds in a cell: {counts}.", [[cells.metric, *cells.tasks], *rows], data)


def seeds_table(cells: Cells) -> Table:
    data = pd.concat([cell.runs for cell in cells.values()]).rename(columns={"score": "value"})
    texts = data["value"].map(lambda value: number(value, cells.percent), na_action="ignore").astype(object)
    texts = texts.fillna("no value").mask(data["failed"], "failed")
    by_seed = data.assign(text=texts).set_index(KEY)["text"].unstack(fill_value="").loc[list(cells)]
    heading = ["task", "strategy", *(f"seed {seed}" for seed in by_seed)]
    return Table(f"{cells.metric} of each run.", [heading, *by_seed.reset_index().to_numpy().tolist()], data)


def verdict(lead: float, is_clear: bool, missing: bool, enough: bool) -> str:
    if missing or not enough:
        return "none: runs are missing" if missing else "none: too few seeds"
    if not is_clear:
        return "the seeds cannot tell"
    return "higher" if lead > 0 else "lower"


def differences_table(cells: Cells, baseline: str) -> Table:
    rows = [["task", "strategy", f"{cells.metric}, less that of {baseline}", "verdict"]]
    data = []
    for (task, strategy), x in cells.items():
        y = cells.get((task, baseline))
        if strategy != baseline and y and len(x.values) and len(y.values):
            lead = intervals.difference(x.values, y.values)
            enough = x.has_interval and y.has_interval
            said = verdict(lead.value, intervals.means_differ(x.values, y.values), x.missing + y.missing > 0, enough)
            lead = lead if enough else Estimate(lead.value)
            rows.append([task, strategy, plus_minus(lead, cells.percent), said])
            data.append([task, strategy, baseline, *lead, said])
    caption = (
        'Difference of the means ± its 95% interval (Welch). "The seeds cannot tell" does not mean equal. '
        "Each row stands alone, so of twenty true ties about one gets a verdict."
    )
    columns = ["task", "strategy", "baseline", "difference", "low", "high", "verdict"]
    return Table(caption, rows, pd.DataFrame(data, columns=columns))


def score_ranges(cells: Cells, given: dict[str, list[float]], better: Better | None) -> dict[str, list[float]]:
    """The scores that count as 0 and 1 on each task. A task on which all runs agree has none."""
    if wrong := [task for task, (worst, best) in given.items() if task not in cells.tasks or worst == best]:
        raise InputError(f"--ranges names {wrong}, but takes two different scores for any of {cells.tasks}")
    if cells.metric.endswith(("return", "return_mean")) or cells.percent:
        better = "lower" if cells.percent else "higher"
    elif given and not better:
        better = "higher" if all(worst < best for worst, best in given.values()) else "lower"
    scores = pd.concat([cell.runs for cell in cells.values()]).dropna(subset="score").groupby("task", sort=False)
    ends = {task: given.get(task, [runs["score"].min(), runs["score"].max()]) for task, runs in scores}
    return {task: sorted(two, reverse=better == "lower") for task, two in ends.items() if better and two[0] != two[1]}


def overall_iqm(cells: Cells, strategy: str, ranges: dict[str, list[float]]) -> Estimate:
    own = [cells[task, strategy] for task in ranges if (task, strategy) in cells]
    if not ranges or len(own) < len(ranges) or any(cell.missing for cell in own):
        return Estimate(math.nan)  # a strategy that lacks its hardest runs would look better
    scaled = [(cell.values - worst) / (best - worst) for cell, (worst, best) in zip(own, ranges.values())]
    iqm = intervals.interquartile_mean(scaled)
    return iqm if all(cell.has_interval for cell in own) else Estimate(iqm.value)


def overall_table(cells: Cells, baseline: str, given: dict[str, list[float]], better: Better | None = None) -> Table:
    ranges = score_ranges(cells, given, better)
    rows = [[f"{cells.metric} across tasks", "IQM", f"P(higher than {baseline})", "verdict"]]
    data = []
    for strategy in cells.strategies:
        iqm, p = overall_iqm(cells, strategy, ranges), Estimate(math.nan)
        row = [strategy, "" if math.isnan(iqm.value) else plus_minus(iqm), "", ""]
        shared = [task for task in cells.tasks if (task, strategy) in cells and (task, baseline) in cells]
        shared = [task for task in shared if cells.text(task, strategy) or cells.text(task, baseline)]
        xs, ys = [cells[task, strategy] for task in shared], [cells[task, baseline] for task in shared]
        if strategy != baseline and shared:
            missing = any(cell.missing for cell in xs + ys)
            seeds = min(len(cell.values) for cell in xs + ys)
            enough = seeds >= FEWEST_SEEDS or seeds * len(shared) >= FEWEST_RANKED
            if enough and not missing:
                p = intervals.probability_higher([x.values for x in xs], [y.values for y in ys])
                row[2] = "{:.2f} ({:.2f} to {:.2f})".format(*p)
            row[3] = verdict(p.value - 0.5, not p.low <= 0.5 <= p.high, missing, enough)
        rows.append(row)
        data.append([strategy, *iqm, baseline, len(shared), *p, row[3]])
    scales = "; ".join(f"{task}: {number(worst)} to {number(best)}" for task, (worst, best) in ranges.items())
    caption = (
        "IQM: the interquartile mean of scores scaled from 0, the worst, to 1, the best "
        f"({scales or 'this needs scores that differ, and --better higher or --better lower'}), if no run is missing. "
        "P: the chance that one of its runs scores higher on a task that both have. Both with 95% intervals."
    )
    columns = ["strategy", "iqm", "iqm_low", "iqm_high", "baseline", "shared_tasks", "p", "p_low", "p_high", "verdict"]
    return Table(caption, rows, pd.DataFrame(data, columns=columns))
