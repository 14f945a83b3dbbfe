"""A trained agent's `act` as one torch module, from raw observations to actions as the env takes them."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mask_tools.evaluating.player import Player
from mask_tools.exporting.inputs import joined
from mask_tools.exporting.limits import limits_of
from mask_tools.exporting.noise import Noise
from mask_tools.runs.loading import Policy


class WithoutGradBlocks(TorchFunctionMode):
    """Keeps a script's `torch.no_grad` out of the file. Torch 2.6 writes such a block, but cannot read it."""

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        return None if func is torch._C._set_grad_enabled else func(*args, **kwargs or {})


class FilePolicy(nn.Module):
    """Its inputs are the observation's entries, and then `others`, by the names that `examples` gives them."""

    def __init__(self, policy: Policy, others: list[str], dtype: torch.dtype) -> None:
        super().__init__()
        self.agent = policy.agent.requires_grad_(False)
        self.form: Any = policy.form
        self.limits = limits_of(policy)
        self.others = others
        self.dtype = dtype  # of the agent's observations

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        entries = len(inputs) - len(self.others)
        given = dict(zip(self.others, inputs[entries:]))
        obs = joined(self.form.observations, list(inputs[:entries]), self.dtype)
        seat = given["seat"] + 1 if "seat" in given else torch.zeros(obs.shape[0], dtype=torch.long)
        player = Player(self.agent, self.form, greedy="noise" not in given)
        player.memory = given.get("memory")
        legal = self.limits.legal(given)
        noise = Noise(given["noise"].flatten(0, -2)) if "noise" in given else nullcontext()
        with noise, self.limits.tracing(), WithoutGradBlocks():
            action = player(obs, self.limits.for_agent(legal), seat)

        is_sound = (obs.reshape(obs.shape[0], -1).float().abs() < 2.0**63).all(-1, keepdim=True)
        action = self.limits.to_env(action, legal, is_sound)
        if self.form.action_space.shape is not None:  # an action of parts stays flat
            action = action.reshape(-1, *self.form.action_space.shape)
        return action if player.memory is None else (action, player.memory)
