"""A teacher's actions with the states that they were taken in: checked, kept, and compared with a student's."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mask_tools.errors import InputError
from mask_tools.evaluating.player import Player, in_eval_mode
from mask_tools.reading.arrays import as_array
from mask_tools.runs.limits import require_memory
from mask_tools.stepping.transitions import padded


class Labels(NamedTuple):
    """States with the teacher's action in each. Each field is (count, ...), laid out as in a `Step`."""

    obs: Tensor
    mask: Tensor
    action: Tensor

    def select(self, index: Any) -> "Labels":
        """The labels at `index`, which is anything that indexes a tensor."""
        return Labels._make(field[index] for field in self)

    def to(self, device: torch.device) -> "Labels":
        """The same labels on `device`."""
        return Labels._make(field.to(device) for field in self)

    def is_choice(self) -> Tensor:
        """Whether more than one action was legal, (count,), or for a team (count, num_units)."""
        return self.mask.count_nonzero(-1) > self.action.shape[-1]  # a forced move has one value for each component


class LabelBuffer:
    """Keeps the latest `size` labels in which the teacher had a choice, on the CPU."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.added = 0
        self.stored: Any = None

    def __len__(self) -> int:
        return min(self.added, self.size)

    def add(self, labels: Labels) -> None:
        has_choice = labels.is_choice().unsqueeze(-1).flatten(1).any(1)
        labels = labels.select(has_choice.nonzero()[-self.size :, 0]).to(torch.device("cpu"))
        if not len(labels.obs):
            return
        if self.stored is None:
            require_memory("the labels", self.size * sum(field[0].nbytes for field in labels), "lower --buffer-size")
            self.stored = Labels._make(field.new_empty(self.size, *field.shape[1:]) for field in labels)
        if labels.obs.shape[1:] != self.stored.obs.shape[1:]:  # Graphs, whose edges vary
            length = max(labels.obs.shape[1], self.stored.obs.shape[1])
            labels, self.stored = (each._replace(obs=padded(each.obs, length)) for each in (labels, self.stored))
        places = (self.added + torch.arange(len(labels.obs))) % self.size
        for kept, field in zip(self.stored, labels):
            kept[places] = field
        self.added += len(places)

    def sample(self, count: int) -> Labels:
        return self.stored.select(torch.randint(len(self), (count,)))


def as_indices(form: Any, raw: Any) -> np.ndarray:
    """The reverse of `form.to_env`: (len(nvec),), or for a team (num_units, len(nvec))."""
    space, values = form.action_space, as_array(raw)
    is_team = hasattr(form.actions, "unit")
    start = space.start.reshape(-1, len(form.nvec)) if is_team else form.actions.start
    are_numbers = values.dtype.kind in "biuf" and values.size == start.size
    fits = values.squeeze().ndim < 2 or values.shape in (space.shape, start.shape)  # any other may be transposed
    if not (are_numbers and fits and np.isfinite(values).all() and (values % 1 == 0).all()):
        raise InputError(f"{raw!r:.200} is no action of {space!s:.200}")
    return values.astype(np.int64).reshape(start.shape) - start


def require_legal(form: Any, mask: np.ndarray, indices: np.ndarray) -> None:
    """Of one action, or of its first components. Whatever a unit with an empty mask is told becomes 0."""
    is_team = indices.ndim == 2
    if is_team:
        indices[~mask.any(-1)] = 0
    nvec = np.array(form.nvec[: indices.shape[-1]])
    offsets = nvec.cumsum() - nvec
    legal = (indices >= 0) & (indices < nvec) & np.take_along_axis(mask, offsets + indices.clip(0, nvec - 1), -1)
    if is_team:
        legal |= ~mask.any(-1, keepdims=True)
    if not legal.all():
        *unit, k = np.argwhere(~legal)[0].tolist()
        start = form.action_space.start.reshape(indices.shape)[*unit, k] if is_team else form.actions.start[k]
        allowed = np.flatnonzero(mask[*unit, offsets[k] : offsets[k] + nvec[k]]) + start
        where = f" for component {k}" * (len(form.nvec) > 1) + "".join(f" of unit {each}" for each in unit)
        raise InputError(
            f"the mask forbids the action {indices[*unit, k] + start}{where}, and allows "
            f"{np.array2string(allowed, threshold=20)}. Is it inverted (1 must mean legal), or of another step?"
        )


def agreements(agent: Any, form: Any, labels: Labels) -> list[bool]:
    """For each label with a choice, whether the agent's likeliest action is the teacher's."""
    device = next(agent.parameters()).device
    agreed: list[bool] = []
    with in_eval_mode(agent):
        for start in range(0, len(labels.obs), 256):
            part = labels.select(slice(start, start + 256)).to(device)
            action = Player(agent, form, greedy=True)(part.obs, part.mask, torch.zeros(len(part.obs)))
            agreed += (action == part.action).all(-1)[part.is_choice()].tolist()
    return agreed
