"""The whole game of microRTS against scripted bots, on the real engine. docs/benchmarks.md is the manual.

An observation is int8 (size, size, 22), indexed [y, x] and turned so that we start at the top left, with these planes:

    0, 1      ours, the enemy's
    2-8       pile, base, barracks, worker, light, heavy, ranged
    9, 10     hit points and resources held, up to 4
    11-15     is moving, harvesting, returning, producing, attacking
    16        an order in progress has claimed this cell
    17        ours, and awaits an order
    18        on each unit of ours: the money that is not yet promised, up to 5
    19, 20    on each idle unit of ours: the way to the nearest enemy in y and x, from -3 to 3
    21        on each idle unit of ours: that enemy's distance, in fours of cells

A win pays 10 and a loss -10. `info` has the game's `bot` and `corner`, and its totals so far:

    win               1 or 0
    refused_orders    orders that the engine did not take. The unit then waits
    clashes           those of them that were legal until a teammate took the cell or the money in the same step
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from envs.microrts.board import BARRACKS, BASE, PILE, SELF, WORKER, draw
from envs.microrts.engine import find_engine, refuse_forked_jvm
from envs.microrts.game import BOTS, CORNERS, MAX_TICKS, ORDERS, Game, Order
from envs.microrts.orders import ATTACK, HARVEST, MOVE, NOOP, PRODUCE, RETURN

SIZES = (8, 10, 16)
MIX = ("RandomBiased", "LightRush", "WorkerRush", "Coac")
KINDS = np.array([order.kind for order in ORDERS])


def bonus(order: Order) -> float:
    """The shaping of Huang et al. (arXiv 2105.13807), for an order that the engine took."""
    if order.kind == PRODUCE:
        return {BASE: 0.2, BARRACKS: 0.2, WORKER: 1.0}.get(order.product, 4.0)
    return float(order.kind in (HARVEST, RETURN, ATTACK))


class Battle(gym.Env[np.ndarray, np.ndarray]):
    """What both forms share. One of `bots` is drawn for each game.

    `shaping` weighs the paper's bonuses. `material` pays for each hit point by which our lead over the bot grows, and
    charges for each by which it shrinks, so an even trade of units earns nothing.

    The `mask` "full" allows what the rules do, "partial" every order of a kind that has a legal one, and "none" all.
    Our `corner` is drawn for each game too, unless it is "top-left" or "bottom-right". `teacher_action` gives what the
    bot `teacher` would do in our place. A bot is a name in BOTS, or a Java class of the engine's package `ai`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}

    def __init__(
        self,
        size: int = 8,
        bots: str | Sequence[str] = MIX,
        mask: str = "full",
        shaping: float = 0.2,
        render_mode: str | None = None,
        corner: str = "random",
        teacher: str = "WorkerRush",
        material: float = 0.0,
    ) -> None:
        self.bots = [bots] if isinstance(bots, str) else list(bots)
        if size not in SIZES:
            raise ValueError(f"size must be one of {SIZES}, not {size!r}")
        if not self.bots or not all(bot in BOTS or str(bot).startswith("ai.") for bot in [*self.bots, teacher]):
            raise ValueError(f"bots and teacher must be among {list(BOTS)} or like ai.RandomAI: {bots!r}, {teacher!r}")
        if corner not in ("random", *CORNERS):
            raise ValueError(f"corner must be 'random' or one of {CORNERS}, not {corner!r}")
        if mask not in ("full", "partial", "none"):
            raise ValueError(f"mask must be 'full', 'partial' or 'none', not {mask!r}")
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f"render_mode must be None or 'rgb_array', not {render_mode!r}")
        find_engine()  # the JVM waits for the first reset, so that workers can be forked before it
        self.size = size
        self.corner = corner
        self.teacher = teacher
        self.mask_kind = mask
        self.shaping = shaping
        self.material = material
        self.render_mode = render_mode
        self.observation_space = gym.spaces.Box(-3, 8, (size, size, 22), np.int8)
        self.action_space = self.make_action_space()

    def make_action_space(self) -> gym.spaces.MultiDiscrete:
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        refuse_forked_jvm()
        bot = self.bots[self.np_random.integers(len(self.bots))]
        game_seed = int(self.np_random.integers(2**31))
        corner = CORNERS[self.np_random.integers(2)] if self.corner == "random" else self.corner
        self.game = Game(self.size, bot, game_seed, CORNERS.index(corner))
        self.totals: dict[str, Any] = {"bot": bot, "corner": corner, "win": 0, "refused_orders": 0, "clashes": 0}
        return self.observe(), dict(self.totals)

    def checked(self, action: Any) -> np.ndarray:
        action = np.asarray(action)
        if not self.action_space.contains(action):
            raise ValueError(f"{action} is outside the action space")
        return action

    def give(self, cell: int, number: int) -> float:
        """Orders an idle unit, and returns the shaping."""
        if self.game.give(cell, number):
            return self.shaping * bonus(ORDERS[number])
        self.totals["refused_orders"] += 1
        self.totals["clashes"] += number in self.game.legal_orders(cell)  # which knows the board before this step
        return 0.0

    def finish_step(self, reward: float) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        lead = self.game.lead()
        self.game.play_on()
        reward += self.material * (self.game.lead() - lead)
        result = self.game.result()
        self.totals["win"] = int(result == 1)
        return self.observe(), reward + 10 * result, self.game.over, self.game.ticks >= MAX_TICKS, dict(self.totals)

    def order_mask(self, cell: int) -> np.ndarray:
        """Of an idle unit, (86,)."""
        if self.mask_kind == "none":
            return np.ones(len(ORDERS), bool)
        legal = self.game.legal_orders(cell)
        if self.mask_kind == "partial":
            return np.isin(KINDS, KINDS[legal])
        mask = np.zeros(len(ORDERS), bool)
        mask[legal] = True
        return mask

    def observe(self) -> np.ndarray:
        game = self.game
        obs = np.zeros((self.size**2, 22), np.int8)
        for cell, unit in game.units.items():  # there are few, and a pass over all cells would take longer
            planes = obs[cell]
            planes[1 + unit.type] = 1
            planes[9] = min(unit.hit_points, 4)
            planes[10] = min(unit.load, 4)
            if unit.owner:
                planes[unit.owner - 1] = 1
            if unit.doing != NOOP:
                planes[10 + unit.doing] = 1
            if unit.owner == SELF:
                planes[18] = min(game.money, 5)
        obs[list(game.claimed), 16] = 1
        for cell in game.idle:
            dy, dx = min(game.steps_to_enemies(cell), key=lambda step: abs(step[0]) + abs(step[1]), default=(0, 0))
            obs[cell, 17] = 1
            obs[cell, 19:] = max(-3, min(dy, 3)), max(-3, min(dx, 3)), (abs(dy) + abs(dx)) // 4
        return obs.reshape(self.size, self.size, -1)

    def render(self) -> Any:
        return draw(self.game.units, self.size) if self.render_mode else None


