"""Envs whose interface is unusual, each with a best return that is known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Choir(ParallelEnv):
    """Three singers with 3, 4 and 6 notes hear the same kind of cue, and singer i must answer (cue + i) % 3.

    All are told how many were right, for five bars: 15 at best, and about half that if they cannot tell who they are.
    """

    metadata = {"name": "choir"}
    notes = {"alto": 3, "tenor": 4, "bass": 6}
    possible_agents = list(notes)

    def observation_space(self, agent):
        return spaces.Box(0, 1, (self.notes[agent],))

    def action_space(self, agent):
        return spaces.Discrete(self.notes[agent])

    def next_bar(self):
        obs, infos, self.right, self.masks = {}, {}, {}, {}
        for i, (singer, count) in enumerate(self.notes.items()):
            cue = self.rng.integers(3)
            self.right[singer] = (cue + i) % 3
            self.masks[singer] = np.arange(count) != (self.right[singer] + self.rng.integers(1, count)) % count
            obs[singer] = np.float32(np.arange(count) == cue)
            infos[singer] = {"action_mask": self.masks[singer]}
        return obs, infos

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.agents, self.bar = list(self.notes), 0
        return self.next_bar()

    def step(self, actions):
        assert all(self.masks[singer][note] for singer, note in actions.items()), "a masked note"
        score = float(sum(note == self.right[singer] for singer, note in actions.items()))
        self.bar += 1
        self.agents = [] if self.bar == 5 else self.agents
        obs, infos = self.next_bar()
        return obs, *(dict.fromkeys(self.notes, value) for value in (score, self.bar == 5, False)), infos


class HoarseChoir(Choir):
    """The alto drops out after two bars, but stays listed: terminated, paid 0, and with only note 0. The best is 12."""

    def __init__(self, leaves=False):
        self.leaves = leaves

    def step(self, actions):
        was_out = self.bar >= 2
        obs, rewards, terminations, truncations, infos = super().step(actions)
        rewards["alto"] *= not was_out
        if self.bar >= 2:
            terminations["alto"], self.right["alto"] = True, None
            obs["alto"][:] = 0
            self.masks["alto"][:] = [True, False, False]
            self.agents = [singer for singer in self.agents if not (self.leaves and singer == "alto")]
        return obs, rewards, terminations, truncations, infos


class Rowers:
    """SMAC's getters with Gymnasium's reset and step. Two rowers each earn 1 for the stroke called, four times."""

    def __init__(self, pays_each=False):
        self.pays_each = pays_each
        self.rng = np.random.default_rng(0)

    def get_env_info(self):
        return {"n_agents": 2, "n_actions": 3, "obs_shape": 3, "state_shape": 2}

    def get_obs(self):
        return list(np.eye(3, dtype=np.float32)[self.calls])

    def get_state(self):
        return self.calls

    def get_avail_actions(self):
        return np.arange(3) != (self.calls[:, None] + 1) % 3

    def reset(self, seed=None, options=None):
        self.calls, self.strokes = self.rng.integers(3, size=2), 0
        return self.get_obs(), {}

    def step(self, actions):
        assert self.get_avail_actions()[[0, 1], actions].all(), "a masked stroke"
        earned = np.float64(self.calls == actions)
        self.calls, self.strokes = self.rng.integers(3, size=2), self.strokes + 1
        return self.get_obs(), list(earned) if self.pays_each else earned.sum(), self.strokes == 4, False, {}


class Cistern(gym.Env):
    """Buy water at 1 for two days and sell it at 2 for two. It holds 6 and moves 3 a day, so the best return is 6."""

    observation_space = spaces.Box(0, 6, (2,))
    action_space = spaces.Box(-3, 3, (1,))

    def limits(self):
        return spaces.Box(np.float32(-min(3, self.level)), np.float32(min(3, 6 - self.level)), (1,))

    def reset(self, *, seed=None, options=None):
        self.level, self.day = 0.0, 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        assert -1e-4 <= self.level + action[0] <= 6 + 1e-4, "beyond the cistern's limits"
        self.level = float(np.clip(self.level + action[0], 0, 6))
        self.day += 1
        return np.float32([self.level, self.day]), -action[0] * (1 + (self.day > 2)), self.day == 4, False, {}


class DynamicCistern(Cistern):
    dynamic_action_space = Cistern.limits


class FeasibleCistern(Cistern):
    get_feasible_action_space = Cistern.limits


class Dial(gym.Env):
    """The action is a whole number from 2 to 5, as a Box. One setting is jammed, and the highest other pays 1."""

    observation_space = spaces.Discrete(4)

    def __init__(self, shape=(1,), high=5):
        self.action_space = spaces.Box(2, high, tuple(shape), np.int64)

    def action_masks(self):
        return np.arange(4) != self.jammed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.jammed = int(self.np_random.integers(4))
        return self.jammed, {}

    def step(self, action):
        assert np.shape(action) == self.action_space.shape and self.action_masks()[action.item() - 2]
        return 0, float(action.item() - 2 == np.flatnonzero(self.action_masks())[-1]), True, False, {}


class BackwardDial(gym.Wrapper):
    """Its mask marks the jammed setting."""

    def __init__(self):
        super().__init__(Dial())

    def action_masks(self):
        return ~self.env.action_masks()


class Endless(Dial):
    def __init__(self):
        self.action_space = spaces.Discrete(10**9)

    def action_masks(self):
        raise SystemExit("a mask of a billion entries was asked for")


class BrokenBesideAll(gym.Env):
    """Lists all its actions in info. Its real mask cannot be called as it is."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(4, start=2)

    def legal_moves(self, board):
        return [2]

    def reset(self, *, seed=None, options=None):
        return 0, {"possible_actions": [2, 3, 4, 5]}

    def step(self, action):
        return 0, 0.0, True, False, {}


class ExtraTurns(Dial):
    """Its `side` changes after only some of the steps, as in a game with extra turns, or as one player's may."""

    side = 0

    def step(self, action):
        self.side ^= self.np_random.random() < 0.4
        return self.jammed, 0.0, self.np_random.random() < 0.1, False, {}


class Course(gym.Env):
    """A Tuple action under a conditional mask: the second course must differ from the first, and 2 then 1 pays."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Tuple([spaces.Discrete(2, start=1)] * 2)

    def conditional_action_mask(self, prefix):
        return np.array([1, 2]) != prefix[0] if len(prefix) else np.ones(2, bool)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert action in [(1, 2), (2, 1)]
        return 0, float(action == (2, 1)), True, False, {}


def through_shimmy():
    from shimmy import OpenSpielCompatibilityV0

    return OpenSpielCompatibilityV0(game_name="tic_tac_toe")
