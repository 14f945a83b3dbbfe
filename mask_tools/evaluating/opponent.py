"""The player that --eval-opponent names, in all the games of a run at once."""

from copy import copy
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
        self.name = name
        self.players: dict[tuple[int, int], Player] = {}  # by env and seat
        self.saved_run: Any = None
        self.stand_in: Any = SimpleNamespace(  # all that a Seat asks of a game, which may be batched or in a worker
            possible_agents=list(range(envs.num_players)),
            observation_space=lambda _: envs.form.observation_space,
            action_space=lambda _: envs.action_space,
        )
        self.begin()
        with global_generators_kept():
            self.act_in(envs, np.arange(envs.num_envs) == 0)  # one that cannot play this game fails before training
        # Against an opponent that draws nothing, a greedy policy would repeat one game, unless the deals differ.
        draws = "rng" in self.mover_in(envs, 0).parameters or (self.saved_run and not self.saved_run.greedy)
        self.opening = 0 if draws or len(np.unique(envs.now.obs, axis=0)) > 1 else 2  # random moves

    def begin(self) -> None:
        self.playing: set[tuple[int, int]] = set()  # those who have been reset for the game under way
        self.rng = np.random.default_rng(0)

    def act_in(self, envs: Envs, wanted: np.ndarray) -> Tensor:
        ended = {episode["env"] for episode in envs.episodes}
        self.playing = {place for place in self.playing if place[0] not in ended}
        action = AtRandom().act_in(envs, wanted)
        raw = envs.query("raw_obs")
        for env in np.flatnonzero(wanted & ~envs.now.idle).tolist():
            obs = part_of(raw[0], env) if envs.batched else raw[env]
            move = self.mover_in(envs, env).move(obs, {"action_mask": envs.now.legal[env]})
            action[env] = envs.tensor(np.ravel(move) - envs.form.actions.start)  # type: ignore[attr-defined]
        return action

    def mover_in(self, envs: Envs, env: int) -> Player:
        place = env, int(envs.now.player[env])
        if place not in self.players:
            self.players[place] = self.new_player(Seat(self.stand_in, place[1], MASK_SOURCE))
        player = self.players[place]
        if place not in self.playing:
            if "game" in player.parameters:
                if envs.batched or envs.args.async_envs:
                    raise InputError(f"{self.name} asks for its `game`, so that cannot be batched or in a worker")
                player.seat.game = envs.steppers[env].env.unwrapped.game
            player.reset(self.rng)
            self.playing.add(place)
        return player

    def new_player(self, seat: Seat) -> Player:
        if self.saved_run:  # which is loaded once. Its copies share the network, but not their memory
            policy = copy(self.saved_run)
            policy.player = copy(policy.player)
            return Player(policy, seat)
        player = Player(self.name, seat)
        self.saved_run = player.policy if player.is_saved_run else None
        return player
