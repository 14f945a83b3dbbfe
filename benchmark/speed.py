"""Steps a CPU second beside sb3-contrib's MaskablePPO, Stable-Baselines3's DQN and DDPG, and a bare torch loop.

    python -m benchmark.speed
    python -m benchmark.speed --only taxi dqn --pairs 3
    python -m benchmark.speed --against ../another_checkout --no-peer

The two sides take short turns, each in its own process on one thread, with the same env, layer widths, batch sizes and
updates per step. Run nothing else meanwhile.
"""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, wait
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import tyro

from benchmark.timing import sides
from benchmark.timing.sides import Settings
from benchmark.timing.workloads import TURNS, Stopwatch

Side = Callable[..., dict[str, float]]
SHARED: Settings = {"num_envs": 8, "hidden_sizes": (64, 64)}
PPO = SHARED | {"num_steps": 128, "update_epochs": 4, "num_minibatches": 4}
BATCHED = PPO | {"num_envs": 256, "num_steps": 32}
REPLAY = SHARED | {"buffer_size": 100_000, "learning_starts": 1024, "train_frequency": 8}
DQN = REPLAY | {"batch_size": 128, "target_network_frequency": 512, "double_q": False}
DDPG = REPLAY | {"batch_size": 256, "policy_frequency": 1, "bounds_source": "none"}


class Workload(NamedTuple):
    script: str
    env: Settings
    flags: Settings
    steps: int  # timed, in whole rollouts
    warm_up: int = 2048
    peer: Side = sides.sb3


def free(*nvec: int) -> Settings:
    return {"env_id": "Free", "nvec": list(nvec)}


WORKLOADS = {
    "taxi": Workload("ppo_mask", {"env_id": "Taxi-v4"}, PPO, 16_384),
    "discrete-10": Workload("ppo_mask", free(10), PPO, 16_384),
    "multi-8x10": Workload("ppo_mask", free(*[10] * 8), PPO, 16_384),
    "ragged-6": Workload("ppo_mask", free(64, 6, 4, 4, 7, 49), PPO, 16_384),
    "discrete-1296": Workload("ppo_mask", free(1296), PPO, 16_384),
    "dqn": Workload("dqn_mask", free(10), DQN, 8192),
    "ddpg": Workload("ddpg_bounded", {"env_id": "Pendulum-v1"}, DDPG, 2048),
    "batched": Workload("ppo_mask", {"nvec": [10]}, BATCHED, 131_072, 8192),
    "batched-bare": Workload("ppo_mask", {"nvec": [10]}, BATCHED, 131_072, 8192, sides.bare_loop),
}


def compare(work: Workload, other: Side, pairs: int) -> list[str]:
    """The cells of a row of the table."""
    our_runs, other_runs = [], []
    with sides.new_process() as our_process, sides.new_process() as other_process:
        for _ in range(pairs):
            our_end, other_end = multiprocessing.Pipe()
            given = work.script, work.env, work.flags
            our_job = our_process.submit(sides.ours, *given, Stopwatch(work.warm_up, work.steps, our_end))
            other_job = other_process.submit(other, *given, Stopwatch(work.warm_up, work.steps, other_end, first=True))
            wait([our_job, other_job], return_when=FIRST_EXCEPTION)
            for _ in range(TURNS + 1):  # if a side has failed, these let the other run to its end
                our_end.send(None)
                other_end.send(None)
            our_runs.append(our_job.result())
            other_runs.append(other_job.result())
    ratios = [a["sps"] / b["sps"] for a, b in zip(our_runs, other_runs)]
    cells = [f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"]
    for key, form in ("sps", ",.0f"), ("peak_mb", ".0f"), ("env_share", ".0%"):
        cells.append(" / ".join(format(median(run[key] for run in runs), form) for runs in (our_runs, other_runs)))
    return cells


def main(
    only: tuple[str, ...] = tuple(WORKLOADS), pairs: int = 3, against: Path | None = None, peer: bool = True
) -> None:
    """
    Args:
        against: another checkout of this repository, whose scripts are timed against those of this one.
        peer: time the other libraries.
    """
    if unknown := set(only) - set(WORKLOADS):
        raise SystemExit(f"error: no workload {sorted(unknown)}; there are {list(WORKLOADS)}")
    if pairs < 1 or not (peer or against):
        raise SystemExit("error: nothing to time: --pairs must be at least 1, and --no-peer needs --against")
    if hasattr(os, "sched_setaffinity"):  # both sides on one core, since cores differ too
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print("| Workload | Against | Ratio, median (range) | Steps/s, ours / theirs | Peak MB | Time in the env |")
    print("|---|---|---|---|---|---|")
    for name in only:
        work = WORKLOADS[name]
        others: dict[str, Side] = {"peer": work.peer} if peer else {}
        if against and name != "batched-bare":  # our side of that row is the same as in `batched`
            others[str(against)] = partial(sides.ours, checkout=against.resolve())
        for label, other in others.items():
            print("|", " | ".join([name, label, *compare(work, other, pairs)]), "|", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
