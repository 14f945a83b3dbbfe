"""Bounds whose two sides are in places of their own, as `info["action_bounds"]`.

    --env-wrapper 'mask_tools:BoundsInInfo{"low": "info:min_order", "high": "method:max_order"}'

Each place is method:NAME, attr:NAME, obs:KEY or info:KEY, with dots for a nested key. A side left out is the Box's.
"""

from typing import Any

import gymnasium as gym

from mask_tools.adapters.bases import Info, Step
from mask_tools.reading.places import look_up


class BoundsInInfo(gym.Wrapper):
    def __init__(self, env: gym.Env, low: str | None = None, high: str | None = None) -> None:
        if not isinstance(env, gym.Env) or not isinstance(env.action_space, gym.spaces.Box):
            raise TypeError(f"BoundsInInfo needs a Gymnasium env whose action space is a Box, not {env}")
        if low is None and high is None:
            raise ValueError('BoundsInInfo needs the place of "low", of "high" or of both')
        super().__init__(env)
        self.sources = {"low": low, "high": high}

    def with_bounds(self, obs: Any, info: Info, terminated: bool = False) -> Info:
        bounds = []
        for side, source in self.sources.items():
            asks = source and not terminated  # nothing is decided at the end, so the env need not give bounds there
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
