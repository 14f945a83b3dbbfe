"""Calls a script's `Agent.act` for evaluation and for `load`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mask_tools.reading.answers import Answers
from mask_tools.reading.arrays import as_array
from mask_tools.reading.forms import Bounded, Conditional, Form
from mask_tools.searching.positions import Position
from mask_tools.stepping.envs import Envs


class Player:
    """`act` takes a batch of raw observations, then their masks or bounds, and gives actions. If it names the
    bounds `bounds_after`, they are a function as in `Envs`. It may also name:

    - `greedy`, if it can sample too;
    - `seat`, as `Envs.seat` has it;
    - `memory`, (batch, ...) or None at first. It then gives the actions and the next memory.
    """

    def __init__(self, agent: Any, form: Form, greedy: bool, knows_seat: bool = True) -> None:
        self.agent = agent
        self.form = form
        self.greedy = greedy
        self.knows_seat = knows_seat
        self.parameters = inspect.signature(agent.act).parameters
        self.memory: Tensor | None = None

    def __call__(self, obs: Tensor, legal: Tensor | Callable[[Tensor], Tensor], seat: Tensor) -> Tensor:
        if isinstance(self.form, Conditional) and not callable(legal):
            legal = Answers(self.form.actions, as_array(legal))
        elif isinstance(self.form, Bounded) and "bounds_after" in self.parameters and not callable(legal):
            legal = self.form.parts.lookup(legal)
        offered = {"greedy": self.greedy, "seat": seat * self.knows_seat, "memory": self.memory}
        action = self.agent.act(obs, legal, **{name: offered[name] for name in offered if name in self.parameters})
        if "memory" in self.parameters:
            action, self.memory = action
        return action

    def act_in(self, envs: Envs, wanted: np.ndarray) -> Tensor:
        """`envs.episodes` must hold those that the last step ended."""
        if self.memory is not None:
            self.memory[[episode["env"] for episode in envs.episodes]] = 0
        seat = envs.tensor((envs.now.player + 1) * (envs.num_players > 1))
        action = self(envs.obs, self.legal_in(envs), seat)
        if self.memory is not None:
            self.memory[envs.tensor(envs.now.idle)] = 0  # what a batched env shows before its reset is no episode's
        return action

    def legal_in(self, envs: Envs) -> Tensor | Callable[[Tensor], Tensor]:
        if "bounds_after" in self.parameters:
            return envs.bounds_after
        return envs.mask_after if isinstance(self.form, Conditional) else envs.mask

    def begin(self) -> None:
        """All envs have been reset."""
        self.memory = None


class Unmasked(Player):
    """Samples with the mask removed, and counts how often that goes against it."""

    def __init__(self, agent: Any, form: Form) -> None:
        super().__init__(agent, form, greedy=False)
        self.was_illegal: list[bool] = []

    def legal_in(self, envs: Envs) -> Tensor:
        return torch.ones_like(envs.mask)

    def act_in(self, envs: Envs, wanted: np.ndarray) -> Tensor:
        action = super().act_in(envs, wanted)
        for legal, chosen, idle in zip(envs.now.legal, as_array(action), envs.now.idle):
            if not idle:
                self.was_illegal.append(not self.form.allows(legal[None], chosen[None]))
        return action


class Searcher(Player):
    """Plays by the agent's `search(positions, simulations)`."""

    def __init__(self, agent: Any, form: Form, simulations: int) -> None:
        super().__init__(agent, form, greedy=True)
        self.simulations = simulations

    def act_in(self, envs: Envs, wanted: np.ndarray) -> Tensor:
        action = super().act_in(envs, wanted)
        if roots := list(compress(Position.of(envs), wanted)):
            action[envs.tensor(wanted), 0] = envs.tensor(self.agent.search(roots, self.simulations))
        return action


def can_sample(agent: Any) -> bool:
    return "greedy" in inspect.signature(agent.act).parameters


@contextmanager
def in_eval_mode(agent: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in agent.modules()]
    agent.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