class BattleEnv(Battle):
    """For extras/ppo_team_mask.py. An action holds an order for each cell, of which those for idle units count."""

    def make_action_space(self) -> gym.spaces.MultiDiscrete:
        return gym.spaces.MultiDiscrete(np.full(self.size**2, len(ORDERS)))

    def action_masks(self) -> np.ndarray:
        """(cells, 86), with a row of False for each cell that holds no idle unit of ours."""
        masks = np.zeros((self.size**2, len(ORDERS)), bool)
        for cell in self.game.idle:
            masks[cell] = self.order_mask(cell)
        return masks

    def teacher_action(self) -> np.ndarray:
        advice = self.game.advice(self.teacher)
        return np.array([advice.get(cell, 0) for cell in range(self.size**2)])

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        orders = self.checked(action).tolist()
        rewards = [self.give(cell, orders[cell]) for cell in list(self.game.idle)]
        return self.finish_step(sum(rewards))


class BattleByUnitEnv(Battle):
    """For ppo_full_mask.py. An action is (cell, order), and time passes once every idle unit has its order."""

    def make_action_space(self) -> gym.spaces.MultiDiscrete:
        return gym.spaces.MultiDiscrete([self.size**2, len(ORDERS)])

    def conditional_action_mask(self, prefix: np.ndarray | Sequence[int]) -> np.ndarray:
        if len(prefix):  # a cell with no idle unit can only have been chosen under no mask, or after the end
            return self.order_mask(int(prefix[0])) if prefix[0] in self.game.idle else np.ones(len(ORDERS), bool)
        mask = np.full(self.size**2, self.mask_kind == "none")
        mask[list(self.game.idle) or 0] = True  # none is idle only once the game is over
        return mask

    def teacher_action(self) -> np.ndarray:
        return np.array(next(iter(self.game.advice(self.teacher).items())))

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        cell, number = self.checked(action).tolist()
        if cell in self.game.idle:
            return self.finish_step(self.give(cell, number))
        self.totals["refused_orders"] += 1
        self.game.give(next(iter(self.game.idle)), NOOP)  # a unit loses its turn, or the clock could stand for ever
        return self.finish_step(0.0)


def worker_rush(obs: np.ndarray, masks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A baseline for BattleEnv. The base makes workers, the one nearest to our corner mines, and the others attack."""
    ours, enemies, piles = obs[..., 0] > 0, np.argwhere(obs[..., 1]), np.argwhere(obs[..., 1 + PILE])
    bases = np.argwhere(ours & (obs[..., 1 + BASE] > 0))
    workers = np.argwhere(ours & (obs[..., 1 + WORKER] > 0)).tolist()
    miner = min(workers, key=sum) if workers and len(bases) and len(piles) else None
    steps = np.array([(order.dy, order.dx) for order in ORDERS])
    makes_worker = np.array([order.product == WORKER for order in ORDERS])
    action = np.zeros(len(masks), np.int64)
    for cell in np.flatnonzero(masks.any(1)).tolist():
        y, x = divmod(cell, len(obs))
        mines = [y, x] == miner
        goals = (bases if obs[y, x, 10] else piles) if mines else enemies
        distances = np.abs(goals[:, None] - (steps + np.array([y, x]))).sum(-1).min(0)  # from where each order points
        works = makes_worker | (mines & np.isin(KINDS, (HARVEST, RETURN)))
        ranks = np.select([KINDS == ATTACK, works, np.isin(KINDS, (MOVE, NOOP))], [300, 200, 100], 0)
        action[cell] = np.where(masks[cell], ranks - distances + rng.random(len(ORDERS)), -np.inf).argmax()
    return action
