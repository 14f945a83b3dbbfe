"""Reads an env's own report that the last action was illegal."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mask_tools.reading.arrays import as_array

COMPLAINT_KEYS = ("illegal_action", "invalid_action", "illegal_move", "invalid_move", "illegal", "invalid")


def complaints(info: Mapping[str, Any]) -> list[str]:
    """The keys of a step's `info` that report an illegal action."""
    return [key for key in COMPLAINT_KEYS if key in info and holds_anything(info[key])]


def holds_anything(value: Any) -> bool:
    """True, 1 or a reason in words, alone or among one value for each component or env."""
    if isinstance(value, Mapping):  # Gymnasium's vector envs mark under `_key` which envs gave `key`
        return any(holds_anything(part) for key, part in value.items() if not str(key).startswith("_"))
    array = as_array(value)
    if array.dtype == object and array.ndim > 0:
        return any(holds_anything(part) for part in array.flat)
    return bool(np.count_nonzero(array))
