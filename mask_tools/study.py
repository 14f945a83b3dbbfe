"""Runs a study: any scripts over a grid of tasks, strategies and seeds.

    python -m mask_tools.study my_study.toml

Stop it at any time. The same command skips what has finished, and resumes or restarts the rest. A study's file:

    seeds = [1, 2, 3, 4, 5]
    [[grid]]
    tasks = { maze = "envs:Maze-v0", taxi = "Taxi-v4" }
    flags = "--env-id $task --total-timesteps 50000"
    strategies = { full = "ppo_mask.py", mine = "my_ppo.py --ent-coef 0" }
"""

import shlex
import signal
import sys
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

import tyro

from mask_tools.errors import InputError, run_program
from mask_tools.optional import needs_extra
from mask_tools.studies.grid import Key, Row, Trial, read_study
from mask_tools.studies.launch import Launch

with needs_extra("studies"):
    from mask_tools.studies.jobs import run_all, starter
    from mask_tools.studies.records import Records, is_current


@dataclass
class Args:
    study: tyro.conf.Positional[str]  # the study's .toml file
    jobs: int = 2  # runs at a time
    only: tuple[str, ...] = ()  # only the runs whose task/strategy/seed matches one of these, as in '4x4/*/1'
    runs_dir: Path | None = None  # where the runs' folders go (None: runs/STUDY)
    results: Path | None = None  # where runs.csv and curves.csv go (None: --runs-dir)
    dry_run: bool = False  # print the commands that are still to run, and run nothing
    track: bool = False  # log to wandb, with the strategy as the group and the task as the job type
    executor: Literal["processes", "slurm", "submitit-local"] = "processes"  # the last tries submitit without Slurm
    submitit: str = "{}"  # submitit's settings as JSON, such as '{"slurm_partition": "cpu", "timeout_min": 120}'
    rerun: bool = False  # set aside the runs whose code or flags have changed, and run them again


def find_changes(trials: list[Trial], runs_dir: Path, rows: dict[Key, Row]) -> dict[Trial, list[str]]:
    """The stored runs that differ from `trials`, with the reasons. A seed that the study no longer lists counts too."""
    cells = {trial.key[:2]: trial for trial in trials}
    stored = [replace(cells[key[:2]], seed=int(key[2])) for key in rows if key[:2] in cells]
    changes = {}
    for trial in dict.fromkeys(trials + stored):
        launch = Launch(trial, runs_dir / trial.name)
        reasons = launch.changes() if launch.has_work() else []
        if not reasons and trial.key in rows:  # the row may have outlived its folder
            reasons = trial.changes_since(rows[trial.key]["command"], rows[trial.key].get("fingerprint", ""))
        if reasons:
            changes[trial] = reasons
    return changes


def describe(changes: dict[Trial, list[str]]) -> str:
    seeds: dict[tuple[str, str], list[str]] = {}
    for trial, reasons in changes.items():
        seeds.setdefault((f"{trial.task}/{trial.strategy}", "; ".join(reasons)), []).append(str(trial.seed))
    lines = [f"  {cell}, seeds {', '.join(numbers)}: {reasons}" for (cell, reasons), numbers in seeds.items()]
    return "\n".join([f"{len(changes)} stored runs differ from what the study would run now:", *lines])


def main(args: Args) -> None:
    if args.jobs < 1:
        raise InputError(f"--jobs must be at least 1, not {args.jobs}")
    trials = read_study(args.study)
    chosen = [trial for trial in trials if any(fnmatchcase("/".join(trial.key), one) for one in args.only or ["*"])]
    if not chosen:
        raise InputError(f"--only {args.only} matches no run; the first is {'/'.join(trials[0].key)}")
    runs_dir = args.runs_dir or Path("runs", trials[0].study)
    records = Records(args.results or runs_dir, trials)
    rows = records.rows()
    strategies = {trial.strategy for trial in chosen}  # a row of a table holds all tasks and seeds of a strategy
    changes = find_changes([trial for trial in trials if trial.strategy in strategies], runs_dir, rows)
    if changes and not args.rerun:
        advice = "Add --rerun to set them aside and run them again, or give the new version a strategy of its own"
        raise InputError(f"{describe(changes)}\n{advice}. Nothing is deleted, and mask_tools.report still reads them.")
    to_do = [trial for trial in chosen if trial in changes or not is_current(rows.get(trial.key, {}), trial)]
    launches = [Launch(trial, runs_dir / trial.name, args.track) for trial in to_do]
    if args.dry_run:
        for launch in launches:
            if launch.trial in changes or not launch.finished():
                variables = [f"{name}={shlex.quote(value)}" for name, value in launch.variables.items()]
                print(*variables, "python", shlex.join(launch.words))
        return

    start = starter(args.executor, runs_dir / "submitit", args.submitit)
    if changes:
        print(f"{describe(changes)}\nthey are kept in folders with `set-aside` in their names")
        for trial in changes:
            Launch(trial, runs_dir / trial.name).set_aside()
        records.set_aside({trial.key for trial in changes})
    print("scripts:", ", ".join(dict.fromkeys(trial.path for trial in chosen)))
    print(f"{len(chosen) - len(launches)} of {len(chosen)} runs are already recorded in {records.folder}")
    print(f"each run writes its progress to a log.txt under {runs_dir}", flush=True)
    failed = run_all(launches, start, args.jobs, records)
    print(f"for tables and figures: python -m mask_tools.report {shlex.quote(str(records.folder))}")
    if failed:
        raise InputError(f"{len(failed)} runs failed, and the same command tries them again: {', '.join(failed)}")


if __name__ == "__main__":
    for signum in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(signum) != signal.SIG_IGN:  # as under nohup
            signal.signal(signum, signal.default_int_handler)
    try:
        run_program(main, Args, __doc__)
    except OSError as error:
        sys.exit(f"error: {error}. If the folder is full or read-only, choose another --runs-dir or --results")
    except KeyboardInterrupt:
        print("stopped; the same command goes on from here")
        sys.exit(130)
