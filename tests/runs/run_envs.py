"""Envs that fail, or give odd values. `make` wraps a toy env in one of these, so that every script can take it."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time

import gymnasium as gym
import numpy as np
import torch
import toy_envs
from gymnasium import spaces

from mask_tools import make_env


def make(toy, game, wrapper, **keywords):
    env = globals()[wrapper](make_env(toy if ":" in toy else f"toy_envs:{toy}", {}), **keywords)
    return toy_envs.Solo(env) if game else env


def is_spared():
    """A worker of a forked program is named like Process-7:2, and only the second one breaks."""
    _, _, worker = multiprocessing.current_process().name.partition(":")
    return worker not in ("", "2")


class Breaks(gym.Wrapper):
    """Fails at its step number `at`. Among workers only the second does. Mended while $MENDED is set.

    With `signum`, it first sends that signal: to the whole process group, or to the main process alone.
    With `helper`, it has a process of its own from its first reset on.
    """

    def __init__(self, env, how="nothing", at=30, signum=0, group=False, helper=None):
        super().__init__(env)
        self.how, self.at, self.signum, self.group, self.helper = how, at, signum, group, helper
        self.count = 0
        self.process = None

    def reset(self, **keywords):
        if self.helper == "program" and not self.process:
            self.process = subprocess.Popen(["sleep", "100"])
        if self.helper == "fork" and not self.process:
            started = multiprocessing.Event()
            self.process = multiprocessing.Process(target=lambda: (started.set(), time.sleep(100)))
            self.process.start()
            started.wait()
        return super().reset(**keywords)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.count += 1
        if self.count != self.at or "MENDED" in os.environ or is_spared():
            return obs, reward, *rest
        if self.signum:
            (os.killpg if self.group else os.kill)(os.getpgrp(), self.signum)  # a Program leads its own group
        if self.how == "raise":
            raise ConnectionError("the simulator went away")
        if self.how == "unpicklable":
            raise ConnectionError(threading.Lock())
        if self.how == "exit":
            sys.exit(0)
        if self.how == "die":
            os._exit(3)
        if self.how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.how == "hang":
            time.sleep(100)
        return obs * 1e20 if self.how == "huge" else obs, np.nan if self.how == "nan" else reward, *rest

    def close(self):
        if self.process:
            self.process.terminate()
            self.process.wait() if self.helper == "program" else self.process.join()
            print("the helper has ended", flush=True)


class Scaled(gym.RewardWrapper):
    def __init__(self, env, scale):
        super().__init__(env)
        self.scale = scale

    def reward(self, reward):
        return self.scale * reward


class DrawnWhenBuilt(gym.Wrapper):
    """Draws a price from each global generator in its constructor, and tells them in `info`."""

    def __init__(self, env):
        super().__init__(env)
        self.prices = {"python": random.random(), "numpy": np.random.random(), "torch": torch.rand(1).item()}

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward + sum(self.prices.values()), terminated, truncated, info | self.prices


class Says(gym.Wrapper):
    def __init__(self, env, info):
        super().__init__(env)
        self.said = info

    def step(self, action):
        *rest, info = super().step(action)
        return *rest, info | self.said


SPACES = {
    "int32": spaces.Box(0, 1, (2,), np.int32),
    "uint8": spaces.Box(0, 255, (2,), np.uint8),
    "float32": spaces.Box(0, 1, (2,)),
    "discrete": spaces.Discrete(3),
    "dict": spaces.Dict(level=spaces.Discrete(3), pixels=spaces.Box(0, 255, (2,), np.uint8)),
}


class Shows(gym.ObservationWrapper):
    def __init__(self, env, space, value):
        super().__init__(env)
        self.observation_space, self.value = SPACES[space], value

    def observation(self, obs):
        return self.value


class Images(gym.ObservationWrapper):
    def __init__(self, env, side):
        super().__init__(env)
        self.observation_space = spaces.Box(0, 255, (side, side), np.uint8)

    def observation(self, obs):
        return np.zeros(self.observation_space.shape, np.uint8)


class Lamp(gym.Env):
    """One of three lamps is lit, and names the paying action. Four steps pay 4 at best, and about 2 to blind play.

    The paying action is always legal, and so is one of the two others.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = spaces.Discrete(3)

    def __init__(self, pay=1.0, brightness=1.0, offset=0.0):
        self.pay, self.lamps = pay, offset + brightness * np.eye(3)

    def light(self):
        self.lit, self.banned, _ = self.np_random.permutation(3)
        return self.lamps[self.lit]

    def action_masks(self):
        return np.arange(3) != self.banned

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 4
        return self.light(), {}

    def step(self, action):
        assert action != self.banned, "forbidden action"
        reward = self.pay * (action == self.lit)
        self.left -= 1
        return self.light(), reward, self.left == 0, False, {}
