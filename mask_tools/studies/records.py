"""Keeps a study's results in three CSV files, which are all that a report needs."""

import math
import time
from pathlib import Path

import pandas as pd

from mask_tools.studies.events import read_events
from mask_tools.studies.grid import Key, Row, Trial
from mask_tools.studies.names import SET_ASIDE
from mask_tools.studies.sheets import read_sheet, write_sheet
from mask_tools.studies.summary import summarise

KEY = ["task", "strategy", "seed"]
# Each file, with the columns that it always has. runs.csv is written last, since it marks a run as recorded.
FILES = {
    "curves.csv": [*KEY, "percent", "return"],
    "failures.csv": [*KEY, "reason"],
    "runs.csv": [*KEY, "steps", "return"],
}


def read_records(folder: Path, name: str) -> pd.DataFrame:
    if not (folder / name).exists():
        return pd.DataFrame(columns=FILES[name])
    return read_sheet(folder / name, FILES[name]).astype({"seed": int}).drop_duplicates()


def keys_of(table: pd.DataFrame) -> list[Key]:
    return list(zip(table["task"], table["strategy"], table["seed"].astype(str)))


def stacked(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """An empty table would turn every column into objects."""
    return pd.concat([table for table in tables if len(table)] or tables[:1], ignore_index=True)


def is_current(row: Row, trial: Trial) -> bool:
    """Whether a stored row's figures were worked out as the study now defines them."""
    solved = math.nan if trial.solved is None else trial.solved
    return row.get("window") == trial.window and f"{row.get('solved', math.nan):.5g}" == f"{solved:.5g}"


class Records:
    """What is added waits for `save`, which rewrites whole files."""

    def __init__(self, folder: Path, trials: list[Trial]) -> None:
        self.folder = folder
        self.order = {trial.key: i for i, trial in enumerate(trials)}
        self.new: dict[Key, dict[str, pd.DataFrame]] = {}  # for each run, its rows of each file

    def rows(self) -> dict[Key, Row]:
        runs = read_records(self.folder, "runs.csv")
        return dict(zip(keys_of(runs), runs.to_dict("records")))

    def add(self, trial: Trial, run_folder: Path) -> Row:
        row, curves = summarise(run_folder, read_events(run_folder), trial.window, trial.solved)
        key = {"task": trial.task, "strategy": trial.strategy, "seed": trial.seed}
        row = key | row | {"fingerprint": trial.fingerprint, "command": trial.command}
        self.new[trial.key] = {"runs.csv": pd.DataFrame([row]), "curves.csv": curves.assign(**key)}
        return row

    def add_failure(self, trial: Trial, reason: str) -> None:
        row = [trial.task, trial.strategy, trial.seed, reason]
        self.new[trial.key] = {"failures.csv": pd.DataFrame([row], columns=FILES["failures.csv"])}

    def save(self) -> None:
        if not self.new:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        for name in FILES:
            added = {key: tables[name] for key, tables in self.new.items() if name in tables}
            replaced = self.new if name == "failures.csv" else added  # so a failure never costs a stored result
            old = read_records(self.folder, name)
            table = stacked([old.loc[[key not in replaced for key in keys_of(old)]], *added.values()])
            places = pd.Series([self.order.get(key, len(self.order)) for key in keys_of(table)])
            columns = sorted(table.columns, key=lambda column: (column not in KEY, column == "command"))
            if name == "failures.csv" and table.empty:
                (self.folder / name).unlink(missing_ok=True)
            else:
                write_sheet(self.folder / name, table.iloc[places.argsort(kind="stable")][columns])
        self.new = {}

    def set_aside(self, keys: set[Key]) -> None:
        """Moves those runs' rows into a folder of their own, which a report can still be made of."""
        if not keys & self.rows().keys():
            return
        target = self.folder / f"{SET_ASIDE}{time.time_ns()}"
        target.mkdir()
        tables = {name: read_records(self.folder, name) for name in ("runs.csv", "curves.csv")}
        for name, table in tables.items():  # both copies are whole before anything is taken away
            write_sheet(target / name, table.loc[[key in keys for key in keys_of(table)]])
        for name, table in tables.items():
            write_sheet(self.folder / name, table.loc[[key not in keys for key in keys_of(table)]])
