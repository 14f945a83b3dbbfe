"""Two alternatives to masking, for ablations: punish illegal actions, or show the mask and hope.

Both wrap an env or an id, so they can be named on the command line:

    python ppo_mask.py --masking off --env-id envs.wrappers:IllegalActionPenalty \
        --env-kwargs '{"env": "envs:Maze-v0", "penalty": -1}'
"""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from mask_tools.adapters.conventions import choices
from mask_tools.adapters.mask_in_info import MaskReader


class MaskWrapper(gym.Wrapper):
    """Keeps the current flat mask of `env` in `self.mask`. Further keywords go to `gym.make` if `env` is an id."""

    def __init__(self, env: gym.Env | str, **make_kwargs: Any) -> None:
        if make_kwargs and not isinstance(env, str):
            raise ValueError(f"{sorted(make_kwargs)} can only be passed on when env is an id")
        super().__init__(gym.make(env, **make_kwargs) if isinstance(env, str) else env)
        self.reader = MaskReader(getattr(self.env, "mask_source", "auto"))
        sizes, starts = np.transpose([(len(values), values.start) for values in choices(self.action_space)])
        self.positions = np.cumsum(sizes) - sizes - starts  # action + positions = its entries in the flat mask
        self.mask = np.ones(sizes.sum(), bool)

    def observation(self, obs: Any) -> Any:
        return obs

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self.mask = self.reader.read(self.env, self.action_space, obs, info)
        return self.observation(obs), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not terminated:
            self.mask = self.reader.read(self.env, self.action_space, obs, info)
        return self.observation(obs), reward, terminated, truncated, info


class IllegalActionPenalty(MaskWrapper):
    """Adds `penalty` to the reward of each masked action, which the env still receives and must tolerate.

    `info["unpenalised_return"]` is the episode's return so far without penalties: the figure to compare.
    """

    def __init__(self, env: gym.Env | str, penalty: float = -1.0, **make_kwargs: Any) -> None:
        if not penalty <= 0:
            raise ValueError(f"penalty is added to the reward, so it must be zero or negative, not {penalty}")
        super().__init__(env, **make_kwargs)
        self.penalty, self.unpenalised_return = penalty, 0.0

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.unpenalised_return = 0.0
        return super().reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        legal = self.mask[np.ravel(action) + self.positions].all()
        obs, reward, terminated, truncated, info = super().step(action)
        self.unpenalised_return += float(reward)
        info = {**info, "unpenalised_return": self.unpenalised_return}
        return obs, float(reward) + (0.0 if legal else self.penalty), terminated, truncated, info


class MaskAsObservation(MaskWrapper):
    """The observation, flattened to float32, followed by the flat mask. The mask is also `action_masks()`."""

    def __init__(self, env: gym.Env | str, **make_kwargs: Any) -> None:
        super().__init__(env, **make_kwargs)
        size = spaces.flatdim(self.env.observation_space) + self.mask.size
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float32)

    def action_masks(self) -> np.ndarray:
        return self.mask

    def observation(self, obs: Any) -> np.ndarray:
        return np.concatenate([np.asarray(spaces.flatten(self.env.observation_space, obs)), self.mask], dtype="f")
