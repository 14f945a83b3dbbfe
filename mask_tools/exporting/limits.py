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
from mask_tools.reading.observations import one_hot
from mask_tools.reading.parts import has_parts
from mask_tools.runs.loading import Policy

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


def random_bounds(space: Any, rng: np.random.Generator) -> np.ndarray:
    return np.sort([random_obs(space, 0, rng) for _ in range(2)], 0).astype(np.float64)


def inside_or_nan(action: Tensor, bounds: Tensor, is_sound: Tensor, space: Any) -> Tensor:
    """Like `cast_inside`, but it stays in float64. ONNX has no `nextafter`, but 0.6 eps rounds to the same."""
    low, high = bounds.unbind(1)
    dtype = getattr(torch, space.dtype.name)
    sent = action.double().maximum(low).minimum(high).to(dtype).double()
    steps = (sent < low).double() - (sent > high).double()
    inward = (sent + steps * sent.abs() * 0.6 * torch.finfo(dtype).eps).to(dtype).double()
    sent = torch.where((low <= inward) & (inward <= high), inward, sent)
    return torch.where(is_sound & (low <= high), sent, torch.nan)


class Limits:
    tracing: Callable[[], AbstractContextManager] = nullcontext  # a file calls `Agent.act` inside it

    def __init__(self, form: Any) -> None:
        self.form = form

    def random_state(self, rng: np.random.Generator) -> tuple[Any, Arrays, list[Any]]:
        """An observation, the file's inputs for what is legal, and the arguments of `load`'s policy for the same."""
        raise NotImplementedError

    def legal(self, given: Inputs) -> Tensor:
        """The whole action's mask or bounds, from the file's inputs."""
        return given["mask"]

    def for_agent(self, legal: Tensor) -> Any:
        return legal

    def to_env(self, action: Tensor, legal: Tensor, is_sound: Tensor) -> Tensor:
        """From what `Agent.act` gave. `is_sound`, (batch, 1), is False for an observation with NaN or infinity."""
        raise NotImplementedError

    def as_output(self, action: Any) -> np.ndarray:
        """From what `load`'s policy gave."""
        return np.asarray(action)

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

    def to_env(self, action: Tensor, legal: Tensor, is_sound: Tensor) -> Tensor:
        actions = self.form.actions
        return or_minus_one(actions, action, legal & is_sound) + torch.tensor(actions.start.tolist())


class ConditionalMask(Mask):
    """A file cannot ask the env, so it is called for each part. It keeps the first `prefix_count` parts of `prefix`."""

    def random_state(self, rng: np.random.Generator) -> tuple[Any, Arrays, list[Any]]:
        obs, inputs, legal = super().random_state(rng)
        if not self.form.asks:  # it was trained on a flat mask
            return obs, inputs, legal
        actions = self.form.actions
        prefix, count = rng.integers(actions.nvec), rng.integers(len(actions.nvec))
        is_chosen = np.arange(actions.size) < actions.offsets[count]
        forced = np.where(is_chosen, one_hot(prefix, np.array(actions.nvec)), inputs["mask"])
        return obs, {"prefix": prefix + actions.start, "prefix_count": np.array(count)} | inputs, [forced]

    def legal(self, given: Inputs) -> Tensor:
        parts = list(given["mask"].split(self.form.nvec, -1))
        for k, start in enumerate(self.form.actions.start.tolist() if self.form.asks else []):
            count = given["prefix_count"][:, None]
            chosen = given["prefix"][:, k, None] - start == torch.arange(self.form.nvec[k])
            parts[k] = (chosen & (k < count)) | (or_first(parts[k], k > count) & (k >= count))
        return torch.cat(parts, -1)

    def for_agent(self, legal: Tensor) -> Any:
        parts = legal.split(self.form.nvec, -1)
        return lambda prefix: parts[prefix.shape[1]]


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
        for index in rng.integers(num_units, size=min(num_units, 8)):  # so that some are idle
            mask[index] = random_mask(unit, unit.size, rng)
        return random_obs(self.form.observation_space, 0, rng), {"mask": mask}, [mask]

    def legal(self, given: Inputs) -> Tensor:
        """An idle unit gets the first value of each component, as it does from `load`."""
        is_idle = ~given["mask"].any(-1, keepdim=True)
        parts = given["mask"].split(self.form.nvec, -1)
        return torch.cat([or_first(part, is_idle if k == 0 else True) for k, part in enumerate(parts)], -1)

    def to_env(self, action: Tensor, legal: Tensor, is_sound: Tensor) -> Tensor:
        action = or_minus_one(self.form.actions.unit, action, legal & is_sound[..., None])
        return action.flatten(1) + torch.tensor(self.form.action_space.start.ravel().tolist())

    def deciders(self, inputs: Arrays) -> np.ndarray:
        return np.asarray(inputs["mask"].any(-1))


