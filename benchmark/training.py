"""What the benchmarks share in running a script: a quiet folder, a budget of CPU time, and a batched policy."""

import contextlib
import importlib
import io
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

Obs = dict[str, Any]
Policy = Callable[[Obs], np.ndarray]  # a batch of observations, with their masks -> an action for each
MARKS = np.array([4, 10, 20, 40, 60]) / 60  # when a policy is judged, as shares of the budget


def import_script(path: str) -> Any:
    return importlib.import_module(path.removesuffix(".py").replace("/", "."))


@contextlib.contextmanager
def quiet_folder() -> Iterator[str]:
    """A temporary folder for a run, whose printing is dropped."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        yield folder


class Clock:
    """A budget of CPU seconds, those of an env's own threads included. It starts when it is first read."""

    def __init__(self, seconds: float, judge: Callable[[Policy], float] | None = None) -> None:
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
        if self.judge and any(last < mark <= self.used for mark in MARKS * self.seconds):
            self.curve.append((self.used, self.judge(get_policy())))
            self.started = time.process_time() - self.used


def load_batched(script: Any, run_dir: str | Path, env: Any = None, greedy: bool = True) -> Policy:
    """A run's policy for a batch of Dict observations, which is far quicker than `load`'s for one at a time."""
    agent, reader, _ = script.load_agent(run_dir, env)

    def policy(obs: Obs) -> np.ndarray:
        inputs = reader.convert(obs, np.ones(len(obs["action_mask"]), bool))
        return agent.act(torch.as_tensor(inputs), torch.as_tensor(obs["action_mask"]).bool(), greedy).numpy().ravel()

    return policy


def train_on_the_clock(script: Any, args: Any, clock: Clock) -> int:
    """Returns the steps taken."""

    class RunOnTheClock(script.Run):
        def should_train(self) -> bool:
            """Moves the last step to where the time will be up, so that the script anneals and stops by the clock."""
            share = clock.read()
            clock.judge_if_due(self.policy_now)
            if share > 0:
                self.args.total_timesteps = math.ceil(self.envs.global_step / share)
            return share < 1 and super().should_train()

        def policy_now(self) -> Policy:
            self.save()
            return load_batched(script, args.run_dir)

    with mock.patch.object(script, "Run", RunOnTheClock):
        return script.train(args)["global_step"]
