"""Builds the env that a run's flags name, and the stepper for its kind."""

import json
from functools import partial
from typing import Any

import gymnasium as gym
import pettingzoo

from mask_tools.errors import InputError
from mask_tools.reading.actions import require_few_enough
from mask_tools.reading.forms import FORMS
from mask_tools.runs.args import RunArgs
from mask_tools.stepping.batched import Batched
from mask_tools.stepping.making import make_env, record_videos, seed_globals, wrap
from mask_tools.stepping.single import Single
from mask_tools.stepping.stepper import Stepper
from mask_tools.stepping.turns import Game, Turns


def build(args: RunArgs, seed: int, records: bool, seed_keyword: bool = False) -> gym.Env | gym.vector.VectorEnv:
    """With `seed_keyword` the factory is given `seed` whatever its signature says, as envpool's needs."""
    seed_globals(seed)
    kwargs: dict[str, Any] = json.loads(args.env_kwargs)
    records = records and args.capture_video
    if records:
        kwargs["render_mode"] = "rgb_array"
    if seed_keyword:
        kwargs["seed"] = seed
    env = make_env(args.env_id, kwargs, num_envs=args.num_envs, seed=seed)
    for wrapper in args.env_wrapper:
        env = wrap(env, wrapper)
    if isinstance(env, gym.vector.VectorEnv):
        if not FORMS[args.form].takes_batched:
            raise InputError(f"{env} is a batched env, which only the scripts for flat masks take")
        require_few_enough(env.single_action_space)
        return env
    if isinstance(env, pettingzoo.AECEnv) and args.takes_games:
        env = Turns(env)
    if isinstance(env, pettingzoo.ParallelEnv):
        raise InputError(f"{env} has PettingZoo's Parallel API: it needs an adapter, such as mask_tools:Team")
    if not isinstance(env, gym.Env):
        raise InputError(
            f"{env} is no Gymnasium env. For a PettingZoo AEC env use dqn_mask.py or extras/ppo_selfplay_mask.py. "
            "Other interfaces need an adapter, such as mask_tools:Team"
        )
    require_few_enough(env.action_space)
    return record_videos(env, args) if records else env


def make_stepper(args: RunArgs, seed: int, records: bool) -> Stepper:
    env: Any = build(args, seed, records)
    kind = Batched if isinstance(env, gym.vector.VectorEnv) else Game if isinstance(env.unwrapped, Turns) else Single
    return kind(env, partial(build, args), args)
