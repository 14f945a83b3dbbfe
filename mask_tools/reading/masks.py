"""Finds an env's mask, and reads it at each step."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import gymnasium as gym
import numpy as np

from mask_tools.errors import InputError
from mask_tools.reading.actions import Actions
from mask_tools.reading.arrays import as_array
from mask_tools.reading.places import MASK_KEYS, look_up

MASK_METHODS = ("action_masks", "valid_action_mask")
MICRORTS_METHODS = ("get_unit_location_mask", "get_unit_action_mask")


def declared_source(env: Any) -> str | None:
    """An adapter names the place of its mask in `mask_source`, since the raw one may still be found under it.

    Only the outermost layer is asked: a wrapper of the user's around it may have added a stricter mask.
    """
    while type(env).__module__.startswith("gymnasium.wrappers"):
        env = env.env
    source = getattr(env, "mask_source", None)
    return source if isinstance(source, str) and ":" in source else None


def usual_places(env: Any) -> list[str]:
    declared = declared_source(env)
    if declared:
        return [declared]
    layer = env  # of two methods, the one on the outermost wrapper counts
    while isinstance(layer, gym.Wrapper) and not any(hasattr(layer, name) for name in MASK_METHODS):
        layer = layer.env
    methods = [name for name in MASK_METHODS if hasattr(layer, name)] or MASK_METHODS
    places = [f"method:{name}" for name in methods]
    places += [f"{kind}:{key}" for kind in ("obs", "info") for key in MASK_KEYS]
    return [*places, "attr:action_mask"]


def find_mask(env: Any, obs: Any, info: dict[str, Any], parse: Callable[[Any], np.ndarray], wanted: str) -> str:
    """The source that holds the mask after a reset."""
    if wanted == "none":
        return wanted
    places = usual_places(env) if wanted == "auto" else [wanted]
    found: dict[str, np.ndarray] = {}
    in_workers = isinstance(getattr(env, "unwrapped", None), gym.vector.AsyncVectorEnv)
    for place in places:
        # Workers cannot tell an attribute from a method, such as Taxi's action_mask(state), so that is a last resort.
        raw = None if in_workers and found and place.startswith("attr:") else look_up(place, env, obs, info)
        if raw is not None:
            found[place] = parse(raw)
    if not found:
        raise InputError(
            f"no action mask in {', '.join(places)}. reset() must give a mask too, not only step(), and its info is "
            f"{info!r:.200}. Name the mask's place with --mask-source method:NAME, obs:KEY, info:KEY or attr:NAME, "
            "or train unmasked with --mask-source none"
        )
    if len({mask.tobytes() for mask in found.values()}) > 1:
        raise InputError(f"the masks in {' and '.join(found)} disagree: choose one with --mask-source")
    return next(iter(found))


def read_mask(source: str, env: Any, obs: Any, info: dict[str, Any], actions: Actions, which: Any = None) -> np.ndarray:
    if source == "none":
        actions.require_same_size(env.action_space if which is None else env.single_action_space)
        return np.ones(actions.size, bool)
    raw = look_up(source, env, obs, info)
    if raw is None:
        raise InputError(f"the mask is missing from {source}, where it was after the first reset")
    try:
        return actions.mask(raw, which)
    except InputError:
        # If the space has changed too, that is the cause.
        actions.require_same_size(env.action_space if which is None else env.single_action_space)
        raise


def conditional_method(env: gym.Env, wanted: str) -> tuple[str, Callable[[np.ndarray], Any]]:
    """The name of what gives the env's conditional masks, and a function from a prefix to its answer."""
    source = "method:conditional_action_mask" if wanted == "auto" else wanted
    kind, _, name = source.partition(":")
    if kind == "method" and env.has_wrapper_attr(name):
        return source, env.get_wrapper_attr(name)
    if wanted == "auto" and all(env.has_wrapper_attr(name) for name in MICRORTS_METHODS):
        units, orders = [env.get_wrapper_attr(name) for name in MICRORTS_METHODS]
        source = f"method:{' and '.join(MICRORTS_METHODS)}"
        return source, lambda prefix: orders(unit=int(prefix[0]), player=1) if len(prefix) else units(player=1)
    raise InputError(
        f"no conditional mask in {source} or {' with '.join(MICRORTS_METHODS)}. Name the method with "
        "--mask-source method:NAME, or use the env's flat mask with --masking partial"
    )


def conditional_mask(method: Callable[[np.ndarray], Any], indices: np.ndarray, actions: Actions) -> np.ndarray:
    """The env's answer to a prefix, checked, as a new flat bool array."""
    prefix = indices + actions.start[: len(indices)]
    raw = method(prefix)
    values = np.hstack(raw) if isinstance(raw, list | tuple) and raw and np.ndim(raw[0]) else as_array(raw)
    mask = values.astype(bool)
    ends = list(accumulate(actions.nvec[len(prefix) :]))  # where an answer may end
    if mask.ndim != 1 or len(mask) not in ends or np.count_nonzero(mask != values):
        raise InputError(
            f"the mask for prefix {prefix.tolist()} must be zeros and ones that end on a component boundary, so of "
            f"a length in {ends}; found {values.size} values {np.array2string(values, threshold=12)}"
        )
    starts = [0, *ends[: ends.index(len(mask))]]
    any_legal = np.logical_or.reduceat(mask, starts)
    if not any_legal[0]:
        raise InputError(f"the mask for prefix {prefix.tolist()} is empty: mask the choice that led to this dead end")
    mask[starts] |= ~any_legal  # a later empty component is a parameter that does not apply: force its first value
    return mask
