"""Translates discrete actions, and masks in any accepted form, between an env and flat arrays."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from mask_tools.errors import InputError
from mask_tools.reading.arrays import as_array

EMPTY_MASK = (
    "the mask is empty, as a whole or for one component (1 means legal). Allow one value, which costs no "
    "log-probability, entropy or gradient, or end the episode (one Gymnasium env: --end-on-empty-mask)"
)
KEEP_THE_LARGEST = "A network has one output for each action: keep the largest space, and mask the actions left over"
MOST_ACTIONS = 1_000_000  # in all the components of an action together


def sizes_of(space: Any) -> np.ndarray:
    """How many values each component of an action has, as floats, which no space overflows. Empty if not discrete."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(float)
    if isinstance(space, spaces.MultiBinary):
        return np.broadcast_to(2.0, math.prod(space.shape))
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.integer):  # as envpool gives some
        return np.ravel(space.high.astype(float) - space.low + 1)
    return np.zeros(0)


def require_few_enough(space: Any) -> None:
    if (size := sizes_of(space).sum()) > MOST_ACTIONS:
        raise InputError(
            f"{space} needs {size:,.0f} outputs, and the limit is {MOST_ACTIONS:,}. Split the action into parts, as a "
            "MultiDiscrete, or make a quantity continuous"
        )


class Actions:
    """Sees an action space as components of sizes `nvec`, and translates masks and actions."""

    def __init__(self, space: Any, mask_indices: bool = False) -> None:
        require_few_enough(space)
        self.nvec: list[int] = sizes_of(space).astype(int).tolist()
        if not self.nvec:
            raise InputError(
                f"masks need Discrete, MultiDiscrete, MultiBinary or a Box of integers, not {space}. For a Box of "
                "floats use ddpg_bounded.py"
            )
        self.space = space
        self.mask_indices = mask_indices
        self.binary = isinstance(space, spaces.MultiBinary)
        self.discrete = isinstance(space, spaces.Discrete)
        self.note = ""  # on how the masks were read
        self.size = sum(self.nvec)
        first = np.zeros(space.shape) if self.binary else space.low if isinstance(space, spaces.Box) else space.start
        self.start = np.ravel(first).astype(np.int64)  # each component's first action, in the env's own numbering
        self.offsets = np.cumsum([0, *self.nvec[:-1]])  # where each component begins in a flat mask

    def to_env(self, indices: np.ndarray) -> Any:
        """From (len(nvec),), or from (num_envs, len(nvec)) for a batched env."""
        if self.discrete and indices.ndim <= 1:
            action = indices.item() + self.start.item()
            return action if self.space.dtype == np.int64 else self.space.dtype.type(action)
        return (indices + self.start).astype(self.space.dtype).reshape(indices.shape[:-1] + self.space.shape)

    def require_same_size(self, space: Any) -> None:
        if sizes_of(space).tolist() != self.nvec:
            raise InputError(f"the action space was of size {self.nvec} and is now {space}. {KEEP_THE_LARGEST}")

    def mask(self, raw: Any, which: np.ndarray | None = None) -> np.ndarray:
        """A new flat bool array from a mask in any of the accepted forms. With `which`, one for each of those."""
        if self.mask_indices and which is None:
            return self.mask_from_indices(raw)
        values = as_array(raw, which)
        if which is not None and (self.mask_indices or values.dtype == object):
            return np.array([self.mask(row) for row in values])
        batch = () if which is None else values.shape[:1]
        if values.shape != (*batch, self.size) or values.dtype == object:
            values = self.flatten(values, batch)
        mask = values.astype(bool)
        if values.dtype != bool and np.count_nonzero(mask != values):
            raise self.refusal(values)
        return mask

    def flatten(self, values: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
        if values.dtype == object and values.ndim == 1:
            sizes = [np.size(part) for part in values]
            if sizes != self.nvec:
                raise InputError(f"expected one mask per component, of sizes {self.nvec}, found {sizes}")
            return np.concatenate(values, axis=None)
        flat = values.reshape(*batch, -1)
        if self.binary and flat.shape[-1] == len(self.nvec):
            self.note = "the mask has one entry per switch, so 1 is read as: may be on. Off is always allowed"
            return np.stack([np.ones_like(flat), flat], -1).reshape(*batch, -1)
        if flat.shape[-1] != self.size or values.dtype == object:
            raise self.refusal(values)
        lengths = [length for length in values.shape[len(batch) :] if length > 1]
        if len(lengths) > 1 and len(self.nvec) > 1:
            transposed = self.nvec == [lengths[0]] * lengths[-1] and lengths[0] != lengths[-1]
            lines_hold_whole_components = set(range(0, self.size, lengths[-1])) <= set(self.offsets)
            if transposed or not lines_hold_whole_components:
                raise InputError(f"expected one mask per component, of sizes {self.nvec}, found shape {values.shape}")
        return flat

    def refusal(self, values: np.ndarray) -> InputError:
        found = f"{values.size} values {np.array2string(values.ravel(), threshold=12)}" if values.ndim else values
        could_be_a_list = self.discrete and values.ndim == 1 and values.dtype.kind == "i"
        hint = ". If the env lists its legal action numbers, add --mask-indices" if could_be_a_list else ""
        if len(self.nvec) > 1 and list(values.shape[-len(self.nvec) :]) == self.nvec:
            hint = ". For a table of combinations, add --env-wrapper mask_tools:JointActions, or BatchJointActions"
        return InputError(f"expected a mask of {self.size} zeros and ones, 1 for legal, found {found}{hint}")

    def mask_from_indices(self, raw: Any) -> np.ndarray:
        lists = raw if np.iterable(raw) and not self.discrete else [raw]
        listed = [as_array(list(part) if isinstance(part, set) else part) for part in lists]
        parts = [np.isin(np.arange(n) + start, part) for n, start, part in zip(self.nvec, self.start, listed)]
        one_list_each = len(listed) == len(self.nvec) and any(part.ndim for part in listed)
        distinct_and_in_range = [part.sum() for part in parts] == [part.size for part in listed]
        is_a_mask = any(part.dtype == bool for part in listed)  # [True, False] would pass for the actions 1 and 0
        if is_a_mask or not (one_list_each and distinct_and_in_range):
            raise InputError(f"--mask-indices expects distinct actions of {self.space}, found {listed}")
        return np.concatenate(parts)

    def any_legal(self, mask: np.ndarray) -> np.ndarray:
        """For each component, (..., len(nvec))."""
        return np.logical_or.reduceat(mask, self.offsets, -1)

    def checked_mask(self, raw: Any) -> np.ndarray:
        mask = self.mask(raw)
        if not self.any_legal(mask).all():
            raise InputError(EMPTY_MASK)
        return mask
