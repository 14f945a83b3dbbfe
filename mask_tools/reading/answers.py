"""Collects conditional masks and bounds for a batch of envs, one part of the action after another."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mask_tools.errors import InputError
from mask_tools.reading.actions import EMPTY_MASK, Actions
from mask_tools.reading.arrays import as_array
from mask_tools.reading.masks import conditional_mask
from mask_tools.reading.parts import Method, Parts

Ask = Callable[[list], list[np.ndarray]]  # from each env's prefix to its answer. A prefix of None asks nothing


class Answers:
    """Fills in `mask`, (num_envs, sum(nvec)). With no `ask`, that is a flat mask and is whole already."""

    def __init__(self, actions: Actions, mask: np.ndarray, ask: Ask | None = None) -> None:
        self.actions = actions
        self.mask = mask
        self.ask = ask
        self.known = [0] * len(mask)  # how much of each env's mask its answers have filled

    @staticmethod
    def of_one_env(actions: Actions, method: Callable[[np.ndarray], Any]) -> "Answers":
        """`method` is the env's `conditional_action_mask`."""
        mask = np.ones((1, actions.size), bool)
        return Answers(actions, mask, lambda prefixes: [conditional_mask(method, prefixes[0], actions)])

    def __call__(self, prefix: Tensor) -> Tensor:
        """The mask (num_envs, nvec[k]) of part k, where `prefix` (num_envs, k) holds the parts chosen so far."""
        k = prefix.shape[1]
        start = self.actions.offsets[k]
        if k == 0:
            self.known = [0] * len(self.mask)
        if self.ask and start in self.known:  # an answer may cover several parts, and its env is then not asked again
            prefixes = [chosen if known == start else None for chosen, known in zip(as_array(prefix), self.known)]
            for i, answer in enumerate(self.ask(prefixes)):
                self.mask[i, start : start + len(answer)] = answer
                self.known[i] += len(answer)
        return torch.as_tensor(self.mask[:, start : start + self.actions.nvec[k]], device=prefix.device)


class BoundAnswers:
    """A script's `bounds_after` for one env, whose `conditional_action_mask` is `method`."""

    def __init__(self, parts: Parts, method: Method) -> None:
        self.parts = parts
        self.method = method
        self.mask = parts.unasked()[None]
        self.chosen: list = []

    def __call__(self, prefix: Tensor) -> Tensor:
        if prefix.shape[1] in self.parts.index_at:
            self.parts.ask(self.method, as_array(prefix)[0], self.mask[0], self.chosen)
        if self.parts.parts[0].is_empty(self.mask):
            raise InputError(EMPTY_MASK)
        return self.parts.lookup(torch.as_tensor(self.mask, device=prefix.device))(prefix)
