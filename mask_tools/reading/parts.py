"""An action of discrete and Box parts as one flat array, and the parts' masks and bounds as one array of bounds.

A discrete part is one-hot. Its lower bounds are 0 and its upper bounds are its mask.
"""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from mask_tools.errors import InputError
from mask_tools.reading.actions import Actions, sizes_of
from mask_tools.reading.arrays import as_array
from mask_tools.reading.bounds import action_size, cast_inside, is_continuous, parse_bounds

Method = Callable[[tuple], Any]  # an env's `conditional_action_mask`


def has_parts(space: Any) -> bool:
    return isinstance(space, spaces.Tuple | spaces.Dict)


class Part:
    """One entry of a Tuple or Dict. It takes the `columns` of a flat action."""

    def __init__(self, name: Any, space: Any, start: int) -> None:
        if not (is_continuous(space) or len(sizes_of(space))):
            raise InputError(f"part {name!r} of the action is {space}: each must be discrete or a Box, and not nested")
        self.name = name
        self.space = space
        self.actions = None if is_continuous(space) else Actions(space)
        self.size = self.actions.size if self.actions else action_size(space)
        self.columns = slice(start, start + self.size)

    def parse(self, raw: Any) -> np.ndarray:
        """Bounds (2, size), from a mask or from (low, high)."""
        if self.actions is None:
            return parse_bounds(raw, self.space)
        return np.array([np.zeros(self.size), self.actions.mask(raw)])

    def is_empty(self, bounds: np.ndarray) -> np.ndarray:
        """For whole actions' bounds (..., 2, size), whether a component of this part has no legal value."""
        if self.actions is None:
            return np.zeros(bounds.shape[:-2], bool)
        return ~np.logical_and.reduce(self.actions.any_legal(bounds[..., 1, self.columns] > 0), -1)

    def to_env(self, action: np.ndarray, bounds: np.ndarray) -> Any:
        """This part of a flat action."""
        values = action[self.columns]
        if self.actions is None:
            return cast_inside(values, bounds[:, self.columns], self.space.dtype).reshape(self.space.shape)
        return self.actions.to_env(values.nonzero()[0] - self.actions.offsets)


class Parts:
    """Those of a Tuple or a Dict, in the order in which they are chosen. A Box alone is one part."""

    def __init__(self, space: Any) -> None:
        self.space = space
        named = space.items() if isinstance(space, spaces.Dict) else enumerate(space if has_parts(space) else [space])
        self.parts: list[Part] = []
        self.size = 0
        for name, part in named:
            self.parts.append(Part(name, part, self.size))
            self.size += self.parts[-1].size
        if not self.parts:
            raise InputError(f"the action space {space} has no parts")
        self.index_at = {part.columns.start: k for k, part in enumerate(self.parts)}
        self.boxes = [part for part in self.parts if part.actions is None]
        self.discrete = [part for part in self.parts if part.actions]
        self.is_amount = np.concatenate([np.full(part.size, part.actions is None) for part in self.parts])
        # As a script sees them, in which each component of a MultiDiscrete is a part of its own.
        self.spaces: list[spaces.Space] = []
        for part in self.parts:
            self.spaces += [spaces.Discrete(n) for n in part.actions.nvec] if part.actions else [part.space]
        ends = list(accumulate(map(spaces.flatdim, self.spaces)))
        self.end_of = dict(zip([0, *ends], ends))  # each of those, by its first column

    def unasked(self) -> np.ndarray:
        """Bounds (2, size) to fill in. Until then they are 0 and 1, which allow every discrete value."""
        return np.array([np.zeros(self.size), np.ones(self.size)])

    def lookup(self, bounds: Tensor) -> Callable[[Tensor], Tensor]:
        """A script's `bounds_after`, for bounds (batch, 2, size) that depend on no choice."""
        return lambda prefix: bounds[..., prefix.shape[1] : self.end_of[prefix.shape[1]]]

    def ask(self, method: Method, prefix: np.ndarray, bounds: np.ndarray, chosen: list[Any]) -> None:
        """Fills in the `bounds` of the part that follows the flat `prefix`. Parts are asked for in their order.

        `chosen` keeps the earlier parts from one call to the next, exactly as the env will get them in `step`.
        """
        k = self.index_at[len(prefix)]
        if k > 0:
            chosen[k - 1 :] = [self.parts[k - 1].to_env(prefix, bounds)]
        part, given = self.parts[k], tuple(chosen[:k])
        answer = method(given)
        try:
            bounds[:, part.columns] = part.parse(answer)
            if k > 0 and part.actions and part.is_empty(bounds):  # the first part's is the stepper's to judge
                raise InputError("the mask is empty: mask the choice that led to this dead end")
        except InputError as error:
            names = [part.name for part in self.parts]
            order = f". The parts of this Dict are chosen in the order {names}" * isinstance(self.space, spaces.Dict)
            raise InputError(f"for part {part.name!r}, after the prefix {given}: {error}{order}") from None

    def parse_mask(self, raw: Any) -> np.ndarray:
        """A flat mask of the discrete parts, from one that is flat or has an entry for each. A Box's is None."""
        if isinstance(raw, Mapping):
            raw = [raw.get(part.name) for part in self.discrete]
        if isinstance(raw, list | tuple):
            raw = [entry for entry in raw if entry is not None]
            if len(raw) == len(self.discrete) and all(as_array(entry).ndim for entry in raw):
                return np.concatenate([part.parse(entry)[1] for part, entry in zip(self.discrete, raw)]) > 0
        nvec = np.concatenate([sizes_of(part.space) for part in self.discrete])
        return Actions(spaces.MultiDiscrete(nvec.astype(int))).mask(raw)

    def joined_box(self) -> spaces.Box:
        """The Box parts as one. If there are several, it is flat."""
        if len(self.boxes) == 1:
            return self.boxes[0].space
        low, high = np.hstack([np.reshape([part.space.low, part.space.high], (2, -1)) for part in self.boxes])
        return spaces.Box(low.astype(float), high.astype(float), dtype=np.float64)

    def joined(self, values: list[Any]) -> Any:
        """The action that has these values for its parts."""
        if isinstance(self.space, spaces.Dict):
            return dict(zip(self.space, values))
        return tuple(values) if has_parts(self.space) else values[0]

    def to_env(self, action: np.ndarray, bounds: np.ndarray) -> Any:
        return self.joined([part.to_env(action, bounds) for part in self.parts])
