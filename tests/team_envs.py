"""Small tasks for teams, in each interface. In the guessing game a member earns 1 for naming its own cue."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

ROUNDS = 4


class Guessing(gym.Env):
    """A tuple per member. Each sees its cue of three, one wrong answer is masked, and the best return is 8."""

    observation_space = spaces.Tuple([spaces.Box(0, 1, (3,))] * 2)
    action_space = spaces.Tuple([spaces.Discrete(3)] * 2)

    def deal(self):
        self.cues = self.np_random.integers(3, size=2)
        self.free = np.arange(3) != (self.cues[:, None] + 1) % 3
        return tuple(np.eye(3, dtype=np.float32)[self.cues])

    def get_avail_actions(self):
        return self.free.astype(int).tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.round = 0
        return self.deal(), {}

    def step(self, action):
        if not self.free[[0, 1], action].all():
            raise ValueError(f"{action} is illegal")
        rewards = (self.cues == action).astype(float).tolist()
        self.round += 1
        return self.deal(), rewards, self.round == ROUNDS, False, {}


class Inverted(Guessing):
    def get_avail_actions(self):
        return (~self.free).astype(int).tolist()


class InvertedAndReported(Inverted):
    def step(self, action):
        illegal = not self.free[[0, 1], action].all()
        return self.deal(), [0.0, 0.0], True, False, {"illegal_action": illegal}


class Smac:
    def __init__(self):
        self.game = Guessing()
        self.game.reset(seed=0)

    def get_env_info(self):
        return {"n_agents": 2, "n_actions": 3, "obs_shape": 3, "state_shape": 2}

    def reset(self):
        self.obs, _ = self.game.reset()

    def step(self, actions):
        self.obs, rewards, ended, _, _ = self.game.step(actions)
        return sum(rewards), ended, {"battle_won": sum(rewards) == 2}

    def get_obs(self):
        return list(self.obs)

    def get_state(self):
        return self.game.cues

    def get_avail_actions(self):
        return self.game.get_avail_actions()

    def close(self):
        pass


class Shared(ParallelEnv):
    """Each is told the team's reward."""

    metadata = {"name": "shared"}
    possible_agents = ["a", "b"]
    pays = 1

    def __init__(self):
        self.game = Guessing()

    def observation_space(self, agent):
        return Guessing.observation_space[0]

    def action_space(self, agent):
        return Guessing.action_space[0]

    def each(self, values):
        return dict(zip(self.possible_agents, values))

    def infos(self):
        return self.each({"action_mask": mask.astype(np.int8)} for mask in self.game.free)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.each(self.game.reset(seed=seed)[0]), self.infos()

    def step(self, actions):
        obs, rewards, ended, _, _ = self.game.step([actions["a"], actions["b"]])
        self.agents = [] if ended else self.agents
        paid = self.each([self.pays * sum(rewards)] * 2)
        return self.each(obs), paid, self.each([ended] * 2), self.each([False] * 2), self.infos()


class NeverPaid(Shared):
    pays = 0


class EachItsOwn(Shared):
    def step(self, actions):
        paid = self.each((self.game.cues == list(actions.values())) - 0.25)
        obs, _, *rest = super().step(actions)
        return obs, paid, *rest


class Board(gym.Env):
    """Two units on a board. Each earns 1 for saying whether a flag stands right of it, so the best return is 8."""

    def __init__(self, size=5, dtype="int8"):
        self.size = size
        self.observation_space = spaces.Box(0, 1, (size, size, 2), dtype)
        self.action_space = spaces.MultiDiscrete([2] * size**2)

    def deal(self):
        self.board = np.zeros((self.size, self.size, 2), self.observation_space.dtype)
        self.board[..., 1] = self.np_random.integers(2, size=(self.size, self.size))
        self.ys = self.np_random.permutation(self.size)[:2]
        self.xs = self.np_random.integers(self.size - 1, size=2)
        self.board[self.ys, self.xs, 0] = 1
        return self.board

    def action_masks(self):
        return self.board[..., :1].repeat(2, -1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.round = 0
        return self.deal(), {}

    def step(self, action):
        reward = np.sum(action[self.ys * self.size + self.xs] == self.board[self.ys, self.xs + 1, 1])
        self.round += 1
        return self.deal(), float(reward), self.round == ROUNDS, False, {}


class Shifts(gym.Env):
    """Step t pays 2 ** t and offers `masks[t]`. By default both units decide, then neither, then one."""

    observation_space = spaces.Box(0, 3, (2, 1))
    action_space = spaces.MultiDiscrete([3, 3])

    def __init__(self, masks=([[1, 1, 0], [1, 1, 1]], [[0, 0, 0], [0, 0, 0]], [[0, 1, 1], [0, 0, 0]])):
        self.masks = np.array(masks, bool)

    def action_masks(self):
        return self.masks[self.t % len(self.masks)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros((2, 1), np.float32), {}

    def step(self, action):
        self.t += 1
        return np.full((2, 1), self.t, np.float32), 2.0 ** (self.t - 1), self.t == len(self.masks), False, {}


class Doorway(gym.Env):
    """Two units see the same, and earn 1 if exactly one of them goes first."""

    observation_space = spaces.Box(0, 1, (2, 1))
    action_space = spaces.MultiDiscrete([2, 2])

    def action_masks(self):
        return np.ones((2, 2), bool)

    def observe(self):
        return np.ones((2, 1), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action[0] != action[1]), True, False, {}


class Overseen(Doorway):
    """Whatever is done, it pays what the state showed."""

    PAYS = (1.0, 4.0)
    observation_space = spaces.Dict(observation=Doorway.observation_space, state=spaces.Box(1, 4, (1,)))

    def observe(self):
        self.pay = self.np_random.choice(self.PAYS)
        return {"observation": super().observe(), "state": np.float32([self.pay])}

    def step(self, action):
        pay = self.pay
        return self.observe(), pay, True, False, {}


class ThinIce(Doorway):
    """The first unit leads. Going round pays 0.5. Crossing pays 1, but costs 1000 once in 200: -4.005 on average."""

    def step(self, action):
        if action[0] == 0:
            return self.observe(), 0.5, True, False, {"expected": 0.5}
        reward = -1000.0 if self.np_random.random() < 1 / 200 else 1.0
        return self.observe(), reward, True, False, {"expected": -4.005}
