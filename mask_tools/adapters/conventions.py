"""Converts a mask in any convention to flat bools, for an action space that may be nested."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces


class MaskError(ValueError):
    """The mask is missing, or is not of the form that was named."""


def choices(space: Any) -> list[range]:
    """The values that each component of the action can take."""
    if isinstance(space, spaces.Discrete):
        return [range(space.start, space.start + space.n)]
    if isinstance(space, spaces.Tuple | spaces.Dict):
        parts = space.values() if isinstance(space, spaces.Dict) else space
        return [values for part in parts for values in choices(part)]
    if isinstance(space, spaces.MultiBinary):
        return [range(2)] * spaces.flatdim(space)
    if isinstance(space, spaces.MultiDiscrete):
        return [range(start, start + size) for start, size in zip(space.start.flat, space.nvec.flat)]
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.integer):
        return [range(int(low), int(high) + 1) for low, high in zip(space.low.flat, space.high.flat)]
    raise TypeError(f"a mask needs Discrete, MultiDiscrete, MultiBinary or a Box of integers, not {space}")


def component_sizes(space: Any) -> tuple[int, ...]:
    return tuple(len(values) for values in choices(space))


def unflatten(space: Any, values: Iterator[int]) -> Any:
    """The action of `space` that takes one value for each of its components."""
    if isinstance(space, spaces.Tuple):
        return tuple(unflatten(part, values) for part in space)
    if isinstance(space, spaces.Dict):
        return {key: unflatten(part, values) for key, part in space.items()}
    if isinstance(space, spaces.Discrete):
        return int(next(values))
    return np.fromiter(values, space.dtype, count=math.prod(space.shape)).reshape(space.shape)


def action_at(indices: Iterable[Any], space: Any) -> Any:
    """The same from indices, which count from 0 whatever a component's first value."""
    return unflatten(space, (values[i] for values, i in zip(choices(space), indices)))


def as_numbers(raw: Any) -> np.ndarray:
    """Numbers from an array, a tensor or any collection. Lists of unequal lengths are joined."""
    if hasattr(raw, "cpu"):
        raw = raw.cpu()
    elif not hasattr(raw, "shape") and isinstance(raw, Iterable) and not isinstance(raw, str | Mapping):
        raw = [part if np.isscalar(part) else as_numbers(part) for part in raw]
        if len({np.shape(part) for part in raw}) > 1:
            raw = np.concatenate(raw, axis=None)
    values = np.asarray(raw)
    if values.dtype.kind not in "biuf":
        raise MaskError(f"expected numbers, found {raw!r:.100}")
    return values


def from_list(raw: Any, components: list[range]) -> np.ndarray:
    """A table with an axis for each component, true at the listed combinations."""
    listed = as_numbers(raw)
    table = np.zeros([len(values) for values in components], bool)
    if listed.size:
        right_shape = listed.ndim == 1 if table.ndim == 1 else listed.shape[1:] == (table.ndim,)
        whole_numbers = listed.dtype != bool and np.isfinite(listed).all() and not (listed % 1).any()
        if not (right_shape and whole_numbers):
            raise MaskError(f"expected a list of actions, found {raw!r:.100}")
        indices = listed.astype(int).reshape(-1, table.ndim) - [values.start for values in components]
        if (indices < 0).any() or (indices >= table.shape).any():
            raise MaskError(f"the list has actions outside {components}: {raw!r:.100}")
        table[tuple(indices.T)] = True
        if table.sum() < len(indices):  # as a mask of zeros and ones would
            raise MaskError(f"the list names an action twice: {raw!r:.100}")
    return table


def from_flags(raw: Any, additive: bool) -> np.ndarray:
    values = as_numbers(raw)
    legal = values == (0 if additive else 1)
    illegal = values <= -1e4 if additive else values == 0
    if not (legal | illegal).all():
        raise MaskError(f"expected {'0 and -inf' if additive else 'zeros and ones'}, found {raw!r:.100}")
    return legal


def from_padded(raw: Any, sizes: list[int]) -> np.ndarray:
    rows = from_flags(raw, additive=False)
    if rows.ndim != 2 or len(rows) != len(sizes) or rows.shape[1] < max(sizes):
        raise MaskError(f"expected a padded row for each component of sizes {sizes}, found the shape {rows.shape}")
    inside = np.arange(rows.shape[1]) < np.array(sizes)[:, None]
    if len(np.unique(rows[~inside])) > 1:
        raise MaskError(f"the padding of rows for components of sizes {sizes} holds both zeros and ones: {raw!r:.100}")
    return rows[inside]


def row_ends(raw: Any) -> np.ndarray:
    """Where the rows of a mask end, once it is flat. A row that ends inside a component betrays another layout."""
    values = as_numbers(raw).squeeze()
    if values.ndim > 1:
        return np.arange(values.shape[-1], values.size, values.shape[-1])
    if isinstance(raw, list | tuple) and len(raw) < values.size:
        return np.cumsum([as_numbers(part).size for part in raw])
    return np.array([values.size])


def convert(raw: Any, space: Any, form: str = "mask", invert: bool = False) -> np.ndarray:
    """The components' masks side by side, (sum of their sizes,), or a table if the form gives one."""
    components = choices(space)
    sizes = [len(values) for values in components]
    if raw is None:  # a part that is always free, as in Gymnasium's `sample`
        return np.ones(sum(sizes), bool)
    if form == "combinations":
        return from_list(raw, components) ^ invert
    if form == "table":
        return from_flags(raw, additive=False) ^ invert
    if form == "padded":
        return from_padded(raw, sizes) ^ invert
    if isinstance(space, spaces.Dict) and isinstance(raw, Mapping):
        if set(raw) != set(space.keys()):
            raise MaskError(f"the mask has the keys {list(raw)}, and the action {list(space.keys())}")
        return np.concatenate([convert(raw[key], part, form, invert) for key, part in space.items()])
    if isinstance(space, spaces.Tuple) and isinstance(raw, list | tuple) and len(raw) == len(space) != sum(sizes):
        return np.concatenate([convert(part_raw, part, form, invert) for part_raw, part in zip(raw, space)])

    if form != "indices":
        mask = from_flags(raw, form == "additive")
    elif isinstance(space, spaces.Discrete):
        mask = from_list(raw, components)
    elif isinstance(space, spaces.MultiBinary):
        mask = from_list(raw, [range(len(components))])
    elif isinstance(raw, list | tuple | np.ndarray) and len(raw) == len(components):
        mask = np.concatenate([from_list(listed, [values]) for listed, values in zip(raw, components)])
    else:
        raise MaskError(f"expected a list of actions for each of {len(components)} components, found {raw!r:.100}")
    mask = mask ^ invert
    if isinstance(space, spaces.MultiBinary) and mask.size == len(sizes):  # whether each switch may be on
        return np.stack([np.ones(mask.size, bool), mask.ravel()], axis=1).ravel()
    if mask.size != sum(sizes) or mask.ndim == 0:
        raise MaskError(f"expected {sum(sizes)} entries for {space}, found the shape {mask.shape}")
    if len(sizes) > 1 and form != "indices" and not np.isin(row_ends(raw), np.cumsum(sizes)).all():
        raise MaskError(f"the mask's rows do not end where components of sizes {sizes} do")
    return mask.ravel()


def with_empty_filled(mask: np.ndarray, space: Any) -> np.ndarray:
    """Allows the first value of each component that has no legal one."""
    starts = np.cumsum([0, *component_sizes(space)[:-1]])
    mask[starts] |= ~np.logical_or.reduceat(mask, starts)
    return mask
