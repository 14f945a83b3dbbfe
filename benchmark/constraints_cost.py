"""The CPU milliseconds that one env step costs under linear constraints, at 3, 10 and 30 amounts.

python -m benchmark.constraints_cost
"""

import contextlib
import io
import json
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tyro

from benchmark import store
from extras import ppo_bounded
from mask_tools import LinearConstraints

# The inequalities, the equalities, and the least coefficient.
ROWS = {
    "3 resources": (3, 0, 0.0),
    "1 equality, 2 mixed rows": (2, 1, -1.0),
    "1 equality, 12 mixed rows": (12, 1, -1.0),
}
SIZES = (3, 10, 30)
SECONDS = 1.0  # of each measurement


class RandomRows(gym.Env):
    """All coefficients are new at each step, so that the adapter can reuse nothing."""

    observation_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, rows: str, size: int) -> None:
        self.action_space = gym.spaces.Box(0, 1, (size,))
        self.size = size
        self.inequalities, self.equalities, self.least = ROWS[rows]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.a = self.np_random.uniform(self.least, 1, (self.inequalities + self.equalities, self.size))
        return np.zeros(1, np.float32), {}

    def action_constraints(self) -> dict[str, np.ndarray]:
        m, b = self.inequalities, 0.3 * self.a.sum(1)
        return {"A_ub": self.a[:m], "b_ub": b[:m] + 0.1, "A_eq": self.a[m:], "b_eq": b[m:]}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self.reset()[0], float(action[0]), False, False, {}


def adapter_seconds(rows: str, size: int) -> float:
    env = LinearConstraints(RandomRows(rows, size))
    env.reset(seed=1)
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < SECONDS:  # the first may import SciPy
        began = time.process_time()
        action: tuple = ()
        for _ in range(size):
            action += (np.array([sum(env.conditional_action_mask(action)) / 2]),)
        env.step(action)
        times.append(time.process_time() - began)
    return float(np.median(times))


def training_seconds(rows: str, size: int) -> float:
    """Of a default rollout and update, as the difference between two runs, so that starting up does not count."""
    flags: dict[str, Any] = {"env_id": "benchmark.constraints_cost:RandomRows", "eval_episodes": 0, "cuda": False}
    flags |= {"env_kwargs": json.dumps({"rows": rows, "size": size}), "env_wrapper": ("mask_tools:LinearConstraints",)}
    times = []
    for steps in (1024, 1024, 2048):  # the first warms up
        began = time.process_time()
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            ppo_bounded.train(ppo_bounded.Args(total_timesteps=steps, run_dir=folder, **flags))
        times.append(time.process_time() - began)
    return (times[2] - times[1]) / 1024


def measure(seconds: Any, rows: str) -> store.Row:
    return {f"{size}_amounts": f"{1000 * seconds(rows, size):.3g}" for size in SIZES}


def main(results: Path = store.NEW / "constraints_cost.csv") -> None:
    cases = [(rows, "the adapter alone", adapter_seconds) for rows in ROWS]
    for rows, what, seconds in [*cases, ("3 resources", "all of training", training_seconds)]:
        store.run_once(results, {"task": rows, "learner": what, "seed": 1}, partial(measure, seconds, rows))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
