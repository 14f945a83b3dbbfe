"""Runs the doctor as a user does, on envs with nothing wrong. Fails if it refuses one, or takes over 30 s.

    python -m benchmark.sound_envs

These are our envs, PettingZoo's classic games and the tasks of benchmark.outside, whose requirements it needs.
"""

import subprocess
import sys
import time

import gymnasium as gym
import pettingzoo
import tyro

import envs  # noqa: F401 (which registers ours)
from benchmark.outside.tasks import TASKS

SECONDS = 30
NOT_COVERED = ("classic/rps-v2",)  # a game with no mask


def env_ids() -> list[str]:
    ours = [name for name, spec in gym.registry.items() if str(spec.entry_point).startswith("envs.")]
    games = [name for name in pettingzoo.aec_registry if name.startswith("classic/") and name not in NOT_COVERED]
    outside = [f"{task.make.__module__}:{task.make.__name__}" for task in TASKS.values()]
    unregistered = ["envs:CardsAEC-v0", "envs.connect_four:ConnectFour"]
    return [f"envs:{name}" for name in ours if name not in NOT_COVERED] + unregistered + games + outside


def main(only: str = "") -> None:
    """--only takes a part of an env's id."""
    failed = []
    print("| Env | Exit code | Seconds | Mask confirmed |\n|---|---|---|---|")
    for env_id in env_ids():
        if only in env_id:
            began = time.monotonic()
            command = [sys.executable, "-m", "mask_tools.doctor", "--env-id", env_id]
            done = subprocess.run(command, capture_output=True, text=True)
            seconds = time.monotonic() - began
            print(f"| {env_id} | {done.returncode} | {seconds:.0f} | {'experiment:' in done.stdout} |", flush=True)
            if done.returncode or seconds > SECONDS:
                failed.append(f"{env_id}:\n{done.stdout}{done.stderr[-2000:]}")
    if failed:
        sys.exit("\n".join(failed))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
