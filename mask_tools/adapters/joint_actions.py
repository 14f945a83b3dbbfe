"""Sub-actions with a table of the allowed combinations, as one Discrete action for each combination.

    --env-wrapper mask_tools:JointActions

The action space is a MultiDiscrete, or a Tuple of Discrete parts. `table[i, j]` says whether (i, j) is allowed; with
`{"transpose": true}` it is `table[j, i]`. The table is `action_masks()`, or `action_mask` in info or the observation.
For any other place, or a list of combinations, put MaskInInfo first.
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from mask_tools.adapters.bases import Info
from mask_tools.adapters.flat_actions import NewActions, unflatten
from mask_tools.adapters.mask_in_info import choices


class JointActions(NewActions):
    def __init__(self, env: gym.Env, transpose: bool = False) -> None:
        if not isinstance(env, gym.Env) or not isinstance(env.action_space, spaces.MultiDiscrete | spaces.Tuple):
            raise TypeError(f"JointActions needs a Gymnasium env with MultiDiscrete or a Tuple of Discretes: {env}")
        self.sizes, self.starts = zip(*((len(values), values.start) for values in choices(env.action_space)))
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
        return unflatten(self.env.action_space, iter(np.add(self.starts, np.unravel_index(action, self.sizes))))
