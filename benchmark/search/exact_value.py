"""Scores a Connect Four player by the share of its moves that keep the game's exact value, which BitBully solves."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from benchmark import store
from mask_tools import OpenSpiel
from mask_tools.searching.positions import Position, position_in

POSITIONS = 2000
STORED = store.PUBLISHED / "connect_four_positions.csv"


class Problem(NamedTuple):
    moves: tuple[int, ...]  # that lead to it
    good: set[int]  # the columns that keep a win a win, or a draw a draw


@cache
def problems() -> list[Problem]:
    """They are stored, so only making them anew needs the solver."""
    if not STORED.exists():
        lines = [f"{''.join(map(str, moves))},{''.join(map(str, sorted(good)))}" for moves, good in solved()]
        STORED.write_text("\n".join(["moves,good", *lines, ""]), "utf-8")
    return [Problem(tuple(map(int, row["moves"])), set(map(int, row["good"]))) for row in store.read(STORED)]


def solved() -> list[Problem]:
    """Distinct positions in which some move loses the value, from games whose moves are by halves perfect or random."""
    from bitbully import BitBully, Board

    solver, rng = BitBully(), np.random.default_rng(0)
    found: dict[int, Problem] = {}
    while len(found) < POSITIONS:
        board = Board()
        moves: list[int] = []
        while not board.is_game_over():
            scores = solver.score_all_moves(board)  # the sign is the outcome, and a quicker win scores more
            good = {column for column, score in scores.items() if np.sign(score) == np.sign(max(scores.values()))}
            if len(good) < len(scores):
                found[board.uid()] = Problem(tuple(moves), good)
            columns = [column for column in scores if scores[column] == max(scores.values())]
            moves.append(int(rng.choice(sorted(columns if rng.random() < 0.5 else scores))))
            board.play(moves[-1])
    return list(found.values())[:POSITIONS]


def game_after(moves: Sequence[int]) -> OpenSpiel:
    game = OpenSpiel("connect_four")
    game.reset()
    for move in moves:
        game.step(move)
    return game


def roots_of(games: list[OpenSpiel], form: Any) -> list[Position]:
    roots = [position_in(game, form, end_on_empty_mask=False) for game in games]
    for root in roots:
        root.take_up(None, {})
    return roots


def searched(policy: Any, simulations: int, games: list[OpenSpiel]) -> Sequence[int]:
    """What `policy.search` plays in each game, all in lockstep."""
    return policy.agent.search(roots_of(games, policy.form), simulations).tolist()


def kept(player: Callable[[list[OpenSpiel]], Sequence[int]]) -> float:
    """`player` gives a move for each of the games."""
    columns = player([game_after(problem.moves) for problem in problems()])
    return float(np.mean([column in problem.good for column, problem in zip(columns, problems(), strict=True)]))
