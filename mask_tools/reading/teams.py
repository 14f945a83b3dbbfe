"""Reads a team's observation and masks: a row for each agent, or a board with an agent for each cell."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from mask_tools.errors import InputError
from mask_tools.reading.actions import Actions
from mask_tools.reading.arrays import as_array
from mask_tools.reading.observations import Entry, Joined, find_entries, is_array

FORMS = (
    "a team's observation is a Box of (agents, features) or a board of (height, width, channels), alone or in a Dict "
    'beside a "state". --env-wrapper mask_tools:Team brings other interfaces to this form'
)


class TeamObservations:
    """Turns a raw observation into one flat array, which `space.split` parts into the "units" and the "state"."""

    def __init__(self, space: Any, source: str) -> None:
        parts = find_entries(space, source)
        state = parts.pop("state", None)
        arrays = [*parts.values(), *([state] if state else [])]
        if len(parts) != 1 or not all(map(is_array, arrays)) or len(arrays[0].shape) not in (2, 3):
            raise InputError(f"{FORMS}. Found {space}")
        [(name, units)] = parts.items()
        self.units = Entry(name, units)
        self.entries = [self.units]  # what a trained policy takes
        self.state = Entry("state", state) if state else None
        # In place of a state. It has that dtype, or else the units', so that a board of bytes stays one.
        self.blank = np.zeros(math.prod(state.shape), state.dtype) if state else np.zeros(1, units.dtype)
        self.space = Joined({"units": units, "state": spaces.Box(-np.inf, np.inf, self.blank.shape)})
        self.num_units = math.prod(units.shape[:-1])

    def convert(self, obs: Any) -> np.ndarray:
        state = self.state.read(obs, None) if self.state else self.blank
        return np.concatenate([self.units.read(obs, None).ravel(), state.ravel()])

    def __call__(self, obs: Any) -> np.ndarray:
        """For a loaded policy, which needs no state."""
        units = self.units.read(obs, None)
        if not np.isfinite(units).all():
            raise InputError("the observation holds NaN or infinity")
        return np.concatenate([units.ravel(), self.blank])


class TeamActions:
    """Sees a MultiDiscrete space as the same components, of sizes `nvec`, for each agent in turn."""

    def __init__(self, space: Any, num_units: int) -> None:
        if not isinstance(space, spaces.MultiDiscrete) or space.nvec.size % num_units:
            raise InputError(
                f"the observation shows {num_units} agents or cells, so the action must be a MultiDiscrete with the "
                f"same components for each, not {space}. A board has its channels last"
            )
        sizes = space.nvec.reshape(num_units, -1)
        if (sizes != sizes[0]).any():
            raise InputError(f"one actor serves all agents: give each the largest sizes of {space}, and mask the rest")
        self.space = space
        self.unit = Actions(spaces.MultiDiscrete(sizes[0]))
        self.nvec = self.unit.nvec
        self.shape = (num_units, self.unit.size)

    def to_env(self, indices: np.ndarray) -> np.ndarray:
        return (indices.reshape(self.space.shape) + self.space.start).astype(self.space.dtype)

    def mask(self, raw: Any) -> np.ndarray:
        """A new (num_units, sum(nvec)) bool array. It may be given flat, or for a board as (height, width, ...)."""
        values = as_array(raw)
        fits = values.size == math.prod(self.shape) and (values.ndim == 1 or values.shape[-1] == self.unit.size)
        if not fits or values.dtype == object:
            raise InputError(f"expected a mask of shape {self.shape}, a row for each agent, found {values.shape}")
        mask = values.astype(bool)
        if values.dtype != bool and np.count_nonzero(mask != values):
            raise InputError(f"a mask holds only zeros and ones, 1 for legal. Found {np.unique(values)}")
        mask = mask.reshape(self.shape)
        if len(self.nvec) > 1:
            any_legal = self.unit.any_legal(mask)  # (num_units, len(nvec))
            if (any_legal.any(1) & ~any_legal[:, 0]).any():
                raise InputError("an agent's first component has no legal value, though later ones have")
            # A later component that is empty is a parameter that does not apply: force its first value.
            mask[:, self.unit.offsets] |= ~any_legal & any_legal[:, :1]
        return mask

    def require_same_size(self, space: Any) -> None:
        if space is not self.space and space != self.space:
            raise InputError(f"the action space was {self.space} and is now {space}: keep the largest, and mask it")
