"""The envs of the soak and chaos runs. Each raises on a forbidden action, and tempts the learner towards one."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from mask_tools import HotSeat, LinearConstraints

SITUATIONS = 1024  # drawn for each env at its first reset, since drawing at each step would take most of the time


class Strict(gym.Env):
    """Steps through random situations. Episodes end at random, by termination or by truncation."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    checked = forced = 0  # over all envs in this process

    def draw(self) -> None:
        raise NotImplementedError

    def judge(self, action: Any) -> tuple[bool, bool, float]:
        """Whether the action is legal, whether it was the only one, and its reward."""
        raise NotImplementedError

    def following(self, action: Any) -> int:
        return int(self.np_random.random() * SITUATIONS)

    @property
    def seat(self) -> int:
        """Who moves, where three players take the steps."""
        return self.now % 3

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self.observations = self.np_random.standard_normal((SITUATIONS, 4), np.float32)
            self.draw()
        self.now, self.left = int(self.np_random.random() * SITUATIONS), 1 + int(self.np_random.random() * 60)
        return self.observations[self.now], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        legal, forced, reward = self.judge(action)
        if not legal or not self.left:
            raise RuntimeError(f"the action {action} is forbidden")
        Strict.checked, Strict.forced = Strict.checked + 1, Strict.forced + forced
        self.now, self.left = self.following(action), self.left - 1
        return self.observations[self.now], reward, not self.left and self.now % 2 == 0, not self.left, {}


class Masks(Strict):
    def __init__(self, nvec: list[int], binary: bool = False) -> None:
        self.nvec, self.starts = nvec, np.cumsum([0, *nvec[:-1]]).tolist()
        self.action_space = spaces.MultiDiscrete(nvec) if len(nvec) > 1 else spaces.Discrete(nvec[0])
        if binary:
            self.action_space = spaces.MultiBinary(len(nvec))

    def draw(self) -> None:
        # The lowest score is always legal, and high actions tend to have high scores.
        scores = [self.np_random.random((SITUATIONS, n)) * np.linspace(0.5, 1, n) for n in self.nvec]
        limits = self.np_random.uniform(-0.2, 1, (SITUATIONS, 1))
        self.masks = np.hstack([part <= np.maximum(limits, part.min(1, keepdims=True)) for part in scores])
        self.single = (self.masks.sum(1) == len(self.nvec)).tolist()

    def action_masks(self) -> np.ndarray:
        return self.masks[self.now]

    def teacher(self) -> Any:
        """The lowest legal value of each component."""
        parts = [mask.argmax() for mask in np.split(self.action_masks(), self.starts[1:])]
        return np.reshape(parts, self.action_space.shape or ())

    def judge(self, action: Any) -> tuple[bool, bool, float]:
        parts = [action] if len(self.nvec) == 1 else action.tolist()
        legal = all(0 <= a < n and self.masks[self.now, i + a] for a, n, i in zip(parts, self.nvec, self.starts))
        return legal, self.single[self.now], sum(parts) / sum(self.nvec)


class Puzzle(Masks):
    """For a search, which takes no chance: the action settles the next situation. Imagined moves are checked too."""

    def following(self, action: Any) -> int:
        return (13 * self.now + int(action) + 1) % SITUATIONS

    def clone(self) -> "Puzzle":
        return copy.copy(self)


class Dependent(Masks):
    """Two components. The second one's mask is that of another situation, which the first one's value picks."""

    def conditional_action_mask(self, prefix: Any) -> np.ndarray:
        if not len(prefix):
            return self.masks[self.now, : self.nvec[0]]
        return self.masks[self.now - 1 - prefix[0], self.nvec[0] :]

    def teacher(self) -> Any:
        first = self.conditional_action_mask([]).argmax()
        return np.array([first, self.conditional_action_mask([first]).argmax()])

    def judge(self, action: Any) -> tuple[bool, bool, float]:
        first, second = action.tolist()
        masks = self.conditional_action_mask([]), self.conditional_action_mask([first])
        legal = min(first, second) >= 0 and masks[0][first] and masks[1][second]
        return legal, sum(map(np.count_nonzero, masks)) == 2, (first + second) / sum(self.nvec)


