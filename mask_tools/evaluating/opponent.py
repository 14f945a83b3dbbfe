"""The player that --eval-opponent names, in all the games of a run at once."""

from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from mask_tools.adapters.bases import MASK_SOURCE
from mask_tools.adapters.players import Player, Seat
from mask_tools.errors import InputError
from mask_tools.evaluating.games import AtRandom
from mask_tools.reading.arrays import part_of
from mask_tools.stepping.envs import Envs
from mask_tools.stepping.making import global_generators_kept


class Opponent:
    """It sees the game's own observations, as in a match. Each seat of each env has its own, since it may remember."""

    def __init__(self, name: str, envs: Envs) -> None:
        if envs.num_players == 1:
            raise InputError(f"--eval-opponent needs a game of two or more players, and {envs.args.env_id} has one")
        game: Any = SimpleNamespace(  # all that a Seat asks of one. The real ones may be batched, or in workers
            possible_agents=list(range(envs.num_players)),
            observation_space=lambda _: envs.form.observation_space,
            action_space=lambda _: envs.action_space,
        )
        with global_generators_kept():
            self.originals = [Player(name, Seat(game, seat, MASK_SOURCE)) for seat in game.possible_agents]
            self.begin()
            self.act_in(envs, np.arange(envs.num_envs) == 0)  # one that cannot play this game fails before training

    def begin(self) -> None:
        self.players: dict[tuple[int, int], Player] = {}  # by env and seat, in the games under way
        self.rng = np.random.default_rng(0)

    def act_in(self, envs: Envs, wanted: np.ndarray) -> Tensor:
        ended = {episode["env"] for episode in envs.episodes}
        self.players = {place: player for place, player in self.players.items() if place[0] not in ended}
        action = AtRandom().act_in(envs, wanted)
        raw = envs.query("raw_obs")
        for env in np.flatnonzero(wanted & ~envs.now.idle).tolist():
            obs = part_of(raw[0], env) if envs.batched else raw[env]
            move = self.player_in(envs, env).move(obs, {"action_mask": envs.now.legal[env]})
            action[env] = envs.tensor(np.ravel(move) - envs.form.actions.start)  # type: ignore[attr-defined]
        return action

    def player_in(self, envs: Envs, env: int) -> Player:
        seat = int(envs.now.player[env])
        if (env, seat) not in self.players:
            original = self.originals[seat]
            kept = *original.seat.spaces, *(getattr(original.policy, name, None) for name in ("agent", "form"))
            self.players[env, seat] = deepcopy(original, {id(part): part for part in kept})
            if "game" in original.parameters:
                if envs.batched or envs.args.async_envs:
                    raise InputError(f"{original.name} asks for its `game`, so that cannot be batched or in a worker")
                self.players[env, seat].seat.game = envs.steppers[env].env.unwrapped.game
            self.players[env, seat].reset(self.rng)
        return self.players[env, seat]