class Bounds(Limits):
    def random_state(self, rng: np.random.Generator) -> tuple[Any, Arrays, list[Any]]:
        low, high = random_bounds(self.form.action_space, rng)
        return random_obs(self.form.observation_space, 0, rng), {"low": low, "high": high}, [low, high]

    def legal(self, given: Inputs) -> Tensor:
        return torch.stack([given[side].reshape(given[side].shape[0], -1) for side in ("low", "high")], 1)

    def to_env(self, action: Tensor, legal: Tensor, is_sound: Tensor) -> Tensor:
        return inside_or_nan(action, legal, is_sound, self.form.action_space)

    def as_output(self, action: Any) -> np.ndarray:
        return np.asarray(action, np.float64)


class MixedParts(Limits):
    """An action is flat, in float64. `mask` covers its discrete parts, and `low` and `high` its Boxes.

    A part that `prefix` holds gets a mask or bounds that leave no other choice.
    """

    def random_state(self, rng: np.random.Generator) -> tuple[Any, Arrays, list[Any]]:
        count = rng.integers(len(self.form.parts.parts)) if self.form.asks else 0
        answers, masks, bounds, values = [], [], [], []
        for k, part in enumerate(self.form.parts.parts):
            if actions := part.actions:
                masks.append(random_mask(actions, actions.size, rng))
                choice = rng.integers(actions.nvec)
                values.append(choice + actions.start)
                answers.append(one_hot(choice, np.array(actions.nvec)) if k < count else masks[-1])
            else:
                value, pair = random_obs(part.space, 0, rng), random_bounds(part.space, rng)
                bounds.append(pair.reshape(2, -1))
                values.append(value.ravel())
                answers.append(np.array([value, value]) if k < count else pair)
        inputs = {}
        if self.form.asks:
            inputs = {"prefix": self.as_output(values), "prefix_count": np.array(sum(map(len, values[:count])))}
        inputs |= {"mask": np.hstack(masks)} if masks else {}
        inputs |= dict(zip(["low", "high"], np.hstack(bounds))) if bounds else {}
        return random_obs(self.form.observation_space, 0, rng), inputs, [lambda prefix: answers[len(prefix)]]

    def legal(self, given: Inputs) -> Tensor:
        """As `reading.parts` lays it out. What is not an amount of the action is a value of a one-hot."""
        is_amount = self.form.parts.is_amount
        sides = [torch.stack([given["low"], given["high"]], 1)] if "low" in given else []
        sides += [torch.stack([torch.zeros_like(given["mask"]), given["mask"]], 1).double()] if "mask" in given else []
        amounts_first = np.argsort(~is_amount, kind="stable")
        bounds = torch.cat(sides, -1)[..., torch.tensor(amounts_first.argsort().tolist())]
        if not self.form.asks:
            return bounds
        values: list[np.ndarray] = []  # that each number of an action may have. An amount's is not used
        for part in self.form.parts.parts:
            sizes, starts = (part.actions.nvec, part.actions.start) if part.actions else ([1] * part.size,) * 2
            values += [start + np.arange(size) for size, start in zip(sizes, starts)]
        places = torch.tensor([place for place, each in enumerate(values) for _ in each])
        chosen = given["prefix"][:, places]
        is_chosen = chosen == torch.tensor(np.hstack(values).tolist())
        chosen = torch.where(torch.tensor(is_amount.tolist()), chosen, is_chosen.double())
        return torch.where((places < given["prefix_count"][:, None])[:, None], chosen[:, None], bounds)

    def to_env(self, action: Tensor, legal: Tensor, is_sound: Tensor) -> Tensor:
        values = []
        for part in self.form.parts.parts:
            own, own_bounds = action[:, part.columns], legal[..., part.columns]
            if actions := part.actions:
                choice = torch.stack([hot.float().argmax(-1) for hot in own.split(actions.nvec, -1)], -1)
                choice = or_minus_one(actions, choice, (own_bounds[:, 1] > 0) & is_sound)
                values.append((choice + torch.tensor(actions.start.tolist())).double())
            else:
                values.append(inside_or_nan(own, own_bounds, is_sound, part.space))
        return torch.cat(values, -1)

    def as_output(self, action: Any) -> np.ndarray:
        return np.concatenate(list(action.values() if isinstance(action, dict) else action), None, dtype=np.float64)


def limits_of(policy: Policy) -> Limits:
    kinds = {"masked": Mask, "items": Mask, "conditional": ConditionalMask, "team": TeamMasks, "bounded": Bounds}
    return (MixedParts if has_parts(policy.form.action_space) else kinds[policy.args.form])(policy.form)
