"""What several adapters share."""

from typing import Any

import gymnasium as gym
from pettingzoo import AECEnv

from mask_tools.reading.places import attribute

Info = dict[str, Any]
Step = tuple[Any, Any, bool, bool, Info]
MASK_SOURCE = "info:action_mask"  # an adapter declares it as its `mask_source`, so that the scripts look nowhere else


class MaskWrapper(gym.Wrapper):
    """Gives what `read_mask` finds as `info["action_mask"]`. A subclass may also change observations and actions."""

    mask_source = MASK_SOURCE

    def read_mask(self, obs: Any, info: Info) -> Any:
        raise NotImplementedError

    def observation(self, obs: Any) -> Any:
        return obs

    def action(self, action: Any) -> Any:
        return action

    def action_masks(self) -> Any:
        """Hides the env's own method, which may be in another convention."""
        return self.mask

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.mask = self.read_mask(obs, info)
        return self.observation(obs), info | {"action_mask": self.mask}

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(self.action(action))
        if not terminated:  # no action follows, so the env need not give a mask
            self.mask = self.read_mask(obs, info)
        return self.observation(obs), reward, terminated, truncated, info | {"action_mask": self.mask}


class Holder:
    """For an adapter that changes the kind of its `env`, and so cannot be a wrapper of that kind."""

    def hold(self, env: Any) -> None:
        self.env = env
        self.metadata = {"name": type(env).__name__, "render_modes": [], **getattr(env, "metadata", {})}
        self.render_mode = getattr(env, "render_mode", None)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


class PassesOn(Holder):
    """Masks, bounds and whose turn it is are often methods or attributes of the env."""

    def __getattr__(self, name: str) -> Any:
        value = None if name == "env" or name.startswith("__") else attribute(self.env, name)
        if value is None:
            raise AttributeError(name)
        return value


class Game(AECEnv):
    """The bookkeeping of an AEC env. A subclass calls `begin` in its `reset`, and defines `move`."""

    def begin(self) -> None:
        self.agents = list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos: dict[Any, Info] = {agent: {} for agent in self.agents}

    def is_done(self, agent: Any) -> bool:
        return self.terminations[agent] or self.truncations[agent]

    def move(self, action: Any) -> None:
        """Plays for `agent_selection`, and sets this step's rewards, who is done and who moves next."""
        raise NotImplementedError

    def step(self, action: Any) -> None:
        mover = self.agent_selection
        if self.is_done(mover):
            self._was_dead_step(action)
            return
        self._clear_rewards()
        self.move(action)
        self._cumulative_rewards[mover] = 0.0
        self._accumulate_rewards()
