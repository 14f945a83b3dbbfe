"""Small games as batched envs: every state is listed once from OpenSpiel's rules, and play is a look-up in tables.

    python extras/ppo_selfplay_mask.py --env-id benchmark.tasks.batched_games:leduc --num-envs 512

The poker games show what `mask_tools.OpenSpiel` does, and tic-tac-toe what PettingZoo's does, so a run loads on those.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyspiel
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from benchmark.judges.exact import tictactoe_observation

Observe = Callable[[Any, int], dict[str, np.ndarray]]  # (state, player) -> "observation" and "action_mask"


def list_states(game: Any) -> tuple[list[Any], np.ndarray]:
    """The states, the first being the start, and the number of the state that each action or card leads to."""
    states = [game.new_initial_state()]
    numbers: dict[str, int] = {}
    children = []
    for state in states:  # the list grows as new ones turn up
        row = np.full(max(game.num_distinct_actions(), game.max_chance_outcomes()), -1)
        for action in state.legal_actions():
            child = state.child(action)
            if str(child) not in numbers:
                numbers[str(child)] = len(states)
                states.append(child)
            row[action] = numbers[str(child)]
        children.append(row)
    return states, np.array(children)


class TableGame(VectorEnv):
    """For a game that pays only at its end, and in which all cards that can be dealt are equally likely."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, game_name: str, observe: Observe, num_envs: int) -> None:
        states, self.children = list_states(pyspiel.load_game(game_name))
        self.deals = np.array([state.is_chance_node() for state in states])
        self.over = np.array([state.is_terminal() for state in states])
        self.returns = np.array([state.returns() for state in states])  # (states, 2)
        self.players = np.array([state.current_player() for state in states])
        shown = {i: observe(states[i], player) for i, player in enumerate(self.players.tolist()) if player >= 0}
        example = next(iter(shown.values()))  # stands in where nobody is to move, which is never shown
        self.shown = {key: np.array([shown.get(i, example)[key] for i in range(len(states))]) for key in example}

        self.num_envs = num_envs
        boxes = {
            key: spaces.Box(0, int(self.shown[key].max()), part.shape, part.dtype.type) for key, part in example.items()
        }
        self.single_observation_space = spaces.Dict(**boxes)  # type: ignore[arg-type]
        self.single_action_space = spaces.Discrete(len(example["action_mask"]))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def deal_and_show(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        while (dealing := self.deals[self.state]).any():
            children = self.children[self.state[dealing]]
            cards = np.where(children >= 0, self.np_random.random(children.shape), -1).argmax(-1)
            self.state[dealing] = children[np.arange(len(cards)), cards]
        obs = {key: table[self.state] for key, table in self.shown.items()}
        return obs, {"current_player": self.players[self.state]}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state: np.ndarray = np.zeros(self.num_envs, np.int64)
        return self.deal_and_show()

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        reached = self.children[self.state, actions]
        if (reached < 0).any():
            raise ValueError(f"illegal move in game {reached.argmin()}")
        over = self.over[reached]
        self.state = np.where(over, 0, reached)
        obs, info = self.deal_and_show()
        return obs, self.returns[reached], over, np.zeros_like(over), info


def observe_tictactoe(state: Any, player: int) -> dict[str, np.ndarray]:
    moves = state.history()
    return tictactoe_observation(frozenset(moves[player::2]), frozenset(moves[1 - player :: 2]))


def observe_poker(state: Any, player: int) -> dict[str, np.ndarray]:
    mask = np.array(state.legal_actions_mask(player), np.int8)
    return {"observation": np.array(state.information_state_tensor(player), np.float32), "action_mask": mask}


def kuhn(num_envs: int) -> TableGame:
    return TableGame("kuhn_poker", observe_poker, num_envs)


def leduc(num_envs: int) -> TableGame:
    return TableGame("leduc_poker", observe_poker, num_envs)


def tictactoe(num_envs: int) -> TableGame:
    return TableGame("tic_tac_toe", observe_tictactoe, num_envs)
