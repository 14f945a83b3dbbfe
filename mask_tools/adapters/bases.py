"""What several adapters share."""

from typing import Any

from pettingzoo import AECEnv

Info = dict[str, Any]
Step = tuple[Any, Any, bool, bool, Info]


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
