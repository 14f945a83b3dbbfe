"""Gathers what a report is made from, out of studies' results and plain run folders."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from mask_tools.errors import InputError
from mask_tools.studies.events import event_files
from mask_tools.studies.grid import WINDOW
from mask_tools.studies.names import SET_ASIDE
from mask_tools.studies.plain_runs import read_plain_runs
from mask_tools.studies.records import FILES, KEY, read_records, stacked
from mask_tools.studies.summary import SHORT_NAMES

NOT_MEASURES = ["seed", "steps", "window", "solved", "percent", "seconds"]


def measures(table: pd.DataFrame) -> list[str]:
    numbers = table.select_dtypes("number").dropna(axis=1, how="all")
    return [column for column in numbers if column not in NOT_MEASURES]


class Results(NamedTuple):
    runs: pd.DataFrame  # a row for each finished run
    curves: pd.DataFrame  # a row for each 2% of a run, and a column for each tag
    failures: pd.DataFrame
    tasks: list[str]
    strategies: list[str]
    metrics: list[str]

    def curve_column(self, tag: str) -> str:
        column = SHORT_NAMES.get(tag, tag)
        if column not in measures(self.curves):
            raise InputError(f"no run logged {tag}. Those that were read are {measures(self.curves)}")
        return column

    def scores(self, metric: str) -> pd.DataFrame:
        """Each run's key and `score`: a column of runs.csv, or else the last point of a tag's curve."""
        if metric in self.metrics:
            return self.runs[KEY].assign(score=self.runs[metric])
        if SHORT_NAMES.get(metric, metric) not in measures(self.curves):
            cause = ", since episodes were cut or none was played" if metric in self.runs else ""
            raise InputError(f"no run has the metric {metric}{cause}: choose a tag, or one of {self.metrics}")
        last = self.curves.sort_values("percent").groupby(KEY)[self.curve_column(metric)].last()
        return self.runs[KEY].join(last.rename("score"), on=KEY)


def sources_in(folder: Path) -> Iterator[Path]:
    """Folders of studies' results and of runs, at any depth."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}: give a study's results, or folders of runs")
    if (folder / "runs.csv").is_file() or event_files(folder):
        yield folder
        return
    for inner in sorted(folder.iterdir()):
        if inner.is_dir() and SET_ASIDE not in inner.name:
            yield from sources_in(inner)


def versions_apart(runs: pd.DataFrame, curves: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Where the seeds of a cell ran different code or flags, each version becomes a strategy of its own."""
    version = runs.get("fingerprint", pd.Series("", runs.index)).fillna("").replace("", "unknown")
    mixed = version.groupby([runs["task"], runs["strategy"]]).transform("nunique") > 1
    names = runs["strategy"].mask(mixed, runs["strategy"] + " (" + version + ")")
    curves = curves.merge(runs[KEY].assign(new_name=names))
    return runs.assign(strategy=names), curves.assign(strategy=curves.pop("new_name"))


def with_masking_removed(runs: pd.DataFrame, failures: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Adds what --eval-unmasked measured, as a strategy of its own, which lacks the same seeds."""
    unmasked = runs.filter(like="eval_unmasked_").dropna(how="all")
    removed = unmasked.rename(columns=lambda name: name.removeprefix("eval_unmasked_")).join(runs[KEY])
    failed = failures[failures["strategy"].isin(removed["strategy"])].copy()
    removed["strategy"] += " removed"
    failed["strategy"] += " removed"
    return stacked([runs.drop(columns=unmasked.columns), removed]), stacked([failures, failed])


def read_results(folders: list[Path], tags: list[str] | None = None, window: int = WINDOW) -> Results:
    """A study has stored all of its tags. Of a plain run, only `tags` and the returns are read."""
    sources = list({source.resolve(): source for folder in folders for source in sources_in(folder)}.values())
    if not sources:
        raise InputError(f"there is no runs.csv and no TensorBoard file in the folders {list(map(str, folders))}")
    studies = [source for source in sources if (source / "runs.csv").is_file()]
    plain = read_plain_runs([source for source in sources if source not in studies], tags or [], window)

    def table(name: str) -> pd.DataFrame:
        stored = [read_records(study, name) for study in studies]
        return stacked([pd.DataFrame(columns=FILES[name]), *stored, *plain[name]])

    runs, curves, failures = table("runs.csv"), table("curves.csv"), table("failures.csv")
    if runs.empty:
        raise InputError("\n  ".join(["no run has finished:", *failures["reason"]]))
    if len(twice := runs[runs.duplicated(KEY)]):
        advice = "report these folders one at a time, or give the strategies different names"
        raise InputError(f"the run {'/'.join(map(str, twice[KEY].iloc[0]))} is there twice: {advice}")
    runs, curves = versions_apart(runs, curves)
    early = curves[curves["percent"] <= 10].groupby(KEY)["return"].mean()  # t_solve would hide a fast start
    runs, failures = with_masking_removed(runs.join(early.rename("early_return"), on=KEY), failures)
    tasks, strategies = (list(dict.fromkeys([*runs[name], *failures[name]])) for name in ("task", "strategy"))
    return Results(runs, curves, failures, tasks, strategies, measures(runs))
