"""A task whose optimum a linear program gives, and the usual ways to train on it without obeying its constraints."""

from typing import Any

import gymnasium as gym
import numpy as np
from scipy.optimize import linprog, nnls

Step = tuple[Any, float, bool, bool, dict[str, Any]]

SULPHUR = np.array([0.2, 0.6, 1.0, 1.6, 2.2])  # of each stock, in per cent
OCTANE = np.array([88.0, 98.0, 86.0, 96.0, 90.0])
MARGINS = np.array([0.3, 0.4, 0.5, 0.6, 0.7])  # on average, so the dirtier stocks tend to pay more


class Blend(gym.Env):
    """One step: blend five stocks in shares that sum to 1, under a limit on sulphur and a least octane number.

    Each stock's margin and both limits are random and observed. The two limits have coefficients of either sign.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (7,))
    action_space = gym.spaces.Box(0, 0.6, (5,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.margins = MARGINS + self.np_random.uniform(-0.5, 0.5, 5)
        self.sulphur, self.octane = self.np_random.uniform([0.7, 90], [1.3, 93])
        return np.array([*self.margins, self.sulphur, self.octane], np.float32), {}

    def limits(self) -> dict[str, Any]:
        """Measured from a usual blend, in units of about 1."""
        rows = np.array([SULPHUR - 1, (92 - OCTANE) / 5])
        most = np.array([self.sulphur - 1, (92 - self.octane) / 5])
        return {"A_ub": rows, "b_ub": most, "A_eq": np.ones((1, 5)), "b_eq": np.ones(1)}

    def action_constraints(self) -> dict[str, Any]:
        return self.limits()

    def violation(self, shares: np.ndarray) -> float:
        limits = self.limits()
        return float((limits["A_ub"] @ shares - limits["b_ub"]).clip(min=0).sum() + abs(shares.sum() - 1))

    def step(self, action: np.ndarray) -> Step:
        if self.violation(action) > 1e-5:
            raise ValueError(f"the blend {action} is off its specification")
        return np.zeros(7, np.float32), float(self.margins @ action), True, False, {}

    def optimal_return(self) -> float:
        return -linprog(-self.margins, bounds=(0, 0.6), **self.limits()).fun


class ProjectedBlend(Blend):
    """Takes any action in the Box, and makes the nearest feasible blend."""

    action_constraints: Any = None

    def project(self, action: np.ndarray) -> np.ndarray:
        """By least distance programming (Lawson and Hanson), which is one non-negative least squares problem."""
        limits = self.limits()
        rows = np.vstack([limits["A_ub"], np.ones(5), -np.ones(5), np.eye(5), -np.eye(5)])
        most = np.concatenate([limits["b_ub"], [1 + 1e-9, -1], np.full(5, 0.6), np.zeros(5)])
        matrix, target = np.vstack([-rows.T, rows @ action - most]), np.eye(6)[5]
        residual = matrix @ nnls(matrix, target)[0] - target
        return action - residual[:5] / residual[5]

    def step(self, action: np.ndarray) -> Step:
        return super().step(self.project(action))


class PenalisedBlend(ProjectedBlend):
    """Takes any action in the Box as it is, and charges `weight` for each unit by which it is off."""

    def __init__(self, weight: float = 2.0) -> None:
        self.weight = weight

    def step(self, action: np.ndarray) -> Step:
        reward = float(self.margins @ action) - self.weight * self.violation(action)
        return np.zeros(7, np.float32), reward, True, False, {}
