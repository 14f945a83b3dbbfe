"""Plain arrays and numbers from what an env gives."""

from typing import Any

import numpy as np
from torch import Tensor

from mask_tools.errors import InputError


def as_array(raw: Any, which: np.ndarray | None = None) -> np.ndarray:
    """For a batched env, `which` is a (num_envs,) bool array that says whose parts of `raw` are wanted."""
    try:
        array = raw.numpy(force=True) if isinstance(raw, Tensor) else np.asarray(raw)
    except ValueError:  # parts of different sizes
        array = np.array(raw, object)
    if which is not None and array.shape[:1] != which.shape:
        raise InputError(f"expected a value for each of {len(which)} envs, found the shape {array.shape}")
    return array if which is None else array[which]


def part_of(batch: Any, index: int) -> Any:
    """One env's part of a batched observation or info."""
    if isinstance(batch, dict):
        return {key: part_of(value, index) for key, value in batch.items()}
    if isinstance(batch, list | tuple):  # making an array of it for each env would take quadratic time
        return batch[index]
    return as_array(batch)[index] if as_array(batch).ndim else batch


def as_scalar(raw: Any) -> Any:
    """The number in an array or tensor that holds just one. Anything else stays as it is."""
    return as_array(raw).flat[0] if isinstance(raw, np.ndarray | Tensor) and as_array(raw).size == 1 else raw


def as_reward(raw: Any) -> float:
    try:
        return float(raw.item() if isinstance(raw, np.ndarray) else raw)
    except (TypeError, ValueError):
        raise InputError(f"the reward is {raw}, not a finite number") from None
