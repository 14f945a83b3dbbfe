"""The transitions that scripts learn from, and how the turns of a game are paired into them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mask_tools.stepping.stepper import Report


class Step(NamedTuple):
    """A transition for each env. Every field is (num_envs, ...), and after `stack` (num_steps, num_envs, ...).

    In a game there is a place for each player of each env, so (num_envs * num_players, ...). A player's transition
    leads from its move to its own next turn, with all that it earned in between, and comes with the step that ends it.
    """

    obs: Tensor
    mask: Tensor  # that the action was taken under
    action: Tensor
    seat: Tensor  # `Envs.seat`, when the action was taken
    logprob: Tensor  # as given to `Envs.step` with the action. If none was, it means nothing
    reward: Tensor
    next_obs: Tensor  # where the action led, even if the env has since been reset. It means nothing if `terminated`
    next_mask: Tensor
    terminated: Tensor  # nothing more can be earned
    done: Tensor  # the episode has terminated, or a time limit has cut it
    valid: Tensor  # False where no transition ended: at a batched env's reset, or for a player who still waits

    @property
    def bounds(self) -> Tensor:
        """For continuous actions, bounds (..., 2, action_size) stand in the mask's place."""
        return self.mask

    @property
    def next_bounds(self) -> Tensor:
        return self.next_mask

    def select(self, index: Tensor) -> "Step":
        """Every field indexed alike. `select(steps.valid)` gives the real transitions, flattened."""
        return Step._make(field[index] for field in self)

    @staticmethod
    def stack(steps: Sequence["Step"]) -> "Step":
        if len({obs.shape for step in steps for obs in (step.obs, step.next_obs)}) > 1:  # Graphs, whose edges vary
            length = max(obs.shape[-1] for step in steps for obs in (step.obs, step.next_obs))
            steps = [
                step._replace(obs=padded(step.obs, length), next_obs=padded(step.next_obs, length)) for step in steps
            ]
        return Step._make(torch.stack(field) for field in zip(*steps))


def padded(obs: Tensor, length: int) -> Tensor:
    return obs if obs.shape[-1] == length else torch.nn.functional.pad(obs, (0, length - obs.shape[-1]))


class Outcomes(NamedTuple):
    """The last fields of a `Step`, which are known only once its transition has ended."""

    reward: np.ndarray
    next_obs: np.ndarray
    next_mask: np.ndarray
    terminated: np.ndarray
    done: np.ndarray
    valid: np.ndarray


def outcomes_of(report: Report, valid: np.ndarray, num_players: int) -> Outcomes:
    """With `num_players` places for each env. All have the mover's state, but for those whose episode has ended."""
    fields = report.reward.astype(np.float32), report.obs, report.legal
    if report.endings or num_players > 1:
        fields = tuple(field.repeat(num_players, 0) for field in fields)  # type: ignore[assignment]
    reward, next_obs, next_mask = fields
    terminated, done = np.zeros((2, len(reward)), bool)
    for ending in report.endings:
        place = ending.env * num_players + ending.player
        reward[place], next_obs[place], next_mask[place] = ending.reward, ending.obs, ending.legal
        terminated[place], done[place] = ending.terminated, True
    return Outcomes(reward, next_obs, next_mask, terminated, done, valid)


class Waiting:
    """Each player's last move in each game, until its next turn or the game's end."""

    def __init__(self, num_envs: int, num_players: int) -> None:
        self.num_players = num_players
        self.firsts = np.arange(num_envs) * num_players  # the place of each env's first player
        self.is_waiting = np.zeros(num_envs * num_players, bool)
        self.kept: list[np.ndarray] = []

    def pair(self, before: Report, taken: list[np.ndarray], after: Report) -> tuple[list[np.ndarray], Outcomes]:
        """Keeps the first fields of the transitions begun at `before`, and gives those that `after` completes."""
        movers = self.firsts + before.player
        self.kept = self.kept or [field.repeat(self.num_players, 0) for field in taken]
        self.kept = [field.copy() for field in self.kept]  # earlier transitions hold the old arrays
        for kept, field in zip(self.kept, taken):
            kept[movers] = field
        self.is_waiting[movers] = ~before.idle

        outcomes = outcomes_of(after, self.is_waiting, self.num_players)
        completed = outcomes.done.copy()
        completed[self.firsts + after.player] |= ~after.idle
        valid = completed & self.is_waiting
        self.is_waiting = self.is_waiting & ~completed
        outcomes = outcomes._replace(
            reward=np.where(valid, outcomes.reward, 0), done=outcomes.done & valid, valid=valid
        )
        return self.kept, outcomes
