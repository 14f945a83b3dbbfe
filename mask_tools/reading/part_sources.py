"""Finds and reads the masks and bounds of an action of parts.

A source is a method that answers for one part after another, or "MASK_SOURCE and BOUNDS_SOURCE": one mask for all
the discrete parts, and one pair of bounds for all the Box parts.
"""

import inspect
from contextlib import suppress
from typing import Any

import numpy as np

from mask_tools.errors import InputError
from mask_tools.reading.bounds import find_bounds, look_up_bounds, parse_bounds
from mask_tools.reading.masks import find_mask
from mask_tools.reading.parts import Method, Parts
from mask_tools.reading.places import attribute, look_up

CONDITIONAL = "method:conditional_action_mask"


def method_of(env: Any, source: str) -> Method:
    return attribute(env, source.removeprefix("method:"))


def required_parameters(method: Any) -> list[str]:
    """The names of the positional ones that have no default."""
    with suppress(TypeError, ValueError):  # it is no method, or a compiled one
        parameters = inspect.signature(method).parameters.values()
        return [one.name for one in parameters if one.default is one.empty and one.kind <= one.POSITIONAL_OR_KEYWORD]
    return []


def find_sources(
    parts: Parts, env: Any, obs: Any, info: dict[str, Any], mask: str, bounds: str, finite: bool = True
) -> str:
    """`mask` and `bounds` are the values of the two flags."""
    name = CONDITIONAL if mask == "auto" else mask
    is_conditional = method_of(env, name) is not None if mask == "auto" else required_parameters(method_of(env, name))
    if is_conditional and bounds not in ("auto", "none"):
        raise InputError(f"a conditional mask gives the bounds too, so those in {bounds} would not be read")
    if is_conditional:
        return name
    try:
        mask = find_mask(env, obs, info, parts.parse_mask, mask) if parts.discrete else "none"
        bounds = find_bounds(env, obs, info, bounds, parts.joined_box(), finite) if parts.boxes else "none"
    except InputError as error:
        raise InputError(f"{error}. For parts that depend on earlier ones, give the env a {CONDITIONAL}") from None
    return f"{mask} and {bounds}"


def flat_bounds(parts: Parts, mask: Any, pair: Any, finite: bool = True) -> np.ndarray:
    """(2, size), from the discrete parts' mask, which is None if all is legal, and the Box parts' (low, high)."""
    bounds = parts.unasked()
    if parts.discrete and mask is not None:
        bounds[1, ~parts.is_amount] = parts.parse_mask(mask)
    if parts.boxes:
        bounds[:, parts.is_amount] = parse_bounds(pair, parts.joined_box(), finite)
    return bounds


def first_bounds(parts: Parts, source: str, env: Any, obs: Any, info: dict[str, Any], finite: bool = True) -> Any:
    """(2, size), as far as they are known before any part is chosen."""
    mask_source, _, bounds_source = source.partition(" and ")
    if not bounds_source:
        bounds = parts.unasked()
        parts.ask(method_of(env, source), np.zeros(0), bounds, [])
        return bounds
    mask = None if mask_source == "none" else look_up(mask_source, env, obs, info)
    pair = look_up_bounds(bounds_source, env, obs, info)
    if pair is None or (mask is None and mask_source != "none"):
        raise InputError(f"the mask or the bounds are missing from {source}, where they were after the first reset")
    return flat_bounds(parts, mask, pair, finite)
