"""JointActions for a batched env: a table of the allowed combinations, as one Discrete action for each.

    --env-wrapper 'mask_tools:BatchJointActions{"source": "obs:action_mask"}'

The action is a MultiDiscrete or a Box of integers, as in envpool's Minesweeper. `source` is as in BatchMaskInInfo,
and holds a table for each env: `table[i, j]` says whether (i, j) is allowed.
"""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from mask_tools.adapters.batch_mask_in_info import BatchMaskInInfo
from mask_tools.reading.actions import Actions


class BatchJointActions(BatchMaskInInfo):
    def __init__(self, env: VectorEnv, source: str = "obs:action_mask") -> None:
        super().__init__(env, source)
        self.parts = Actions(env.single_action_space)
        self.single_action_space = spaces.Discrete(math.prod(self.parts.nvec))
        self.action_space = batch_space(self.single_action_space, env.num_envs)

    def convert(self, raw: Any) -> np.ndarray:
        for table in raw:
            if table is not None and list(np.shape(table)) not in (self.parts.nvec, [math.prod(self.parts.nvec)]):
                raise ValueError(f"each env's table must have the shape {self.parts.nvec}, not {np.shape(table)}")
        return super().convert(raw)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        return super().step(self.parts.to_env(np.stack(np.unravel_index(actions, self.parts.nvec), -1)))
