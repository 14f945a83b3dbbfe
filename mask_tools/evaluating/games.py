"""Plays a game's evaluation from each seat. To win is to earn more than every opponent."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mask_tools.evaluating.episodes import Arena, Plays, Scores, column_means, summarise
from mask_tools.stepping.envs import Envs
from mask_tools.stepping.stepper import Episode

RATES = ("win_rate", "draw_rate", "loss_rate")


class AtRandom:
    """Plays a uniformly random legal move, or with a chance of 1 - `share` that of `player`."""

    def __init__(self, player: Plays | None = None, share: float = 1.0) -> None:
        self.player = player
        self.share = share

    def begin(self) -> None:
        if self.player:
            self.player.begin()

    def act_in(self, envs: Envs, wanted: np.ndarray) -> Tensor:
        scores = torch.rand(envs.mask.shape, device=envs.device) + envs.mask
        action = torch.stack([part.argmax(-1) for part in scores.split(envs.nvec, -1)], -1)
        if self.player:
            explores = torch.rand(envs.num_envs, 1, device=envs.device) < self.share
            action = torch.where(explores, action, self.player.act_in(envs, wanted))
        return action


class Seated:
    """`player` moves for `seats`, and `opponent` for the rest. The first `opening` moves of a game are random."""

    def __init__(self, player: Plays, seats: Sequence[int], opponent: Plays, opening: int) -> None:
        self.opening = opening
        self.player = player
        self.seats = seats
        self.opponent = opponent

    def begin(self) -> None:
        self.player.begin()
        self.opponent.begin()

    def act_in(self, envs: Envs, wanted: np.ndarray) -> Tensor:
        opens = np.ravel(envs.query("length")) < self.opening if self.opening else np.zeros_like(wanted)
        is_ours, wanted = np.isin(envs.now.player, self.seats), wanted & ~opens
        ours, theirs = self.player.act_in(envs, wanted & is_ours), self.opponent.act_in(envs, wanted & ~is_ours)
        action = torch.where(envs.tensor(is_ours)[:, None], ours, theirs)
        return (
            torch.where(envs.tensor(opens)[:, None], AtRandom().act_in(envs, opens), action) if opens.any() else action
        )


def find_teams(arena: Arena) -> list[list[int]]:
    """For each seat, those that earn the same as it in every game of random play, itself among them."""
    return teams_in(np.array([game["by seat"] for game in arena.play(AtRandom())]))


def teams_in(returns: np.ndarray) -> list[list[int]]:
    """The same from the returns of those games, (games, seats)."""
    seats = range(returns.shape[1])
    if len(np.unique(returns, axis=0)) < 2:  # these games show nothing
        return [[seat] for seat in seats]
    return [[other for other in seats if np.array_equal(returns[:, seat], returns[:, other])] for seat in seats]


def play_each_seat(arena: Arena, player: Plays, opponent: Plays, teams: list[list[int]]) -> list[Episode]:
    """--eval-episodes games from each seat. `player` also plays that seat's teammates."""
    games = []
    for seat, team in enumerate(teams):
        for game in arena.play(Seated(player, team, opponent, getattr(opponent, "opening", 0))):
            own = game["by seat"][seat]
            others = [earned for other, earned in enumerate(game["by seat"]) if other not in team]
            lead = own - max(others, default=0.0)
            games.append(game | {"seat": seat, "return": own} | dict(zip(RATES, [lead > 0, lead == 0, lead < 0])))
    return games


def summarise_games(games: list[Episode], log_info: tuple[str, ...], name: str) -> Scores:
    scores = summarise(games, log_info, name)
    if any(game["cut"] for game in games):
        return scores
    scores |= column_means(games, RATES, name + "_{}")
    for seat in sorted({game["seat"] for game in games}):
        scores |= column_means([game for game in games if game["seat"] == seat], RATES, f"{name}_seat_{seat}_" + "{}")
    return scores


def is_clearly_positive(values: Sequence[float]) -> bool:
    """By three standard errors."""
    return bool(np.mean(values) > 3 * np.std(values) / np.sqrt(len(values)))
