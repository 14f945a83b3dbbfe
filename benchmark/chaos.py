"""Hits every full script with random kills, signals and env faults, and resumes it each time.

    python -m benchmark.chaos
    python -m benchmark.chaos --scripts ppo_mask dqn_mask --rounds 4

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
import shlex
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
from benchmark.safety import raising_envs

ROOT = Path(__file__).parent.parent
NUM_ENVS = 4
EPISODE = 5  # steps
FAULT_STEPS = range(20, 200)  # of an env, at which it may fail. A search's checks take the first few
SEATS = """--env-wrapper 'mask_tools:HotSeat{"player": "attr:seat", "players": [0, 1, 2]}'"""


class Setup(NamedTuple):
    env: str = "Masks"  # a class of raising_envs
    nvec: tuple[int, ...] = (4,)
    flags: str = "--async-envs"
    spared: tuple[str, ...] = ()  # the faults that cannot befall it


SCRIPTS = {
    "ppo_mask": Setup(),
    "ppo_full_mask": Setup("Dependent", (6, 5)),
    "dqn_mask": Setup(),
    "ddpg_bounded": Setup("Bounds", ()),
    "extras.ppo_bounded": Setup("Bounds", ()),
    "extras.ppo_lstm_mask": Setup(),
    "extras.ppo_per_action": Setup(),
    "extras.ppo_selfplay_mask": Setup(flags=f"--async-envs {SEATS}"),
    "extras.ppo_team_mask": Setup("Units", (), spared=("nothing allowed",)),  # which means that no agent acts
    "extras.imitate_mask": Setup(flags="--async-envs --teacher method:teacher --num-updates 2"),
    "extras.alphazero_mask": Setup(
        "Puzzle",
        flags="--perfect-information --simulations 2 --eval-simulations 2",
        spared=("hung worker", "dead worker"),  # it has none
    ),
}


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
    "hung worker": Fault("hang", SIGTERM),
    "exception": Fault("raise"),
    "unpicklable exception": Fault("unpicklable"),
    "dead worker": Fault("die"),
    "NaN reward": Fault("nan"),
    "nothing allowed": Fault("empty"),
}


class Flaky(gym.Wrapper):
    """An env of the soak run, with episodes of one length. The one that takes `folder`/plan fails as that says."""

    def __init__(self, script: str, folder: str) -> None:
        name, nvec, *_ = SCRIPTS[script]
        self.strict = getattr(raising_envs, name)(*[nvec] if nvec else [])
        super().__init__(self.strict)
        self.folder = Path(folder)
        self.how = ""
        self.countdown = -1
        with contextlib.suppress(FileNotFoundError):
            plan = (self.folder / "plan").rename(self.folder / "taken")
            self.how, self.countdown = json.loads(plan.read_text())

    def clone(self) -> gym.Env:
        return self.strict.clone()  # so that a search's imagined moves bring no fault about

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        first = super().reset(**kwargs)
        self.strict.left = EPISODE
        return first

    def step(self, action: Any) -> Any:
        obs, reward, *rest = super().step(action)
        self.countdown -= 1
        if self.countdown != 0:
            return obs, reward, *rest
        (self.folder / "due").touch()
        if self.how in ("raise", "unpicklable"):
            raise ConnectionError("the simulator went away" if self.how == "raise" else threading.Lock())
        if self.how == "die":
            os._exit(1)
        if self.how == "hang":
            time.sleep(3600)
        if self.how == "empty" and isinstance(self.strict, raising_envs.Bounds):
            self.strict.bounds[:] = [[1], [0]]
        elif self.how == "empty":
            self.strict.masks[:] = False
        return obs, np.nan if self.how == "nan" else reward, *rest


def require(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


def run_script(script: str, folder: Path, flags: tuple[str, ...]) -> None:
    os.setsid()
    signal(SIGHUP, SIG_DFL)  # under nohup it would be ignored
    sys.stdout = sys.stderr = (folder / "output").open("w", buffering=1)
    sys.argv[1:] = ["--run-dir", str(folder / "run"), "--env-id", "benchmark.chaos:Flaky", *flags]
    runpy.run_path(str(ROOT / f"{script.replace('.', '/')}.py"), run_name="__main__")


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
    output = (folder / "output").read_text()
    require("is forbidden" not in output, f"a forbidden action was sent:\n{output}")
    require(process.exitcode == code, f"exit code {process.exitcode}, not {code}:\n{output}")


def hit(script: str, folder: Path, fault: Fault, rng: random.Random, *flags: str) -> float:
    """Starts the script and brings the fault about. Returns the seconds from then until no process is left."""
    (folder / "due").unlink(missing_ok=True)
    (folder / "plan").write_text(json.dumps([fault.env, rng.choice(FAULT_STEPS)]))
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
    require(fault.when == "starting" or (folder / "due").exists(), "the run ended before its fault")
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


def chaos(script: str, folder: Path, rounds: int, seed: int) -> store.Row:
    rng = random.Random(f"{script} {seed}")
    names = [name for name in FAULTS if name not in SCRIPTS[script].spared] * rounds
    rng.shuffle(names)
    repeated = shlex.split(SCRIPTS[script].flags)  # a resume must repeat those that name code. It omits the rest
    flags = [*repeated, "--total-timesteps", "1e6", "--num-envs", str(NUM_ENVS), "--seed", str(seed)]
    flags += ["--env-kwargs", json.dumps({"script": script, "folder": str(folder)})]
    flags += ["--hidden-sizes", "32", "32", "--checkpoint-seconds", "0.5", "--no-cuda"]
    hit(script, folder, FAULTS["SIGTERM"], rng, *flags)  # which leaves a checkpoint to take the settings from
    first = read_checkpoint(folder)
    step = first["global_step"]
    slowest = 0.0

    for name in names:
        slowest = max(slowest, hit(script, folder, FAULTS[name], rng, *repeated, "--resume"))
        before, step = step, read_checkpoint(folder)["global_step"]
        print(f"{script}: {name}, saved at step {step}", flush=True)
        require(step >= before, "the checkpoint went back")
        if FAULTS[name].signum != SIGKILL:
            require(step >= max(episode_steps(folder), default=0), "the last finished update was not saved")

    total = step + 1000
    last = start(script, folder, *repeated, "--resume", "--total-timesteps", str(total))
    expect_exit(last, folder, 0, seconds=3600)
    result = json.loads((folder / "run/result.json").read_text())
    rollout = NUM_ENVS * first["args"].get("num_steps", 1)
    require(total <= result["global_step"] < total + rollout, f"wrong step count in {result}")
    changed = {"resume": True, "cuda": True, "total_timesteps": total}
    require(read_checkpoint(folder)["args"] == first["args"] | changed, "a setting has changed")
    check_episodes(episode_steps(folder), result["global_step"], starts=len(names) + 2)
    return {"faults": len(names), "steps": result["global_step"], "slowest_exit_seconds": round(slowest, 1)}


def main(
    scripts: tuple[str, ...] = tuple(SCRIPTS), rounds: int = 1, seed: int = 1, results: Path = store.NEW / "chaos.csv"
) -> None:
    """
    Args:
        rounds: how often each kind of fault befalls each script.
    """
    if unknown := set(scripts) - set(SCRIPTS):
        raise SystemExit(f"error: no {sorted(unknown)} among the scripts {list(SCRIPTS)}")
    for script in scripts:
        with tempfile.TemporaryDirectory() as folder:
            key = {"task": "chaos", "learner": script, "seed": seed, "rounds": rounds}
            store.run_once(results, key, partial(chaos, script, Path(folder), rounds, seed))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
