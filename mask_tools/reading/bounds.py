"""Finds the bounds of an env's continuous actions, and reads them at each step."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from mask_tools.errors import InputError
from mask_tools.reading.places import attribute, look_up

BOUNDS_SOURCES = [
    "method:action_bounds",
    "method:dynamic_action_space",
    "obs:action_bounds",
    "info:action_bounds",
    "attr:action_lower_bound,action_upper_bound",
]


def is_continuous(space: Any) -> bool:
    return isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)


def action_size(space: Any) -> int:
    if not is_continuous(space):
        script = "extras/ppo_bounded.py" if isinstance(space, spaces.Tuple | spaces.Dict) else "ppo_mask.py"
        raise InputError(f"bounds need a Box of floats as the action space. For {space} use {script}")
    return math.prod(space.shape)


def parse_bounds(raw: Any, space: Any, finite: bool = True) -> np.ndarray:
    """A new array (2, action_size) from (low, high) or a Box. Scalars broadcast, and None is `space`'s own side."""
    bounds = np.empty((2, *space.shape))
    if isinstance(raw, spaces.Box):
        raw = raw.low, raw.high
    try:
        low, high = (raw["low"], raw["high"]) if isinstance(raw, dict) else raw
        if isinstance(low, bool | np.bool_):
            raise TypeError("a mask of two actions")
        bounds[0] = space.low if low is None else low
        bounds[1] = space.high if high is None else high
    except (KeyError, TypeError, ValueError):
        raise InputError(f"expected bounds (low, high) or a Box, of shape {space.shape}, found {raw!r}") from None
    bounds = bounds.reshape(2, -1)
    for i, (low, high) in enumerate(bounds.T.tolist()):
        if not (-math.inf < low <= high < math.inf if finite else low <= high):
            raise InputError(f"action dimension {i} has bounds [{low}, {high}]: they must be finite, low <= high")
    return bounds


def cast_inside(action: np.ndarray, bounds: np.ndarray, dtype: Any) -> np.ndarray:
    """The nearest value of `dtype` inside the bounds, or just the nearest if it has none there."""
    sent = action.astype(dtype)
    if not all(low <= x <= high for x, low, high in zip(sent.tolist(), *bounds.tolist())):
        low, high = bounds  # rounding to float32 can step over a bound, and spend a hair too much
        sent = action.clip(low, high).astype(dtype)
        inward = np.nextafter(sent, np.where(sent < low, np.inf, -np.inf).astype(sent.dtype))
        sent = np.where(((sent < low) | (sent > high)) & (low <= inward) & (inward <= high), inward, sent)
    return sent


def look_up_bounds(source: str, env: gym.Env, obs: Any, info: dict[str, Any]) -> Any:
    """Like `look_up`, and `attr:LOW,HIGH` takes the sides from two attributes, of which one may be missing."""
    if source in ("none", "space"):
        return None, None
    if source.startswith("attr:") and "," in source:
        pair = [look_up(f"attr:{name}", env, obs, info) for name in source.removeprefix("attr:").split(",")]
        return None if all(side is None for side in pair) else pair
    return look_up(source, env, obs, info)


def has_bounds(env: gym.Env, obs: Any, info: dict[str, Any]) -> bool:
    return any(look_up_bounds(place, env, obs, info) is not None for place in BOUNDS_SOURCES)


def find_bounds(env: gym.Env, obs: Any, info: dict[str, Any], wanted: str, box: Any, finite: bool = True) -> str:
    """The source that holds the bounds after a reset."""
    places = BOUNDS_SOURCES if wanted == "auto" else [wanted]
    held = {place: look_up_bounds(place, env, obs, info) for place in places}
    found = {place: parse_bounds(raw, box, finite) for place, raw in held.items() if raw is not None}
    if not found:
        raise InputError(
            f"no action bounds in {', '.join(places)}. reset() must give them too, not only step(). Name their place "
            "with --bounds-source method:NAME, obs:KEY, info:KEY or attr:LOW,HIGH. Use the Box's own with "
            "--bounds-source space, or if it never moves with --bounds-source none"
        )
    first, *others = found.values()
    if not all(np.allclose(first, other, rtol=1e-6, atol=0) for other in others):
        raise InputError(f"the bounds in {' and '.join(found)} disagree: choose one with --bounds-source")
    return next(iter(found))


def refuse_unread_constraints(env: Any) -> None:
    if attribute(env, "action_constraints") is not None:
        raise InputError(
            "the env's action_constraints() would be ignored. Train with extras/ppo_bounded.py --env-wrapper "
            "mask_tools:LinearConstraints, or ignore them on purpose by naming a --bounds-source"
        )
