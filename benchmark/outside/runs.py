"""Our defaults against MaskablePPO on twelve tasks that we did not write, with the same CPU time for every run.

    python -m benchmark.outside
    python -m benchmark.outside --learners ours --tasks taxi 2048 --seeds 101 102 103

It ends with the tables of these runs, in which published runs stand in for any learner that was left out.
It needs benchmark/requirements-outside.txt, and a system that can fork.
"""

import json
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal

import ppo_mask
from benchmark import store
from benchmark.outside import report
from benchmark.outside.tasks import TASKS, Task, random_play, score
from benchmark.training import Clock, quiet_folder, train_on_the_clock

Learner = Literal["ours", "peer", "peer-tuned"]


def train_ours(task: Task, seed: int, settings: dict[str, Any], clock: Clock) -> int:
    env_id = f"{task.make.__module__}:{task.make.__name__}"
    with quiet_folder() as run_dir:
        args = ppo_mask.Args(env_id=env_id, seed=seed, run_dir=run_dir, cuda=False, eval_episodes=0, **settings)
        return train_on_the_clock(ppo_mask, args, clock)


def measure(name: str, learner: Learner, seed: int, seconds: float, settings: str) -> store.Row:
    task = TASKS[name]
    clock = Clock(seconds, partial(score, task))
    if learner == "ours":
        steps = train_ours(task, seed, json.loads(settings), clock)
    else:
        from benchmark.peers import maskable_ppo  # only now, so that our side runs without sb3-contrib

        steps = maskable_ppo.train(task, seed, learner == "peer-tuned", clock)
    if clock.used < seconds:
        raise RuntimeError(f"{learner} stopped on {name} after {clock.used:.1f} of its {seconds} seconds")
    curve = " ".join(f"{used:.1f}:{value:.6g}" for used, value in clock.curve)
    return {"score": f"{clock.curve[-1][1]:.6g}", "steps": steps, "curve": curve}


def yardstick(name: str, kind: str) -> store.Row:
    task = TASKS[name]
    return {"score": f"{random_play(task) if kind == 'random' else task.reference(task):.6g}"}


def main(
    tasks: tuple[str, ...] = tuple(TASKS),
    learners: tuple[Learner, ...] = ("ours", "peer", "peer-tuned"),
    seeds: tuple[int, ...] = (11, 12, 13),
    seconds: float = 60.0,
    settings: str = "{}",
    results: Path = store.NEW / "outside.csv",
) -> None:
    """
    Args:
        seconds: CPU time of each run.
        settings: flags of ppo_mask.py to change, as JSON. The peers ignore them.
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
    runs = report.read_runs(store.merged(store.read(report.PUBLISHED), store.read(results)))
    for measure_name, title in report.MEASURES.items():
        print(f"{title}:\n\n{report.table(runs, measure_name, tasks)}")
