"""Small tasks with a known best return, each built to need one ability."""

from typing import Any

import gymnasium as gym
import numpy as np

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class Cue(gym.Env):
    """The first observation shows 0 or 1. After `delay` blank steps, action 2 + cue pays 1. Without memory: 0.5.

    Actions 0 and 1 walk down the corridor and are the only legal ones there; 2 and 3 are the only ones at its end.
    """

    observation_space = gym.spaces.Discrete(4)  # cue 0, cue 1, corridor, end
    action_space = gym.spaces.Discrete(4)

    def __init__(self, delay: int = 6) -> None:
        self.delay = delay

    def action_masks(self) -> np.ndarray:
        return (np.arange(4) >= 2) == (self.t > self.delay)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.t, self.cue = 0, int(self.np_random.integers(2))
        return self.cue, {}

    def step(self, action: int) -> Step:
        if not self.action_masks()[action]:
            raise ValueError(f"action {action} is masked at step {self.t}")
        self.t += 1
        return 2 + (self.t > self.delay), float(action == 2 + self.cue), action >= 2, False, {}


class TwoIntervals(gym.Env):
    """Two action dimensions whose bounds are drawn afresh and are not in the observation. The best return is 0.

    The best first value is 0.3, which always lies inside its interval. The best second one is its upper bound.
    """

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def action_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return self.low, self.high

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.low, self.high = self.np_random.uniform([[-1.5, -4], [0.5, -2.5]], [[0, -3], [2, -2]])
        return np.zeros(1, np.float32), {}

    def step(self, action: np.ndarray) -> Step:
        if not (np.all(self.low <= action) and np.all(action <= self.high)):
            raise ValueError(f"{action} is outside [{self.low}, {self.high}]")
        return np.zeros(1, np.float32), float(action[1] - self.high[1] - 4 * (action[0] - 0.3) ** 2), True, False, {}
