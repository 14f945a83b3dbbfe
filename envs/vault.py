"""A reward too sparse to find by chance, and a teacher with a flaw. Registered as `envs:Vault-v0`.

Twelve doors lead to the vault. Each shows one of 16 signs, and each sign has its own key. Four of the 16 keys are
in reach, the right one among them. A wrong key ends the episode with nothing, and the last door pays 1. So random play
earns 4 ** -12, once in 17 million episodes, and the best play earns 1.
"""

from typing import Any

import gymnasium as gym
import numpy as np

SIGNS = 16
WITHIN_REACH = 4
KEY_OF = (5 * np.arange(SIGNS) + 3) % SIGNS  # by sign


class VaultEnv(gym.Env):
    """The observation is the door's sign and the number of doors behind. An action is a key."""

    def __init__(self, doors: int = 12) -> None:
        self.doors = doors
        self.observation_space = gym.spaces.MultiDiscrete([SIGNS, doors + 1])
        self.action_space = gym.spaces.Discrete(SIGNS)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.opened = 0
        return self.next_door(), {}

    def next_door(self) -> np.ndarray:
        keys = self.np_random.permutation(SIGNS)[:WITHIN_REACH]
        self.mask = np.zeros(SIGNS, bool)
        self.mask[keys] = True
        self.key = keys[0]
        return np.array([np.argmax(self.key == KEY_OF), self.opened])

    def action_masks(self) -> np.ndarray:
        return self.mask

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        if not self.mask[action]:
            raise ValueError(f"key {action} is out of reach")
        fits = bool(action == self.key)
        self.opened += fits
        is_inside = self.opened == self.doors
        return self.next_door(), float(is_inside), is_inside or not fits, False, {}


def apprentice(obs: np.ndarray, mask: np.ndarray) -> int:
    """Knows every sign but the first, for which it takes the lowest wrong key. It earns (15 / 16) ** 12 = 0.461."""
    sign = obs[0]
    if sign > 0:
        return int(KEY_OF[sign])
    return next(int(key) for key in np.flatnonzero(mask) if key != KEY_OF[sign])
