"""Compares PPO from a clone with PPO alone: on a sparse reward, and on the job shop in equal CPU time.

    python -m benchmark.imitation vault
    python -m benchmark.imitation job-shop

The job shop needs benchmark/requirements-outside.txt and tests/requirements-no-deps.txt.
"""

import importlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

import ppo_mask
from benchmark import store
from benchmark.judges.job_shop import learned, mean_gap, solve
from benchmark.training import Clock, load_batched, quiet_folder, train_on_the_clock
from envs.job_shop import Instance, JobShop
from extras import imitate_mask, ppo_per_action

CLONING_SHARE = 0.25  # of the time on the job shop


def vault(seed: int, folder: Path, clones: bool) -> store.Row:
    """With the defaults of both scripts. Without a clone, PPO gets its steps too."""
    flags: dict[str, Any] = {"env_id": "envs:Vault-v0", "seed": seed, "eval_episodes": 1000}
    figures = {}
    if clones:
        clone = imitate_mask.train(
            imitate_mask.Args(teacher="envs.vault:apprentice", run_dir=f"{folder}/clone", **flags)
        )
        figures = {"teacher": clone["teacher_return_mean"], "clone": clone["eval_return_mean"]}
        figures["agreement"] = clone["held_out_agreement"]
        flags["init_from"] = clone["run_dir"]
    steps = 60_000 if clones else 60_000 + imitate_mask.Args.total_timesteps
    result = ppo_mask.train(ppo_mask.Args(total_timesteps=steps, run_dir=f"{folder}/ppo", **flags))
    figures["after_PPO"] = result["eval_return_mean"]
    return {name: f"{value:.3f}" for name, value in figures.items()}


class SolvedShop(JobShop):
    """CP-SAT solves each instance as it is dealt. The teacher takes the legal job that starts first in its schedule."""

    def __init__(self, num_envs: int, size: int) -> None:
        super().__init__(num_envs, jobs=size, machines=size)
        self.plans = np.zeros_like(self.durations)

    def deal(self, shops: np.ndarray) -> None:
        super().deal(shops)
        for shop in shops:
            instance = Instance(self.routes[shop, :, : self.operations], self.durations[shop, :, : self.operations])
            self.plans[shop, :, : self.operations] = solve(10, instance)

    def teacher(self) -> np.ndarray:
        starts = np.take_along_axis(self.plans, self.position[..., None], -1)[..., 0]
        return np.where(self.legal, starts, np.inf).argmin(1)


def mean_makespan(policy: Callable[[JobShop, Any], np.ndarray]) -> str:
    """Of the same 1,000 random instances of 10 x 10."""
    shop = JobShop(1000)
    obs, _ = shop.reset(seed=0)
    makespans = np.zeros(shop.num_envs)
    while not makespans.all():
        obs, _, ended, _, info = shop.step(policy(shop, obs))
        makespans = np.where(ended & (makespans == 0), info["makespan"], makespans)
    return f"{makespans.mean():.1f}"


def greedy_makespan(run_dir: Path) -> str:
    policy = load_batched(ppo_per_action, run_dir, JobShop())
    return mean_makespan(lambda _, obs: policy(obs))


def job_shop(seed: int, folder: Path, clones: bool, seconds: float) -> store.Row:
    """The solver is on the clock too. Imports, judging and the start of the last run are not."""
    importlib.import_module("ortools.sat.python.cp_model")
    flags: dict[str, Any] = {"seed": seed, "gamma": 1.0, "eval_episodes": 0}
    began = time.process_time()

    def until(share: float) -> Clock:
        return Clock(began + share * seconds - time.process_time())

    if clones:
        args = imitate_mask.Args(student="extras.ppo_per_action", teacher="method:teacher", dagger=False, **flags)
        shop = {"env_id": "benchmark.imitation:SolvedShop", "env_kwargs": '{"size": 6}', "run_dir": f"{folder}/clone"}
        train_on_the_clock(imitate_mask, args.with_student(**shop), until(CLONING_SHARE))
        flags["init_from"] = f"{folder}/clone"
    train_on_the_clock(ppo_per_action, ppo_per_action.Args(run_dir=f"{folder}/ppo", **flags), until(1))
    figures = {"CPU_seconds": f"{time.process_time() - began:.0f}", "makespan": greedy_makespan(folder / "ppo")}
    figures["gap"] = mean_gap("ta01-10 (15 x 15)", partial(learned, folder / "ppo", 1))["gap"]
    return figures | ({"before_PPO": greedy_makespan(folder / "clone")} if clones else {})


def most_work_remaining() -> store.Row:
    def rule(shop: JobShop, obs: Any) -> np.ndarray:
        shop.patience = 0.0  # the rule does best where no machine ever waits
        return np.where(obs["action_mask"], shop.job_work, -np.inf).argmax(1)

    return {"makespan": mean_makespan(rule)}


def quietly(measure: Callable[..., store.Row], seed: int, clones: bool) -> store.Row:
    with quiet_folder() as folder:
        return measure(seed, Path(folder), clones)


def main(task: Literal["vault", "job-shop"], /, seeds: tuple[int, ...] = (11, 12, 13), seconds: int = 60) -> None:
    """
    Args:
        seconds: of CPU time for each run on the job shop.
    """
    results = store.NEW / f"imitation_{task.replace('-', '_')}.csv"
    name, measure = (task, vault) if task == "vault" else (f"{seconds} seconds", partial(job_shop, seconds=seconds))
    for seed in seeds:
        for learner, clones in ("PPO alone", False), ("cloning, then PPO", True):
            key = {"task": name, "learner": learner, "seed": seed}
            store.run_once(results, key, partial(quietly, measure, seed, clones))
    if task == "job-shop":
        store.run_once(
            results, {"task": "no training", "learner": "most work remaining", "seed": ""}, most_work_remaining
        )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
