"""Converts the masks of a batched env, for all its envs at once."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from mask_tools.adapters.bases import MASK_SOURCE, Info
from mask_tools.adapters.mask_in_info import check_options
from mask_tools.reading.actions import Actions
from mask_tools.reading.places import look_up


def as_rows(raw: Any) -> np.ndarray:
    """(num_envs, entries). A finished env may give None, whose row is NaN."""
    raw = raw.cpu().numpy() if hasattr(raw, "cpu") else raw
    if isinstance(raw, np.ndarray) and raw.dtype != object:
        return raw.reshape(len(raw), -1)
    rows: list[Any] = [[] if row is None else np.concatenate(list(row), axis=None) for row in raw]
    nothing = np.full(max(len(row) for row in rows), np.nan)
    return np.array([row if len(row) else nothing for row in rows])


class BatchMaskInInfo(VectorWrapper):
    """`MaskInInfo` for a batched env: puts its masks in `info["action_mask"]`, with 1 for legal.

        --env-wrapper 'mask_tools:BatchMaskInInfo{"source": "obs:blocked", "invert": true}'

    `source` holds a mask for each env, and `form` is mask, additive or padded. These and `invert` mean what they do in
    `MaskInInfo`. The observation is left as it is.
    """

    mask_source = MASK_SOURCE

    def __init__(self, env: VectorEnv, source: str = mask_source, form: str = "mask", invert: bool = False) -> None:
        if not isinstance(env, VectorEnv):
            name = type(self).__name__
            for_one = name.removeprefix("Batch")
            raise TypeError(f"{name} needs a Gymnasium VectorEnv, not {env}. For one env use {for_one}")
        check_options(source, form, ("mask", "additive", "padded"))
        super().__init__(env)
        space = env.single_action_space
        if form == "padded" and not isinstance(space, spaces.MultiDiscrete):
            raise ValueError(f"padded rows are for MultiDiscrete actions, not {space}")
        self.sizes = space.nvec.ravel() if isinstance(space, spaces.MultiDiscrete) else np.array([])
        self.source = source
        self.form = form
        self.invert = invert

    def read(self, obs: Any, info: Info) -> np.ndarray | None:
        raw = look_up(self.source, self.env, obs, info)
        # Gymnasium marks under `_key` which envs gave `key`. The others' zeros would, inverted, allow everything.
        given = look_up(re.sub(r"[^:.]+$", r"_\g<0>", self.source), None, None, info)
        if given is not None:
            raw = [row if present else None for row, present in zip(raw, given)]
        return None if raw is None else self.convert(raw)

    def convert(self, raw: Any) -> np.ndarray:
        """A value that fits no convention stays neither 0 nor 1. The scripts refuse it, unless that env is done."""
        rows = as_rows(raw).astype(np.float32)
        if self.form == "padded":
            width, left_over = divmod(rows.shape[1], len(self.sizes))
            if left_over or width < self.sizes.max():
                raise ValueError(f"expected a row for each component of {self.sizes}, found {rows.shape[1]} entries")
            rows = rows[:, (np.arange(width) < self.sizes[:, None]).ravel()]
        if self.form == "additive":
            rows = np.select([rows == 0, rows <= -1e4], [1.0, 0.0], np.nan)
        return 1 - rows if self.invert else rows

    def with_mask(self, obs: Any, info: Info, required: bool) -> Info:
        masks = self.read(obs, info)
        if masks is not None:
            self.masks = masks
        elif required:
            raise ValueError(f'no mask in {self.source}: name a "source" that reset() fills too')
        info = info | {"action_mask": self.masks}
        if isinstance(info.get("final_info"), Mapping):  # a same-step reset leaves the last state's mask there
            final_masks = self.read(None, info["final_info"]) if self.source.startswith("info:") else None
            info["final_info"] = {**info["final_info"], "action_mask": final_masks}
        return info

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        obs, info = self.env.reset(seed=seed, options=options)
        return obs, self.with_mask(obs, info, required=True)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        return obs, rewards, terminated, truncated, self.with_mask(obs, info, required=not terminated.all())


class BatchJointActions(BatchMaskInInfo):
    """`JointActions` for a batched env: one Discrete action for each combination of the sub-actions.

    The action is a MultiDiscrete or a Box of integers, as in envpool's Minesweeper. `source` is as in `MaskInInfo`,
    and holds a table for each env: `table[i, j]` says whether (i, j) is allowed.
    """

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

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        return super().step(self.parts.to_env(np.stack(np.unravel_index(actions, self.parts.nvec), -1)))
