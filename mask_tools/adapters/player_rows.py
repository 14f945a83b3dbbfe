"""A batched game with a row for each player, as envpool's board games are, as one with a row for each env.

    --env-wrapper mask_tools:PlayerRows

Observations come as (num_envs * players, ...) and leave as the mover's, (num_envs, ...). Rewards come as
(num_envs * players,) and leave as (num_envs, players). `info["current_player"]` says who moves.

With several threads, envpool gives the games in the order in which they finished their step, and takes the actions
by id. So everything leaves in the order of `info["env_id"]`.
"""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper


def in_order(value: Any, order: np.ndarray) -> Any:
    """Sorts each array that has a row for each game, or for each player of each game."""
    if isinstance(value, dict):
        return {key: in_order(part, order) for key, part in value.items()}
    if not isinstance(value, np.ndarray) or value.ndim == 0 or len(value) % len(order):
        return value
    by_game = value.reshape(len(order), len(value) // len(order), *value.shape[1:])
    return by_game[order].reshape(value.shape)


class PlayerRows(VectorWrapper):
    def __init__(self, env: VectorEnv) -> None:
        if not isinstance(env, VectorEnv):
            raise TypeError(f"PlayerRows needs a Gymnasium VectorEnv, not {env}")
        super().__init__(env)

    def by_id(self, answer: tuple[Any, ...]) -> tuple[Any, ...]:
        """What `reset` or `step` returned, with game i in row i."""
        ids = answer[-1].get("env_id")
        if ids is None:
            return answer
        if not np.array_equal(np.sort(ids), np.arange(self.num_envs)):
            raise ValueError(f'PlayerRows needs all {self.num_envs} games at every step, and info["env_id"] is {ids}')
        order = np.argsort(ids)
        return tuple(in_order(part, order) for part in answer)

    def movers_rows(self, obs: Any, info: dict[str, Any]) -> Any:
        if isinstance(obs, dict):
            return {key: self.movers_rows(part, info) for key, part in obs.items()}
        players, left_over = divmod(len(obs), self.num_envs)
        if "current_player" not in info or players < 2 or left_over:
            raise ValueError(
                f'PlayerRows needs info["current_player"], and a row for each player of {self.num_envs} games. '
                f"The observation has {len(obs)} rows, and info has {list(info)}"
            )
        return obs[players * np.arange(self.num_envs) + info["current_player"]]

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.by_id(self.env.reset(seed=seed, options=options))
        return self.movers_rows(obs, info), info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, rewards, terminated, truncated, info = self.by_id(self.env.step(actions))
        return self.movers_rows(obs, info), rewards.reshape(self.num_envs, -1), terminated, truncated, info
