"""The envs of the speed comparison, and the stopwatch that both sides are timed by."""

import time
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np


class Free(gym.Env):
    """A nearly free env: 64 floats in, half of each component masked, both read from a table. Episodes of 200."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (64,))

    def __init__(self, nvec: list[int]) -> None:
        self.action_space = gym.spaces.Discrete(nvec[0]) if len(nvec) == 1 else gym.spaces.MultiDiscrete(nvec)
        rng = np.random.default_rng(0)
        self.table = rng.standard_normal((201, 64), np.float32)
        self.masks = np.array([np.concatenate([rng.permutation(n) < (n + 1) // 2 for n in nvec]) for _ in self.table])

    def action_masks(self) -> np.ndarray:
        return self.masks[self.t]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.t = 0
        return self.table[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.t += 1
        return self.table[self.t], self.t % 3 - 1.0, self.t == 200, False, {}


class Stopwatch:
    """Times the decisions from `warm_up` to `warm_up + steps`, counted over all copies, and the env's share."""

    def __init__(self, warm_up: int, steps: int) -> None:
        self.warm_up, self.steps, self.count, self.in_env = warm_up, steps, 0, 0.0
        self.marks: list[tuple[float, float]] = []

    def result(self) -> dict[str, float]:
        seconds, in_env = np.subtract(self.marks[1], self.marks[0])
        return {"sps": self.steps / seconds, "env_share": in_env / seconds}


class Timed(gym.Wrapper):
    """Reports to `Timed.watch`, and offers the mask as `action_masks()`, which is where sb3-contrib wants it."""

    watch = Stopwatch(0, 0)

    def __init__(self, env_id: str, **kwargs: Any) -> None:
        super().__init__(Free(**kwargs) if env_id == "Free" else gym.make(env_id, **kwargs))
        self.method = getattr(self.unwrapped, "action_masks", lambda: self.info["action_mask"])

    def action_masks(self) -> np.ndarray:
        start = time.perf_counter()
        mask = self.method()
        self.watch.in_env += time.perf_counter() - start
        return mask

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        start = time.perf_counter()
        obs, self.info = self.env.reset(**kwargs)
        self.watch.in_env += time.perf_counter() - start
        return obs, self.info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        watch, start = self.watch, time.perf_counter()
        if watch.count in (watch.warm_up, watch.warm_up + watch.steps):
            watch.marks.append((start, watch.in_env))
        obs, reward, terminated, truncated, self.info = self.env.step(action)
        watch.count, watch.in_env = watch.count + 1, watch.in_env + time.perf_counter() - start
        return obs, reward, terminated, truncated, self.info
