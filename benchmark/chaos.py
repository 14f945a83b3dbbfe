"""Hits PPO and DQN with random kills, signals and env faults, and resumes each time with only three flags.

    python -m benchmark.chaos

Fails on a wrong exit code, lost work, a changed setting, a forbidden action or a process left behind. A script that
already has a row in --results is skipped. Each start runs the script as __main__ in a fork of this process, which has
already imported torch.
"""

import contextlib
import json
import multiprocessing
import os
import random
import runpy
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from signal import SIG_DFL, SIGHUP, SIGINT, SIGKILL, SIGTERM, signal
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.utils.tensorboard
import tyro

from benchmark import store

ROOT = Path(__file__).parent.parent
NUM_ENVS = 4
EPISODE = 5  # steps
STEPS_PER_FAULT = 2000  # on average a start gets half as far, so the run outlasts its faults
LARGEST_OVERSHOOT = {"ppo_mask": NUM_ENVS * 64, "dqn_mask": NUM_ENVS}  # a rollout, and one step of all envs


class Fault(NamedTuple):
    env: str = ""  # what one of the envs does
    signum: int = 0  # what is then sent to the main process
    to_all: bool = False  # or to its whole process group
    when: str = "training"


FAULTS = {
    "SIGKILL": Fault(signum=SIGKILL),
    "SIGKILL to all": Fault(signum=SIGKILL, to_all=True),
    "SIGKILL while saving": Fault(signum=SIGKILL, when="saving"),
    "SIGKILL while starting": Fault(signum=SIGKILL, when="starting"),
    "SIGTERM": Fault(signum=SIGTERM),
    "SIGTERM to all": Fault(signum=SIGTERM, to_all=True),
    "SIGINT to all": Fault(signum=SIGINT, to_all=True),
    "SIGHUP to all": Fault(signum=SIGHUP, to_all=True),
    "hang, then SIGTERM": Fault("hang", SIGTERM),
    "exception": Fault("raise"),
    "unpicklable exception": Fault("unpicklable"),
    "dead worker": Fault("die"),
    "NaN reward": Fault("nan"),
    "empty mask": Fault("empty"),
}


class Flaky(gym.Env):
    """Pays for the action that it shows. The env that takes `folder`/plan fails as that says.

    It depends on the run's settings: it needs `folder`, and only --mask-source info:legal finds its true mask.
    """

    observation_space = gym.spaces.Discrete(6)
    action_space = gym.spaces.Discrete(6)

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.how = ""
        self.countdown = -1
        with contextlib.suppress(FileNotFoundError):
            plan = (self.folder / "plan").rename(self.folder / "taken")
            self.how, self.countdown = json.loads(plan.read_text())

    def action_masks(self) -> list[bool]:
        return [True] * 6

    def deal(self) -> tuple[int, dict[str, Any]]:
        self.paying = int(self.np_random.integers(6))
        self.legal = self.np_random.random(6) < 0.3
        self.legal[self.paying] = True
        return self.paying, {"legal": self.legal}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.left = EPISODE
        return self.deal()

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if not self.legal[action]:
            (self.folder / "forbidden").touch()
        reward = float(action == self.paying)
        self.left -= 1
        self.countdown -= 1
        obs, info = self.deal()
        if self.countdown != 0:
            return obs, reward, self.left == 0, False, info
        (self.folder / "due").touch()
        if self.how in ("raise", "unpicklable"):
            raise ConnectionError("the simulator went away" if self.how == "raise" else threading.Lock())
        if self.how == "die":
            os._exit(1)
        if self.how == "hang":
            time.sleep(3600)
        if self.how == "empty":
            return obs, reward, False, False, {"legal": np.zeros(6, bool)}
        return obs, np.nan if self.how == "nan" else reward, self.left == 0, False, info


