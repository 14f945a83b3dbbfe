"""Tiny envs whose best play is worked out by hand, each against one way of learning the wrong thing."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from toy_envs import Game


class Open(gym.Env):
    """Two actions, both always legal. With `box`, the action is a share from 0 to 1 of the second."""

    def __init__(self, box=False):
        self.action_space = spaces.Box(0, 1, (1,)) if box else spaces.Discrete(2)

    def action_masks(self):
        return [True, True]

    def conditional_action_mask(self, prefix):
        return self.action_masks()

    def action_bounds(self):
        return 0, 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(), {}

    def show(self):
        return np.ones(1, np.float32)


class Insurance(Open):
    """Insured (0), a day pays 0.4. Uninsured (1) it pays 1, but one in 100 costs 500: -4.01 on average.

    With `sign` -1 it is a lottery, whose ticket is worth buying: 4.01 against -0.4.
    """

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, sign=1, box=False):
        super().__init__(box)
        self.sign = sign

    def step(self, action):
        risk = float(np.sum(action))
        uninsured = -500 if self.np_random.random() < 0.01 else 1
        return self.show(), self.sign * (0.4 * (1 - risk) + uninsured * risk), True, False, {"risk": risk}


class Orchard(Open):
    """Fell the tree for 1 (0), or wait 20 steps for 2 (1). At a gamma of 0.95, that is worth 0.72; at 0.99, 1.64."""

    observation_space = spaces.Box(0, 1, (3,))

    def show(self):
        return np.float32([self.t == 0, self.t / 21, self.standing if self.t else 0])

    def step(self, action):
        if self.t == 0:
            self.standing = float(np.sum(action))
        self.t += 1
        reward = {1: 1 - self.standing, 21: 2 * self.standing}.get(self.t, 0)
        return self.show(), reward, self.t == 21, False, {}


class Lamp(Open):
    """Four steps, each of which pays 1 for the action that the lamp shows. One step of the whole run is a glitch."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    steps = 0

    def __init__(self, reward=0.0, obs=0.0):
        super().__init__()
        self.glitch = reward, obs

    def show(self):
        self.lit = int(self.np_random.integers(2))
        return np.float32([self.lit, 1 - self.lit])

    def step(self, action):
        Lamp.steps += 1
        extra_reward, extra_obs = self.glitch if Lamp.steps == 300 else (0, 0)
        reward = float(action == self.lit) + extra_reward
        self.t += 1
        return self.show() + np.float32(extra_obs), reward, self.t == 4, False, {}


class Freight(Open):
    """Mostly there is nothing to do. One step in 200 brings 300 or 600 tons, for a van (0) or a lorry (1)."""

    observation_space = spaces.Box(0, 600, (1,))

    def action_masks(self):
        return [True, self.tons > 0]

    def show(self):
        self.tons = self.np_random.choice([0, 300, 600], p=[0.995, 0.0025, 0.0025])
        return np.float32([self.tons])

    def step(self, action):
        reward = float(self.tons == 300 * (1 + action))
        return self.show(), reward, True, False, {}


class Hands(Game):
    """Each of two players shows one of `sides`, the first unseen. Both see the same lamp, and nothing else.

    "match": the first wins if the sides are equal, and loses if not. "agree": both earn 1 if they are.
    "roles": the first scores by showing the lamp's side, and the second by showing the next one.
    """

    possible_agents = ["first", "second"]

    def __init__(self, rules, sides=2):
        self.rules, self.sides = rules, sides

    def observation_space(self, agent):
        return spaces.Box(0, 1, (self.sides,))

    def action_space(self, agent):
        return spaces.Discrete(self.sides)

    def action_masks(self):
        return [True] * self.sides

    def observe(self, agent):
        return np.eye(self.sides, dtype=np.float32)[self.lamp]

    def reset(self, seed=None, options=None):
        self.begin()
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.lamp = self.rng.integers(self.sides) if self.rules == "roles" else 0
        self.agent_selection = "first"

    def move(self, action):
        if self.agent_selection == "first":
            self.shown, self.agent_selection = action, "second"
            return
        equal = float(action == self.shown)
        lead = float(self.shown == self.lamp) - float(action == (self.lamp + 1) % self.sides)
        paid = {"match": (2 * equal - 1, 1 - 2 * equal), "agree": (equal, equal), "roles": (lead, -lead)}[self.rules]
        self.rewards = dict(zip(self.agents, paid))
        self.terminations = dict.fromkeys(self.agents, True)
