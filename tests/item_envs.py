"""Envs in which an action picks an item. In `Line` and its subclasses, the best return is 4, in four rounds."""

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


class Parts(Network):
    """Nodes and edges of several parts. The node of kind 2 pays."""

    node = spaces.Dict(kind=spaces.Discrete(2, start=1), place=spaces.Tuple([spaces.Box(0, 1, ())] * 2))

    def __init__(self):
        self.observation_space = spaces.Graph(self.node, spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]))

    def view(self):
        count = len(self.rows)
        nodes = {"kind": 1 + (np.arange(count) == self.paying), "place": tuple(self.rows.T)}
        return spaces.GraphInstance(nodes, (np.arange(count) % 3, np.ones((count, 2), np.int8)), self.links)


class Columns(Line):
    """A stacked Sequence of Tuples, which holds a column for each part. With two items it could be read transposed."""

    def __init__(self):
        self.observation_space = spaces.Sequence(spaces.Tuple([spaces.Box(0, 1, ())] * 2), stack=True)
        self.action_space = spaces.Discrete(MOST, dtype=np.int32)

    def view(self):
        return tuple(self.rows.T)


class Wager(gym.Env):
    """Item 0 pays 0.5. Item 1 pays 1, but once in 200 times it costs 1,000, which makes -4 on average."""

    observation_space = spaces.Box(0, 1, (2, 1))
    action_space = spaces.Discrete(2)
    items = np.float32([[0], [1]])

    def action_masks(self):
        return np.ones(2, bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.items, {}

    def step(self, action):
        risky = -1000 if self.np_random.integers(200) == 0 else 1
        return self.items, risky if action else 0.5, True, False, {}


class Tour(gym.Env):
    """Visit each city of a square once, by a short path. The last city is context that all items share."""

    def __init__(self, cities=6, side=1):
        self.side = side
        self.action_space = spaces.Discrete(cities)
        self.observation_space = spaces.Dict(
            cities=spaces.Box(0, side, (cities, 2)), here=spaces.Box(0, side, (2,)), left=spaces.MultiBinary(cities)
        )

    def action_masks(self):
        return self.state["left"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        here, *cities = self.side * self.np_random.random((self.action_space.n + 1, 2), np.float32)
        self.state = {"cities": np.array(cities), "here": here, "left": np.ones(len(cities), bool)}
        return self.state, {}

    def step(self, action):
        city, left = self.state["cities"][action], self.state["left"] & (np.arange(self.action_space.n) != action)
        distance = np.linalg.norm(city - self.state["here"])
        self.state = self.state | {"here": city, "left": left}
        return self.state, -distance, not left.any(), False, {}


class Chain(gym.Env):
    """A large Graph with one edge for each node. After `grows_after` steps it has a hundred times as many."""

    observation_space = spaces.Graph(spaces.Box(0, 1, (1,)), None)

    def __init__(self, nodes, grows_after=None):
        self.action_space = spaces.Discrete(nodes)
        self.grows_after = grows_after

    def action_masks(self):
        return np.ones(self.action_space.n, bool)

    def view(self):
        nodes = np.arange(self.action_space.n)
        links = np.stack([nodes, np.roll(nodes, 1)], 1).repeat(100 if self.steps == self.grows_after else 1, 0)
        return spaces.GraphInstance(np.float32(nodes % 2)[:, None], None, links)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.view(), {}

    def step(self, action):
        self.steps += 1
        return self.view(), float(action % 2), self.steps == 4, False, {}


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
