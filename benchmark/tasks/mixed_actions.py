"""Envs for minimal/ppo_hybrid.py's learning study: Machines-v0 with its amount chosen in other ways, and a budget."""

from typing import Any

import gymnasium as gym
import numpy as np

from envs.machines import MACHINES, MAX_FUEL, MachinesEnv
from mask_tools.adapters.budget import Budget

Step = tuple[Any, float, bool, bool, dict[str, Any]]
LEVELS = np.linspace(0, 1, 11)


class Grid(MachinesEnv):
    """Eleven fixed amounts, masked above the machine's fuel."""

    def __init__(self) -> None:
        super().__init__()
        self.action_space = gym.spaces.Tuple([gym.spaces.Discrete(MACHINES), gym.spaces.Discrete(len(LEVELS))])

    def amounts(self, machine: int) -> np.ndarray:
        return LEVELS * MAX_FUEL

    def conditional_action_mask(self, prefix: tuple) -> Any:
        if len(prefix) == 0:
            return super().conditional_action_mask(prefix)
        return self.amounts(prefix[0]) <= self.fuel[prefix[0]]

    def step(self, action: tuple) -> Step:
        machine, level = action
        return super().step((machine, self.amounts(machine)[level]))


class Shares(Grid):
    """Eleven shares of the machine's fuel."""

    def amounts(self, machine: int) -> np.ndarray:
        return LEVELS * self.fuel[machine]


class Clipped(MachinesEnv):
    """Any amount in the Box may be asked for, and is cut down to the machine's fuel."""

    def conditional_action_mask(self, prefix: tuple) -> Any:
        if len(prefix) == 0:
            return super().conditional_action_mask(prefix)
        return 0.0, MAX_FUEL

    def step(self, action: tuple) -> Step:
        machine, amount = action
        return super().step((machine, min(amount.item(), self.fuel[machine])))


class Projects(gym.Env):
    """One step: share a budget among ten projects, each of which pays its price * sqrt(amount)."""

    observation_space = gym.spaces.Box(0, 2, (11,))  # the prices and the budget
    action_space = gym.spaces.Box(0, 2, (10,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.prices = self.np_random.uniform(0, 1, 10)
        self.budget = self.np_random.uniform(0.5, 2)
        return np.append(self.prices, self.budget).astype(np.float32), {}

    def step(self, action: np.ndarray) -> Step:
        return np.zeros(11, np.float32), float(self.prices @ np.sqrt(action)), True, False, {}

    def optimal_return(self) -> float:
        """By the Cauchy-Schwarz inequality."""
        return float(np.sqrt(self.budget * np.square(self.prices).sum()))


gym.register("Grid-v0", "benchmark.tasks.mixed_actions:Grid")
gym.register("Shares-v0", "benchmark.tasks.mixed_actions:Shares")
gym.register("Clipped-v0", "benchmark.tasks.mixed_actions:Clipped")
gym.register("Projects-v0", lambda **kwargs: Budget(Projects(**kwargs), "budget"))
