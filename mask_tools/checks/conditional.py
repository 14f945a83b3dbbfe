"""Finds a conditional mask: a method that takes the sub-actions chosen so far, and answers for the next."""

import inspect
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from mask_tools.checks.mask_names import LEGAL, MASK
from mask_tools.checks.places import State, is_private, name_words, sources
from mask_tools.checks.plan import Plan, Refusal, adapter, describe
from mask_tools.checks.random_play import Record
from mask_tools.reading.actions import Actions
from mask_tools.reading.masks import conditional_mask, conditional_method
from mask_tools.reading.places import attribute

MICRORTS = "method:get_unit_location_mask"  # beside `get_unit_action_mask`
PREFIX_WORDS = {"prefix", "chosen", "partial", "previous", "prev", "far", "earlier", "selected"}


def only_argument(state: State, source: str) -> str:
    """The name of a method's one required parameter, or ""."""
    with suppress(TypeError, ValueError):  # it is no method, a compiled one, or has more parameters or fewer
        parameters = inspect.signature(attribute(state.env, source.removeprefix("method:"))).parameters.values()
        kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        [name] = [each.name for each in parameters if each.default is each.empty and each.kind in kinds]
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


def with_flat_actions(plan: Plan, state: State, method: str) -> Plan:
    if not state.single:
        raise Refusal(
            f"{method} is a conditional mask, which only ppo_full_mask.py reads, on one Gymnasium env. If a flat mask "
            "is enough, name it with --mask-source"
        )
    return plan.wrapped(adapter("FlatActions")) if isinstance(state.action_space, spaces.Tuple | spaces.Dict) else plan


def draw_conditional(source: str, state: State, record: Record) -> Any:
    actions = Actions(state.action_space)
    _, method = conditional_method(state.env, "auto" if source == MICRORTS else source)
    prefix: list[int] = []
    while len(prefix) < len(actions.nvec):
        try:
            mask = conditional_mask(method, np.array(prefix, np.int64), actions)
        except Exception as error:
            raise Refusal(f"{source} failed for the prefix {prefix}: {describe(error)}") from error
        record.shares.append(mask.mean())
        parts = np.split(mask, np.cumsum(actions.nvec[len(prefix) :]))  # an answer may cover several components
        prefix += [int(record.rng.choice(np.flatnonzero(part))) for part in parts if part.size]
    return actions.to_env(np.array(prefix))
