"""Makes and wraps the env that the flags name."""

import importlib.util
import inspect
import json
import os
import random
import re
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pettingzoo
import torch

from mask_tools.adapters.open_spiel import refuse_shimmy
from mask_tools.errors import DOCTOR, InputError


def find_in_module(path: str) -> Any:
    """What `module:Name` names, or None. The current folder is searched first."""
    module, _, name = path.replace(".py:", ":").rpartition(":")
    if not module:
        return None
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    refuse_hidden(module)
    return getattr(importlib.import_module(module), name, None)


def refuse_hidden(module: str) -> None:
    """A file of the user's own must not lose to an installed package of the same name, such as our `envs`."""
    own = Path(*module.split(".")).absolute().with_suffix(".py")
    top = module.partition(".")[0]
    spec = importlib.util.find_spec(top) if own.is_file() else None
    if spec and spec.origin and Path(spec.origin).resolve().parent not in (Path.cwd().resolve(), Path(top).resolve()):
        raise InputError(
            f"{own} is hidden by {spec.origin}, which has the same name. Rename yours, or if it is in a folder, give "
            "that an __init__.py and run a copy of the script from beside it"
        )


def make_env(env_id: str, kwargs: dict[str, Any], **offered: int) -> Any:
    """Makes the env that an --env-id names, with `kwargs` for its keywords.

    The id is Gymnasium's or PettingZoo's, or `module:name` for a class or a factory. `offered` may hold `num_envs` and
    `seed`, which go to a batched env's factory if its signature names them.
    """
    name = env_id.rpartition(":")[2]
    try:
        factory = find_in_module(env_id)
        if factory:
            keywords = wanted_by(factory, offered) | kwargs
            env = factory(**keywords)
        elif name.startswith("classic/") or name in pettingzoo.aec_registry:
            env = pettingzoo.make("aec", name, **kwargs)
        else:
            env = gym.make(name, **kwargs)
    except InputError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = f"cannot make --env-id {env_id}: {type(error).__name__}: {error} ({frame.filename}:{frame.lineno})"
        package = sys.modules.get(re.split("[.:]", env_id)[0])
        lacking = error.name if isinstance(error, ModuleNotFoundError) else None
        is_not_there = env_id.startswith((f"{lacking}.", f"{lacking}:"))  # unlike a module that the env imports
        if package and (is_not_there or isinstance(error, gym.error.UnregisteredEnv)):
            message += (
                f"\nIt was looked up in {package}, which hides any other module of that name. If that is not the one "
                "you mean, give your folder an __init__.py and run from beside it, or rename one of the two."
            )
        if isinstance(error, TypeError):
            message += "\nGive the env its arguments with --env-kwargs, as a JSON object."
        raise InputError(f"{message}\n{DOCTOR}") from error
    refuse_shimmy(env)
    return env


def wanted_by(factory: Any, offered: dict[str, int]) -> dict[str, int]:
    try:
        named = inspect.signature(factory).parameters
    except ValueError:  # a class written in C
        return {}
    batched = "num_envs" in named or gym.vector.VectorEnv in getattr(factory, "__mro__", ())
    # A single env's optional `seed` keeps its default, since it often picks the map.
    wanted = [name for name, parameter in named.items() if batched or parameter.default is parameter.empty]
    return {name: value for name, value in offered.items() if name in wanted}


def wrap(env: Any, wrapper: str) -> Any:
    path, brace, keywords = wrapper.partition("{")
    try:
        wrapper_class = find_in_module(path)
        if wrapper_class is None:
            raise LookupError("expected module:Name, with a Name that the module has")
        return wrapper_class(env, **json.loads((brace + keywords) or "{}"))
    except Exception as error:
        raise InputError(f"cannot apply --env-wrapper {wrapper}: {error!r}\n{DOCTOR}") from error


def record_videos(env: gym.Env, args: Any) -> gym.Env:
    from gymnasium.utils.save_video import capped_cubic_video_schedule as cubes  # which needs moviepy, an extra

    name = f"{'eval' if args.eval_only else 'train'}-{time.time():.0f}"
    # In training, episode 0 is only the reset that finds the mask or bounds.
    trigger = (lambda episode: episode == 0) if args.eval_only else (lambda episode: episode > 0 and cubes(episode - 1))
    with warnings.catch_warnings(action="ignore"):  # of overwriting, which the name rules out
        return gym.wrappers.RecordVideo(env, f"{args.run_dir}/videos", trigger, name_prefix=name)


def spaces_of(env: Any) -> tuple[gym.Space, gym.Space]:
    """The observation and action spaces of one env or one player, whatever the kind of `env`."""
    if callable(env.action_space):  # as in PettingZoo
        return env.observation_space(env.possible_agents[0]), env.action_space(env.possible_agents[0])
    if hasattr(env, "single_action_space"):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def seed_globals(seed: int) -> None:
    """For envs that draw from the global generators."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)  # the CPU's; `Envs.restart` seeds the GPU's


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """An evaluation or a check reseeds them, which must not disturb training."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    in_use = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []  # any other GPU would be woken
    with torch.random.fork_rng(in_use):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
