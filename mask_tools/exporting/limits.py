"""What is legal, for each form of policy: as inputs of a file, as `load` takes it, and as `Agent.act` does.

A file cannot raise an error, as `load` does. Where nothing is legal, it gives an action that no env takes.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mask_tools.exporting.files import Arrays
from mask_tools.exporting.inputs import random_obs

Inputs = dict[str, Tensor]


def random_mask(actions: Any, items: int, rng: np.random.Generator) -> np.ndarray:
    """Each component has a legal action, and none beyond the first `items`."""
    mask = (rng.random(actions.size) < rng.random()) & (np.arange(actions.size) < items)
    mask[actions.offsets + rng.integers(np.minimum(actions.nvec, items))] = True
    return mask


def or_minus_one(actions: Any, action: Tensor, mask: Tensor) -> Tensor:
    """-1 for each component of `action` that `mask` forbids."""
    in_range = action < torch.tensor(actions.nvec)  # a smaller component is padded
    is_legal = in_range & mask.gather(-1, action * in_range.long() + torch.tensor(actions.offsets.tolist()))
    return torch.where(is_legal, action, -1)


def or_first(part: Tensor, applies: Tensor | bool) -> Tensor:
    """A later component whose mask is empty is a parameter that does not apply, and gets its first value."""
    return part | (~part.any(-1, keepdim=True) & applies & (torch.arange(part.shape[-1]) == 0))


class Limits:
    tracing: Callable[[], AbstractContextManager] = nullcontext  # a file calls `Agent.act` inside it

    def __init__(self, form: Any) -> None:
        self.form = form

    def random_state(self, rng: np.random.Generator) -> tuple[Any, Arrays, list[Any]]:
        """An observation, the file's inputs for what is legal, and the arguments of `load`'s policy for the same."""
        raise NotImplementedError

    def for_agent(self, given: Inputs) -> Any:
        raise NotImplementedError

    def to_env(self, action: Tensor, given: Inputs, is_sound: Tensor) -> Tensor:
        """From what `Agent.act` gave. `is_sound`, (batch, 1), is False for an observation with NaN or infinity."""
        raise NotImplementedError

    def deciders(self, inputs: Arrays) -> np.ndarray:
        """What `load` draws noise for in one state: each unit of a team that has a choice, or else the whole state."""
        return np.array(True)


class Mask(Limits):
    def random_state(self, rng: np.random.Generator) -> tuple[Any, Arrays, list[Any]]:
        actions = self.form.actions
        items = int(rng.integers(actions.size)) + 1 if getattr(self.form.observations, "listed", ()) else actions.size
        mask = random_mask(actions, items, rng)
        lists = [start + np.flatnonzero(x) for start, x in zip(actions.start, np.split(mask, actions.offsets[1:]))]
        indices = lists[0] if actions.discrete else lists
        obs = random_obs(self.form.observation_space, items, rng)
        return obs, {"mask": mask}, [indices if actions.mask_indices else mask]

    def for_agent(self, given: Inputs) -> Any:
        return given["mask"]

    def to_env(self, action: Tensor, given: Inputs, is_sound: Tensor) -> Tensor:
        actions = self.form.actions
        return or_minus_one(actions, action, given["mask"] & is_sound) + torch.tensor(actions.start.tolist())


class ConditionalMask(Mask):
    """A file cannot ask the env, so it is called for each part. It keeps the first `prefix_count` parts of `prefix`."""

    def random_state(self, rng: np.random.Generator) -> tuple[Any, Arrays, list[Any]]:
        obs, inputs, legal = super().random_state(rng)
        if not self.form.asks:  # it was trained on a flat mask
            return obs, inputs, legal
        actions = self.form.actions
        prefix, count = rng.integers(actions.nvec), rng.integers(len(actions.nvec))
        forced = inputs["mask"].copy()
        forced[: actions.offsets[count]] = False
        forced[(actions.offsets + prefix)[:count]] = True
        return obs, {"prefix": prefix + actions.start, "prefix_count": np.array(count)} | inputs, [forced]

    def parts(self, given: Inputs) -> list[Tensor]:
        parts = list(given["mask"].split(self.form.nvec, -1))
        for k, start in enumerate(self.form.actions.start.tolist() if self.form.asks else []):
            count = given["prefix_count"][:, None]
            chosen = given["prefix"][:, k, None] - start == torch.arange(self.form.nvec[k])
            parts[k] = (chosen & (k < count)) | (or_first(parts[k], k > count) & (k >= count))
        return parts

    def for_agent(self, given: Inputs) -> Any:
        parts = self.parts(given)
        return lambda prefix: parts[prefix.shape[1]]

    def to_env(self, action: Tensor, given: Inputs, is_sound: Tensor) -> Tensor:
        return super().to_env(action, {"mask": torch.cat(self.parts(given), -1)}, is_sound)


class EveryUnit(TorchFunctionMode):
    """A script picks the units that have a choice with `nonzero`. A file's shapes are fixed, so it picks them all."""

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is not Tensor.nonzero or kwargs != {"as_tuple": True} or args[0].ndim != 2:
            return func(*args, **kwargs or {})
        batch, units = args[0].shape
        index = torch.arange(batch * units)
        return index // units, index % units


class TeamMasks(Limits):
    tracing = EveryUnit

    def random_state(self, rng: np.random.Generator) -> tuple[Any, Arrays, list[Any]]:
        unit = self.form.actions.unit
        num_units = self.form.observations.num_units
        mask = np.zeros(self.form.actions.shape, bool)
        for row in rng.integers(num_units, size=min(num_units, 8)):  # so that some are idle
            mask[row] = random_mask(unit, unit.size, rng)
        return random_obs(self.form.observation_space, 0, rng), {"mask": mask}, [mask]

    def for_agent(self, given: Inputs) -> Any:
        """An idle unit gets the first value of each component, as it does from `load`."""
        is_idle = ~given["mask"].any(-1, keepdim=True)
        parts = given["mask"].split(self.form.nvec, -1)
        return torch.cat([or_first(part, is_idle if k == 0 else True) for k, part in enumerate(parts)], -1)

    def to_env(self, action: Tensor, given: Inputs, is_sound: Tensor) -> Tensor:
        action = or_minus_one(self.form.actions.unit, action, self.for_agent(given) & is_sound[..., None])
        return action.flatten(1) + torch.tensor(self.form.action_space.start.ravel().tolist())

    def deciders(self, inputs: Arrays) -> np.ndarray:
        return np.asarray(inputs["mask"].any(-1))


class Bounds(Limits):
    def random_state(self, rng: np.random.Generator) -> tuple[Any, Arrays, list[Any]]:
        low, high = np.sort([random_obs(self.form.action_space, 0, rng) for _ in range(2)], 0).astype(np.float64)
        return random_obs(self.form.observation_space, 0, rng), {"low": low, "high": high}, [low, high]

    def for_agent(self, given: Inputs) -> Any:
        return torch.stack([given[side].reshape(given[side].shape[0], -1) for side in ("low", "high")], 1)

    def to_env(self, action: Tensor, given: Inputs, is_sound: Tensor) -> Tensor:
        low, high = self.for_agent(given).unbind(1)
        return torch.where(is_sound & (low <= high), action.double().maximum(low).minimum(high), torch.nan)


LIMITS = {"masked": Mask, "items": Mask, "conditional": ConditionalMask, "team": TeamMasks, "bounded": Bounds}
