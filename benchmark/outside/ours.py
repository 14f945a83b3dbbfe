"""Trains ppo_mask.py for a budget of CPU time, and judges it along the way."""

import contextlib
import io
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import ppo_mask
from benchmark.outside.envs import Obs
from benchmark.outside.tasks import Policy, Task

MARKS = np.array([4, 10, 20, 40, 60]) / 60  # when the policy is judged, as shares of the time


class Clock:
    """A budget of CPU seconds, those of an env's own threads included. It starts when it is first read."""

    def __init__(self, seconds: float, judge: Callable[[Policy], float]) -> None:
        self.seconds = seconds
        self.judge = judge
        self.started: float | None = None
        self.used = 0.0
        self.curve: list[tuple[float, float]] = []  # seconds used, and the score then

    def read(self) -> float:
        """The share of the budget that is used."""
        now = time.process_time()
        if self.started is None:
            self.started = now
        self.used = now - self.started
        return self.used / self.seconds

    def judge_if_due(self, get_policy: Callable[[], Policy]) -> None:
        """Adds a point to the curve if a mark has passed since the last. The clock stands still meanwhile."""
        last = self.curve[-1][0] if self.curve else 0.0
        if any(last < mark <= self.used for mark in MARKS * self.seconds):
            self.curve.append((self.used, self.judge(get_policy())))
            self.started = time.process_time() - self.used


def load_batched(script: Any, run_dir: str | Path, env: Any = None, greedy: bool = True) -> Policy:
    """A run's policy for a batch of Dict observations, which is far quicker than `load`'s for one at a time."""
    agent, reader, _ = script.load_agent(run_dir, env)

    def policy(obs: Obs) -> np.ndarray:
        inputs = reader.convert(obs, np.ones(len(obs["action_mask"]), bool))
        return agent.act(torch.as_tensor(inputs), torch.as_tensor(obs["action_mask"]).bool(), greedy).numpy().ravel()

    return policy


def train(task: Task, seed: int, settings: dict[str, Any], clock: Clock) -> int:
    """Returns the steps taken."""

    class RunOnTheClock(ppo_mask.Run):
        def should_train(self) -> bool:
            """Moves the last step to where the time will be up, so that the script anneals and stops by the clock."""
            share = clock.read()
            clock.judge_if_due(self.policy_now)
            if share > 0:
                self.args.total_timesteps = math.ceil(self.envs.global_step / share)
            return share < 1 and super().should_train()

        def policy_now(self) -> Policy:
            self.save()
            return load_batched(ppo_mask, run_dir)

    env_id = f"{task.make.__module__}:{task.make.__name__}"
    with tempfile.TemporaryDirectory() as run_dir, contextlib.redirect_stdout(io.StringIO()):
        args = ppo_mask.Args(env_id=env_id, seed=seed, run_dir=run_dir, cuda=False, eval_episodes=0, **settings)
        with mock.patch.object(ppo_mask, "Run", RunOnTheClock):
            return ppo_mask.train(args)["global_step"]
