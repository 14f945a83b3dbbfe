"""Makes an AEC game of one Gymnasium env in which players take turns."""

import copy
import enum
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from mask_tools.adapters.bases import Game, Info, PassesOn
from mask_tools.reading.places import look_up

NAMES = ("current_player", "to_play", "active_player", "player_to_move", "whose_turn")
USUAL_SOURCES = [f"{kind}:{name}" for name in NAMES for kind in ("attr", "method", "info", "obs")]
REWARDS = ("mover", "zero_sum", "first", "shared")


def as_label(value: Any) -> Any:
    """A player as JSON can name it."""
    if isinstance(value, enum.Enum):
        return value.name
    return value.item() if isinstance(value, np.generic | np.ndarray) else value


class HotSeat(PassesOn, Game):
    """Turns a Gymnasium env that two or more players share into a PettingZoo AEC game.

        --env-wrapper 'mask_tools:HotSeat{"player": "attr:turn", "players": ["X", "O"], "reward": "zero_sum"}'

    `player` is where the env says who moves next: attr:NAME, method:NAME, info:KEY or obs:KEY. `players` lists the
    values found there, in seat order. Without it there are two seats, or the env's `num_players`, taken in order of
    first move. The observation is left as it is. If the env's reward is a list in seat order or a dict by player, each
    player gets their own. If it is one number, `reward` says whose it is:

    - `mover`: that of the player who just moved, and the others get 0;
    - `zero_sum`: the same, and the others share its negative;
    - `first`: the first seat's, whoever moved, and the others share its negative;
    - `shared`: everyone's.
    """

    def __init__(self, env: gym.Env, player: str = "auto", players: list | None = None, reward: str = "mover") -> None:
        if not isinstance(env, gym.Env):
            raise TypeError(f"HotSeat needs a Gymnasium env, not {env}. For the old gym API put OldGym first")
        if reward not in REWARDS:
            raise ValueError(f"HotSeat's reward must be one of {REWARDS}, not {reward!r}")
        self.hold(env)
        self.sources = USUAL_SOURCES if player == "auto" else [player]
        self.reward_rule = reward
        self.seats_given = players is not None
        self.labels = list(players or [])
        num_players = len(self.labels) or getattr(env.unwrapped, "num_players", 2)
        if num_players < 2:
            raise ValueError(f"HotSeat needs at least two players, not {num_players}")
        self.possible_agents = [f"player_{seat}" for seat in range(num_players)]

    def observation_space(self, agent: str) -> gym.Space:
        return self.env.observation_space

    def action_space(self, agent: str) -> gym.Space:
        return self.env.action_space

    def agent_of(self, player: Any) -> str:
        label = as_label(player)
        if label not in self.labels:
            if len(self.labels) == len(self.possible_agents):
                raise ValueError(f'{label!r} is not among the players {self.labels}: list all as HotSeat\'s "players"')
            self.labels.append(label)
        return self.possible_agents[self.labels.index(label)]

    def pass_turn(self, obs: Any, info: Info) -> None:
        for source in self.sources:
            player = look_up(source, self.env, obs, info)
            if player is not None:
                self.agent_selection = self.agent_of(player)
                self.views[self.agent_selection] = copy.deepcopy(obs)
                return
        raise ValueError(f'who moves is not in {", ".join(self.sources)}: name the place as HotSeat\'s "player"')

    def share_out(self, reward: Any) -> dict[str, float]:
        if isinstance(reward, Mapping):
            paid = {self.agent_of(player): float(amount) for player, amount in reward.items()}
            return dict.fromkeys(self.agents, 0.0) | paid
        amounts = np.ravel(reward).astype(float).tolist()
        # Seats that were taken in order of first move need not be in the env's own order.
        by_seat = len(amounts) > 1 or self.reward_rule == "first"
        if by_seat and not self.seats_given and self.labels != list(range(len(self.labels))):
            raise ValueError("this reward goes by seat: give the seats' order as HotSeat's \"players\"")
        if len(amounts) == len(self.agents):
            return dict(zip(self.agents, amounts))
        if len(amounts) != 1:
            raise ValueError(f"the reward must be one number, or one for each of {len(self.agents)} players: {reward}")
        [amount] = amounts
        if self.reward_rule == "shared":
            return dict.fromkeys(self.agents, amount)
        owner = self.agents[0] if self.reward_rule == "first" else self.agent_selection
        others = 0.0 if self.reward_rule == "mover" else -amount / (len(self.agents) - 1)
        return dict.fromkeys(self.agents, others) | {owner: amount}

    def reset(self, seed: int | None = None, options: Info | None = None) -> None:
        obs, info = self.env.reset(seed=seed, options=options)
        self.begin()
        self.infos = dict.fromkeys(self.agents, info)
        # Each player keeps the view of its own latest turn. The mover's would show another's hand, and a truncated
        # game would be valued from the wrong side.
        self.views = dict.fromkeys(self.agents, copy.deepcopy(obs))
        self.pass_turn(obs, info)

    def move(self, action: Any) -> None:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.rewards = self.share_out(reward)
        self.terminations = dict.fromkeys(self.agents, bool(terminated))
        self.truncations = dict.fromkeys(self.agents, bool(truncated))
        self.infos = dict.fromkeys(self.agents, info)
        if not terminated:  # a finished game need not say who moves
            self.pass_turn(obs, info)

    def observe(self, agent: str) -> Any:
        return self.views[agent]
