"""Our defaults against MaskablePPO on eight tasks that we did not write, with the same CPU time for every run.

    python -m benchmark.outside
    python -m benchmark.outside --learners ours --tasks taxi 2048 --seeds 11 12 13

It ends with a table that compares our new runs with our published ones. It needs benchmark/requirements-outside.txt,
and a system that can fork.
"""

import json
from functools import partial
from itertools import product
from pathlib import Path
from typing import Literal

from benchmark import store
from benchmark.outside import ours, report
from benchmark.outside.tasks import TASKS, random_play, score

Learner = Literal["ours", "peer", "peer-with-our-settings"]


def measure(name: str, learner: Learner, seed: int, seconds: float, settings: str) -> store.Row:
    task, changes = TASKS[name], json.loads(settings)
    clock = ours.Clock(seconds, partial(score, task))
    if learner == "ours":
        steps = ours.train(task, seed, changes, clock)
    else:
        from benchmark.peers import maskable_ppo  # only now, so that our side runs without sb3-contrib

        steps = maskable_ppo.train(task, seed, None if learner == "peer" else ours.ppo_mask.Args(**changes), clock)
    curve = " ".join(f"{used:.1f}:{value:.6g}" for used, value in clock.curve)
    return {"score": f"{clock.curve[-1][1]:.6g}", "steps": steps, "curve": curve}


def yardstick(name: str, kind: str) -> store.Row:
    task = TASKS[name]
    return {"score": f"{random_play(task) if kind == 'random' else task.reference(task):.6g}"}


def main(
    tasks: tuple[str, ...] = tuple(TASKS),
    learners: tuple[Learner, ...] = ("ours", "peer", "peer-with-our-settings"),
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5),
    seconds: float = 60.0,
    settings: str = "{}",
    results: Path = store.NEW / "outside.csv",
) -> None:
    """
    Args:
        seconds: CPU time of each run.
        settings: flags of ppo_mask.py to change, as JSON.
        results: the file of the runs. Those in it are skipped, so give a new one after a change to the script.
    """
    if unknown := set(tasks) - set(TASKS):
        raise SystemExit(f"error: no {sorted(unknown)} among the tasks {list(TASKS)}")
    if seconds <= 0:
        raise SystemExit(f"error: --seconds must be above 0, not {seconds}")
    stored = {(row["seconds"], row["settings"]) for row in store.read(results) if row["seed"]}
    if stored - {(str(seconds), settings)}:
        raise SystemExit(f"error: {results} holds runs with other --seconds or --settings: give another --results")

    for seed, name, learner in product(seeds, tasks, learners):
        key = {"task": name, "learner": learner, "seed": seed, "seconds": seconds, "settings": settings}
        store.run_once(results, key, partial(measure, name, learner, seed, seconds, settings))
    for name, kind in product(tasks, ("random", "reference")):
        store.run_once(results, {"task": name, "learner": kind, "seed": ""}, partial(yardstick, name, kind))
    print(report.beside_the_published(results))
