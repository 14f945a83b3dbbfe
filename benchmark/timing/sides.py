"""Times one side of a comparison: one of our scripts, or a peer with the same settings.

A side imports what it needs only when it starts, so that its peak memory is its own.
"""

import contextlib
import importlib
import io
import json
import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from benchmark.timing.workloads import Stopwatch, Timed, TimedBatch

Settings = dict[str, Any]  # fields of a script's Args, or keywords of an env


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def measure(learn: Callable[[int], Any], watch: Stopwatch) -> dict[str, float]:
    Timed.watch = watch
    with contextlib.redirect_stdout(io.StringIO()):
        learn(watch.marks[-1] + 1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return {"sps": watch.steps_a_second(), "peak_mb": peak}


def ours(script: str, env: Settings, flags: Settings, watch: Stopwatch) -> dict[str, float]:
    """`env` has the keywords of `Timed`, or with no `env_id` those of `TimedBatch`."""
    module = importlib.import_module(script)
    env_id = f"benchmark.timing.workloads:{'Timed' if 'env_id' in env else 'TimedBatch'}"
    with tempfile.TemporaryDirectory() as run_dir:
        args = partial(module.Args, env_id=env_id, env_kwargs=json.dumps(env), run_dir=run_dir, **flags)
        return measure(lambda steps: module.train(args(total_timesteps=steps, cuda=False, eval_episodes=0)), watch)


def sb3(script: str, env: Settings, flags: Settings, watch: Stopwatch) -> dict[str, float]:
    import torch
    from sb3_contrib import MaskablePPO
    from stable_baselines3 import DDPG, DQN
    from stable_baselines3.common.noise import NormalActionNoise
    from stable_baselines3.common.vec_env import DummyVecEnv

    from benchmark.peers.sb3_vec_env import AsVecEnv

    torch.set_num_threads(1)
    count = flags["num_envs"]
    envs = DummyVecEnv([lambda: Timed(**env)] * count) if "env_id" in env else AsVecEnv(TimedBatch(count, **env))
    common: Settings = {"policy": "MlpPolicy", "env": envs, "policy_kwargs": {"net_arch": [64, 64]}, "device": "cpu"}
    if script == "ppo_mask":
        common |= {"n_steps": flags["num_steps"], "n_epochs": flags["update_epochs"]}
        batch_size = count * flags["num_steps"] // flags["num_minibatches"]
        return measure(MaskablePPO(**common, batch_size=batch_size).learn, watch)
    # Its train_freq counts steps of all envs together, so 1 is our train_frequency of num_envs.
    common |= {name: flags[name] for name in ("buffer_size", "learning_starts", "batch_size")} | {"train_freq": 1}
    if script == "dqn_mask":
        return measure(DQN(**common, target_update_interval=flags["target_network_frequency"]).learn, watch)
    return measure(DDPG(**common, action_noise=NormalActionNoise(np.zeros(1), np.full(1, 0.1))).learn, watch)
