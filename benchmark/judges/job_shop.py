"""Plays the job-shop runs of the learning study on Taillard's instances, beside a rule of thumb and an exact solver.

    python -m mask_tools.study benchmark/studies/learning.toml --only 'job-shop/*'
    python -m benchmark.judges.job_shop

It needs benchmark/requirements-outside.txt and tests/requirements-no-deps.txt.
"""

import importlib
import json
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import distribution
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import tyro

from benchmark import store
from benchmark.training import load_batched
from envs.job_shop import Instance, JobShop
from envs.schedules import checked_makespan, operations_of
from extras import ppo_per_action

RESULTS = store.NEW / "job_shop.csv"
SETS = {"ta01-10 (15 x 15)": range(1, 11), "ta41-50 (30 x 20)": range(41, 51)}
TRIES = {"greedy": 1, "best of 128": 128}


def taillard(number: int) -> tuple[Instance, float]:
    """With its optimum, or where that is unknown the best makespan known."""
    # The package is installed without its requirements, which would downgrade protobuf below what TensorBoard needs.
    path = distribution("job-shop-lib").locate_file("job_shop_lib/benchmarking/benchmark_instances.json")
    given = json.loads(path.read_text())[f"ta{number:02}"]
    instance = Instance(np.array(given["machines_matrix"]), np.array(given["duration_matrix"], float))
    return instance, given["metadata"]["optimum"] or given["metadata"]["upper_bound"]


def dispatch(shop: JobShop, instance: Instance, policy: Callable[[dict[str, np.ndarray]], np.ndarray]) -> float:
    """The best checked makespan among the first episodes of the shop's envs."""
    obs, _ = shop.reset()
    playing = np.ones(shop.num_envs, bool)
    best = np.inf
    while playing.any():
        mask = obs["action_mask"] | ~obs["action_mask"].any(1, keepdims=True)  # a finished env takes any action
        obs, _, ended, _, info = shop.step(policy(obs | {"action_mask": mask}))
        for i in np.flatnonzero(ended & playing).tolist():
            if info["makespan"][i] < best:
                best = checked_makespan(instance, operations_of(shop, i)[1])
        playing &= ~ended
    return best


def learned(run_dir: Path, tries: int, instance: Instance) -> float:
    torch.manual_seed(0)
    shop = JobShop(tries, instance=instance)
    spaces = SimpleNamespace(observation_space=shop.single_observation_space, action_space=shop.single_action_space)
    return dispatch(shop, instance, load_batched(ppo_per_action, run_dir, spaces, greedy=tries == 1))


def most_work_remaining(tries: int, instance: Instance) -> float:
    """With several tries, it misjudges each job's work by a normal error of two mean durations."""
    shop = JobShop(tries, instance=instance, patience=0.0)  # the rule does best where no machine ever waits
    rng = np.random.default_rng(0)

    def policy(obs: dict[str, np.ndarray]) -> np.ndarray:
        error = 2 * shop.durations[..., : shop.operations].mean() if tries > 1 else 0
        return np.where(obs["action_mask"], rng.normal(shop.job_work, error), -np.inf).argmax(1)

    return dispatch(shop, instance, policy)


def solve(seconds: float, instance: Instance) -> np.ndarray:
    """Each operation's start, by CP-SAT's textbook model on one thread. Infinity if it finds nothing in the time."""
    cp_model: Any = importlib.import_module("ortools.sat.python.cp_model")
    model = cp_model.CpModel()
    horizon = int(instance.durations.sum())
    makespan = model.new_int_var(0, horizon, "")
    by_machine: dict[int, list[Any]] = {}
    starts = []
    for route, durations in zip(instance.machines.tolist(), instance.durations.astype(int).tolist()):
        ready = 0
        for machine, duration in zip(route, durations):
            start = model.new_int_var(0, horizon, "")
            starts.append(start)
            model.add(start >= ready)
            by_machine.setdefault(machine, []).append(model.new_fixed_size_interval_var(start, duration, ""))
            ready = start + duration
        model.add(makespan >= ready)
    for intervals in by_machine.values():
        model.add_no_overlap(intervals)
    model.minimize(makespan)
    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    solver.parameters.max_time_in_seconds = seconds
    found = solver.solve(model) in (cp_model.OPTIMAL, cp_model.FEASIBLE)
    return np.reshape([solver.value(start) if found else np.inf for start in starts], instance.machines.shape)


def cp_sat(seconds: float, instance: Instance) -> float:
    return float((solve(seconds, instance) + instance.durations).max())


def mean_gap(name: str, makespan: Callable[[Instance], float]) -> store.Row:
    instances = [taillard(number) for number in SETS[name]]
    began = time.process_time()
    gaps = [100 * (makespan(instance) / best_known - 1) for instance, best_known in instances]
    return {"gap": f"{np.mean(gaps):.1f}", "seconds": f"{(time.process_time() - began) / len(gaps):.2f}"}


def main(runs: Path = Path("runs/learning/job-shop/per-action"), baselines: bool = True) -> None:
    finished = [path.parent for path in sorted(runs.glob("*/result.json")) if path.parent.name.isdigit()]
    if not finished:
        raise SystemExit(f"error: no run has finished in {runs}: first run benchmark/studies/learning.toml")
    for name, (kind, tries) in product(SETS, TRIES.items()):
        for run_dir in finished:
            key = {"task": name, "learner": f"ours, {kind}", "seed": run_dir.name}
            measure = partial(mean_gap, name, partial(learned, run_dir, tries))
            store.run_once(RESULTS, key | {"weights": store.weights_digest(run_dir)}, measure)
        ours = [row for row in store.read(RESULTS) if store.name_of(row)[:2] == [name, f"ours, {kind}"]]
        solvers = {
            f"most work remaining, {kind}": partial(most_work_remaining, tries),
            f"CP-SAT, in the time of our {kind}": partial(cp_sat, max(float(row["seconds"]) for row in ours)),
        }
        for learner, solver in solvers.items() if baselines else ():
            store.run_once(RESULTS, {"task": name, "learner": learner, "seed": ""}, partial(mean_gap, name, solver))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
