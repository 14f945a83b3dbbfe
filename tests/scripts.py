"""The full scripts, and how to run each of them on a toy env for a moment."""

import csv
import importlib
import json
import os
import signal
import subprocess
import sys
import time
import types
from dataclasses import dataclass, field, replace
from pathlib import Path

import gymnasium as gym
import pytest
import torch

from envs.microrts import find_engine
from mask_tools.stepping.making import make_env

ROOT = Path(__file__).parent.parent
PPO = {"num_steps": 8, "num_minibatches": 2, "update_epochs": 1}
REPLAY = {"learning_starts": 16, "batch_size": 8, "train_frequency": 8, "buffer_size": 500}

try:
    find_engine()
    HAS_ENGINE = True
except gym.error.DependencyNotInstalled:
    HAS_ENGINE = False


@dataclass
class Script:
    name: str
    toy: str
    quick: dict
    flat_mask: dict = field(default_factory=dict)  # the flags that make it read an unconditional mask

    @property
    def module(self):
        return importlib.import_module(self.name)

    @property
    def path(self):
        return ROOT / f"{self.name.replace('.', '/')}.py"

    def env_flags(self, toy=None, **kwargs):
        if ":" in (toy or self.toy):
            return {"env_id": toy or self.toy, "env_kwargs": json.dumps(kwargs)}
        if "selfplay" in self.name:
            return {"env_id": "toy_envs:solo", "env_kwargs": json.dumps({"name": toy or self.toy, **kwargs})}
        return {"env_id": f"toy_envs:{toy or self.toy}", "env_kwargs": json.dumps(kwargs)}

    def make(self, toy=None, **kwargs):
        flags = self.env_flags(toy, **kwargs)
        return make_env(flags["env_id"], json.loads(flags["env_kwargs"]))

    def flags(self, run_dir, toy=None, env=None, **flags):
        small = {"total_timesteps": 64, "num_envs": 3, "hidden_sizes": (8,), "eval_episodes": 4, "cuda": False}
        return small | self.quick | self.env_flags(toy, **env or {}) | {"run_dir": str(run_dir)} | flags

    def train(self, run_dir, toy=None, env=None, **flags):
        return self.module.train(self.module.Args(**self.flags(run_dir, toy, env, **flags)))

    def train_flat(self, run_dir, toy="Masked", env=None, **flags):
        return self.train(run_dir, toy, env, **self.flat_mask, **flags)

    def legal(self, env):
        """What a loaded policy takes after the observation."""
        if ":" in self.toy:
            return (env.unwrapped.action_masks(),)
        if self.toy == "Conditional":
            return (env.conditional_action_mask,)
        return tuple(env.bounds) if self.toy == "Bounded" else (env.offered,)


PPO_MASK = Script("ppo_mask", "Masked", PPO)
PPO_FULL = Script("ppo_full_mask", "Conditional", PPO, {"masking": "partial"})
DQN = Script("dqn_mask", "Masked", REPLAY)
DDPG = Script("ddpg_bounded", "Bounded", REPLAY)
SELFPLAY = Script("extras.ppo_selfplay_mask", "Masked", PPO)
LSTM = Script("extras.ppo_lstm_mask", "Masked", PPO)
PPO_BOUNDED = Script("extras.ppo_bounded", "Bounded", PPO)
TEAM = Script("extras.ppo_team_mask", "envs:Crates-v0", PPO)
PER_ACTION = Script("extras.ppo_per_action", "item_envs:Padded", PPO)
IMITATE = Script("extras.imitate_mask", "Masked", {})  # which has no Agent of its own, and so is in no list
SEARCH = {"num_steps": 4, "simulations": 2, "eval_simulations": 2, "channels": 2}
ALPHAZERO = Script("extras.alphazero_mask", "search_envs:Lock", SEARCH)  # the toys have chance, which it refuses
ALL = [PPO_MASK, PPO_FULL, DQN, DDPG, SELFPLAY, LSTM, PPO_BOUNDED]  # that take an observation of any shape
EVERY_SCRIPT = [*ALL, TEAM, PER_ACTION]
MASKED_PPO = [PPO_MASK, PPO_FULL, SELFPLAY, LSTM]
# Plumbing stands once, so its tests take one script each for flat masks, conditional ones, replay and bounds.
STEPPERS = [PPO_MASK, PPO_FULL, DQN, DDPG]


def as_script(script, text):
    """`script` with `text` for its source."""
    copy = replace(script, name=f"my_{script.path.stem}")
    module = sys.modules[copy.name] = types.ModuleType(copy.name)
    module.__file__ = f"{copy.name}.py"
    exec(compile(text, module.__file__, "exec"), vars(module))
    return copy


def each(scripts):
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.name.removeprefix("extras."))


def checkpoint(run_dir):
    return torch.load(Path(run_dir) / "checkpoint.pt", weights_only=True)


def episodes(run_dir):
    with open(Path(run_dir) / "episodes.csv") as file:
        return list(csv.DictReader(file))


def fingerprint(run_dir):
    """Equal for two runs exactly when they played the same episodes and ended with the same weights."""
    return episodes(run_dir), [tensor.tolist() for tensor in checkpoint(run_dir)["state"]["agent"].values()]


def scalars(run_dir):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run_dir)).Reload()
    return {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def spy(monkeypatch, owner, name):
    """Records (arguments, result) of each call."""
    calls, real = [], getattr(owner, name)

    def recording(*args):
        calls.append((args, real(*args)))
        return calls[-1][1]

    monkeypatch.setattr(owner, name, recording)
    return calls


def command_line(flags):
    words = []
    for name, value in flags.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            words += [f"--{name}", *map(str, value if isinstance(value, tuple) else [value])]
    return words


def start(words, cwd, path=ROOT / "tests"):
    """Python in a process group of its own, with only `path` added to its imports."""
    return subprocess.Popen(
        [sys.executable, *map(str, words)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell job ignores it
    )


def finish(process):
    try:
        output, _ = process.communicate(timeout=180)
    finally:
        process.kill()
    return process.returncode, output


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            pytest.fail(finish(process)[1])
        time.sleep(0.05)
