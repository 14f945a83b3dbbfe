"""Steps a turn-based PettingZoo game, one player at a time."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import pettingzoo

from mask_tools.errors import InputError
from mask_tools.reading.arrays import as_reward
from mask_tools.runs.args import RunArgs
from mask_tools.stepping.stepper import Ending, Report, Stepper


class Turns(gym.Env):
    """A PettingZoo AEC game as a stream of turns: `step` moves for one player and returns what the next one sees."""

    def __init__(self, game: pettingzoo.AECEnv) -> None:
        self.game = game
        self.seats = list(game.possible_agents)
        self.observation_space = game.observation_space(self.seats[0])
        self.action_space = game.action_space(self.seats[0])
        self.render_mode = getattr(game, "render_mode", None)
        self.metadata = getattr(game, "metadata", {})
        self.mask_source = getattr(game, "mask_source", None)
        for seat in self.seats:
            if (game.observation_space(seat), game.action_space(seat)) != (self.observation_space, self.action_space):
                raise InputError(f"one network plays every seat, but the spaces of {self.seats[0]} and {seat} differ")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.game.reset(seed=seed)
        self.playing: set[int] = set()  # those whose last move awaits its outcome
        obs, _, _, _, info = self.turn()
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        mover = self.game.agent_selection
        self.game.step(action if self.player in self.playing else None)  # a finished player must step with None
        self.movers_info = self.game.infos.get(mover, {})
        return self.turn()

    def turn(self) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        agents = self.game.agents
        if not agents or any(self.seats[player] not in agents for player in self.playing):
            raise InputError("a player left env.agents before its last turn, so its last reward would be lost")
        obs, reward, terminated, truncated, info = self.game.last()
        self.player = self.seats.index(self.game.agent_selection)
        self.action_space = self.game.action_space(self.game.agent_selection)  # so that a change of size is noticed
        if terminated or truncated:
            self.playing.discard(self.player)
        else:
            self.playing.add(self.player)
        self.over = len(agents) == 1 and not self.playing  # the last player is taking its last turn
        return obs, reward, terminated, truncated, info

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self.game, name)

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()


class Game(Stepper):
    """Takes the last turns of finished players at once, so that a report always asks for a move."""

    def __init__(self, env: gym.Env, make: Callable[..., Any], args: RunArgs) -> None:
        super().__init__(env, make, args)
        self.num_players = len(self.env.unwrapped.seats)
        self.steps_to_watch = 0
        if args.end_on_empty_mask:
            raise InputError("--end-on-empty-mask cannot end a game, since the others would lose their last rewards")

    def begin(self, seed: int | None) -> Report:
        obs = self.reset(seed)
        self.obs, self.legal = self.form.read(self.env, obs, self.info)
        self.totals = [0.0] * self.num_players
        self.length = 0
        return Report(self.obs, self.legal, player=self.env.unwrapped.player)

    def advance(self, action: np.ndarray) -> Report:
        turns = self.env.unwrapped
        obs, reward, terminated, truncated = self.step(self.form.to_env(action, self.legal))
        reported = self.listen(turns.movers_info, action, self.legal)
        self.length += 1
        endings = []
        while True:
            reward = as_reward(reward)
            self.totals[turns.player] += reward
            if not terminated:  # nothing is learned from a terminal observation or mask, so anything goes there
                self.obs, self.legal = self.form.read(self.env, obs, self.info)
            if terminated or truncated:
                endings.append(Ending(turns.player, self.obs, self.legal, reward, bool(terminated)))
            if turns.over or not (terminated or truncated):
                break
            obs, reward, terminated, truncated = self.step(None)
        if not turns.over and self.length < self.max_steps:
            return Report(self.obs, self.legal, reward, turns.player, False, endings, (), reported)
        episode = self.episode(self.totals, self.length, not turns.over, self.info)
        return self.begin(None)._replace(endings=endings, episodes=[episode], reported=reported)
