"""Steps a CPU second beside sb3-contrib's MaskablePPO, and Stable-Baselines3's DQN and DDPG.

    python -m benchmark.speed
    python -m benchmark.speed --only taxi dqn --pairs 5

The two sides take short turns, each in its own process on one thread, with the same env, layer widths, batch sizes and
updates per step. Run nothing else meanwhile.
"""

import multiprocessing
import os
from concurrent.futures import FIRST_EXCEPTION, wait
from functools import partial
from pathlib import Path
from typing import NamedTuple

import tyro

from benchmark import store
from benchmark.timing import sides
from benchmark.timing.sides import Settings
from benchmark.timing.workloads import TURNS, Stopwatch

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
}
PEERS = {"ppo_mask": "MaskablePPO", "dqn_mask": "SB3's DQN", "ddpg_bounded": "SB3's DDPG"}


def compare(work: Workload) -> store.Row:
    our_end, peer_end = multiprocessing.Pipe()
    given = work.script, work.env, work.flags
    with sides.new_process() as our_process, sides.new_process() as peer_process:
        our_job = our_process.submit(sides.ours, *given, Stopwatch(work.warm_up, work.steps, our_end))
        peer_job = peer_process.submit(sides.sb3, *given, Stopwatch(work.warm_up, work.steps, peer_end, first=True))
        wait([our_job, peer_job], return_when=FIRST_EXCEPTION)
        for _ in range(TURNS + 1):  # if a side has failed, these let the other run to its end
            our_end.send(None)
            peer_end.send(None)
        ours, peer = our_job.result(), peer_job.result()
    return {
        "ratio": f"{ours['sps'] / peer['sps']:.2f}",
        "our_steps_a_second": round(ours["sps"]),
        "its_steps_a_second": round(peer["sps"]),
        "our_peak_MB": round(ours["peak_mb"]),
        "its_peak_MB": round(peer["peak_mb"]),
    }


def main(only: tuple[str, ...] = tuple(WORKLOADS), pairs: int = 2, results: Path = store.NEW / "speed.csv") -> None:
    """
    Args:
        results: the file of the pairs. Those in it are skipped, so give a new one after a change to a script.
    """
    if unknown := set(only) - set(WORKLOADS):
        raise SystemExit(f"error: no workload {sorted(unknown)}; there are {list(WORKLOADS)}")
    if pairs < 1:
        raise SystemExit(f"error: --pairs must be at least 1, not {pairs}")
    if hasattr(os, "sched_setaffinity"):  # both sides on one core, since cores differ too
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for pair in range(1, pairs + 1):
        for name in only:
            key = {"task": name, "learner": f"ours against {PEERS[WORKLOADS[name].script]}", "seed": pair}
            store.run_once(results, key, partial(compare, WORKLOADS[name]))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
