"""Tiny tasks whose teachers are known exactly, and a short run of imitation."""

import json

import gymnasium as gym
import numpy as np

from extras import imitate_mask


def imitate(run_dir, env_id, env=None, student_flags=None, **flags):
    small = {"total_timesteps": 16, "num_envs": 2, "num_steps": 8, "num_updates": 2, "batch_size": 32}
    small |= {"eval_episodes": 2, "cuda": False, "learning_rate": 0.02}
    args = imitate_mask.Args(env_id=env_id, env_kwargs=json.dumps(env or {}), run_dir=str(run_dir), **small | flags)
    return imitate_mask.train(args.with_student(**{"hidden_sizes": (16,)} | (student_flags or {})))


class Signs(gym.Env):
    """Four steps. The actions are 10 to 13, of which one wrong one is masked, and 10 + the sign pays 1."""

    observation_space = gym.spaces.Discrete(4, start=5)
    action_space = gym.spaces.Discrete(4, start=10)

    def show(self):
        self.sign, other = self.np_random.permutation(4)[:2]
        self.mask = np.arange(4) != other
        return self.sign + 5, {"action_mask": self.mask, "hint": self.sign + 10}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 4
        return self.show()

    def step(self, action):
        assert self.mask[action - 10]
        self.left -= 1
        reward = float(action - 10 == self.sign)
        obs, info = self.show()
        return obs, reward, self.left == 0, False, info

    def expert(self):
        return self.sign + 10


def read_sign(obs, mask):
    return obs + 5


def always_ten(obs, mask):
    return 10


def first_legal(obs, mask):
    return int(np.argmax(mask))


class Counting:
    """Takes the first legal action in an episode's first step, and then the last."""

    def reset(self):
        self.steps = 0

    def __call__(self, obs, mask):
        self.steps += 1
        return 10 + np.flatnonzero(mask)[0 if self.steps == 1 else -1]


class Pairs(gym.Env):
    """One step. The second component may not repeat the first. The sign, and then the next value, pays 1."""

    observation_space = gym.spaces.Discrete(3)
    action_space = gym.spaces.MultiDiscrete([3, 3], start=[1, 1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = int(self.np_random.integers(3))
        return self.sign, {}

    def conditional_action_mask(self, prefix):
        return np.arange(1, 4) != (prefix[0] if len(prefix) else 0)

    def step(self, action):
        assert action[0] != action[1]
        return 0, float(action.tolist() == [self.sign + 1, (self.sign + 1) % 3 + 1]), True, False, {}


def pair(obs, mask):
    assert mask([obs + 1]).tolist() == [value != obs for value in range(3)]
    return [obs + 1, (obs + 1) % 3 + 1]


def repeat(obs, mask):
    return [2, 2]


def dearest_pair(obs, mask):
    """Optimal for envs.crates: whoever reaches the dearest crate that two reach, picks it. The idle say nonsense."""
    worth = (mask.sum(0) >= 2) * 10 + np.arange(1, 5)
    return np.where(mask.any(1), (mask * worth).argmax(1), -1)


def most_valuable(obs, mask):
    return np.where(mask, obs["values"], -1).argmax()


def most_work(obs, mask):
    return np.where(mask, obs["rows"][:, 6], -1).argmax()


class Ledge(gym.Env):
    """The teacher walks on for 4 steps, by action 0. Any other leads to a ledge, where it would take action 2."""

    observation_space = gym.spaces.Discrete(2)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.left = 4
        return 0, {}

    def action_masks(self):
        return [True] * 3

    def step(self, action):
        self.left -= 1
        return int(action == 1), 0.0, self.left == 0, False, {}


def careful(obs, mask):
    return 2 * obs
