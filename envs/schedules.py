"""Turns the best episode of a job shop run into a schedule: checked, as a table and as a Gantt chart.

    python -m envs.schedules runs/shop

The run needs --eval-best-of. This writes schedule.csv and schedule.png into its folder, and needs matplotlib.
"""

import csv
import hashlib
import json
import sys
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro

from envs.job_shop import Instance, JobShop

STALE = "{} was made for another instance: has the shop's file changed? Evaluate the run again with --eval-best-of"


class Operation(NamedTuple):
    job: int
    step: int  # within its job
    machine: int
    start: float
    end: float


def operations_of(shop: JobShop, copy: int) -> tuple[Instance, list[Operation]]:
    """The instance that a copy has just finished, and its schedule."""
    instance = Instance(shop.routes[copy, :, : shop.operations], shop.durations[copy, :, : shop.operations])
    schedule = []
    for job, step in np.argwhere(instance.machines >= 0).tolist():
        start = float(shop.starts[copy, job, step])
        end = start + float(instance.durations[job, step])
        schedule.append(Operation(job, step, int(instance.machines[job, step]), start, end))
    return instance, schedule


def checked_makespan(instance: Instance, schedule: list[Operation]) -> float:
    """Raises ValueError unless the schedule is feasible. It knows the rules of a job shop, and nothing of the env."""
    if sorted([each.job, each.step] for each in schedule) != np.argwhere(instance.machines >= 0).tolist():
        raise ValueError("the schedule does not hold each operation once")
    for each in schedule:
        machine, duration = (table[each.job, each.step] for table in instance)
        if each.machine != machine or each.start < 0 or each.end != each.start + duration:
            raise ValueError(f"{each} should take {duration:g} on machine {machine}, from time 0 or later")
    for before, after in pairwise(sorted(schedule)):
        if before.job == after.job and after.start < before.end:
            raise ValueError(f"{after} starts before {before} of the same job has ended")
    for before, after in pairwise(sorted(schedule, key=lambda each: (each.machine, each.start, each.end))):
        if before.machine == after.machine and after.start < before.end:
            raise ValueError(f"{before} and {after} use their machine at the same time")
    return max(each.end for each in schedule)


def draw_gantt(schedule: list[Operation], path: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    machines = sorted({each.machine for each in schedule})
    makespan = max(each.end for each in schedule)
    figure = Figure(figsize=(11, 1.2 + 0.3 * len(machines)), layout="constrained")
    axes = figure.subplots()
    for job, _, machine, start, end in schedule:
        axes.barh(machine, end - start, left=start, color=colormaps["tab20"](job % 20), edgecolor="white")
        if end - start > makespan / 80:  # wide enough for its job's number
            axes.text((start + end) / 2, machine, str(job), ha="center", va="center", fontsize=7)
    axes.set(xlabel="time", ylabel="machine", yticks=machines, title=f"Makespan {makespan:.10g}")
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)


def replay(run_dir: Path, problem: int) -> tuple[Instance, list[Operation]]:
    path = run_dir / "best_episodes.json"
    if not path.is_file():
        raise ValueError(f"there is no {path}: evaluate the run with --eval-best-of")
    stored = json.loads(path.read_text("utf-8"))
    if not stored["env_id"].endswith(":JobShop"):
        raise ValueError(f"{path} is of {stored['env_id']}, which is no job shop")
    if problem not in range(len(stored["episodes"])):
        raise ValueError(f"--problem must be from 0 to {len(stored['episodes']) - 1}")
    for file, digest in stored.get("sha256", {}).items():
        if hashlib.sha256(Path(file).read_bytes()).hexdigest() != digest:
            raise ValueError(STALE.format(path))
    episode = stored["episodes"][problem]
    shop = JobShop(**{"num_envs": stored["num_envs"]} | stored["env_kwargs"])
    obs, _ = shop.reset(seed=episode["seed"])
    index = episode["copy"]
    total = 0.0
    for job in episode["actions"]:
        if job not in np.flatnonzero(obs["action_mask"][index]):
            raise ValueError(STALE.format(path))
        jobs = obs["action_mask"].argmax(1)  # for the other envs
        jobs[index] = job
        obs, rewards, *_ = shop.step(jobs)
        total += rewards[index]
    if obs["action_mask"][index].any() or not np.isclose(total, episode["return"]):
        raise ValueError(STALE.format(path))
    return operations_of(shop, index)


def main(run_dir: tyro.conf.Positional[Path], problem: int = 0) -> None:
    """
    Args:
        problem: which of the run's --eval-episodes.
    """
    try:
        instance, schedule = replay(run_dir, problem)
        makespan = checked_makespan(instance, schedule)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    with (run_dir / "schedule.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([Operation._fields, *schedule])
    print(f"feasible, with a makespan of {makespan:.10g}: {run_dir / 'schedule.csv'}")
    try:
        draw_gantt(schedule, run_dir / "schedule.png")
    except ModuleNotFoundError as error:
        sys.exit(f"error: the chart needs {error.name}: pip install matplotlib")
    print(f"drawn in {run_dir / 'schedule.png'}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
