"""Scales rewards by their recent size, so that their unit does not matter."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mask_tools.reading.arrays import as_array
from mask_tools.stepping.transitions import Step

BLOCK = 1000  # transitions that are counted together, or a whole rollout if that is larger
RECENT = 20  # blocks
GLITCH = 100  # a reward that has come once, and is this many times any other, is taken for a glitch


class RewardScale:
    """Divides rewards by the root mean square of the discounted return over the last 20 rollouts. It never clips.

    A replay buffer gives its size as `window`, so that the scale suits all that it holds. A glitch counts in full for
    20 blocks, as a rare reward must. If nothing like it has come by then, it is forgotten, and replayed as 0.
    """

    def __init__(self, gamma: float, enabled: bool = True, window: int = 0) -> None:
        self.gamma = gamma
        self.enabled = enabled
        self.scale = 1.0
        self.returns = np.zeros(1)  # (num_envs,), of the episodes in progress
        self.peaks = [0.0, 0.0]  # the sizes of the second largest and the largest reward
        # For each block, newest first: its transitions, their squared returns, and its largest reward.
        self.blocks = np.zeros((max(RECENT, window // BLOCK), 3))

    def __call__(self, rewards: Tensor) -> Tensor:
        """The scaled rewards, in the same shape."""
        if not self.enabled:
            return rewards
        if self.peaks[1] > self._glitch_size() and self.peaks[1] > self.blocks[:, 2].max():
            rewards = rewards.masked_fill(rewards.abs() > self._glitch_size(), 0.0)
        return rewards / self.scale

    def _glitch_size(self) -> float:
        return GLITCH * self.peaks[0] or math.inf

    def update(self, steps: Step) -> None:
        """Updates the scale from one step of all envs, or from a stacked rollout."""
        rewards, done, valid = np.atleast_2d(as_array(steps.reward), as_array(steps.done), as_array(steps.valid))
        sizes = np.abs(rewards)
        largest = float(sizes.max())
        if largest > self.peaks[0]:
            self.peaks = np.sort(np.append(sizes, self.peaks))[-2:].tolist()
        # A glitch stays out of later returns, so that it goes with its block.
        decay = np.where(valid, self.gamma, 1.0) * ~(done | (sizes > self._glitch_size()))
        returns = np.empty(rewards.shape)
        for t in range(len(rewards)):
            returns[t] = self.returns + rewards[t]
            self.returns = decay[t] * returns[t]

        if self.blocks[0, 0] >= BLOCK:
            self.blocks = np.vstack([np.zeros(3), self.blocks[:-1]])
            older = self.blocks[RECENT:]
            older[older[:, 2] > self._glitch_size()] = 0
        counted = returns[valid]
        count, squares, peak = self.blocks[0].tolist()
        self.blocks[0] = count + len(counted), squares + counted @ counted, max(peak, largest)
        count, squares, _ = self.blocks.sum(0).tolist()
        if squares > 0:
            self.scale = math.sqrt(squares / count)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "peaks": self.peaks, "blocks": torch.tensor(self.blocks)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale, self.peaks = state["scale"], state["peaks"]
        kept = state["blocks"].numpy()[: len(self.blocks)]
        self.blocks[: len(kept)] = kept
