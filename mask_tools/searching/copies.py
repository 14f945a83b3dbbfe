"""Copies an env in the middle of an episode, without its random generators."""

import copyreg
import io
import pickle
import random
from types import FunctionType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from pettingzoo import AECEnv

from mask_tools.errors import InputError

# With the env's own generator a search would foresee its draws. All copies draw from these in its place.
SPARE_GENERATORS = {
    np.random.Generator: np.random.default_rng(0),
    np.random.RandomState: np.random.RandomState(0),
    random.Random: random.Random(0),
}
CONSTANTS = (type, FunctionType, ModuleType, gym.Space, EnvSpec)  # which a copy shares with the env


def copy_of(env: Any) -> Any:
    """By the env's `clone()`, even beneath wrappers, and else attribute by attribute."""
    if hasattr(type(env), "clone"):  # the class is asked, since a wrapper would pass on the inner env's
        twin = env.clone()
        for name, value in vars(twin).items():
            if type(value) in SPARE_GENERATORS:
                setattr(twin, name, SPARE_GENERATORS[type(value)])
        return twin
    stream = io.BytesIO()
    writer = Writer(stream, pickle.HIGHEST_PROTOCOL)
    writer.shared = []
    try:
        writer.dump(env)
    except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
        raise InputError(f"a search must copy {env}, and cannot: {error}. Give the env a clone() method") from error
    reader = Reader(io.BytesIO(stream.getvalue()))
    reader.shared = writer.shared
    return reader.load()


def generators_in(value: Any, depth: int = 6) -> list[Any]:
    """The random generators among its attributes and items, theirs, and so on."""
    if type(value) in SPARE_GENERATORS:
        return [value]
    if depth == 0 or isinstance(value, CONSTANTS):
        return []
    parts = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    parts = parts.values() if isinstance(parts, dict) else parts
    return [generator for part in parts for generator in generators_in(part, depth - 1)]


def shared(index: int) -> Any:
    """Stands in the stream for an object that is not copied. `Reader` looks that up."""


def set_attributes(env: Any, attributes: dict[str, Any]) -> None:
    vars(env).update(attributes)
    if attributes.get("render_mode") == "human":  # or each imagined move would be drawn on the screen
        env.render_mode = None


class Writer(pickle.Pickler):
    """Pickle is many times quicker than `deepcopy`. The bytes never leave this process."""

    shared: list[Any]

    def reducer_override(self, value: Any) -> Any:
        if value is shared or value is copyreg.__newobj__:  # type: ignore[attr-defined]
            return NotImplemented
        if isinstance(value, gym.Env | AECEnv):
            if not hasattr(type(value), "clone"):  # its own way, as in EzPickle, may build a new env at its start
                return copyreg.__newobj__, (type(value),), vars(value), None, None, set_attributes  # type: ignore[attr-defined]
            value = copy_of(value)
        elif type(value) in SPARE_GENERATORS:
            value = SPARE_GENERATORS[type(value)]
        elif not (isinstance(value, CONSTANTS) or type(value).__module__.startswith("pygame")):
            return NotImplemented
        self.shared.append(value)
        return shared, (len(self.shared) - 1,)


class Reader(pickle.Unpickler):
    shared: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.shared.__getitem__ if found is shared else found
