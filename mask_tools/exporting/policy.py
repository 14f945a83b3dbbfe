"""A trained agent's `act` as one torch module, from raw observations to actions as the env takes them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mask_tools.evaluating.player import Player
from mask_tools.exporting.inputs import joined
from mask_tools.runs.loading import Policy


class Noise(TorchFunctionMode):
    """Inside it, `torch.rand_like` gives `given`, if there is one. `draws` has what each call gave."""

    def __init__(self, given: Tensor | None = None) -> None:
        super().__init__()
        self.given = given
        self.draws: list[Tensor] = []

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is not torch.rand_like:
            return func(*args, **kwargs or {})
        # Rounding to float32 can turn a draw into 1, whose Gumbel noise is infinite.
        self.draws.append(func(*args, **kwargs or {}) if self.given is None else self.given.clamp(max=1 - 2**-24))
        return self.draws[-1]


class FilePolicy(nn.Module):
    """Its inputs are the observation's entries, and then `others`, by the names that `examples` gives them."""

    def __init__(self, policy: Policy, others: list[str], dtype: torch.dtype) -> None:
        super().__init__()
        self.agent = policy.agent.requires_grad_(False)
        self.form: Any = policy.form
        self.others = others
        self.dtype = dtype  # of the agent's observations

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        entries = len(inputs) - len(self.others)
        given = dict(zip(self.others, inputs[entries:]))
        obs = joined(self.form.observations, list(inputs[:entries]), self.dtype)
        legal = (
            given["mask"] if "mask" in given else torch.stack([given["low"].flatten(1), given["high"].flatten(1)], 1)
        )
        seat = given["seat"] + 1 if "seat" in given else torch.zeros(obs.shape[0], dtype=torch.long)

        player = Player(self.agent, self.form, greedy="noise" not in given)
        player.memory = given.get("memory")
        with Noise(given.get("noise")):
            action = player(obs, legal, seat)

        # A file cannot raise an error, as `load` does, so it gives an action that no env takes.
        is_sound = (obs.reshape(obs.shape[0], -1).float().abs() < 2.0**63).all(-1, keepdim=True)
        action = self.discrete(action, legal, is_sound) if "mask" in given else self.continuous(action, legal, is_sound)
        action = action.reshape(-1, *self.form.action_space.shape)
        return action if player.memory is None else (action, player.memory)

    def discrete(self, action: Tensor, mask: Tensor, is_sound: Tensor) -> Tensor:
        """In the env's own numbering. A component with no legal choice gets one below its first."""
        actions = self.form.actions
        in_range = action < torch.tensor(actions.nvec)  # a smaller component is padded
        is_legal = in_range & mask.gather(-1, action * in_range.long() + torch.tensor(actions.offsets.tolist()))
        return torch.where(is_sound & is_legal, action, -1) + torch.tensor(actions.start.tolist())

    def continuous(self, action: Tensor, bounds: Tensor, is_sound: Tensor) -> Tensor:
        low, high = bounds.unbind(1)
        return torch.where(is_sound & (low <= high), action.double().maximum(low).minimum(high), torch.nan)
