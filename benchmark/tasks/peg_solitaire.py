"""Peg solitaire on the English board. Each jump removes a peg and pays 1, so the best game earns 31."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

HOLES = [7 * row + column for row in range(7) for column in range(7) if 2 <= row <= 4 or 2 <= column <= 4]
ACROSS = [(hole - 1, hole, hole + 1) for hole in HOLES if 0 < hole % 7 < 6]
DOWN = [(hole - 7, hole, hole + 7) for hole in HOLES]
LINES = [line for line in ACROSS + DOWN if set(line) <= set(HOLES)]
JUMPS = np.array(LINES + [line[::-1] for line in LINES])  # (76, 3): from, over, to


class PegSolitaire(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1, 7, 7), np.int8)
    action_space = gym.spaces.Discrete(len(JUMPS))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        self.pegs = np.zeros(49, np.int8)
        self.pegs[HOLES] = 1
        self.pegs[24] = 0
        return self.pegs.reshape(1, 7, 7), {"action_mask": self.legal()}

    def legal(self) -> np.ndarray:
        start, over, end = self.pegs[JUMPS.T]
        return start & over > end

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.pegs = self.pegs.copy()  # so that a clone may share the old array
        self.pegs[JUMPS[action]] = 0, 0, 1
        mask = self.legal()
        return self.pegs.reshape(1, 7, 7), 1.0, not mask.any(), False, {"action_mask": mask}

    def clone(self) -> "PegSolitaire":
        return copy.copy(self)
