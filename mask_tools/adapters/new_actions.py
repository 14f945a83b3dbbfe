"""Gives an env another action space, and the mask that fits it."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from mask_tools.adapters.bases import Info, MaskWrapper
from mask_tools.adapters.conventions import action_at, choices, component_sizes, convert, unflatten
from mask_tools.reading.places import look_up

OWN_SOURCES = ("method:action_masks", "obs:action_mask", "info:action_mask")  # of the env's mask. The first counts


class NewActions(MaskWrapper):
    """Replaces the action space. The env's own mask no longer fits, so it leaves the observation."""

    def __init__(self, env: gym.Env, action_space: spaces.Space) -> None:
        super().__init__(env)
        self.action_space = action_space
        if isinstance(env.observation_space, spaces.Dict):
            self.observation_space = spaces.Dict(list(self.observation(env.observation_space.spaces).items()))

    def observation(self, obs: Any) -> Any:
        return {key: part for key, part in obs.items() if key != "action_mask"} if isinstance(obs, dict) else obs

    def own_mask(self, obs: Any, info: Info) -> Any:
        held = (look_up(source, self.env, obs, info) for source in OWN_SOURCES)
        return next((mask for mask in held if mask is not None), None)


class FlatActions(NewActions):
    """Turns a Tuple or Dict action space of discrete parts into one MultiDiscrete.

    The mask is `action_masks()`, or `action_mask` in the info or the observation. It has the structure of the action
    space, with None for a part that is always free, or is flat already. For any other mask, put `MaskInInfo` first.
    """

    def __init__(self, env: gym.Env) -> None:
        if not isinstance(env, gym.Env) or not isinstance(env.action_space, spaces.Tuple | spaces.Dict):
            raise TypeError(f"FlatActions needs a Gymnasium env whose action space is a Tuple or a Dict, not {env}")
        starts = [values.start for values in choices(env.action_space)]
        super().__init__(env, spaces.MultiDiscrete(list(component_sizes(env.action_space)), start=starts))

    def read_mask(self, obs: Any, info: Info) -> np.ndarray | None:
        mask = self.own_mask(obs, info)
        return None if mask is None else convert(mask, self.env.action_space)  # the scripts object to None

    def action(self, action: np.ndarray) -> Any:
        return unflatten(self.env.action_space, iter(action))


class JointActions(NewActions):
    """Turns sub-actions with a table of the allowed combinations into one Discrete action for each combination.

    The action space is a MultiDiscrete, or a Tuple of Discrete parts. `table[i, j]` says whether (i, j) is allowed;
    with `transpose` it is `table[j, i]`. The table is `action_masks()`, or `action_mask` in the info or the
    observation. For any other place, or a list of combinations, put `MaskInInfo` first.
    """

    def __init__(self, env: gym.Env, transpose: bool = False) -> None:
        if not isinstance(env, gym.Env) or not isinstance(env.action_space, spaces.MultiDiscrete | spaces.Tuple):
            raise TypeError(f"JointActions needs a Gymnasium env with MultiDiscrete or a Tuple of Discretes: {env}")
        self.sizes = component_sizes(env.action_space)
        self.transpose = transpose
        super().__init__(env, spaces.Discrete(math.prod(self.sizes)))

    def read_mask(self, obs: Any, info: Info) -> np.ndarray:
        table = self.own_mask(obs, info)
        if table is None:
            raise ValueError("JointActions found no table in action_masks(), or as action_mask in info or the obs")
        table = np.asarray(table)
        shape = self.sizes[::-1] if self.transpose else self.sizes
        if table.shape not in (shape, (math.prod(shape),)) or not np.isin(table, (0, 1)).all():
            raise ValueError(f"the table must be zeros and ones of shape {shape}, not of {table.shape}: {table}")
        table = table.reshape(shape).astype(bool)
        return table.T.ravel() if self.transpose else table.ravel()

    def action(self, action: int) -> Any:
        return action_at(np.unravel_index(action, self.sizes), self.env.action_space)
