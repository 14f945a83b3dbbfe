"""The places where an env may keep its legal actions, named as in `info:action_mask`."""

import inspect
from collections.abc import Mapping
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

MASK_KEYS = ("action_mask", "valid_actions")  # looked for in the observation and in info
BOUNDS_KEYS = ("action_bounds",)


def pick(place: Any, name: str) -> Any:
    """The entry `name` of nested dicts and tuples, as in "a.b", or None."""
    if isinstance(place, dict) and name in place:
        return place[name]
    if not isinstance(place, Mapping | tuple | list):
        return None
    for key, value in place.items() if isinstance(place, Mapping) else enumerate(place):
        if name == str(key):
            return value
        if name.startswith(f"{key}."):
            return pick(value, name.removeprefix(f"{key}."))
    return None


def attribute(env: Any, name: str) -> Any:
    """The attribute or method of the outermost wrapper that has it, or None."""
    try:
        # The class is asked, since an adapter that passes attributes on would hand us its inner env's getter.
        return env.get_wrapper_attr(name) if hasattr(type(env), "get_wrapper_attr") else getattr(env, name)
    except AttributeError:
        if isinstance(env, VectorWrapper):  # these pass nothing on
            return attribute(env.env, name)
        return getattr(getattr(env, "unwrapped", None), name, None)  # PettingZoo's wrappers hide private names


def look_up(source: str, env: Any, obs: Any, info: Mapping[str, Any], agent: Any = None) -> Any:
    """What a source (obs:KEY, info:KEY, method:NAME or attr:NAME) holds now, or None.

    `env` is a Gymnasium env, a vector env, a PettingZoo env or any other object. In a game, `agent` is who moves: a
    method with a parameter `agent` or `agent_id` is given it, and of a dict by agent its entry is taken.
    """
    kind, _, name = source.partition(":")
    if kind in ("obs", "info"):
        return pick(obs if kind == "obs" else info, name)
    value = attribute(env, name)
    if value is None:
        return look_up_in_each(source, getattr(env, "unwrapped", None))
    if kind != ("method" if callable(value) else "attr"):
        return None
    if callable(value):
        takes_agent = agent is not None and {"agent", "agent_id"} & set(inspect.signature(value).parameters)
        value = value(agent) if takes_agent else value()
    return value[agent] if agent is not None and isinstance(value, Mapping) and agent in value else value


def look_up_in_each(source: str, vector_env: Any) -> Any:
    """A value for each env inside one of Gymnasium's own vector envs, or None."""
    name = source.partition(":")[2]
    if isinstance(vector_env, SyncVectorEnv):
        values = tuple(look_up(source, env, None, {}) for env in vector_env.envs)
        return None if all(value is None for value in values) else values
    if isinstance(vector_env, AsyncVectorEnv) and all(vector_env.call("has_wrapper_attr", name)):
        return vector_env.call(name)  # which cannot tell an attribute from a method, and serves both
    return None
