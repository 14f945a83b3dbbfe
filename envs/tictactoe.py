"""Tic-tac-toe as a PettingZoo AEC game, with the `clone` that makes a search quick.

Observations and rewards are those of PettingZoo's `classic/tictactoe-v3`, which needs pygame.
"""

import copy
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

LINES = [{0, 1, 2}, {3, 4, 5}, {6, 7, 8}, {0, 3, 6}, {1, 4, 7}, {2, 5, 8}, {0, 4, 8}, {2, 4, 6}]
SEEN = spaces.Dict(observation=spaces.Box(0, 1, (3, 3, 2), np.int8), action_mask=spaces.Box(0, 1, (9,), np.int8))
SQUARES = spaces.Discrete(9)
OTHER = {"X": "O", "O": "X"}


class TicTacToe(AECEnv):
    metadata = {"name": "TicTacToe-v0", "render_modes": []}
    possible_agents = ["X", "O"]

    def observation_space(self, agent: str) -> spaces.Space:
        return SEEN

    def action_space(self, agent: str) -> spaces.Space:
        return SQUARES

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self.agents = list(self.possible_agents)
        self.marks: dict[str, frozenset[int]] = dict.fromkeys(self.agents, frozenset())
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos: dict[str, Any] = {agent: {} for agent in self.agents}
        self.agent_selection = "X"

    def observe(self, agent: str) -> dict[str, np.ndarray]:
        planes = np.zeros((9, 2), np.int8)  # the viewer's marks, then the other's
        planes[list(self.marks[agent]), 0] = 1
        planes[list(self.marks[OTHER[agent]]), 1] = 1
        return {"observation": planes.reshape(3, 3, 2), "action_mask": 1 - planes[:, 0] - planes[:, 1]}

    def step(self, action: Any) -> None:
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        taken = self.marks["X"] | self.marks["O"]
        if action not in range(9) or action in taken:
            raise ValueError(f"square {action!r} is taken or does not exist")
        self.marks[mover] |= {int(action)}
        won = any(line <= self.marks[mover] for line in LINES)
        if won:
            self.rewards = {mover: 1.0, OTHER[mover]: -1.0}
            self._accumulate_rewards()
        self.terminations = dict.fromkeys(self.agents, won or len(taken) == 8)
        self.agent_selection = OTHER[mover]

    def clone(self) -> "TicTacToe":
        """The same position, sharing nothing that a step changes."""
        twin = copy.copy(self)
        for name in ("agents", "marks", "rewards", "_cumulative_rewards", "terminations", "truncations", "infos"):
            setattr(twin, name, getattr(self, name).copy())
        return twin

    def render_for(self, agent: str) -> str:
        """For a person who plays. A free square shows its action."""
        cells = ["X" if n in self.marks["X"] else "O" if n in self.marks["O"] else str(n) for n in range(9)]
        return "\n".join(" ".join(cells[start : start + 3]) for start in (0, 3, 6))
