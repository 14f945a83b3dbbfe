"""The states that a search plays on from, for PettingZoo's AEC games and for Gymnasium envs."""

from typing import Any

import numpy as np
from gymnasium.wrappers import RecordVideo
from pettingzoo import AECEnv

from mask_tools.errors import InputError
from mask_tools.reading.actions import EMPTY_MASK
from mask_tools.reading.arrays import as_reward
from mask_tools.reading.forms import Info
from mask_tools.searching.copies import copy_of
from mask_tools.stepping.envs import Envs
from mask_tools.stepping.turns import Turns


class Position:
    """A state of a game or a puzzle. `after(action)` gives the next one, and changes neither this one nor the env."""

    obs: np.ndarray  # of the player to move, as `Envs.obs` has it. If `terminated`, an earlier one
    mask: np.ndarray  # (num_actions,), True where legal. If `done`, an earlier one
    reward: list[float]  # what each player earned by the move that led here
    player = 0  # who is to move, counted from 0
    length = 0  # the moves of the episode so far
    terminated = False  # nothing more can be earned
    done = False  # it has terminated, or a time limit has cut it

    def __init__(self, env: Any, form: Any, end_on_empty_mask: bool = False) -> None:
        """Holds `env` itself, so it is valid until that moves on. It has yet to `look` at it."""
        self.env = env
        self.form = form
        self.end_on_empty_mask = end_on_empty_mask
        self.reward = [0.0] * (len(env.possible_agents) if isinstance(env, AECEnv) else 1)

    @staticmethod
    def of(envs: Envs) -> list["Position"]:
        """Where each of a run's envs stands, until their next step."""
        positions = []
        for index, stepper in enumerate(envs.steppers):
            position = position_in(inner_env(stepper.env), envs.form, envs.args.end_on_empty_mask)
            position.obs, position.mask = envs.now.obs[index], envs.now.legal[index]
            position.player, position.length = int(envs.now.player[index]), stepper.length
            positions.append(position)
        return positions

    def after(self, action: int) -> "Position":
        following = object.__new__(type(self))
        vars(following).update(vars(self))  # as `copy` does, but quicker
        following.detach()
        following.play(action)
        return following

    def detach(self) -> None:
        self.env = copy_of(self.env)

    def play(self, action: int) -> None:
        """Moves on in place."""
        if self.done or not self.mask[action]:
            raise InputError(f"the search tried the action {action}, which is not legal: an edit has lost the mask")
        self.length += 1
        self.step(action)

    def step(self, action: int) -> None:
        obs, reward, terminated, truncated, info = self.env.step(self.form.to_env(np.array([action]), self.mask))
        self.reward = [as_reward(reward)]
        self.terminated, self.done = bool(terminated), bool(terminated or truncated)
        if not terminated:
            self.look(obs, info)

    def look(self, obs: Any, info: Info) -> None:
        if self.form.source == "none":
            self.obs, mask = self.form.observations.convert(obs), np.ones(self.form.outputs, bool)
        else:
            self.obs, mask = self.form.read(self.env, obs, info)
        if mask.any():
            self.mask = mask
        elif self.end_on_empty_mask and self.length > 0:
            self.terminated = self.done = True
        elif not self.done:
            raise InputError(EMPTY_MASK)

    def take_up(self, obs: Any, info: Info) -> None:
        """An episode that somebody else is playing."""
        if obs is None:
            raise InputError("a Gymnasium env cannot be asked what it shows: call search(env, obs=obs, info=info)")
        self.look(obs, info)

    def restart(self, seed: int) -> "Position":
        """Resets this position's own env, and gives its first position."""
        first = position_in(self.env, self.form, self.end_on_empty_mask)
        first.look(*self.env.reset(seed=seed))
        return first


class TurnPosition(Position):
    def step(self, action: int) -> None:
        game = self.env
        owed = game._cumulative_rewards | {game.agent_selection: 0.0}  # the mover has just been paid
        game.step(self.form.to_env(np.array([action]), self.mask))
        now = dict(game._cumulative_rewards)
        while self.mover_is_done() and not all(game.terminations[one] or game.truncations[one] for one in game.agents):
            game.step(None)  # one player is out, and the others play on
            now |= game._cumulative_rewards
        self.reward = [
            as_reward(now[one]) - as_reward(owed.get(one, 0.0)) if one in now else 0.0 for one in game.possible_agents
        ]
        self.done = self.mover_is_done()
        self.terminated = all(game.terminations[one] for one in game.agents)
        if not self.terminated:
            self.look_at_mover()

    def mover_is_done(self) -> bool:
        return bool(self.env.terminations[self.env.agent_selection] or self.env.truncations[self.env.agent_selection])

    def look_at_mover(self) -> None:
        obs, _, _, _, info = self.env.last()
        self.player = self.env.possible_agents.index(self.env.agent_selection)
        self.look(obs, info)

    def take_up(self, obs: Any, info: Info) -> None:
        if not self.env.agents or self.mover_is_done():
            raise InputError("there is no move to search for: the game is over for the player on turn")
        self.look_at_mover()

    def restart(self, seed: int) -> Position:
        self.env.reset(seed=seed)
        first = TurnPosition(self.env, self.form)
        first.look_at_mover()
        return first


class SpielPosition(TurnPosition):
    """Plays on OpenSpiel's own state, which is much quicker than playing through the AEC env."""

    def __init__(self, env: Any, form: Any) -> None:
        super().__init__(env, form)
        self.state = env.spiel_state
        self.returns = env.paid

    def detach(self) -> None:
        self.state = self.state.clone()

    def step(self, action: int) -> None:
        state = self.state
        state.apply_action(action)
        before, self.returns = self.returns, state.returns()
        self.reward = [now - earlier for now, earlier in zip(self.returns, before)]
        self.terminated = self.done = state.is_terminal()
        if not self.done:
            self.player = state.current_player()
            self.env.observer.set_from(state, self.player)
            self.obs = self.env.observer.tensor.reshape(self.env.shape).copy()
            self.mask = np.zeros(len(self.mask), bool)
            self.mask.put(state.legal_actions(), True)


def inner_env(env: Any) -> Any:
    """The user's env with the user's wrappers, out of those that a run has added."""
    if isinstance(env.unwrapped, Turns):
        return env.unwrapped.game
    return env.env if isinstance(env, RecordVideo) else env


def is_plain_spiel(env: Any) -> bool:
    """mask_tools.OpenSpiel itself, and no subclass or wrapper, which may have changed the game."""
    return type(env).__name__ == "OpenSpiel" and "spiel_state" in vars(env)


def position_in(env: Any, form: Any, end_on_empty_mask: bool) -> Position:
    if is_plain_spiel(env) and form.source == "obs:action_mask":
        return SpielPosition(env, form)
    kind = TurnPosition if isinstance(env, AECEnv) else Position
    return kind(env, form, end_on_empty_mask)