class Units(Masks):
    """A team of four, each with a row of one number. In half of the situations the last has nothing to decide."""

    observation_space = spaces.Box(-np.inf, np.inf, (4, 1))

    def __init__(self) -> None:
        super().__init__([5] * 4)

    def action_masks(self) -> np.ndarray:
        return self.masks[self.now] & (np.arange(20) < 15 + 5 * (self.now % 2))

    def judge(self, action: Any) -> tuple[bool, bool, float]:
        if self.now % 2 == 0:
            action = np.append(action[:3], self.masks[self.now, 15:].argmax())
        return super().judge(action)


class Bounds(Strict):
    """Float64 bounds on a float32 action. They start on a float32 value, so that there is always a legal one."""

    action_space = spaces.Box(-np.inf, np.inf, (2,))

    def draw(self) -> None:
        low, width = 10 ** self.np_random.uniform(-6, 6, (2, SITUATIONS, 2))
        low = (low * self.np_random.choice([-1, 1], low.shape)).astype(np.float32)
        self.bounds = np.stack([low, low + width * (self.np_random.random((SITUATIONS, 1)) > 0.2)], 1)

    def action_bounds(self) -> np.ndarray:
        return self.bounds[self.now]

    def judge(self, action: Any) -> tuple[bool, bool, float]:
        (low, high), values = self.bounds[self.now].tolist(), action.tolist()
        legal = action.dtype == np.float32 and all(a <= x <= b for a, x, b in zip(low, values, high))
        return legal, low == high, (values[0] - low[0]) / (high[0] - low[0] or 1)  # best on the upper bound


class Mixed(Bounds):
    """A masked choice, and then amounts with the bounds of `Bounds`."""

    action_space: Any = spaces.Tuple([spaces.Discrete(4), Bounds.action_space])

    def draw(self) -> None:
        super().draw()
        scores = self.np_random.random((SITUATIONS, 4))
        self.masks = scores >= scores[:, :1]

    def conditional_action_mask(self, prefix: Any) -> Any:
        return self.action_bounds() if prefix else self.masks[self.now]

    def judge(self, action: Any) -> tuple[bool, bool, float]:
        choice, amounts = action
        legal, forced, reward = super().judge(amounts)
        mask = self.masks[self.now]
        return legal and mask[choice], forced and mask.sum() == 1, reward + choice / 4


class Polytopes(Strict):
    """Three amounts under moving bounds and three rows of either sign, of which the last may be an equality.

    An inequality must hold exactly, summed in either precision. The reward is linear, so the best action is a vertex.
    """

    action_space = spaces.Box(-np.inf, np.inf, (3,))
    matrices = np.random.default_rng(0).integers(-3, 4, (48, 3, 3)).astype(np.float32)

    def draw(self) -> None:
        rng = self.np_random
        self.sizes = 10 ** rng.uniform(-6, 6, (SITUATIONS, 1)) * (rng.random((SITUATIONS, 1)) > 0.2)
        self.low = self.sizes * rng.uniform(-1, 0.4, (SITUATIONS, 3))
        self.high = self.sizes * rng.uniform(0.5, 2, (SITUATIONS, 3))
        self.a = self.matrices[rng.integers(len(self.matrices), size=SITUATIONS)]
        inside = self.low + rng.uniform(0.1, 0.9, (SITUATIONS, 3)) * (self.high - self.low)
        self.inequalities = rng.integers(2, 4, SITUATIONS)
        slack = self.sizes * rng.uniform(0.01, 1, (SITUATIONS, 3)) * (np.arange(3) < self.inequalities[:, None])
        self.b = (self.a @ inside[..., None])[..., 0] + slack

    def action_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return self.low[self.now], self.high[self.now]

    def action_constraints(self) -> dict[str, np.ndarray]:
        a, b, m = self.a[self.now], self.b[self.now], self.inequalities[self.now]
        return {"A_ub": a[:m], "b_ub": b[:m], "A_eq": a[m:], "b_eq": b[m:]}

    def judge(self, action: Any) -> tuple[bool, bool, float]:
        a, b, m, size = self.a[self.now], self.b[self.now], self.inequalities[self.now], self.sizes[self.now, 0]
        excess = np.maximum(a @ action, a @ action.astype(float)) - b
        excess[m:] = np.abs(excess[m:]) - 1e-5 * size
        legal = max(*excess, *(self.low[self.now] - action), *(action - self.high[self.now])) <= 0
        return legal, size == 0, float(action @ self.observations[self.now, :3]) / (size or 1)


def constrained() -> gym.Env:
    return LinearConstraints(Polytopes())


def game(chance: bool = True) -> HotSeat:
    return HotSeat(Masks([12]) if chance else Puzzle([12]), "attr:seat", [0, 1, 2])
