"""A limit on the sum of a Box action, as masks that minimal/ppo_hybrid.py obeys."""

from typing import Any

import gymnasium as gym
import numpy as np

from mask_tools.adapters.bases import Step
from mask_tools.reading.places import attribute


class Budget(gym.Wrapper):
    """Turns a Box(n) into a Tuple of n Box(1) parts, each bounded by what the earlier ones left.

    budget: the most that an action may sum to. A number, or the name of the env's attribute or method that gives this
    state's. Each part also keeps the Box's own bounds, and leaves enough for the lower bounds of the later parts.
    """

    def __init__(self, env: gym.Env, budget: float | str) -> None:
        super().__init__(env)
        box = env.action_space
        if not isinstance(box, gym.spaces.Box) or len(box.shape) != 1 or not np.issubdtype(box.dtype, np.floating):
            raise ValueError(f"Budget needs actions that are a Box of floats in one dimension, not {box}")
        if not box.is_bounded("below"):
            raise ValueError(f"Budget needs finite lower bounds, not {box.low}")
        if env.has_wrapper_attr("action_bounds"):
            raise ValueError("Budget would ignore action_bounds(): give the env a conditional_action_mask(prefix)")
        self.budget_source = budget
        self.low = box.low.astype(np.float64)
        self.high = box.high.astype(np.float64)
        self.dtype: Any = box.dtype
        parts = [gym.spaces.Box(low, high, (1,), self.dtype) for low, high in zip(box.low, box.high)]
        self.action_space = gym.spaces.Tuple(parts)

    def read_budget(self) -> float:
        budget = attribute(self.env, self.budget_source) if isinstance(self.budget_source, str) else self.budget_source
        if budget is None:
            raise ValueError(f"the env has no attribute or method {self.budget_source!r} to read the budget from")
        budget = np.asarray(budget() if callable(budget) else budget, np.float64)
        least = self.low.sum()
        if budget.size != 1 or not least <= budget.item() < np.inf:
            raise ValueError(f"the budget must be one finite number, at least the lower bounds' {least}, not {budget}")
        return budget.item()

    def conditional_action_mask(self, prefix: tuple) -> tuple[float, float]:
        """The next part's (low, high)."""
        k = len(prefix)
        budget = self.read_budget()
        # The env may add the parts up in float32 and in any order. This is more than its rounding can add.
        margin = len(self.low) * float(np.finfo(self.dtype).eps) * (abs(budget) + 2 * np.abs(self.low).sum())
        spent = np.sum(prefix, dtype=np.float64)
        left = budget - margin - spent - self.low[k + 1 :].sum()
        return self.low[k], max(self.low[k], min(left, self.high[k]))

    def step(self, action: tuple) -> Step:
        amounts = np.concatenate(action, axis=None, dtype=self.dtype)
        budget = self.read_budget()
        if not amounts.sum(dtype=np.float64) <= budget:
            raise ValueError(f"the amounts {amounts} add up to more than the budget, {budget}")
        return self.env.step(amounts)
