"""Envs in which an action picks a row. In each, an episode is four rounds and the best return is 4."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MOST = 6


class Line(gym.Env):
    """A Sequence of 2 to 6 rows, of which the one with the largest first number pays."""

    observation_space = spaces.Sequence(spaces.Box(0, 1, (2,)))
    action_space = spaces.Discrete(MOST)

    def deal(self):
        self.rows = self.np_random.random((self.np_random.integers(2, MOST + 1), 2), np.float32) / 2
        self.marked = self.np_random.integers(len(self.rows))
        self.rows[self.marked, 0] = 1
        self.paying = self.marked

    def view(self):
        return tuple(self.rows)

    def action_masks(self):
        return np.arange(MOST) < len(self.rows)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.round = 0
        self.deal()
        return self.view(), {}

    def step(self, action):
        action -= self.action_space.start
        assert self.action_masks()[action]
        reward = float(action == self.paying)
        self.round += 1
        self.deal()
        return self.view(), reward, self.round == 4, False, {}


class Network(Line):
    """A ring, in which the node after the marked one pays. Only the edges tell which that is."""

    observation_space = spaces.Graph(spaces.Box(0, 1, (2,)), None)

    def deal(self):
        super().deal()
        ring = self.np_random.permutation(len(self.rows))
        self.links = np.stack([ring, np.roll(ring, 1)], 1)
        [self.paying] = self.links[ring == self.marked, 1]

    def view(self):
        return spaces.GraphInstance(self.rows, None, self.links)


class NoEdges(Network):
    observation_space = Line.observation_space
    view = Line.view


class Tangle(Line):
    """Edges with features, in any number, with self-loops and parallel ones. The marked node pays."""

    observation_space = spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Box(0, 1, (1,)))

    def view(self):
        links = self.np_random.integers(len(self.rows), size=(self.np_random.integers(20), 2))
        return spaces.GraphInstance(self.rows, self.np_random.random((len(links), 1), np.float32), links)


class Tolls(Network):
    """A complete graph. The node that the marked one's cheap edge leads to pays. Only the edges' features tell."""

    observation_space = spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Box(0, 500, (1,)))

    def deal(self):
        super().deal()
        cheap = np.zeros((len(self.rows), len(self.rows)), bool)
        cheap[self.links[:, 0], self.links[:, 1]] = True
        self.links = np.argwhere(~np.eye(len(self.rows), dtype=bool))
        self.tolls = np.where(cheap[self.links[:, 0], self.links[:, 1]], 100, 500).astype(np.float32)[:, None]

    def view(self):
        return spaces.GraphInstance(self.rows, self.tolls, self.links)


class Padded(Line):
    observation_space = spaces.Box(0, 1, (MOST, 2))

    def view(self):
        return np.pad(self.rows, ((0, MOST - len(self.rows)), (0, 0)))


class AllowsTooMany(Line):
    def action_masks(self):
        return np.ones(MOST, bool)


class Unseeded(Padded):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class HiddenLuck(Padded):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + np.random.default_rng().random(), *rest


class Mixed(Line):
    """Entries of several kinds and dtypes, and actions that do not count from 0."""

    observation_space = spaces.Dict(
        clock=spaces.Box(0, 2e9, (1,), np.float64),
        colours=spaces.MultiDiscrete([3] * 5, start=[1] * 5),
        day=spaces.Discrete(7, start=1),
        sizes=spaces.Box(0, 1, (5, 2)),
    )
    action_space = spaces.Discrete(5, start=10)

    def view(self):
        return self.observation_space.sample() | {"clock": np.array([1e9 + self.round])}

    def action_masks(self):
        return np.arange(5) < len(self.rows)
