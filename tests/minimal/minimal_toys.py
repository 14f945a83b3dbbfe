"""Toy envs that raise on a forbidden action, and ways to run a minimal script on them and to look inside its loop."""

import inspect
from copy import deepcopy
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from minimal import (
    acer_mask,
    ddpg_bounded,
    dqn_mask,
    ppo_full_mask,
    ppo_mask,
    ppo_mask_torchrun,
)

ROOT = Path(__file__).parents[2]
SERIAL = count()


class Toy(gym.Env):
    """Episodes of `length` steps. The observation is the step's number and a random cue, 0 or 1."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}
    observation_space = gym.spaces.Box(0, 100, (2,))

    def __init__(self, length=3, terminates=True, render_mode=None):
        self.length = length
        self.terminates = terminates
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.draw()
        return self.observe(), self.info()

    def step(self, action):
        reward = self.play(action)
        self.steps += 1
        self.draw()
        return self.observe(), reward, self.over and self.terminates, self.over and not self.terminates, self.info()

    @property
    def over(self):
        return self.steps == self.length

    def draw(self):
        self.cue = int(self.np_random.integers(2))

    def observe(self):
        return np.array([self.steps, self.cue], np.float32)

    def info(self):
        return {}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class Unmasked(Toy):
    """A random half of each component is legal. It pays 1 if the first component's parity is the cue."""

    def __init__(self, space=None, form=np.copy, **kwargs):
        super().__init__(**kwargs)
        self.action_space = gym.spaces.Discrete(4) if space is None else space
        self.nvec = np.ravel(self.action_space.nvec if self.action_space.shape else self.action_space.n)
        self.form = form  # what the env makes of its flat bool mask before it gives it out

    def draw(self):
        super().draw()
        self.parts = [self.np_random.permutation(n) < (n + 1) // 2 for n in self.nvec]

    def play(self, action):
        assert self.action_space.contains(action)
        indices = np.ravel(action - self.action_space.start)
        assert all(part[i] for part, i in zip(self.parts, indices)), "an illegal action"
        return float(indices[0] % 2 == self.cue)

    def mask(self):
        return self.form(np.concatenate(self.parts))


class ByMethod(Unmasked):
    def action_masks(self):
        return self.mask()


class ByInfo(Unmasked):
    def info(self):
        return {"action_mask": self.mask()}


class ByPrefix(Unmasked):
    """Answers the empty prefix for all components at once."""

    def __init__(self, space=None, **kwargs):
        super().__init__(gym.spaces.MultiDiscrete([4, 3]) if space is None else space, **kwargs)

    def conditional_action_mask(self, prefix):
        return self.mask()


class Interval(Toy):
    """The bounds are drawn from `choices` at each step. It pays more the nearer the action is to the cue."""

    def __init__(self, choices=((0.0, 1.0), (-1.0, 2.0)), shape=(1,), dtype=np.float32, **kwargs):
        super().__init__(**kwargs)
        self.action_space = gym.spaces.Box(-1e7, 1e7, shape, dtype)
        self.choices = choices

    def draw(self):
        super().draw()
        self.bounds = self.choices[self.np_random.integers(len(self.choices))]

    def action_bounds(self):
        return self.bounds

    def play(self, action):
        low, high = self.bounds
        assert self.action_space.contains(action)
        exact = action.astype(np.float64)
        assert np.all((low <= exact) & (exact <= high)), "an action outside the bounds"
        return 1 - min(float(np.abs(exact - self.cue).mean()), 1)


PPO = {"num_steps": 8, "num_minibatches": 2, "update_epochs": 1}
REPLAY = {"learning_starts": 16, "batch_size": 16, "train_frequency": 4, "buffer_size": 1000}
QUICK = {ppo_mask: PPO, ppo_full_mask: PPO, dqn_mask: REPLAY, ddpg_bounded: REPLAY}
TOYS = {ppo_mask: ByMethod, ppo_full_mask: ByPrefix, dqn_mask: ByMethod, ddpg_bounded: Interval}
MAIN = list(TOYS)  # those that have a full script
QUICK |= {ppo_mask_torchrun: PPO, acer_mask: {"num_steps": 8, "learning_starts": 0, "replay_ratio": 1}}
TOYS |= {ppo_mask_torchrun: ByMethod, acer_mask: ByMethod}


def name_of(script):
    return script.__name__.removeprefix("minimal.")


def each(*scripts):
    return pytest.mark.parametrize("script", scripts or MAIN, ids=name_of)


def register(toy, **kwargs):
    env_id = f"MinimalToy{next(SERIAL)}-v0"
    factory = partial(toy, **kwargs)
    factory.metadata = toy.metadata
    gym.register(env_id, factory, disable_env_checker=True)
    return env_id


def run(script, env_id=None, **flags):
    short = {"total_timesteps": 64, "num_envs": 4, "eval_episodes": 2, "cuda": False, **QUICK[script]}
    return script.train(script.Args(env_id=env_id or register(TOYS[script]), **(short | flags)))


def weights(result):
    return torch.load(f"{result['run_dir']}/model.pt")


def same_weights(one, other):
    return all(torch.equal(one[key], other[key]) for key in one)


def frozen(value):
    """A copy that later steps cannot change. A network keeps its gradients."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, torch.nn.Module):
        network = deepcopy(value)
        for copy, original in zip(network.parameters(), value.parameters()):
            copy.grad = frozen(original.grad)
        return network
    return value


def updates(script, env_id=None, only=None, **flags):
    """Trains, and returns the local variables of `train`, or `only` some, as they were before each optimiser step."""
    seen = []

    def look(optimizer, args, kwargs):
        frame = inspect.currentframe()
        while frame.f_code is not script.train.__code__:
            frame = frame.f_back
        variables = frame.f_locals
        seen.append(SimpleNamespace(**{name: frozen(variables[name]) for name in only or variables}))

    with register_optimizer_step_pre_hook(look):
        run(script, env_id, **flags)
    return seen
