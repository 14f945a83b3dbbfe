"""Envs whose actions have discrete and Box parts."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple


class Pumps(gym.Env):
    """Pick one of the working pumps among five, then an amount up to its level. It pays most near 0.2 or 0.8 of that.

    `fault` spoils what the env tells, and `reaction` is what it does to an illegal action.
    """

    observation_space = Box(0, 99, (2,))

    def __init__(self, fault="", reaction="raise", as_dict=False, working=2):
        self.fault, self.reaction, self.working = fault, reaction, working
        parts = [("pump", Discrete(5, start=-2)), ("amount", Box(0, 9, (1,)))]
        self.action_space = Dict(parts) if as_dict else Tuple(space for _, space in parts)

    def draw(self):
        self.before = self.now
        self.now = self.np_random.permutation(5) < self.working, self.np_random.uniform(0.1, 4, 5)
        return np.float32([self.steps, self.pumped])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.pumped, self.now = 0, 0.0, None
        obs = self.draw()
        self.before = self.now
        return obs, {}

    def conditional_action_mask(self, prefix):
        if not prefix:
            works = (self.before if self.fault == "late" else self.now)[0]
            return ~works if self.fault == "inverted" else works
        level = self.now[1][prefix[0] + 2]
        return {"loose": (0, level * 1.0001), "crossed": (level, 0), "mask": [True, True]}.get(self.fault, (0, level))

    def step(self, action):
        assert self.action_space.contains(action)
        pump, amount = action.values() if isinstance(action, dict) else action
        share = amount.item() / self.now[1][pump + 2]
        is_legal = self.now[0][pump + 2] and share <= 1
        if not is_legal and self.reaction == "raise":
            raise ValueError("an illegal action")
        self.steps += 1
        self.pumped += amount.item() * is_legal
        reward = 1 - abs(share - (0.8 if pump % 2 else 0.2)) / 0.3 if is_legal else -5.0
        return self.draw(), reward, self.steps == 4, False, {}


class Dials(gym.Env):
    """Masks and bounds that depend on no choice, for parts of several kinds."""

    observation_space = Box(0, 1, (1,))
    action_space = Tuple([Box(2, 5, (2, 2)), MultiDiscrete([2, 3]), Box(0, 1, ()), Discrete(2, start=5)])

    def __init__(self, mask=(0, 1, 0, 0, 1, 1, 0), high=None):
        self.action_masks = lambda: mask
        self.high = high or 5
        if high:
            self.action_bounds = lambda: (None, [high] * 4 + [1])

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        if (action[1].tolist(), action[3]) != ([1, 2], 5) or action[0].max() > self.high:
            raise ValueError("an illegal action")
        return np.float32([0]), 0.0, True, False, {}
