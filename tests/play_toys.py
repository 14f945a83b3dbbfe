"""Games whose every turn is known beforehand, and players for them."""

import numpy as np
from gymnasium import spaces
from toy_envs import Game

WRAPPER = "mask_tools:Versus"


class Plot(Game):
    """Plays out `turns`, each (mover, everyone's rewards, *those who are out after it). Only turn % 3 is illegal.

    The observation is (turn, observer). With several plots, each game draws one.
    """

    def __init__(self, *plots, where="obs", truncate=False, vanish=False):
        self.plots, self.where, self.truncate, self.vanish = plots, where, truncate, vanish
        self.possible_agents = [f"seat_{i}" for i in range(len(plots[0][0][1]))]
        self.rng = np.random.default_rng()
        if where == "method":
            self.action_masks = self.mask

    def observation_space(self, agent):
        parts = {"observation": spaces.Box(0, 99, (2,), np.int8)}
        return spaces.Dict(parts | ({"action_mask": spaces.MultiBinary(3)} if self.where == "obs" else {}))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def mask(self):
        return (np.arange(3) != self.turn % 3).astype(np.int8)

    def observe(self, agent):
        obs = {"observation": np.array([self.turn, self.possible_agents.index(agent)], np.int8)}
        return obs | ({"action_mask": self.mask()} if self.where == "obs" else {})

    def reset(self, seed=None, options=None):
        self.begin()
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.turns = self.plots[self.rng.integers(len(self.plots))]
        self.turn = 0
        self.actions = []
        self.next_turn()

    def next_turn(self):
        self.agent_selection = self.possible_agents[self.turns[self.turn][0]]
        if self.where not in ("obs", "method"):
            self.infos[self.agent_selection] = {self.where: self.mask()}

    def move(self, action):
        assert self.mask()[action]
        self.actions.append(action)
        _, rewards, *out = self.turns[self.turn]
        self.rewards = {agent: rewards[self.possible_agents.index(agent)] for agent in self.agents}
        self.infos = {agent: {} for agent in self.agents}
        self.turn += 1
        if self.turn < len(self.turns):
            self.next_turn()
            self.terminations.update({self.possible_agents[seat]: True for seat in out})
            self._deads_step_first()
        elif self.vanish:
            self.agents = []
        else:
            (self.truncations if self.truncate else self.terminations).update(dict.fromkeys(self.agents, True))


class Duel(Game):
    """The first seat names a number, and the second wins by naming the next one, modulo 3. There is no mask."""

    possible_agents = ["first", "second"]

    def observation_space(self, agent):
        return spaces.Discrete(4)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return self.named

    def reset(self, seed=None, options=None):
        self.begin()
        self.named = 3
        self.agent_selection = "first"

    def move(self, action):
        if self.agent_selection == "first":
            self.named = action
            self.agent_selection = "second"
        else:
            reward = [0, 1, -1][(action - self.named) % 3]
            self.rewards = {"first": -reward, "second": reward}
            self.terminations = dict.fromkeys(self.agents, True)


class Bluff(Duel):
    """The first seat folds with 0, and the second wins 1. Or else the second loses 2 with 0, and nothing with 1.

    The second seat always sees the same, so its best mean against random play is 0.5.
    """

    def action_space(self, agent):
        return spaces.Discrete(2)

    def move(self, action):
        if self.agent_selection == "second" or action == 0:
            reward = 1 if self.agent_selection == "first" else [-2, 0][action]
            self.rewards = {"first": -reward, "second": reward}
            self.terminations = dict.fromkeys(self.agents, True)
        self.agent_selection = "second"


class TwoParts(Plot):
    """An action is (5 or 6 or 7, 0 or 1), and only (6 or 7, 0) is legal."""

    def __init__(self):
        super().__init__([(0, (0, 0)), (1, (0, 0))], where="action_mask")

    def action_space(self, agent):
        return spaces.MultiDiscrete([3, 2], start=[5, 0])

    def mask(self):
        return [0, 1, 1], [1, 0]

    def move(self, action):
        self.actions.append(action.tolist())
        self.turn += 1
        if self.turn == 1:
            self.next_turn()
        else:
            self.terminations = dict.fromkeys(self.agents, True)


def cut_short():
    return Plot([(0, (0, 0)), (1, (0, 0)), (0, (2, 2))], where="action_mask", truncate=True)


def first_legal(obs, mask):
    return mask.argmax()


def always_zero(obs, mask):
    return 0


def always_one(obs, mask):
    return 1


class Diarist:
    """Remembers whose observations it has had in this game."""

    def reset(self):
        self.seen = []

    def __call__(self, obs, mask):
        self.seen.append(obs["observation"].tolist())
        return mask.argmax()


class Pennies(Bluff):
    """Both choose a side unseen, and the first wins if they agree. Only half and half cannot be beaten."""

    def move(self, action):
        if self.agent_selection == "second":
            reward = 1 if action == self.side else -1
            self.rewards = {"first": reward, "second": -reward}
            self.terminations = dict.fromkeys(self.agents, True)
        self.side = action
        self.agent_selection = "second"


class Listed(Duel):
    def valid_action_mask(self):
        return [0, 2]
