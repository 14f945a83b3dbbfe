"""Turns an observation of any space into one array for the network."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from mask_tools.errors import InputError
from mask_tools.reading.arrays import as_array
from mask_tools.reading.places import MASK_KEYS, pick

MOST_INPUTS = 10_000_000  # of a Dict or Tuple, in which a Discrete counts once for each of its values


def is_array(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box | spaces.MultiBinary) and space.shape != ()


class Joined(spaces.Box):
    """The entries of a Dict or Tuple observation, flattened and side by side. `split` takes them apart again."""

    def __init__(self, entries: dict[str, Any]) -> None:
        size = spaces.flatdim(spaces.Tuple(entries.values()))
        if size > MOST_INPUTS:
            raise InputError(
                f"the observation would be {size:,} inputs, and the limit is {MOST_INPUTS:,}. A Discrete takes one "
                "for each of its values: give a quantity as a Box"
            )
        super().__init__(-np.inf, np.inf, (size,), np.float32)
        self.shapes = {
            name: part.shape if is_array(part) else (spaces.flatdim(part),) for name, part in entries.items()
        }

    def split(self, obs: Tensor) -> dict[str, Tensor]:
        """The entries of `obs` by name, each (batch_size, *its shape). A nested entry's name is like "a.b"."""
        parts = obs.split([math.prod(shape) for shape in self.shapes.values()], -1)
        return {name: part.unflatten(-1, shape) for (name, shape), part in zip(self.shapes.items(), parts)}


def find_entries(space: Any, source: str, name: str = "", hidden: tuple[str, ...] = MASK_KEYS) -> dict[str, Any]:
    """The innermost spaces of an observation by name, less the one that tells the legal actions."""
    if name in hidden or f"obs:{name}" == source:
        return {}
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {name: space}
    entries: dict[str, Any] = {}
    for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        entries |= find_entries(part, source, f"{name}.{key}" if name else str(key), hidden)
    return entries


class Entry:
    """Reads one array or number of an observation. Discrete values come to count from 0."""

    def __init__(self, name: str, space: Any) -> None:
        self.name = name
        self.title = f"the observation {name}".strip()
        self.space = space
        self.shape = space.shape
        self.discrete = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        self.numbers = range(0)  # the values of a Discrete, for the quick check in `read`
        if isinstance(space, spaces.Discrete):
            self.sizes: Any = space.n
            self.numbers = range(space.start, int(space.start) + int(space.n))
        elif self.discrete:
            self.sizes = space.nvec

    def read(self, obs: Any, which: np.ndarray | None) -> Any:
        raw = pick(obs, self.name) if self.name else obs
        if type(raw) is int and raw in self.numbers:  # the usual Discrete value needs none of the array checks
            return np.int64(raw - self.numbers.start)
        if raw is None:
            raise InputError(f"{self.title} is missing")
        if self.shape is None:  # Text and the like
            return np.asarray(spaces.flatten(self.space, raw))
        given = as_array(raw, which)
        shape = self.shape if which is None else (len(given), *self.shape)
        if given.shape != shape:
            # A flat array can be reshaped. One of any other shape may be transposed.
            if given.size != math.prod(shape) or given.squeeze().ndim > 1:
                raise InputError(f"{self.title} has shape {given.shape}, but its space says {shape}")
            given = given.reshape(shape)
        value = given.astype(self.space.dtype)  # a copy, since some envs write every observation into one buffer
        if given.dtype != value.dtype and value.dtype.kind != "f" and np.count_nonzero(value != given):
            lost = given[value != given][0]
            raise InputError(f"{self.title} holds {lost}, which {value.dtype} cannot hold")
        if not self.discrete:
            return value
        index = np.int64(value) - self.space.start
        if np.count_nonzero((index < 0) | (index >= self.sizes)):
            raise InputError(f"{self.title} is outside {self.space}: {given}")
        return index


class Observations:
    """Turns a raw observation, less the part that tells the legal actions, into a value of `self.space`."""

    def __init__(self, space: Any, source: str, hidden: tuple[str, ...] = MASK_KEYS) -> None:
        parts = find_entries(space, source, hidden=hidden)
        if not parts or not all(part.is_np_flattenable for part in parts.values()):
            advice = "use Box, Discrete or a Dict of these. A Sequence or Graph needs extras/ppo_per_action.py"
            raise InputError(f"cannot learn from the observation space {space}: {advice}")
        self.entries = [Entry(name, part) for name, part in parts.items()]
        first = self.entries[0]
        has_own_form = is_array(first.space) or isinstance(first.space, spaces.Discrete)
        self.single_entry = len(parts) == 1 and "." not in first.name and has_own_form
        self.space = first.space if self.single_entry else Joined(parts)
        self.has_image = any(part.dtype == np.uint8 and len(part.shape) == 3 for part in parts.values())

    def __call__(self, obs: Any) -> np.ndarray:
        """For a loaded policy. In training, `Envs` checks the values of all envs at once."""
        value = self.convert(obs)
        if not np.isfinite(value).all():
            raise InputError("the observation holds NaN or infinity")
        return value

    def convert(self, obs: Any, which: np.ndarray | None = None) -> np.ndarray:
        if self.single_entry:
            return self.entries[0].read(obs, which)
        parts = []
        for entry in self.entries:
            value = entry.read(obs, which)
            value = value.reshape(-1) if which is None else value.reshape(len(value), -1)
            parts.append(one_hot(value, entry.sizes.ravel()) if entry.discrete else value)
        joined = np.concatenate(parts, -1)  # one-hot parts are bools, so they widen no other part's dtype
        return joined.astype(np.float32) if self.has_image and joined.itemsize > 4 else joined


def one_hot(indices: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """From (..., len(sizes)) to (..., sum(sizes))."""
    return indices.repeat(sizes, -1) == np.concatenate([np.arange(size) for size in sizes])
