"""Finds a conditional mask: a method that takes the sub-actions chosen so far, and answers for the next."""

import inspect
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from mask_tools.adapters.flat_actions import unflatten
from mask_tools.adapters.mask_in_info import choices, from_flags
from mask_tools.checks.mask_names import LEGAL, MASK
from mask_tools.checks.places import State, is_private, name_words, sources
from mask_tools.checks.plan import Refusal, describe
from mask_tools.checks.random_play import Record
from mask_tools.reading.places import attribute

MICRORTS = "method:get_unit_location_mask"  # beside `get_unit_action_mask`
PREFIX_WORDS = {"prefix", "chosen", "partial", "previous", "prev", "far", "earlier", "selected"}


def only_argument(state: State, source: str) -> str:
    """The name of a method's one required parameter, or ""."""
    with suppress(TypeError, ValueError):  # it is no method, a compiled one, or has more parameters or fewer
        parameters = inspect.signature(attribute(state.env, source.removeprefix("method:"))).parameters.values()
        [name] = [
            p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        return "" if state.agent is not None and name in ("agent", "agent_id") else name
    return ""


def find_conditional(state: State, wanted: str) -> str | None:
    if wanted != "auto":
        return wanted if only_argument(state, wanted) else None
    if isinstance(state.action_space, spaces.Discrete):  # one choice has nothing to depend on
        return None
    methods = [source for source in sources(state) if source.startswith("method:") and not is_private(source)]
    found = [source for source in ("method:conditional_action_mask", MICRORTS) if source in methods]
    for source in methods:
        words = set(name_words(source))
        is_getter = words & (MASK | LEGAL) and not words & {"set", "update", "apply"}
        if is_getter and PREFIX_WORDS & set(name_words(only_argument(state, source))):
            found.append(source)
    return found[0] if found else None


def draw_conditional(source: str, state: State, record: Record) -> Any:
    components = choices(state.action_space)
    method = attribute(state.env, source.removeprefix("method:"))
    prefix: list[int] = []
    while len(prefix) < len(components):
        try:
            if source == MICRORTS and prefix:
                raw = attribute(state.env, "get_unit_action_mask")(unit=prefix[0], player=1)
            else:
                raw = method(player=1) if source == MICRORTS else method(np.array(prefix, np.int64))
            mask = from_flags(raw, additive=False).ravel()
        except Exception as error:
            raise Refusal(f"{source} failed for the prefix {prefix}: {describe(error)}") from error
        ends = np.cumsum([len(values) for values in components[len(prefix) :]]).tolist()
        if mask.size not in ends:
            raise Refusal(f"{source} gave {mask.size} entries for the prefix {prefix}, not one of {ends}")
        parts = np.split(mask, ends[: ends.index(mask.size)])
        if not parts[0].any():
            raise Refusal(f"{source} is empty for the prefix {prefix}: mask the choice that led there")
        record.shares.append(mask.mean())
        for part in parts:  # a later empty component does not apply, and takes its first value
            prefix.append(components[len(prefix)][record.rng.choice(np.flatnonzero(part)) if part.any() else 0])
    return unflatten(state.action_space, iter(prefix))
