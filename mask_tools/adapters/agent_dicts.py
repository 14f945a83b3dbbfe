"""Makes an AEC game of an env that takes and gives dicts by agent."""

from typing import Any

import gymnasium as gym
from pettingzoo import ParallelEnv

from mask_tools.adapters.bases import Game, Info, PassesOn
from mask_tools.adapters.old_gym import seeded_reset, without_checks


def find_agents(env: Any) -> list[Any]:
    for name in ("possible_agents", "agents", "_agent_ids", "agent_ids", "observation_spaces"):
        if agents := getattr(env, name, None):
            return sorted(agents, key=str) if isinstance(agents, set) else list(agents)
    if isinstance(getattr(env, "action_space", None), gym.spaces.Dict):  # the spaces may go by agent too
        agents = list(env.action_space.keys())
        if agents == list(getattr(env.observation_space, "spaces", ())):
            return agents
    raise ValueError("""the env has no possible_agents: list them, as in 'mask_tools:AgentDicts{"agents": [0, 1]}'""")


class AgentDicts(PassesOn, Game):
    """Turns an env in RLlib's multi-agent form into a PettingZoo AEC game.

    Observations, actions and rewards are dicts by agent, and those who get an observation move next. If that is
    several, they choose in turn without seeing each other's choices. A reward may come for any agent at any step, and
    an entry of `info` that belongs to no agent goes to all. `agents` lists the agents, for an env that does not. The
    older form, with no seed and one dict of dones, works too.
    """

    def __init__(self, env: Any, agents: list[Any] | None = None) -> None:
        env, self.max_steps = without_checks(env)
        self.hold(env)
        self.possible_agents = agents or find_agents(env)

    def space(self, name: str, agent: Any) -> gym.Space:
        """RLlib takes a dict of spaces, a Dict space by agent, or one space for all."""
        space = getattr(self.env, f"{name}s", None) or getattr(self.env, name, None)
        if isinstance(space, dict | gym.spaces.Dict):
            space = dict(space.items()).get(agent, space)
        if not isinstance(space, gym.Space):
            raise TypeError(f"the env has no Gymnasium space for {agent!r} in {name}s or {name}, but {space!r}")
        return space

    def observation_space(self, agent: Any) -> gym.Space:
        return self.space("observation_space", agent)

    def action_space(self, agent: Any) -> gym.Space:
        return self.space("action_space", agent)

    def reset(self, seed: int | None = None, options: Info | None = None) -> None:
        answer = seeded_reset(self.env, seed, options)
        observations, infos = answer if isinstance(answer, tuple) else (answer, {})
        self.begin()
        self.views: dict[Any, Any] = {}
        self.choices: dict[Any, Any] = {}  # of this round
        self.steps = 0
        self.begin_round(observations, infos)

    def begin_round(self, observations: dict[Any, Any], infos: dict[Any, Any]) -> None:
        if not isinstance(observations, dict) or not set(observations) <= set(self.agents):
            raise ValueError(f"observations must be a dict by the agents {self.agents}: {observations!r:.200}")
        self.views |= observations
        common = {key: value for key, value in infos.items() if key not in self.agents}
        for agent in self.agents:
            earlier = {} if agent in observations else self.infos[agent]
            self.infos[agent] = earlier | common | infos.get(agent, {})
        self.movers = self.find_movers(observations)
        self.choices = {}
        if not self.movers and not all(map(self.is_done, self.agents)):
            raise ValueError('the env gave no agent an observation to act on, yet "__all__" does not end the game')
        # Those who are out wait for the end of the game, since a reward may still come for them.
        self.agent_selection = (self.movers or self.agents)[0]

    def find_movers(self, observations: dict[Any, Any]) -> list[Any]:
        return [agent for agent in self.agents if agent in observations and not self.is_done(agent)]

    def move(self, action: Any) -> None:
        self.choices[self.agent_selection] = action
        if len(self.choices) < len(self.movers):
            self.agent_selection = self.movers[len(self.choices)]
            return
        answer = self.env.step(dict(self.choices))
        if len(answer) == 4:
            answer = (*answer[:3], {}, answer[3])
        observations, rewards, terminations, truncations, infos = answer
        if not isinstance(rewards, dict) or not set(rewards) <= set(self.agents):
            raise ValueError(f"rewards must be a dict by the agents {self.agents}, not {rewards!r}")
        self.rewards |= rewards
        self.steps += 1
        out_of_time = truncations.get("__all__") or self.steps >= self.max_steps
        for agent in self.agents:
            self.terminations[agent] |= bool(terminations.get(agent) or terminations.get("__all__"))
            self.truncations[agent] |= bool(truncations.get(agent) or out_of_time)
        self.begin_round(observations, infos)

    def observe(self, agent: Any) -> Any:
        """Its latest observation. One who has had none has not moved, so any observation does for its last turn."""
        return self.views.get(agent, next(iter(self.views.values())))


class TakeTurns(AgentDicts):
    """Turns a PettingZoo Parallel env, where all agents move at once, into an AEC game.

    The agents choose in turn, and the env steps once all have chosen. So no one sees another's move of the same round,
    and each is paid its own reward. Unlike PettingZoo's converter, this takes dicts that leave agents out.
    """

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
