"""A Tuple or Dict action space of discrete parts, as one MultiDiscrete.

    --env-wrapper mask_tools:FlatActions

The mask is `action_masks()`, or `action_mask` in info or the observation. It has the structure of the action space,
with None for a part that is always free, or is flat already. For any other, put MaskInInfo first.
"""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from mask_tools.adapters.bases import Info, MaskWrapper
from mask_tools.adapters.mask_in_info import choices, convert
from mask_tools.reading.places import look_up


def unflatten(space: Any, values: Iterator[int]) -> Any:
    """The action of `space` that takes one value for each of its components."""
    if isinstance(space, spaces.Tuple):
        return tuple(unflatten(part, values) for part in space)
    if isinstance(space, spaces.Dict):
        return {key: unflatten(part, values) for key, part in space.items()}
    if isinstance(space, spaces.Discrete):
        return int(next(values))
    return np.fromiter(values, space.dtype, count=int(np.prod(space.shape))).reshape(space.shape)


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
        sources = ("method:action_masks", "obs:action_mask", "info:action_mask")
        held = (look_up(source, self.env, obs, info) for source in sources)
        return next((mask for mask in held if mask is not None), None)


class FlatActions(NewActions):
    def __init__(self, env: gym.Env) -> None:
        if not isinstance(env, gym.Env) or not isinstance(env.action_space, spaces.Tuple | spaces.Dict):
            raise TypeError(f"FlatActions needs a Gymnasium env whose action space is a Tuple or a Dict, not {env}")
        sizes, starts = zip(*((len(values), values.start) for values in choices(env.action_space)))
        super().__init__(env, spaces.MultiDiscrete(list(sizes), start=list(starts)))

    def read_mask(self, obs: Any, info: Info) -> np.ndarray | None:
        mask = self.own_mask(obs, info)
        return None if mask is None else convert(mask, self.env.action_space)  # the scripts object to None

    def action(self, action: np.ndarray) -> Any:
        return unflatten(self.env.action_space, iter(action))
