"""A mask in any place and convention, as flat bools in `info["action_mask"]`, which every script reads.

    --env-wrapper mask_tools:MaskInInfo
    --env-wrapper 'mask_tools:MaskInInfo{"source": "method:legal_moves", "form": "indices"}'

`source` is method:NAME, attr:NAME, obs:KEY or info:KEY, with dots for a nested key. A mask in the observation is
taken out of it, and under FrameStackObservation the newest frame's counts. `form` is one of:
    mask          1 for legal
    additive      0 for legal, and -inf or a large negative number for illegal
    padded        a row for each component, all as long as the longest
    indices       the legal actions, listed; one list for each component
    table         1 for each legal combination of the components; it stays a table, for JointActions
    combinations  the legal combinations, listed; they become such a table
`invert` is for a source that marks the illegal actions. `fill_empty` allows the first value of a component that has
no legal one, for envs that ignore such a component. GameMaskInInfo does the same for a PettingZoo AEC game.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv
from pettingzoo.utils import BaseWrapper

from mask_tools.adapters.bases import MASK_SOURCE, Info, MaskWrapper, Step
from mask_tools.reading.places import MASK_KEYS, look_up, pick

FORMS = ("mask", "additive", "padded", "indices", "table", "combinations")
USUAL_SOURCES = ["method:action_masks", "method:valid_action_mask", "attr:action_mask"]
USUAL_SOURCES += [f"{kind}:{key}" for kind in ("obs", "info") for key in MASK_KEYS]


class MaskError(ValueError):
    """The mask is missing, or is not of the form that was named."""


def check_options(source: str, form: str, forms: tuple[str, ...]) -> None:
    if source != "auto" and not source.startswith(("method:", "attr:", "obs:", "info:")):
        raise ValueError(f"the mask's source must be method:NAME, attr:NAME, obs:KEY or info:KEY, not {source!r}")
    if form not in forms:
        raise ValueError(f"the mask's form must be one of {forms}, not {form!r}")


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
    raise TypeError(f"a mask needs Discrete, MultiDiscrete or MultiBinary actions, not {space}")


def as_array(raw: Any) -> np.ndarray:
    """Numbers from an array, a tensor or any collection. Lists of unequal lengths are joined."""
    if hasattr(raw, "cpu"):
        raw = raw.cpu()
    elif not hasattr(raw, "shape") and isinstance(raw, Iterable) and not isinstance(raw, str | Mapping):
        raw = [part if np.isscalar(part) else as_array(part) for part in raw]
        if len({np.shape(part) for part in raw}) > 1:
            raw = np.concatenate(raw, axis=None)
    values = np.asarray(raw)
    if values.dtype.kind not in "biuf":
        raise MaskError(f"expected numbers, found {raw!r:.100}")
    return values


def from_list(raw: Any, components: list[range]) -> np.ndarray:
    """A table with an axis for each component, true at the listed combinations."""
    listed = as_array(raw)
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
    values = as_array(raw)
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
    values = as_array(raw).squeeze()
    if values.ndim > 1:
        return np.arange(values.shape[-1], values.size, values.shape[-1])
    if isinstance(raw, list | tuple) and len(raw) < values.size:
        return np.cumsum([as_array(part).size for part in raw])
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


def newest_frame(raw: Any) -> Any:
    if isinstance(raw, Mapping):
        return {key: newest_frame(part) for key, part in raw.items()}
    return tuple(newest_frame(part) for part in raw) if isinstance(raw, tuple) else raw[-1]


def is_stacked(env: Any) -> bool:
    while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.FrameStackObservation):
        env = env.env
    return isinstance(env, gym.Wrapper)


def without(whole: Any, path: list[str]) -> Any:
    """An observation or its space, less the entry at `path`. If one entry is left, that entry itself."""
    by_key = isinstance(whole, Mapping)
    parts = dict(whole.items()) if by_key else {str(i): part for i, part in enumerate(whole)}
    removed = parts.pop(path[0], None)
    rest = without(removed, path[1:]) if path[1:] and removed is not None else None
    if rest is not None:
        parts[path[0]] = rest
    if len(parts) <= 1:
        return next(iter(parts.values()), None)
    if isinstance(whole, spaces.Space):
        return spaces.Dict(parts) if by_key else spaces.Tuple(parts.values())
    return parts if by_key else tuple(parts.values())


class MaskReader:
    """Finds and converts the mask, for these two wrappers and for the players of a match."""

    def __init__(self, source: str = "auto", form: str = "mask", invert: bool = False, fill_empty: bool = False):
        check_options(source, form, FORMS)
        if fill_empty and form in ("table", "combinations"):
            raise ValueError(f"fill_empty is for masks by component, not for the form {form!r}")
        self.sources = USUAL_SOURCES if source == "auto" else [source]
        self.form = form
        self.invert = invert
        self.fill_empty = fill_empty

    def hide(self, space: spaces.Space) -> spaces.Space:
        """The observation space less the mask, whose place `self.path` then holds."""
        paths = [source.removeprefix("obs:").split(".") for source in self.sources if source.startswith("obs:")]
        parts = getattr(space, "spaces", None)
        self.path = next((path for path in paths if pick(parts, path[0]) is not None), [])
        rest = self.strip(space)
        if rest is None:
            raise ValueError(f"the observation holds nothing but the mask: {space}")
        return rest

    def strip(self, obs: Any) -> Any:
        return without(obs, self.path) if self.path else obs

    def read(self, env: Any, space: Any, obs: Any, info: Info, agent: Any = None, cut: bool = False) -> np.ndarray:
        """`cut` is for a player's last turn at a time limit: many games have a mask only for the one who is to move."""
        masks = {}
        for source in self.sources:
            raw = look_up(source, env, obs, info, agent)
            if raw is not None:
                raw = newest_frame(raw) if source.startswith("obs:") and is_stacked(env) else raw
                masks[source] = convert(raw, space, self.form, self.invert)
        if not masks and cut:
            return ~convert(None, space)
        if not masks:
            raise MaskError(f"no mask in {', '.join(self.sources)}: name a source that reset() fills too")
        mask, *others = masks.values()
        if any(not np.array_equal(mask, other) for other in others):
            raise MaskError(f"the masks in {' and '.join(masks)} disagree: name one as the source")
        if self.fill_empty:
            starts = np.cumsum([0, *(len(values) for values in choices(space))])[:-1]
            mask[starts] |= ~np.logical_or.reduceat(mask, starts)
        self.sources = list(masks)  # a look-up that fails is slow under PettingZoo's wrappers
        return mask


