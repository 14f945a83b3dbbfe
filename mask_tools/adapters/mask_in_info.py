"""Finds a mask in any place and convention, and puts it in `info`."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv
from pettingzoo.utils import BaseWrapper

from mask_tools.adapters.bases import MASK_SOURCE, Info, MaskWrapper, Step
from mask_tools.adapters.conventions import MaskError, convert, with_empty_filled
from mask_tools.reading.places import MASK_KEYS, look_up, pick

FORMS = ("mask", "additive", "padded", "indices", "table", "combinations")
USUAL_SOURCES = ["method:action_masks", "method:valid_action_mask", "attr:action_mask"]
USUAL_SOURCES += [f"{kind}:{key}" for kind in ("obs", "info") for key in MASK_KEYS]


def check_options(source: str, form: str, forms: tuple[str, ...]) -> None:
    if source != "auto" and not source.startswith(("method:", "attr:", "obs:", "info:")):
        raise ValueError(f"the mask's source must be method:NAME, attr:NAME, obs:KEY or info:KEY, not {source!r}")
    if form not in forms:
        raise ValueError(f"the mask's form must be one of {forms}, not {form!r}")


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
        self.sources = list(masks)  # a look-up that fails is slow under PettingZoo's wrappers
        return with_empty_filled(mask, space) if self.fill_empty else mask


class MaskInInfo(MaskWrapper):
    """Puts a mask of any place and convention in `info["action_mask"]`, as the flat bools that every script reads.

        --env-wrapper 'mask_tools:MaskInInfo{"source": "method:legal_moves", "form": "indices"}'

    `source` is method:NAME, attr:NAME, obs:KEY or info:KEY, with dots for a nested key. By default the usual places
    are tried. A mask in the observation is taken out of it, and under FrameStackObservation the newest frame's counts.
    `invert` is for a source that marks the illegal actions. `fill_empty` allows the first value of a component that
    has no legal one, for envs that ignore such a component. `form` is one of:

    - `mask`, the default: 1 for legal;
    - `additive`: 0 for legal, and -inf or a large negative number for illegal;
    - `padded`: a row for each component, all as long as the longest;
    - `indices`: a list of the legal actions, or one list for each component;
    - `table`: 1 for each legal combination of the components. It stays a table, for `JointActions`;
    - `combinations`: a list of the legal combinations, which becomes such a table.
    """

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
    """`MaskInInfo` for a PettingZoo AEC game, with the same options. The mask is in the info that `last()` gives."""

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
