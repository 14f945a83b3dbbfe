"""A mouse looks for the cheese in a maze whose walls are masked. Registered as `envs:Maze-v0`."""

from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np

UP, RIGHT, DOWN, LEFT = range(4)
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))  # (row, column) change of each action


def carve(size: int, rng: np.random.Generator) -> np.ndarray:
    """Which moves are open from each cell, (size * size, 4): a random depth-first maze with a few shortcuts."""
    doors = np.zeros((size * size, 4), bool)

    def neighbours(cell: int) -> list[tuple[int, int]]:
        row, column = divmod(cell, size)
        ahead = [(move, row + down, column + right) for move, (down, right) in enumerate(MOVES)]
        return [(move, r * size + c) for move, r, c in ahead if 0 <= r < size and 0 <= c < size]

    def connect(cell: int, options: list[tuple[int, int]]) -> int:
        move, other = options[rng.integers(len(options))]
        doors[cell, move] = doors[other, (move + 2) % 4] = True
        return other

    path = [0]
    while path:
        if unvisited := [(move, other) for move, other in neighbours(path[-1]) if not doors[other].any()]:
            path.append(connect(path[-1], unvisited))
        else:
            path.pop()
    # Shortcuts make loops, so that finding a way out and finding the shortest one are different things.
    for cell in rng.integers(size * size, size=2 * size).tolist():
        connect(cell, neighbours(cell))
    return doors


class MazeEnv(gym.Env):
    """The mouse starts in a random cell, the cheese is in the bottom right one, and every step costs 1.

    size: cells per side. An episode is truncated after 2 * size * size steps.
    layout_seed: chooses the walls, which are the same in every episode and every copy.
    on_illegal: a masked move is a wasted step ("waste") or a ValueError ("raise").
    mask_worst: also mask the open move that leads furthest from the cheese, unless it is as good as the best.
    view: the mouse sees its cell's number ("cell"), or only which of the four sides are open ("local").
    """

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 8}

    def __init__(
        self,
        size: int = 8,
        layout_seed: int = 0,
        on_illegal: str = "waste",
        mask_worst: bool = False,
        view: str = "cell",
        render_mode: str | None = None,
    ) -> None:
        if not isinstance(size, int) or size < 2:
            raise ValueError(f"size must be a whole number of at least 2, not {size!r}")
        if on_illegal not in ("waste", "raise"):
            raise ValueError(f"on_illegal must be 'waste' or 'raise', not {on_illegal!r}")
        if view not in ("cell", "local"):
            raise ValueError(f"view must be 'cell' or 'local', not {view!r}")
        self.size, self.on_illegal, self.view, self.render_mode = size, on_illegal, view, render_mode
        self.cheese = size * size - 1
        self.offsets = [down * size + right for down, right in MOVES]
        self.doors = carve(size, np.random.default_rng(layout_seed))
        self.distance = self.shortest_paths()
        self.masks = self.doors.copy()
        if mask_worst:
            for cell in range(self.cheese):
                ahead = {move: self.distance[cell + self.offsets[move]] for move in np.flatnonzero(self.doors[cell])}
                worst = max(ahead, key=lambda move: ahead[move])
                self.masks[cell, worst] = ahead[worst] < self.distance[cell]
        self.action_space = gym.spaces.Discrete(4)
        self.observation_space = gym.spaces.Discrete(size * size) if view == "cell" else gym.spaces.MultiBinary(4)
        self.cell = self.steps = 0

    def shortest_paths(self) -> np.ndarray:
        """Steps from each cell to the cheese, by breadth-first search."""
        distance = np.full(self.size * self.size, -1)
        distance[self.cheese] = 0
        queue = deque([self.cheese])
        while queue:
            cell = queue.popleft()
            for move in np.flatnonzero(self.doors[cell]):
                if distance[other := cell + self.offsets[move]] < 0:
                    distance[other] = distance[cell] + 1
                    queue.append(other)
        return distance

    def optimal_return(self) -> float:
        """The best mean return over all start cells."""
        return -float(self.distance[: self.cheese].mean())

    def action_masks(self) -> np.ndarray:
        return self.masks[self.cell].copy()

    def observe(self) -> Any:
        return self.cell if self.view == "cell" else self.doors[self.cell].astype(np.int8)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """`options={"start": cell}` places the mouse."""
        super().reset(seed=seed)
        self.cell = int(options["start"] if options and "start" in options else self.np_random.integers(self.cheese))
        if not 0 <= self.cell < self.cheese:
            raise ValueError(f"start must be a cell from 0 to {self.cheese - 1}, not {self.cell}")
        self.steps = 0
        return self.observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < 4:
            raise ValueError(f"the moves are 0 to 3, not {action}")
        if self.masks[self.cell, action]:
            self.cell += self.offsets[action]
        elif self.on_illegal == "raise":
            raise ValueError(f"illegal move {action} in cell {self.cell}, whose mask is {self.action_masks()}")
        self.steps += 1
        return self.observe(), -1.0, self.cell == self.cheese, self.steps >= 2 * self.size**2, {}

    def render(self) -> Any:
        tiles = np.zeros((2 * self.size + 1, 2 * self.size + 1), int)  # 0 wall, 1 floor, 2 cheese, 3 mouse
        tiles[1::2, 1::2] = 1
        tiles[1::2, 2::2] = self.doors[:, RIGHT].reshape(self.size, self.size)
        tiles[2::2, 1::2] = self.doors[:, DOWN].reshape(self.size, self.size)
        for cell, tile in ((self.cheese, 2), (self.cell, 3)):
            tiles[2 * (cell // self.size) + 1, 2 * (cell % self.size) + 1] = tile
        if self.render_mode == "ansi":
            return "\n".join("".join("# CM"[tile] for tile in row) for row in tiles)
        if self.render_mode == "rgb_array":
            colours = np.array([(40, 44, 52), (245, 245, 240), (240, 190, 40), (60, 110, 220)], np.uint8)
            return colours[tiles].repeat(16, axis=0).repeat(16, axis=1)
        return None
