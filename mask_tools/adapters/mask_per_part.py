"""An action of several parts whose masks lie in separate places, with all of them in `info["action_mask"]`.

    --env-wrapper 'mask_tools:MaskPerPart{"sources": {"unit": "obs:unit_mask", "order": null}}' mask_tools:FlatActions

`sources` has the structure of the action: a dict for a Dict, and a list for a Tuple or a MultiDiscrete. Each is
method:NAME, attr:NAME, obs:KEY or info:KEY, with dots for a nested key, or null for a part that is always free.
The gathered mask has that structure too. The observation is left as it is.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from mask_tools.adapters.bases import Info, MaskWrapper
from mask_tools.reading.places import look_up


def parts_of(space: Any) -> dict[Any, spaces.Space]:
    """By key or by position. Empty if the action has no parts."""
    if isinstance(space, spaces.Dict):
        return dict(space.items())
    if isinstance(space, spaces.MultiDiscrete):
        return {i: spaces.Discrete(size) for i, size in enumerate(space.nvec.ravel())}
    return dict(enumerate(space)) if isinstance(space, spaces.Tuple) else {}


class MaskPerPart(MaskWrapper):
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
