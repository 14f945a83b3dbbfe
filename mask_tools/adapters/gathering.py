"""Gathers a mask or bounds that an env keeps in several places."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from mask_tools.adapters.bases import Info, MaskWrapper, Step
from mask_tools.reading.places import look_up


def parts_of(space: Any) -> dict[Any, spaces.Space]:
    """By key or by position. Empty if the action has no parts."""
    if isinstance(space, spaces.Dict):
        return dict(space.items())
    if isinstance(space, spaces.MultiDiscrete):
        return {i: spaces.Discrete(size) for i, size in enumerate(space.nvec.ravel())}
    return dict(enumerate(space)) if isinstance(space, spaces.Tuple) else {}


class MaskPerPart(MaskWrapper):
    """Gathers the masks of an action's parts from separate places into `info["action_mask"]`.

        --env-wrapper 'mask_tools:MaskPerPart{"sources": {"unit": "obs:units", "order": null}}' mask_tools:FlatActions

    `sources` has the structure of the action: a dict for a Dict, and a list for a Tuple or a MultiDiscrete. Each is a
    source as in `MaskInInfo`, or null for a part that is always free. The gathered mask has that structure too. The
    observation is left as it is.
    """

    def __init__(self, env: gym.Env, sources: dict[str, str | None] | list[str | None] | None = None) -> None:
        self.parts = parts_of(env.action_space) if isinstance(env, gym.Env) else {}
        if not self.parts:
            raise TypeError(f"MaskPerPart needs a Gymnasium env with Dict, Tuple or MultiDiscrete actions, not {env}")
        super().__init__(env)
        self.sources: dict[Any, Any] = sources if isinstance(sources, dict) else dict(enumerate(sources or []))
        if set(self.sources) != set(self.parts):
            raise ValueError(f'MaskPerPart needs "sources" for the parts {list(self.parts)}, not {sources}')

    def read_mask(self, obs: Any, info: Info) -> Any:
        masks = {}
        for key, part in self.parts.items():
            source = self.sources[key]
            masks[key] = look_up(source, self.env, obs, info) if source else None
            if source and masks[key] is None:
                raise ValueError(f"no mask in {source}: reset() and every step() but the last must fill it")
            if not source and isinstance(part, spaces.Discrete):  # the scripts take no None in a MultiDiscrete's mask
                masks[key] = np.ones(part.n, bool)
        return masks if isinstance(self.action_space, spaces.Dict) else tuple(masks.values())


class BoundsInInfo(gym.Wrapper):
    """Gathers the two sides of a Box action's bounds from separate places into `info["action_bounds"]`.

        --env-wrapper 'mask_tools:BoundsInInfo{"low": "info:min_order", "high": "method:max_order"}'

    `low` and `high` are sources as in `MaskInInfo`. A side that is left out is the Box's own.
    """

    def __init__(self, env: gym.Env, low: str | None = None, high: str | None = None) -> None:
        if not isinstance(env, gym.Env) or not isinstance(env.action_space, spaces.Box):
            raise TypeError(f"BoundsInInfo needs a Gymnasium env whose action space is a Box, not {env}")
        if low is None and high is None:
            raise ValueError('BoundsInInfo needs the place of "low", of "high" or of both')
        super().__init__(env)
        self.sources = {"low": low, "high": high}

    def with_bounds(self, obs: Any, info: Info, terminated: bool = False) -> Info:
        bounds = []
        for side, source in self.sources.items():
            asks = source and not terminated  # no action follows the end, so the env need not give bounds there
            bounds.append(look_up(str(source), self.env, obs, info) if asks else getattr(self.action_space, side))
            if bounds[-1] is None:
                raise ValueError(f"there is no bound in {source}. reset() must give it too, not only step()")
        return info | {"action_bounds": tuple(bounds)}

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        obs, info = self.env.reset(seed=seed, options=options)
        return obs, self.with_bounds(obs, info)

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, self.with_bounds(obs, info, terminated)
