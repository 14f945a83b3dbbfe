"""A person at the terminal, as a player in a match.

A game's own `render` may show every hand, so it is used only on request. A game can offer two methods in its place:
    render_for(agent)    text that shows what this agent may know
    action_name(action)  what to type for a Discrete action; the others' moves are then announced under these names,
                         unless the game sets `hidden_moves`
Without them, the person sees the observation and types numbers.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from pettingzoo import AECEnv

from mask_tools.adapters.players import Seat

BOARD_SHAPES = {  # by the game's module, since another game of the same name may lay out its planes otherwise
    "pettingzoo.classic.tictactoe.tictactoe": (3, 3, 2),
    "pettingzoo.classic.connect_four.connect_four": (6, 7, 2),
}


def draw_board(planes: np.ndarray) -> str:
    """Plane 0 holds the viewer's marks and plane 1 the opponent's. Free squares, or columns, show their action."""
    rows, columns, _ = planes.shape
    by_square = rows == columns
    free = np.arange(rows * columns).reshape(rows, columns).astype(str) if by_square else "."
    cells = np.where(planes[..., 0], "X", np.where(planes[..., 1], "O", free)).tolist()
    if not by_square:
        cells.append([str(column) for column in range(columns)])
    return "\n".join(["You are X.", *(" ".join(row) for row in cells)])


def squeezed(text: str) -> str:
    return "".join(text.split()).casefold()


class Human:
    """Raises EOFError when the person leaves."""

    def __init__(self, game: AECEnv, render: bool = False) -> None:
        self.game = game
        self.render = render
        self.board_shape = BOARD_SHAPES.get(type(game.unwrapped).__module__)
        self.action_name = getattr(game, "action_name", str)
        # In other games a move may be a secret, such as a bid that is made at the same time as one's own.
        has_names = hasattr(game, "action_name") and not getattr(game, "hidden_moves", False)
        self.moves_are_open = render or self.board_shape is not None or has_names

    def sit_down(self, seat: Seat) -> None:
        self.seat = seat
        print(f"\nA new game. You are {seat.agent}.")

    def view(self, obs: Any) -> str:
        if self.render:
            return str(self.game.render())
        if hasattr(self.game, "render_for"):
            return str(self.game.render_for(self.seat.agent))
        if isinstance(obs, Mapping):
            obs = {key: part for key, part in obs.items() if key != "action_mask"}
            if len(obs) != 1:
                return "\n".join(f"{key}: {part}" for key, part in obs.items())
            [obs] = obs.values()
        if isinstance(obs, np.ndarray) and obs.shape == self.board_shape:
            return draw_board(obs)
        return f"You observe:\n{obs}"

    def show(self, obs: Any) -> None:
        print(f"\n{self.view(obs)}")

    def __call__(self, obs: Any, mask: np.ndarray) -> list[int]:
        self.show(obs)
        legal = self.seat.legal_values(mask)
        if len(legal) == 1:
            return [self.ask("Your move", legal[0], self.action_name)]
        return [self.ask(f"Part {number} of your move", values, str) for number, values in enumerate(legal, 1)]

    def ask(self, prompt: str, values: list[int], name_of: Callable[[int], str]) -> int:
        moves = {name_of(value): value for value in values}
        if len(set(map(squeezed, moves))) < len(values):  # as with the pawn's bxc3 and the bishop's Bxc3
            moves = {f"{name_of(value)} #{value}": value for value in values}
        accepted = {squeezed(name): value for name, value in moves.items()}
        while True:
            print(f"Legal moves: {', '.join(moves)}")
            answer = input(f"{prompt} (or quit): ")
            if squeezed(answer) in accepted:
                return accepted[squeezed(answer)]
            if squeezed(answer) == "quit":
                raise EOFError
            print(f"Sorry, {answer.strip()!r} is not a legal move here. Type one as it is listed.")

    def see_move(self, agent: Any, action: Any) -> None:
        if self.moves_are_open or agent == self.seat.agent:
            who = "You play" if agent == self.seat.agent else f"{agent} plays"
            print(f"{who}: {self.action_name(action)}")

    def see_result(self, outcome: str, total: float) -> None:
        print(f"That is a {outcome} for you, with a return of {total:g}.")
