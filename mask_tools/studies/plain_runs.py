"""Reads run folders that belong to no study. The env is the task, and --exp-name is the strategy."""

import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from mask_tools.errors import InputError
from mask_tools.runs.origin import script_copies
from mask_tools.studies.commands import Flags, dashed, that_matter
from mask_tools.studies.events import STEP, Logged, event_files, read_events
from mask_tools.studies.grid import Row
from mask_tools.studies.records import FILES, KEY
from mask_tools.studies.scripts import outline
from mask_tools.studies.summary import NEEDED_TAGS, summarise


@dataclass
class PlainRun:
    folder: Path
    name: str
    task: str = "unknown task"
    seed: int = 0
    settings: Flags = field(default_factory=dict)  # as they would be added to the name: "--gamma 0.9"
    summary: tuple[Row, pd.DataFrame] | None = None
    failure: str = ""


def check_finished(folder: Path, logged: Logged) -> None:
    """A minimal script leaves no mark at its end, but its last step tells."""
    reached = max((entries[-1, STEP] for entries in logged.tags.values()), default=0)
    planned = float(logged.flags.get("total_timesteps", 0))
    # Some scripts, as CleanRL's do, round down to whole rollouts or log only now and then.
    if not (folder / "result.json").exists() and ("eval_only" in logged.flags or reached < 0.98 * planned):
        raise InputError(f"{folder} has not finished: it is at step {reached:.0f} of {planned:.0f}")
    outcome = folder / "exit_code.txt"
    if outcome.exists() and outcome.read_text() != "0":
        raise InputError(f"{folder} ended with the exit code {outcome.read_text()}")


def read_plain_run(folder: Path, tags: list[str], window: int) -> PlainRun:
    run = PlainRun(folder, folder.name)
    try:
        logged = read_events(folder, [*NEEDED_TAGS, *tags])
        if not {"env_id", "exp_name", "seed"} <= logged.flags.keys():
            raise InputError(f"{folder} has no `hyperparameters` text with env_id, exp_name and seed")
        flags = that_matter(logged.flags)
        task = f"{flags.pop('env_id')} {flags.pop('env_kwargs', '{}')}".removesuffix(" {}")
        run = PlainRun(folder, logged.flags["exp_name"], task, int(logged.flags["seed"]))
        run.settings = {name: f"{dashed(name)} {value}" for name, value in flags.items()}
        if copies := script_copies(folder):
            run.settings["(script)"] = f"({outline(copies[-1].read_bytes()).code})"
        check_finished(folder, logged)
        run.summary = summarise(folder, logged, window, None)
    except (InputError, OSError, ValueError, SyntaxError) as error:
        run.failure = str(error)
    return run


def read_plain_runs(folders: list[Path], tags: list[str], window: int) -> dict[str, list[pd.DataFrame]]:
    """The rows that a study would have stored. One seed counts once, with its latest finished run."""
    runs = [read_plain_run(folder, tags, window) for folder in folders]
    runs.sort(key=lambda run: (run.summary is not None, [path.name for path in event_files(run.folder)]))
    first = {(run.name, run.task): run.settings for run in runs}
    differing: dict[str, set[str]] = defaultdict(set)  # runs of one name are never mixed if their settings differ
    for run in runs:
        differing[run.name] |= {name for name, _ in run.settings.items() ^ first[run.name, run.task].items()}
    latest: dict[tuple[str, str, int], PlainRun] = {}
    for run in runs:
        added = [run.settings[name] for name in sorted(differing[run.name] & run.settings.keys())]
        key = (run.task, " ".join([run.name, *added]), run.seed)
        if key in latest:
            print(f"note: {latest[key].folder} is left out, since {run.folder} repeats its seed", file=sys.stderr)
        latest[key] = run
    rows, curves, failures = [], [], []
    for key, run in sorted(latest.items()):
        if run.summary:
            rows.append(dict(zip(KEY, key)) | run.summary[0])
            curves.append(run.summary[1].assign(**dict(zip(KEY, key))))
        else:
            failures.append([*key, run.failure])
    failed = pd.DataFrame(failures, columns=FILES["failures.csv"])
    return {"runs.csv": [pd.DataFrame(rows)], "curves.csv": curves, "failures.csv": [failed]}
