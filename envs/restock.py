"""A shop's daily order: pick a supplier, then how much of each of three products. Registered as `envs:Restock-v0`.

The order must fit on the shelves, and with the supplier's fee it must not cost more than the cash in hand. The day's
demand is then met from stock, and what is left over costs money to keep. All numbers are in raw units.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

DAYS = 30
FIRST_CASH = 600.0
MOST_CASH = 2000.0  # the owner takes out the rest
# By product.
SHELF = np.array([100.0, 60.0, 30.0])
MEAN_DEMAND = np.array([30.0, 15.0, 6.0])
LIST_PRICE = np.array([10.0, 20.0, 40.0])
SALE_PRICE = np.array([16.0, 34.0, 60.0])
HOLDING_COST = 0.08 * LIST_PRICE
# By supplier: the usual one, a wholesaler, and a dear one who is always open.
UNIT_COST = np.outer([1.0, 0.8, 1.2], LIST_PRICE)
FEE = np.array([20.0, 150.0, 0.0])
OPEN_CHANCE = 0.7  # of each of the first two


class RestockEnv(gym.Env):
    """The observation is each product's stock, the cash and the day. A forbidden order is a ValueError."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, np.inf, (5,))
        self.action_space = spaces.Tuple([spaces.Discrete(len(FEE)), *(spaces.Box(0, most, (1,)) for most in SHELF)])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.stock: np.ndarray = np.zeros(len(SHELF))
        self.cash = FIRST_CASH
        self.day = 0
        return self.open_shop(), {}

    def open_shop(self) -> np.ndarray:
        is_open = np.array([*(self.np_random.random(2) < OPEN_CHANCE), True])
        self.suppliers = is_open & (self.cash >= FEE)
        return np.array([*self.stock, self.cash, self.day], np.float32)

    def conditional_action_mask(self, prefix: tuple) -> Any:
        """The mask of the suppliers, and then each product's (low, high)."""
        if len(prefix) == 0:
            return self.suppliers
        supplier, *amounts = prefix
        product = len(amounts)
        spent = FEE[supplier] + sum(amount.item() * cost for amount, cost in zip(amounts, UNIT_COST[supplier]))
        affordable = (self.cash - spent) / UNIT_COST[supplier, product]
        return 0.0, max(0.0, min(affordable, SHELF[product] - self.stock[product]))

    def step(self, action: tuple) -> tuple[np.ndarray, float, bool, bool, dict]:
        supplier, order = action[0], np.concatenate(action[1:], dtype=np.float64)
        bill = FEE[supplier] + order @ UNIT_COST[supplier]
        fits = np.all((order >= 0) & (self.stock + order <= SHELF + 1e-6))
        if not (self.suppliers[supplier] and fits and bill <= self.cash + 1e-6):
            raise ValueError(f"cannot order {order} from supplier {supplier}: stock {self.stock}, cash {self.cash}")
        sold = np.minimum(self.stock + order, self.np_random.poisson(MEAN_DEMAND))
        self.stock = self.stock + order - sold
        profit = float(sold @ SALE_PRICE - bill - self.stock @ HOLDING_COST)
        self.cash = min(max(self.cash + profit, 0.0), MOST_CASH)
        self.day += 1
        return self.open_shop(), profit, self.day == DAYS, False, {}