class MaskInInfo(MaskWrapper):
    def __init__(self, env: gym.Env, **options: Any) -> None:
        if not isinstance(env, gym.Env) or isinstance(env, gym.vector.VectorEnv):
            raise TypeError(f"MaskInInfo needs one Gymnasium env, not {env}. For an AEC game use GameMaskInInfo")
        super().__init__(env)
        self.reader = MaskReader(**options)
        self.observation_space = self.reader.hide(env.observation_space)

    def read_mask(self, obs: Any, info: Info) -> np.ndarray:
        return self.reader.read(self.env, self.action_space, obs, info)

    def observation(self, obs: Any) -> Any:
        return self.reader.strip(obs)


class GameMaskInInfo(BaseWrapper):
    """The mask is in the info that `last()` gives."""

    mask_source = MASK_SOURCE

    def __init__(self, env: AECEnv, **options: Any) -> None:
        if not isinstance(env, AECEnv):
            raise TypeError(f"GameMaskInInfo needs a PettingZoo AEC env, not {env}. For Gymnasium use MaskInInfo")
        super().__init__(env)
        self.reader = MaskReader(**options)
        self.seen = {agent: self.reader.hide(env.observation_space(agent)) for agent in env.possible_agents}

    def observation_space(self, agent: Any) -> spaces.Space:
        return self.seen[agent]

    def observe(self, agent: Any) -> Any:
        return self.reader.strip(self.env.observe(agent))

    def action_masks(self) -> np.ndarray:
        """Hides the game's own method, which scripts would find too, and which may be in another convention."""
        return self.last()[-1]["action_mask"]

    def last(self, observe: bool = True) -> Step:
        obs, reward, terminated, truncated, info = self.env.last()
        space = self.action_space(self.agent_selection)
        if terminated:
            mask = convert(None, space)
        else:
            mask = self.reader.read(self.env, space, obs, info, self.agent_selection, truncated)
        return self.reader.strip(obs) if observe else None, reward, terminated, truncated, info | {"action_mask": mask}
