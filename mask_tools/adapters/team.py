"""Brings cooperative multi-agent envs to the form that extras/ppo_team_mask.py takes."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from mask_tools.adapters.bases import MASK_SOURCE, Holder, Info, Step
from mask_tools.adapters.conventions import MaskError, component_sizes, convert
from mask_tools.reading.complaints import complaints
from mask_tools.reading.places import look_up

MASK_PLACES = ["obs:action_mask", "info:action_mask"]
MASK_PLACES += [f"method:{name}" for name in ("get_avail_actions", "action_masks", "action_mask")]


class Tuples(ParallelEnv):
    """A Gymnasium env whose observation and action are tuples, as in Level-Based Foraging."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.possible_agents = self.agents = list(range(len(env.action_space)))

    def observation_space(self, agent: int) -> spaces.Space:
        return self.env.observation_space[agent]

    def action_space(self, agent: int) -> spaces.Space:
        return self.env.action_space[agent]

    def reset(self, seed: int | None = None, options: Info | None = None) -> tuple[dict, Info]:
        obs, info = self.env.reset(seed=seed)
        return dict(enumerate(obs)), info

    def step(self, actions: dict) -> tuple:
        return self.by_agent(*self.env.step(tuple(actions.values())))

    def by_agent(self, obs: Any, rewards: Any, terminated: Any, truncated: Any, info: Info) -> tuple:
        ends = [np.broadcast_to(flags, len(self.agents)) for flags in (terminated, truncated)]
        return *(dict(enumerate(values)) for values in (obs, np.ravel(rewards), *ends)), info


class Smac(Tuples):
    """It has getters and no spaces. Its step gives (reward, done, info), or in later libraries Gymnasium's five."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.facts = env.get_env_info()
        self.possible_agents = self.agents = list(range(self.facts["n_agents"]))

    def observation_space(self, agent: int) -> spaces.Space:
        return spaces.Box(-np.inf, np.inf, (int(np.prod(self.facts["obs_shape"])),))

    def action_space(self, agent: int) -> spaces.Space:
        return spaces.Discrete(self.facts["n_actions"])

    def reset(self, seed: int | None = None, options: Info | None = None) -> tuple[dict, Info]:
        self.env.reset(**({"seed": seed} if "seed" in inspect.signature(self.env.reset).parameters else {}))
        return dict(enumerate(self.env.get_obs())), {}

    def step(self, actions: dict) -> tuple:
        *answer, info = self.env.step(list(actions.values()))
        reward, terminated, truncated = answer[1:] if len(answer) == 4 else (*answer, False)
        if np.all(terminated) and info.get("episode_limit"):
            terminated, truncated = False, True
        if "battle_won" in info:
            info = info | {"win": int(info["battle_won"])}
        return self.by_agent(self.env.get_obs(), reward, terminated, truncated, info)

    def state(self) -> Any:
        return self.env.get_state()


def is_smac(env: Any) -> bool:
    return hasattr(env, "get_env_info") and "n_agents" in env.get_env_info()


def as_parallel(env: Any) -> ParallelEnv:
    if isinstance(env, ParallelEnv):
        return env
    if is_smac(env):
        return Smac(env)
    both = [getattr(env, name, None) for name in ("observation_space", "action_space")]
    if all(isinstance(space, spaces.Tuple) for space in both) and len(env.observation_space) == len(env.action_space):
        return Tuples(env)
    raise TypeError(f"Team needs a PettingZoo ParallelEnv, Tuple spaces or SMAC's interface, not {env}")


def without_mask(value: Any) -> Any:
    """Of an agent's observation, or of its space."""
    if not isinstance(value, Mapping):
        return value
    entries = {name: part for name, part in value.items() if name != "action_mask"}
    return spaces.Dict(entries) if isinstance(value, spaces.Dict) else entries