def require(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


def run_script(script: str, folder: Path, flags: tuple[str, ...]) -> None:
    os.setsid()
    signal(SIGHUP, SIG_DFL)  # under nohup it would be ignored
    sys.stdout = sys.stderr = (folder / "output").open("w", buffering=1)
    sys.argv[1:] = ["--run-dir", str(folder / "run"), "--env-id", "benchmark.chaos:Flaky", *flags]
    runpy.run_path(str(ROOT / f"{script}.py"), run_name="__main__")


def start(script: str, folder: Path, *flags: str) -> Any:
    process = multiprocessing.get_context("fork").Process(target=run_script, args=(script, folder, flags))
    process.start()
    return process


def wait_for(condition: Callable[[], bool], process: Any, pause: float = 0.02) -> None:
    while process.is_alive() and not condition():
        time.sleep(pause)


def expect_exit(process: Any, folder: Path, code: int, seconds: float) -> None:
    if not wait([process.sentinel], seconds):  # a pipe that every fork inherits, so this waits for the workers too
        os.killpg(process.pid, SIGKILL)
        raise RuntimeError(f"a process is left after {seconds} s")
    process.join()
    require(process.exitcode == code, f"exit code {process.exitcode}, not {code}:\n{(folder / 'output').read_text()}")


def hit(script: str, folder: Path, fault: Fault, rng: random.Random, *flags: str) -> float:
    """Starts the script and brings the fault about. Returns the seconds from then until no process is left."""
    (folder / "due").unlink(missing_ok=True)
    (folder / "plan").write_text(json.dumps([fault.env, rng.randrange(1, STEPS_PER_FAULT // NUM_ENVS)]))
    draft = folder / "run/.checkpoint.draft.pt"  # as mask_tools.files.replacing names it
    process = start(script, folder, *flags)
    wait_for(lambda: not (folder / "plan").exists(), process)  # the first env is built
    if fault.when != "starting":
        wait_for((folder / "due").exists, process)
    if fault.when == "saving":
        wait_for(lambda: not draft.exists(), process)  # an earlier kill may have left one
        wait_for(draft.exists, process, pause=0.0005)
    else:
        time.sleep(rng.uniform(0, 0.05))  # so that it lands in updates and writes too
    began = time.monotonic()
    if fault.signum and process.is_alive():
        (os.killpg if fault.to_all else os.kill)(process.pid, fault.signum)
    code = {0: 1, SIGKILL: -SIGKILL}.get(fault.signum, 128 + fault.signum)
    expect_exit(process, folder, code, seconds=30)
    return time.monotonic() - began


def read_checkpoint(folder: Path) -> dict[str, Any]:
    return torch.load(folder / "run/checkpoint.pt", weights_only=True)


def episode_steps(folder: Path) -> list[int]:
    return [int(row["step"]) for row in store.read(folder / "run/episodes.csv")]


def check_episodes(steps: list[int], global_step: int, starts: int) -> None:
    """Every step is in one episode, but for those in the episodes that a stop cut short."""
    require(steps == sorted(steps), "episodes.csv is not monotonic")
    unlogged = global_step - EPISODE * len(steps)
    require(unlogged >= 0, "episodes.csv has episodes twice")
    require(unlogged <= starts * NUM_ENVS * (EPISODE - 1), "episodes.csv has lost episodes")


def chaos(script: str, folder: Path, faults: int, seed: int) -> dict[str, Any]:
    rng = random.Random(f"{script} {seed}")
    total = STEPS_PER_FAULT * (faults + 2)
    flags = ["--total-timesteps", str(total), "--num-envs", str(NUM_ENVS), "--async-envs", "--no-cuda"]
    flags += ["--mask-source", "info:legal", "--env-kwargs", json.dumps({"folder": str(folder)})]
    flags += ["--hidden-sizes", "32", "--checkpoint-seconds", "0.5", "--seed", str(seed)]
    hit(script, folder, FAULTS["SIGTERM"], rng, *flags)  # which leaves a checkpoint to take the settings from
    first = read_checkpoint(folder)
    step = first["global_step"]
    slowest = 0.0

    names = (list(FAULTS) * faults)[:faults]  # every kind equally often
    rng.shuffle(names)
    for name in names:
        slowest = max(slowest, hit(script, folder, FAULTS[name], rng, "--resume"))
        before, step = step, read_checkpoint(folder)["global_step"]
        print(f"{script}: {name}, saved at step {step}", flush=True)
        require(step >= before, "the checkpoint went back")
        if FAULTS[name].signum != SIGKILL:
            require(step >= max(episode_steps(folder)), "the last finished update was not saved")

    expect_exit(start(script, folder, "--resume"), folder, 0, seconds=3600)
    result = json.loads((folder / "run/result.json").read_text())
    require(total <= result["global_step"] < total + LARGEST_OVERSHOOT[script], f"wrong step count in {result}")
    require(read_checkpoint(folder)["args"] == first["args"] | {"resume": True, "cuda": True}, "a setting has changed")
    require(not (folder / "forbidden").exists(), "a forbidden action was sent")
    steps = episode_steps(folder)
    check_episodes(steps, result["global_step"], starts=faults + 2)
    return {"steps": result["global_step"], "episodes": len(steps), "slowest_exit_seconds": round(slowest, 1)}


def main(faults: int = 50, seed: int = 1, results: Path = store.NEW / "chaos.csv") -> None:
    for script in LARGEST_OVERSHOOT:
        with tempfile.TemporaryDirectory() as folder:
            key = {"task": f"{faults} faults", "learner": script, "seed": seed}
            store.run_once(results, key, partial(chaos, script, Path(folder), faults, seed))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
