"""Workers carry ore from two piles to their base. Registered as `envs:Harvest-v0`.

An action is (cell, verb, direction), and what the later parts may be depends on the earlier ones. The game is a
small stand-in for strategy games with that shape of action; it is not microRTS.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

MOVE, HARVEST, DELIVER, WAIT = range(4)
FLOOR, WORKER, CARRIER, PILE, BASE = range(5)  # what a cell holds; a carrier is a worker with a load
DIRECTIONS = ((-1, 0), (0, 1), (1, 0), (0, -1))  # (row, column) change: up, right, down, left
# What the ordered unit and the cell that it faces must hold, for each verb. Only waiting needs no direction.
VERBS = {(WORKER, FLOOR): MOVE, (CARRIER, FLOOR): MOVE, (WORKER, PILE): HARVEST, (CARRIER, BASE): DELIVER}


class HarvestEnv(gym.Env):
    """One order a step: +1 for a harvest and +1 for a delivery. An order that cannot be carried out wastes the step.

    size: cells per side. The piles, which never run out, are in the top corners and the base is in the middle.
    workers: how many. They start on random cells.
    max_steps: the episode is truncated here.
    """

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 8}

    def __init__(self, size: int = 6, workers: int = 3, max_steps: int = 64, render_mode: str | None = None) -> None:
        if not isinstance(size, int) or size < 4:
            raise ValueError(f"size must be a whole number of at least 4, not {size!r}")
        if not isinstance(workers, int) or not 1 <= workers <= size:
            raise ValueError(f"workers must be a whole number from 1 to the size, {size}, not {workers!r}")
        if not isinstance(max_steps, int) or max_steps < 1:
            raise ValueError(f"max_steps must be a positive whole number, not {max_steps!r}")
        self.size, self.workers, self.max_steps, self.render_mode = size, workers, max_steps, render_mode
        self.empty_map = np.zeros(size * size, int)
        self.empty_map[[0, size - 1]], self.empty_map[size // 2 * (size + 1)] = PILE, BASE
        self.neighbours = [  # for each cell, direction -> the cell there
            {
                direction: (row + down) * size + column + right
                for direction, (down, right) in enumerate(DIRECTIONS)
                if 0 <= row + down < size and 0 <= column + right < size
            }
            for row, column in np.ndindex(size, size)
        ]
        self.action_space = gym.spaces.MultiDiscrete([size * size, 4, 4])
        self.observation_space = gym.spaces.Box(0, 1, (size, size, 4), np.uint8)
        self.planes = np.eye(5, dtype=np.uint8)[:, 1:]  # a cell's content -> worker, carrier, pile, base
        self.cells, self.steps = self.empty_map.copy(), 0

    def orders(self, cell: int) -> list[tuple[int, int]]:
        """The (verb, direction) pairs that would do something for the unit in `cell`."""
        facing = [(self.cells[other], direction) for direction, other in self.neighbours[cell].items()]
        unit = self.cells[cell]
        return [(VERBS[unit, content], direction) for content, direction in facing if (unit, content) in VERBS]

    def action_masks(self) -> np.ndarray:
        """The partial mask: the cell must hold a worker, and any verb and direction go."""
        return np.concatenate([self.conditional_action_mask([]), np.ones(8, bool)])

    def conditional_action_mask(self, prefix: Sequence[int] | np.ndarray) -> np.ndarray:
        """The mask of the cell, of the verb given the cell, or of the direction given both."""
        if len(prefix) == 0:
            return (self.cells == WORKER) | (self.cells == CARRIER)
        mask = np.zeros(4, bool)
        for verb, direction in [*self.orders(prefix[0]), (WAIT, 0)]:
            if len(prefix) == 1:
                mask[verb] = True
            elif verb == prefix[1]:
                mask[direction] = True
        return mask

    def scripted_action(self) -> np.ndarray:
        """The yardstick: command whichever worker is the fewest moves from its next harvest or delivery."""
        workers = np.flatnonzero(self.conditional_action_mask([])).tolist()
        queue: deque[tuple[int, int, int | None]] = deque((cell, cell, None) for cell in workers)
        seen = set()  # one breadth-first search for all workers, over (worker, cell reached, first move)
        while queue:
            worker, cell, first_move = queue.popleft()
            for direction, other in self.neighbours[cell].items():
                verb = VERBS.get((self.cells[worker], self.cells[other]))
                if verb in (HARVEST, DELIVER):
                    return np.array([worker, verb, direction] if first_move is None else [worker, MOVE, first_move])
                if verb == MOVE and (worker, other) not in seen:
                    seen.add((worker, other))
                    queue.append((worker, other, direction if first_move is None else first_move))
        return np.array([workers[0], WAIT, 0])

    def observe(self) -> np.ndarray:
        return self.planes[self.cells].reshape(self.size, self.size, 4)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.cells, self.steps, self.wasted = self.empty_map.copy(), 0, 0
        self.cells[self.np_random.choice(np.flatnonzero(self.cells == FLOOR), self.workers, replace=False)] = WORKER
        return self.observe(), {"wasted_orders": 0}

    def step(self, action: Sequence[int] | np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        cell, verb, direction = np.asarray(action).tolist()
        if not (0 <= cell < len(self.cells) and 0 <= verb < 4 and 0 <= direction < 4):
            raise ValueError(f"{action} is outside {self.action_space}")
        reward = 0.0
        if (verb, direction) not in self.orders(cell):
            self.wasted += not (verb == WAIT and self.cells[cell] in (WORKER, CARRIER))
        elif verb == MOVE:
            self.cells[self.neighbours[cell][direction]], self.cells[cell] = self.cells[cell], FLOOR
        else:
            self.cells[cell], reward = CARRIER if verb == HARVEST else WORKER, 1.0
        self.steps += 1
        return self.observe(), reward, False, self.steps >= self.max_steps, {"wasted_orders": self.wasted}

    def render(self) -> Any:
        grid = self.cells.reshape(self.size, self.size)
        if self.render_mode == "ansi":
            return "\n".join("".join(".wWPB"[content] for content in row) for row in grid)
        if self.render_mode == "rgb_array":
            colours = np.array([(240, 240, 235), (90, 150, 230), (20, 60, 160), (60, 160, 80), (90, 70, 60)], np.uint8)
            return colours[grid].repeat(32, axis=0).repeat(32, axis=1)
        return None