class Team(Holder, gym.Env):
    """Turns a cooperative env into one Gymnasium env, whose observation, action and mask have a row for each agent.

        --env-wrapper 'mask_tools:Team{"reward": "sum", "mask": "attr:_valid_actions", "indices": true}'

    It takes a PettingZoo Parallel env, a Gymnasium env with a tuple per agent, or SMAC's interface. Observations are
    flattened and padded with zeros to the largest. The actions that an agent lacks are masked, as are all those of one
    that has left. `info` has the entries that belong to no agent, and otherwise the first agent's.

    `reward` is "sum", or "shared" if each agent still in play is told the team's reward, which then counts once.
    `mask` is "none", or the place of the masks: obs:KEY or info:KEY of each agent, or method:NAME, attr:NAME or
    info:KEY with an entry for each. With `indices`, they list the legal actions.
    """

    mask_source = MASK_SOURCE

    def __init__(self, env: Any, reward: str = "sum", mask: str = "auto", indices: bool = False) -> None:
        self.team = team = as_parallel(env)
        if reward not in ("sum", "shared"):
            raise ValueError(f'reward must be "sum" or "shared", not {reward!r}')
        self.hold(env)
        self.shared = reward == "shared"
        self.place = mask
        self.indices = indices
        self.obs_spaces = {agent: without_mask(team.observation_space(agent)) for agent in team.possible_agents}
        self.action_spaces = {agent: team.action_space(agent) for agent in team.possible_agents}
        if not all(isinstance(space, spaces.Discrete | spaces.MultiDiscrete) for space in self.action_spaces.values()):
            raise TypeError(f"an agent's action must be Discrete or MultiDiscrete: {self.action_spaces}")
        sizes = [component_sizes(space) for space in self.action_spaces.values()]
        if len(set(map(len, sizes))) > 1:
            raise TypeError(f"the agents' actions have different numbers of components: {self.action_spaces}")
        nvec = np.max(sizes, 0)
        self.action_space = spaces.MultiDiscrete([nvec] * len(sizes))
        # (agents, sum(nvec)): the entries of a padded row that stand for an agent's own actions
        self.has_action = np.concatenate([np.arange(n) < own[:, None] for n, own in zip(nvec, np.transpose(sizes))], 1)
        self.shape = (len(sizes), max(map(spaces.flatdim, self.obs_spaces.values())))
        entries = {"observation": spaces.Box(-np.inf, np.inf, self.shape)}
        team.reset()  # only a state itself tells its size
        with suppress(NotImplementedError):
            if type(team).state is not ParallelEnv.state and (state := team.state()) is not None:
                entries["state"] = spaces.Box(-np.inf, np.inf, (np.size(state),))
        self.has_state = "state" in entries
        self.observation_space = spaces.Dict(list(entries.items()))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        obs, infos = self.team.reset(seed=seed)
        self.done = dict.fromkeys(self.obs_spaces, False)
        if self.place == "auto":
            found = [place for place in MASK_PLACES if self.raw_masks(place, obs, infos)]
            if not found:
                raise LookupError(f'no masks in {", ".join(MASK_PLACES)}. Give Team their place as "mask", or "none"')
            self.place = found[0]
        return self.observe(obs), self.team_info(infos) | {"action_mask": self.masks(obs, infos)}

    def step(self, action: np.ndarray) -> Step:
        actions = {
            agent: (own.reshape(space.shape) + space.start).astype(space.dtype)[()]
            for (agent, space), own in zip(self.action_spaces.items(), action)
            if agent in self.team.agents
        }
        in_play = [agent for agent in actions if not self.done[agent]]
        obs, rewards, terminations, truncations, infos = self.team.step(actions)
        # Some envs go on listing an agent that is out, with a reward of 0 which says nothing of the team's.
        self.rewards = [float(reward) for agent, reward in rewards.items() if agent in in_play or reward != 0]
        if self.shared and len(set(self.rewards)) > 1:
            raise ValueError(f'the agents were paid {self.rewards}, which is not one shared reward: give Team "sum"')
        reward = float(sum(self.rewards[:1] if self.shared else self.rewards))
        self.done |= {agent: terminations.get(agent) or truncations.get(agent) for agent in terminations | truncations}
        ended = all(self.done[agent] for agent in self.team.agents)
        cut = ended and any(truncations.get(agent) and not terminations.get(agent) for agent in in_play)
        masks = np.zeros_like(self.has_action) if ended else self.masks(obs, infos)
        return self.observe(obs), reward, ended and not cut, cut, self.team_info(infos) | {"action_mask": masks}

    def observe(self, obs: dict) -> dict[str, np.ndarray]:
        rows = np.zeros(self.shape, np.float32)
        for row, (agent, space) in zip(rows, self.obs_spaces.items()):
            if agent in obs:
                row[: spaces.flatdim(space)] = np.asarray(spaces.flatten(space, without_mask(obs[agent])))
        if not self.has_state:
            return {"observation": rows}
        return {"observation": rows, "state": np.ravel(self.team.state()).astype(np.float32)}

    def common_info(self, infos: dict) -> Info:
        return {key: value for key, value in infos.items() if key not in self.obs_spaces}

    def team_info(self, infos: dict) -> Info:
        merged = self.common_info(infos)
        for own in (infos[agent] for agent in self.obs_spaces if agent in infos):
            merged = {**own, **merged} | dict.fromkeys(complaints(own), True)  # any agent's illegal action counts
        return merged

    def raw_masks(self, place: str, obs: dict, infos: dict) -> dict:
        """By agent, and empty if there are none in this place."""
        if place.startswith(("obs:", "info:")):
            held = {agent: look_up(place, None, obs.get(agent), infos.get(agent, {})) for agent in self.obs_spaces}
            if masks := {agent: mask for agent, mask in held.items() if mask is not None}:
                return masks
        value = look_up(place, self.env, None, self.common_info(infos))
        if value is None or (isinstance(value, Mapping) and set(value) <= set(self.obs_spaces)):
            return dict(value or {})
        if len(value) != len(self.obs_spaces):
            raise ValueError(f"{place} has {len(value)} entries, for {len(self.obs_spaces)} agents")
        return dict(zip(self.obs_spaces, value.values() if isinstance(value, Mapping) else value))

    def masks(self, obs: dict, infos: dict) -> np.ndarray:
        masks = np.zeros_like(self.has_action)
        raw = {} if self.place == "none" else self.raw_masks(self.place, obs, infos)
        for row, own, agent in zip(masks, self.has_action, self.obs_spaces):
            if agent in self.team.agents and (agent in raw or not self.done[agent]):
                row[own] = True if self.place == "none" else self.read_mask(agent, raw.get(agent))
        return masks

    def read_mask(self, agent: Any, raw: Any) -> np.ndarray:
        if raw is None:
            raise LookupError(f"{self.place} has no mask for {agent!r}")
        if self.indices:
            raw = [getattr(action, "value", action) for action in raw]  # they may be members of an Enum
        try:
            return convert(raw, self.action_spaces[agent], "indices" if self.indices else "mask")
        except MaskError as error:
            raise MaskError(f'{self.place} for {agent!r}: {error}. A list of actions needs "indices"') from error
