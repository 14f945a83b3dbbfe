"""Works out the env's API, and adds the adapter that makes it one of the three that the scripts take."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode, VectorEnv
from pettingzoo import AECEnv, ParallelEnv

from mask_tools.adapters.old_gym import has_info, without_checks
from mask_tools.adapters.vector_envs import is_vec_env
from mask_tools.checks.places import layers
from mask_tools.checks.plan import SELF_PLAY, Plan, Refusal, adapter, describe
from mask_tools.checks.random_play import OldApi, reset
from mask_tools.stepping.batched import UNDECLARED
from mask_tools.stepping.vector_envs import is_envpool


def dict_keys(space: Any) -> set[Any]:
    parts = getattr(space, "spaces", None)
    return set(parts) if isinstance(parts, Mapping) else set()


def goes_by_agent(env: Any, obs: Any) -> bool:
    """Whether the observation is a dict by agent, and not just a Dict observation."""
    if not isinstance(obs, Mapping):
        return False
    space_keys = dict_keys(getattr(env, "observation_space", None))
    if not space_keys & set(obs):
        return True
    for name in ("possible_agents", "agents", "_agent_ids"):
        agents = getattr(env, name, None)
        if isinstance(agents, list | tuple | set) and all(key in agents for key in obs):
            return True
    # With Dict spaces by agent, either not all have an observation, or the keys are named like agents.
    like_agents = set(obs) < space_keys or all(str(key).startswith(("agent", "player")) for key in obs)
    return like_agents and space_keys == dict_keys(env.action_space)


def examine_single(plan: Plan, env: Any) -> tuple[Plan, str]:
    inner = layers(env)[-1]  # wrappers fail on anything but the present API
    try:
        answer = inner.reset()
    except Exception as error:
        raise Refusal(f"the env, {inner!r:.100}, failed in reset(): {describe(error)}") from error
    obs = answer[0] if has_info(answer, getattr(inner, "observation_space", gym.Space())) else answer
    if without_checks(env)[0] is inner and goes_by_agent(inner, obs):  # a wrapper of the user's may convert it
        return replace(plan, script=SELF_PLAY).wrapped(adapter("AgentDicts")), "dicts by agent, as in RLlib"
    if not (isinstance(env, gym.Env) and isinstance(getattr(env, "action_space", None), gym.Space)):
        raise OldApi("it is no gymnasium.Env with Gymnasium's spaces")
    try:
        reset(env, seed=1)
        env.reset(seed=1, options=None)
    except (Refusal, TypeError) as error:
        raise OldApi(f"reset() takes no seed and options, or returns no info ({error})") from None
    return plan, "Gymnasium"


def examine_batch(plan: Plan, env: VectorEnv, one_player: bool) -> tuple[Plan, str]:
    state = reset(env, seed=1)
    if "autoreset_mode" not in env.metadata and not is_envpool(state.info):
        raise Refusal(UNDECLARED)
    if env.metadata.get("autoreset_mode") in (AutoresetMode.DISABLED, "Disabled"):
        raise Refusal("a vector env must reset its finished envs itself, and its autoreset_mode is DISABLED")
    api = "a Gymnasium VectorEnv"
    if one_player or "current_player" not in state.info:
        return plan, api
    obs = state.obs
    while isinstance(obs, Mapping):
        obs = next(iter(obs.values()))
    plan = replace(plan, script=SELF_PLAY)
    if not isinstance(obs, tuple) and len(obs) > env.num_envs:
        return plan.wrapped(adapter("PlayerRows")), f"{api} of a game, with a row for each player"
    return plan, f"{api} of a game"


def examine_interface(plan: Plan, one_player: bool) -> tuple[Plan, str]:
    """The plan with any adapter, and the API in words. Raises OldApi where OldGym is needed."""
    with plan.build() as env:
        if isinstance(env, VectorEnv):  # first, since envpool's are gymnasium.Envs too
            return examine_batch(plan, env, one_player)
        if is_vec_env(env):
            plan, _ = examine_interface(plan.wrapped(adapter("FromVecEnv")), one_player)
            return plan, "a VecEnv of Stable-Baselines3"
        if isinstance(env, ParallelEnv):
            return replace(plan, script=SELF_PLAY).wrapped(adapter("TakeTurns")), "PettingZoo Parallel"
        if isinstance(env, AECEnv):
            return replace(plan, script=SELF_PLAY), "PettingZoo AEC"
        return examine_single(plan, env)
