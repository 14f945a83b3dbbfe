"""An env's spaces as plain values that a checkpoint can hold, so that a policy loads without its env."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from mask_tools.reading.forms import Form


def plain_array(array: Any) -> Any:
    """One number if all are the same, as for the bounds of an image."""
    values = np.asarray(array)
    if values.size and (values == values.flat[0]).all():
        return values.flat[0].item()
    return torch.from_numpy(values.copy())


def as_plain(space: Any) -> Any:
    """None for a kind of space that is not known here, or one that holds such a kind."""
    if isinstance(space, spaces.Box):
        return ("Box", space.shape, space.dtype.name, plain_array(space.low), plain_array(space.high))
    if isinstance(space, spaces.Discrete):
        return ("Discrete", int(space.n), int(space.start), np.dtype(space.dtype).name)
    if isinstance(space, spaces.MultiDiscrete):
        return ("MultiDiscrete", space.nvec.tolist(), space.start.tolist(), np.dtype(space.dtype).name)
    if isinstance(space, spaces.MultiBinary):
        return ("MultiBinary", np.asarray(space.n).tolist())  # Gymnasium tells 2 from (2,)
    if isinstance(space, spaces.Dict):
        parts = [as_plain(part) for part in space.values()]
        names = [name.item() if isinstance(name, np.generic) else name for name in space]
        return ("Dict", names, parts) if all(parts) and all(type(name) in (str, int) for name in names) else None
    if isinstance(space, spaces.Tuple):
        parts = [as_plain(part) for part in space]
        return ("Tuple", parts) if all(parts) else None
    if isinstance(space, spaces.Sequence):
        item = as_plain(space.feature_space)
        return ("Sequence", item, space.stack) if item else None
    if isinstance(space, spaces.Graph):
        nodes, edges = as_plain(space.node_space), as_plain(space.edge_space)
        return ("Graph", nodes, edges) if nodes and (edges or space.edge_space is None) else None
    return None


def from_plain(plain: Any) -> Any:
    match plain:
        case ("Box", shape, dtype, low, high):
            return spaces.Box(
                np.full(shape, np.asarray(low), dtype), np.full(shape, np.asarray(high), dtype), shape, dtype
            )
        case ("Discrete", n, start, dtype):
            return spaces.Discrete(n, start=start, dtype=dtype)
        case ("MultiDiscrete", nvec, start, dtype):
            return spaces.MultiDiscrete(nvec, dtype, start=start)
        case ("MultiBinary", shape):
            return spaces.MultiBinary(shape)
        case ("Dict", names, parts):
            return spaces.Dict([(name, from_plain(part)) for name, part in zip(names, parts)])
        case ("Tuple", parts):
            return spaces.Tuple(from_plain(part) for part in parts)
        case ("Sequence", item, stack):
            return spaces.Sequence(from_plain(item), stack=stack)
        case ("Graph", nodes, edges):
            return spaces.Graph(from_plain(nodes), from_plain(edges) if edges else None)
    raise ValueError(f"no space is stored as {plain!r}")


def stored_form(form: Form) -> list[Any]:
    return [as_plain(form.observation_space), as_plain(form.action_space)]


def same_spaces(stored: list[Any], form: Form) -> bool:
    """Some networks also run on other sizes than they were trained on. Spaces that are not stored count as equal."""
    own = [form.observation_space, form.action_space]
    return not all(stored) or all(from_plain(plain) == space for plain, space in zip(stored, own))
