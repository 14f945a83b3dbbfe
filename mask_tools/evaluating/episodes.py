"""Plays evaluation episodes on problems that training has not seen, and sums them up."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from mask_tools.stepping.envs import BUILDING, EVALUATION, Envs
from mask_tools.stepping.stepper import Episode, info_column

NUMBER = float | int | np.number | np.bool_

Scores = dict[str, Any]  # keys of result.json


class Plays(Protocol):
    def begin(self) -> None: ...

    def act_in(self, envs: Envs, wanted: np.ndarray) -> Tensor:
        """An action for each env. A slow player may give just any legal one where it is not `wanted`."""


class Arena:
    """Builds `envs` anew, since an env may draw its problem when it is built. If so, it does for each episode."""

    def __init__(self, envs: Envs) -> None:
        self.envs = envs
        self.args = envs.args
        firsts = []
        for attempt in range(2):  # of the first env alone
            envs.map("rebuild", [attempt], [False])
            firsts.append(envs.map("start", [0], [1], [True])[0].obs)
        self.draws_when_built = not np.array_equal(*firsts)
        self.records = self.args.eval_only and self.args.capture_video
        self.is_built = False

    def begin(self, first: int, unmasked: bool = False) -> None:
        """Starts each env on a problem, of which the first has the number `first`."""
        if self.draws_when_built or not self.is_built:
            self.envs.rebuild([self.args.seed, first, EVALUATION, BUILDING], self.records)
        self.is_built, self.records = True, False
        self.envs.restart([self.args.seed, first, EVALUATION], self.args.eval_max_steps, unmasked)

    def play(self, player: Plays, unmasked: bool = False) -> list[Episode]:
        """Each env plays a fixed number of episodes, since the first to end would be the short ones."""
        envs = self.envs
        episodes: list[Episode] = []
        while len(episodes) < self.args.eval_episodes:
            self.begin(len(episodes), unmasked)
            player.begin()
            each, spare = divmod(self.args.eval_episodes - len(episodes), envs.num_envs)
            left = each + (np.arange(envs.num_envs) < spare)
            if envs.batched or self.draws_when_built:  # a batched env cannot reset one that was cut
                left = left.clip(max=1)
            while left.any():
                action = player.act_in(envs, left > 0)
                envs.episodes.clear()
                envs.step(action)
                for episode in envs.episodes:
                    if left[episode["env"]] > 0:
                        left[episode["env"]] -= 1
                        episodes.append(episode)
        return episodes


def column_means(episodes: list[Episode], columns: Iterable[str], label: str) -> dict[str, float]:
    """Of those columns that hold a number in every episode. Each is named by filling in `label`."""
    means = {}
    for column in columns:
        values = [episode[column] for episode in episodes]
        if values and all(isinstance(value, NUMBER) for value in values):
            means[label.format(column)] = float(np.mean(values))
    return means


def rank_of(episodes: list[Episode]) -> list[float]:
    """Higher is better. Play that stalls comes last, since it may only be putting off a cost.

    An episode that is cut while it earns, as when a pole stays up, is no stall.
    """
    stalls = any(episode["cut"] and episode["return"] <= 0 for episode in episodes)
    return [not stalls, float(np.mean([episode["return"] for episode in episodes]))]


def summarise(episodes: list[Episode], log_info: tuple[str, ...], name: str) -> Scores:
    """A cut episode's return is not known, so the means then get names that say so."""
    scores: Scores = {f"{name}_return_mean": None, f"{name}_return_std": None}
    if not episodes:
        return scores
    cut = sum(episode["cut"] for episode in episodes)
    columns = ["return", "win", *map(info_column, log_info)]
    scores |= column_means(episodes, columns, name + ("_{}_until_cut" if cut else "_{}_mean"))
    if not cut:
        scores[f"{name}_return_std"] = float(np.std([episode["return"] for episode in episodes]))
    return scores | {f"{name}_episodes_cut": cut}
