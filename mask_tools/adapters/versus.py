"""Makes a one-player env of a game and a fixed opponent."""

from typing import Any

import gymnasium as gym
from pettingzoo import AECEnv

from mask_tools.adapters.bases import MASK_SOURCE, Holder, Info, Step
from mask_tools.adapters.players import Player, PlayError, Policy, Seat

MAX_DEALS = 1000  # in a row that end before the learner's first move


class Versus(Holder, gym.Env):
    """Turns a PettingZoo AEC game into a one-player Gymnasium env, with a fixed opponent in all the other seats.

        --env-wrapper 'mask_tools:Versus{"opponent": "extras.ppo_selfplay_mask:runs/first", "sample": true, "seat": 0}'

    `opponent` is random, module:function, module:Class or MODULE:RUN_DIR, and `sample` says whether a saved run draws
    its actions or takes the likeliest. `seat` is the learner's, by number or name; otherwise each game draws one.
    `mask_source` and `mask_indices` are as the scripts' flags. A run that was trained with --mask-indices implies the
    second. Observations are the game's own. `info` also has the learner's "seat", and its flat "action_mask".
    """

    mask_source = MASK_SOURCE

    def __init__(
        self,
        env: AECEnv,
        opponent: str | Policy = "random",
        seat: int | str | None = None,
        sample: bool | None = None,
        mask_source: str = "auto",
        mask_indices: bool = False,
    ) -> None:
        if not isinstance(env, AECEnv):
            raise TypeError(f"Versus needs a PettingZoo AEC game, not {env}. HotSeat or TakeTurns can make one")
        self.hold(env)
        seats = [Seat(env, agent, mask_source) for agent in env.possible_agents]
        seat_of: dict[Any, Seat] = dict(enumerate(seats)) | {each.agent: each for each in seats}
        if seat is not None and seat not in seat_of:
            raise ValueError(f"the seat must be one of {list(seat_of)}, not {seat!r}")
        self.choices = seats if seat is None else [seat_of[seat]]  # for the learner
        self.observation_space, self.action_space = self.choices[0].spaces
        if any(each.spaces != self.choices[0].spaces for each in self.choices):
            raise ValueError(f'the spaces of {env.possible_agents} differ: give a "seat"')
        self.opponents = {each.agent: Player(opponent, each, sample) for each in seats if [each] != self.choices}
        if mask_indices or any(player.takes_lists for player in self.opponents.values()):
            for each in seats:
                each.expect_lists()
        if sample and not all({"deterministic", "rng"} & each.parameters for each in self.opponents.values()):
            raise ValueError(f"{opponent} cannot sample: its policy takes no `deterministic`")
        self.playing = False

    def play_opponents(self) -> Step:
        """Until the learner's turn, which may be its last. The reward is all since its last move."""
        while self.learner.agent in self.env.agents:
            agent = self.env.agent_selection
            obs, reward, terminated, truncated, info = self.env.last()
            if agent == self.learner.agent:
                return obs, reward, bool(terminated), bool(truncated), info
            self.env.step(None if terminated or truncated else self.opponents[agent].move(obs, info))
        raise PlayError("the learner left env.agents before its last turn, so its last reward would be lost")

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """A game that ends before the learner's first move, as by a fold, must count too, but has no step to pay in.

        It becomes an episode of one step that shows another game's first state, and pays the same for any action.
        That keeps the mean return exact, and favours no action over another.
        """
        super().reset(seed=seed)
        # With the same seed, the game's generator would repeat ours, and tie the deal to the seat.
        game_seed = None if seed is None else int(self.np_random.integers(2**31))
        self.learner: Seat = self.choices[self.np_random.integers(len(self.choices))]
        self.early_end: Step | None = None
        for deal in range(MAX_DEALS):
            self.env.reset(seed=None if deal else game_seed, options=options)
            for opponent in self.opponents.values():
                opponent.reset(self.np_random)
            # reset() cannot pay what has been earned so far, such as a blind, so the first step does.
            obs, self.owed, terminated, truncated, info = self.play_opponents()
            if not (terminated or truncated):
                self.playing = True
                self.mask = self.learner.read_mask(obs, info)
                return obs, self.with_mask(info)
            self.early_end = self.early_end or (obs, self.owed, True, False, dict(info))
        raise PlayError(f"{MAX_DEALS} games in a row ended before the learner's first move")

    def step(self, action: Any) -> Step:
        if not self.playing:
            raise gym.error.ResetNeeded("the learner is not in a game: call reset()")
        if self.early_end:
            obs, reward, terminated, truncated, info = self.early_end
        else:
            self.env.step(action)
            obs, reward, terminated, truncated, info = self.play_opponents()
            reward, self.owed = reward + self.owed, 0.0
        self.playing = not (terminated or truncated)
        if not terminated:  # a finished game need not give a mask
            self.mask = self.learner.read_mask(obs, info, truncated)
        return obs, reward, terminated, truncated, self.with_mask(info)

    def with_mask(self, info: Info) -> Info:
        return {**info, "seat": self.learner.index, "action_mask": self.action_masks()}

    def action_masks(self) -> Any:
        return self.mask.copy()
