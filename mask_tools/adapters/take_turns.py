"""A PettingZoo Parallel env, where all move at once, as an AEC game.

    --env-wrapper mask_tools:TakeTurns

The agents choose in turn, and the env steps once all have chosen. So no one sees another's move of the same round,
and each is paid its own reward. Unlike PettingZoo's converter, this takes dicts that leave agents out.
"""

from typing import Any

import gymnasium as gym
from pettingzoo import ParallelEnv

from mask_tools.adapters.agent_dicts import AgentDicts


class TakeTurns(AgentDicts):
    def __init__(self, env: ParallelEnv) -> None:
        if not isinstance(env, ParallelEnv):
            raise TypeError(f"TakeTurns needs a PettingZoo ParallelEnv, not {env}")
        super().__init__(env)

    def space(self, name: str, agent: Any) -> gym.Space:
        return getattr(self.env, name)(agent)

    def find_movers(self, observations: dict[Any, Any]) -> list[Any]:
        movers = [agent for agent in self.env.agents if not self.is_done(agent)]
        for agent in [*movers, *(agent for agent in self.choices if not self.is_done(agent))]:
            if agent not in movers or agent not in observations:
                raise ValueError(f"{agent!r} left env.agents or got no observation, but is not terminated or truncated")
        if not movers:  # the game is also over for those who never joined it
            self.terminations |= {agent: True for agent in self.agents if not self.is_done(agent)}
        return movers
