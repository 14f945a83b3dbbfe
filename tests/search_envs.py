"""Small games and puzzles for a search, and some in which it would cheat."""

import copy
import random
import threading

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from mask_tools.adapters.bases import Game


class Table(Game):
    """`nodes` maps the moves so far to (who moves, the legal moves, what each player earned by the last move).

    A node with no mover is an ending. The observation is the node's number.
    """

    def __init__(self, nodes, num_actions=4, cut=()):
        self.nodes, self.num_actions, self.cut = nodes, num_actions, cut
        self.numbers = {moves: number for number, moves in enumerate(nodes)}
        self.possible_agents = list(range(len(nodes[()][2])))
        self.seen, self.actions = spaces.Discrete(len(nodes)), spaces.Discrete(num_actions)

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.begin()
        self.moves, self.agent_selection = (), self.nodes[()][0]

    def observe(self, agent):
        return self.numbers[self.moves]

    def action_masks(self):
        return np.isin(np.arange(self.num_actions), self.nodes[self.moves][1])

    def move(self, action):
        self.moves += (action,)
        mover, _, rewards = self.nodes[self.moves]  # an illegal move is a KeyError
        self.rewards = dict(enumerate(rewards))
        self.terminations = dict.fromkeys(self.agents, mover is None)
        self.truncations = dict.fromkeys(self.agents, self.moves in self.cut)
        self.agent_selection = mover or 0


def three_players():
    """Player 0 may take 1 at once. Or it pays 1 and moves again, and then player 2's own interest gives it 4."""
    return Table(
        {
            (): (0, [0, 1], [0, 0, 0]),
            (0,): (None, [], [1, 0, 0]),
            (1,): (0, [2, 3], [-1, 0, 0]),
            (1, 2): (1, [0, 1], [0, 0, 0]),
            (1, 2, 0): (None, [], [9, 0, 0]),
            (1, 2, 1): (None, [], [0, 1, 0]),
            (1, 3): (2, [0, 1], [0, 0, 0]),
            (1, 3, 0): (None, [], [4, 0, 2]),
            (1, 3, 1): (None, [], [0, 5, 1]),
        }
    )


class Pennies(Table):
    """The second player wins by matching a move that it has not seen."""

    def __init__(self):
        ends = {(a, b): (None, [], [-1, 1] if a == b else [1, -1]) for a in (0, 1) for b in (0, 1)}
        super().__init__({(): (0, [0, 1], [0, 0]), (0,): (1, [0, 1], [0, 0]), (1,): (1, [0, 1], [0, 0])} | ends)

    def observe(self, agent):
        return 0


class Knockout(Table):
    """Player 1 is out after the first move, and the others play on."""

    def __init__(self):
        super().__init__({(): (0, [0], [0, 0, 0]), (0,): (2, [0], [1, -1, 0]), (0, 0): (None, [], [3, 0, 2])})

    def move(self, action):
        super().move(action)
        self.rewards = {agent: self.rewards[agent] for agent in self.agents}
        if self.moves == (0,):
            self.terminations[1] = True
            self._deads_step_first()


class Lock(gym.Env):
    """Only the right four digits in a row pay, and the digit after the last one is never allowed."""

    observation_space = spaces.Box(0, 1, (4, 3))
    action_space = spaces.Discrete(3, start=1)

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.code, self.typed = [2, 2, 1, 3], []
        return self.look()

    def look(self):
        obs = np.zeros((4, 3), np.float32)
        obs[np.arange(len(self.typed)), np.array(self.typed, int) - 1] = 1
        return obs, {"action_mask": self.action_masks()}

    def action_masks(self):
        return np.arange(3) != (self.typed or [3])[-1] % 3

    def step(self, action):
        assert self.look()[1]["action_mask"][action - 1]
        self.typed.append(action)
        obs, info = self.look()
        return obs, self.pay * (self.typed == self.code), len(self.typed) == 4, False, info


class SecretCode(Lock):
    def reset(self, *, seed=None, options=None):
        first = super().reset(seed=seed)
        self.secret = self.np_random.integers(2)
        return first

    def step(self, action):
        obs, _, terminated, truncated, info = super().step(action)
        return obs, float(terminated and action % 2 == self.secret), terminated, truncated, info


class SecretWhenBuilt(SecretCode):
    def __init__(self):
        super().__init__()
        self.secret = random.randrange(2)

    reset = Lock.reset


class Dice(Lock):
    def __init__(self, source="own"):
        super().__init__()
        self.source = source

    def step(self, action):
        obs, _, terminated, truncated, info = super().step(action)
        draw = {"own": self.np_random, "numpy": np.random, "python": random}[self.source].random()
        return obs, float(draw < 0.1), terminated, truncated, info


class NeverTheSame(Lock):
    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed)
        return obs + self.np_random.random(dtype=np.float32), info


class ShallowClone(Lock):
    def clone(self):
        return copy.copy(self)


class ForgetfulClone(Lock):
    def clone(self):
        twin = ForgetfulClone()
        twin.reset()
        return twin


class SharesWhatResetChanges(Lock):
    def __init__(self):
        super().__init__()
        self.prizes = np.arange(3.0)

    def reset(self, *, seed=None, options=None):
        first = super().reset(seed=seed)
        self.np_random.shuffle(self.prizes)
        return first

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.prizes[action - 1], *rest

    def clone(self):
        twin = copy.copy(self)
        twin.typed = list(self.typed)
        return twin


class WritesThroughAView(Lock):
    """A copy's `counter` is no longer a part of its `state`."""

    def __init__(self):
        super().__init__()
        self.state = np.zeros(2)
        self.counter = self.state[:1]

    def step(self, action):
        self.counter += 1
        obs, _, *rest = super().step(action)
        return obs, self.state[0], *rest


def closes_over_the_env():
    env = Lock()
    return gym.wrappers.TransformReward(env, lambda reward: len(env.typed))


class SecretFromAList(SecretCode):
    resets = 0

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        self.secret = self.resets % 2
        return Lock.reset(self, seed=seed)


class DieDeepInside(NeverTheSame):
    def reset(self, *, seed=None, options=None):
        self.dice = {"red": [np.random.default_rng(seed)]}
        return super().reset(seed=seed)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(self.dice["red"][0].random() < 0.5), *rest

    def clone(self):
        return copy.deepcopy(self)


class HoldsALock(Lock):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class HoldsALockButClones(HoldsALock):
    def clone(self):
        twin = copy.copy(self)
        twin.typed = list(self.typed)
        return twin


def lowest(obs, mask, rng=None):
    assert obs["observation"].shape in [(3, 3, 2), (6, 7, 2)]  # the game's own observation
    return int(np.flatnonzero(mask)[0])


def peeks_at_the_game(obs, mask, game):
    assert np.array_equal(game.last()[0]["observation"], obs["observation"])
    return lowest(obs, mask)


class Counts:
    """Fails unless it is reset for each game and sees only that one."""

    def reset(self):
        self.moves = 0

    def __call__(self, obs, mask, rng):
        assert obs["observation"][..., 0].sum() == self.moves
        self.moves += 1
        return lowest(obs, mask)
