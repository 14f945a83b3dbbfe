"""Lists and reads the places of an env: keys at any depth, methods and attributes."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from mask_tools.checks.plan import Refusal, describe
from mask_tools.reading.actions import Actions
from mask_tools.reading.places import look_up

# A method whose name starts with any other verb may change the env, as `apply_mask` or `reset_bounds` would.
GETTERS = {"get", "compute", "calc", "calculate", "list", "find", "current", "cur", "curr"}


class Misfit(Refusal):
    """A place does not hold what was looked for."""


class State(NamedTuple):
    """A moment at which an action is wanted."""

    env: Any
    obs: Any
    info: dict[str, Any]
    live: np.ndarray  # (num_envs,), or (1,) for any but a vector env: whose action counts
    agent: Any = None  # in an AEC game, who moves
    first: bool = False  # of an episode

    @property
    def batched(self) -> bool:
        return isinstance(self.env, VectorEnv)

    @property
    def single(self) -> bool:
        """Whether it is one Gymnasium env."""
        return self.agent is None and not self.batched

    def space(self, name: str) -> Any:
        space = getattr(self.env, f"single_{name}" if self.batched else name)
        return space if self.agent is None else space(self.agent)

    @property
    def action_space(self) -> Any:
        space = self.space("action_space")
        if isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.integer):
            return gym.spaces.MultiDiscrete(np.reshape(Actions(space).nvec, space.shape), start=space.low)
        return space

    def read(self, source: str) -> Any:
        """What a source such as `info:action_mask` holds."""
        try:
            value = look_up(source, self.env, self.obs, self.info, self.agent)
        except Exception as error:
            raise Misfit(f"{source} failed: {describe(error)}") from error
        if value is None:
            raise Misfit(f"{source} holds nothing. reset() and every step() but the last must fill it")
        return value

    def get(self, source: str) -> Any:
        """The same, or None if it cannot be read."""
        with suppress(Misfit):
            return self.read(source)


def layers(env: Any) -> list[Any]:
    """The env and all that it wraps, outermost first."""
    inner = getattr(env, "__dict__", {}).get("env")
    # An env may keep a simulator as `self.env`. Only a wrapper passes on what that has.
    is_wrapper = isinstance(env, gym.Wrapper | VectorWrapper) or hasattr(env, "__getattr__")
    return [env, *layers(inner)] if is_wrapper and inner is not None else [env]


def keys(value: Any, prefix: str) -> Iterator[str]:
    if isinstance(value, tuple) and prefix.startswith("obs:"):
        value = {str(i): part for i, part in enumerate(value)}
    if isinstance(value, Mapping):
        for key, part in value.items():
            if isinstance(key, str) and not key.startswith("_"):  # a vector env's info marks presence with _KEY
                yield prefix + key
                yield from keys(part, f"{prefix}{key}.")


def members(env: Any) -> Iterator[str]:
    """Methods and attributes, found without running any property."""
    for layer in layers(env):
        for name in dir(layer):
            member = inspect.getattr_static(layer, name, None)
            if not name.startswith("__"):
                yield f"method:{name}" if callable(member) or isinstance(member, classmethod) else f"attr:{name}"
        if isinstance(layer, SyncVectorEnv):
            yield from members(layer.envs[0])
        if isinstance(layer, AsyncVectorEnv) and all(layer.call("has_wrapper_attr", "action_masks")):
            yield "method:action_masks"  # its envs are in other processes, so only this is asked


def sources(state: State) -> list[str]:
    """Every place, as --mask-source would name it. The observation comes first, since a mask there must be hidden."""
    methods_first = sorted(dict.fromkeys(members(state.env)), key=lambda source: source.startswith("attr:"))
    return [*keys(state.obs, "obs:"), *keys(state.info, "info:"), *methods_first]


def is_private(source: str) -> bool:
    return ":_" in source


def name_words(source: str) -> list[str]:
    """The words of a place's own name: `method:getLegalMoves` gives ["legal", "moves"]."""
    name = re.split(r"[:.]", source)[-1]
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    while len(words) > 1 and words[0] in GETTERS:
        words = words[1:]
    return words
